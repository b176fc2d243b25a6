"""From settings to the things that they name: a cluster, a model, its batches and its job."""

import dataclasses
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax.sharding import PartitionSpec

from jaxmoai.cluster import Cluster, emulated, load_cluster
from jaxmoai.cluster.files import resized
from jaxmoai.errors import JaxMoaiError
from jaxmoai.job import Job, parallelize
from jaxmoai.model import Tree
from jaxmoai.models import load_model
from jaxmoai.planner.plan import load_plan
from jaxmoai.training.data import Tokenizer, load_tokenizer
from jaxmoai.training.optimizer import learning_rate, make_optimizer
from jaxmoai.training.resolving import default_batch, tokenizer_of_data
from jaxmoai.training.settings import DEFAULT_BATCH, DEFAULT_HELD_OUT, Settings
from jaxmoai.training.task import Task, example_count, task_of_functions
from jaxmoai.training.text import TextForm, text_task

# They change how a model computes, but not which model it is.
_FREE_SIZES = ("attention", "dropout", "dtype")


def cluster_of(settings: Settings) -> Cluster:
    """A mesh that names the saved plan stands for that plan's cluster."""
    if settings.mesh == settings.plan:
        cluster = resized(load_plan(settings.mesh).cluster, settings.nodes, settings.device_memory)
    else:
        cluster = load_cluster(settings.mesh, settings.nodes, settings.device_memory)
    return emulated(cluster) if settings.emulate or cluster.platform == "cpu" else cluster


def job_of(settings: Settings, cluster: Cluster) -> tuple[Job, Tree]:
    """The job that a run would have, and the shapes of its batch."""
    model, shapes = model_and_shapes(settings)
    return parallelize(model, make_optimizer(settings), shapes, cluster=cluster, **pins_of(settings)), shapes


def model_and_shapes(settings: Settings) -> tuple[Any, Tree]:
    """The shapes are those of a batch. Reads no corpus."""
    model, _ = model_and_tokenizer(settings)
    examples = settings.batch or default_batch(settings)
    if hasattr(model, "batches"):
        shapes = task_of_functions(model, None, model.batches, None, {}).shapes
    elif settings.segments:
        shapes = TextForm.of(model, examples).with_segments()
    else:
        shapes = model.batch(examples) if hasattr(model, "batch") else TextForm.of(model, examples).shapes
    return model, shapes


def task_of(settings: Settings, progress: Callable[[int, int], None] | None = None) -> Task:
    """`settings` must be `resolved`. `progress` hears of the bytes that are tokenized."""
    model, tokenizer = model_and_tokenizer(settings)
    optimizer, pins = make_optimizer(settings), pins_of(settings)
    if not hasattr(model, "batches"):
        task = text_task(model, optimizer, tokenizer, settings, progress)
    else:
        task = task_of_functions(model, optimizer, model.batches, getattr(model, "held_out", None), {})
        _refuse_data_settings(settings, example_count(task.shapes))
    return replace(
        task,
        pins=pins,
        identity={**model_identity(model), "optimizer": settings.optimizer, **task.identity},
        notes=lambda step: {"learning_rate": float(learning_rate(settings, step))},
    )


def _refuse_data_settings(settings: Settings, examples: int) -> None:
    given = {
        "read --data": settings.data or settings.sources,
        "take --batch": settings.batch not in (None, DEFAULT_BATCH, examples),
        "take --held-out": settings.held_out not in (None, 0, DEFAULT_HELD_OUT),
        "take --segments": settings.segments,
    }
    for what in filter(given.get, given):
        raise JaxMoaiError(f"{settings.model} makes its own batches, so it cannot {what}. Remove one of the two.")


def model_and_tokenizer(settings: Settings) -> tuple[Any, Tokenizer]:
    for size in {"spec", "token_count"} & settings.sizes.keys():
        raise JaxMoaiError(f"A model has no setting {size!r}. Remove it.")
    prepared = tokenizer_of_data(settings)
    name = settings.tokenizer or prepared
    if name in (None, "bytes") and not settings.tokenizer:
        model = load_model(settings.model, **settings.sizes)
        tokenizer = load_tokenizer(name or getattr(model, "tokenizer", None))
    else:
        tokenizer = load_tokenizer(name)
        vocabulary = {"token_count": tokenizer.vocab_size, "end_token": tokenizer.eos_id}
        model = load_model(settings.model, **vocabulary | settings.sizes)
    own = prepared and getattr(model, "weights", None) is not None and getattr(model, "tokenizer", None)
    if own and load_tokenizer(own).identity != tokenizer.identity:
        raise JaxMoaiError(
            f"The data was prepared with another tokenizer than the one that {settings.model} has learnt. "
            f"Prepare it again with --tokenizer {own}, or give the raw files."
        )
    return model, tokenizer


def model_identity(model: Any) -> dict[str, Any]:
    """Two built-in models can differ with no difference in their weights' shapes."""
    config = getattr(model, "config", None)
    if not dataclasses.is_dataclass(config):
        return {}
    sizes = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    plain = {name: size for name, size in sizes.items() if isinstance(size, int | float | str)}
    kind = type(config).__name__.removesuffix("Config")
    return {"model": kind} | {f"model's {name}": size for name, size in plain.items() if name not in _FREE_SIZES}


def pins_of(settings: Settings) -> dict[str, Any]:
    """The keywords for `parallelize`."""
    pins = dict(settings.pins)
    for name in {"model", "optimizer", "batch", "cluster", "plan"} & pins.keys():
        raise JaxMoaiError(f"There is no pin {name!r}. Remove it: `jaxmoai train --help` lists the flags.")
    if isinstance(pins.get("specs"), dict):
        pins["specs"] = {glob: _spec(glob, axes) for glob, axes in pins["specs"].items()}
    return pins | ({"plan": load_plan(settings.plan)} if settings.plan else {})


def _spec(glob: str, axes: Any) -> PartitionSpec:
    """TOML has no None, so an empty name stands for a dimension that is not split."""
    groups = [entry if isinstance(entry, list) else [entry] for entry in axes] if isinstance(axes, list) else [[None]]
    if not all(isinstance(axis, str) for group in groups for axis in group):
        raise JaxMoaiError(
            f'The spec of {glob!r} is {axes!r:.60}. List a mesh axis or "" for each dimension, as in ["tensor", ""].'
        )
    return PartitionSpec(*(tuple(filter(None, group)) or None for group in groups))
