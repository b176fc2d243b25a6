"""What a run trains: a model, its optimizer and the batch of each step."""

import hashlib
import inspect
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmoai.errors import JaxMoaiError
from jaxmoai.graph.flat import Leaves, is_weak
from jaxmoai.graph.program import Program
from jaxmoai.model import Tree, as_model
from jaxmoai.paths import leaf_paths

# Gives these rows of the batch with this number, as NumPy arrays, and its scalars as they are.
Loader = Callable[[int, np.ndarray], Tree]


class RunFailed(JaxMoaiError):
    """A run that had started cannot go on. Its checkpoints are intact."""

    exit_status = 1


@dataclass(frozen=True, kw_only=True)
class Task:
    """
    Attributes:
        shapes: Of one whole batch.
        load: The training batches, numbered from 1. With none skipped, that is by step.
        held_out: The batches of an evaluation, numbered from 0, for each source. A lone source has the name "".
        identity: What a run folder may never change, beside the shapes of parameters and batch.
        notes: Further entries for a step's line of metrics.
        usage: The same, for amounts that add up over the batches: those up to this number.
        check: Refuses a traced loss that cannot take the data.
    """

    model: Any
    optimizer: Any
    shapes: Tree
    tokens_per_step: int
    load: Loader
    held_out: Mapping[str, Loader] = field(default_factory=dict)
    pins: Mapping[str, Any] = field(default_factory=dict)
    identity: Mapping[str, Any] = field(default_factory=dict)
    notes: Callable[[int], Mapping[str, float]] = lambda step: {}
    usage: Callable[[int], Mapping[str, float]] = lambda number: {}
    check: Callable[[Program], None] = lambda program: None

    @cached_property
    def parameter_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        params = Leaves(jax.eval_shape(lambda: self.model.init(jax.random.key(0))), "The model's init")
        return {
            path: jax.ShapeDtypeStruct(v.shape, v.dtype) for path, v in zip(params.paths, params.values, strict=True)
        }


def task_of_functions(
    model: Any,
    optimizer: Any,
    batches: Callable[..., Tree],
    held_out: Callable[..., Tree] | None,
    pins: Mapping[str, Any],
) -> Task:
    """A task whose data is `batches(step)`. If that also takes `rows=None`, a process asks only for its own."""
    as_model(model)
    if not callable(batches) or not (held_out is None or callable(held_out)):
        raise JaxMoaiError(
            "The batches must be a function from a step to its batch, so that a resumed run sees the same data. "
            "In place of an iterator, pass something like `lambda step: examples[order(step)]`."
        )
    # A Python number stays one, so that it does not widen the arrays that it meets.
    first = jax.tree.map(lambda leaf: leaf if is_weak(leaf) and not np.ndim(leaf) else np.asarray(leaf), batches(1))
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(first)]
    if len({len(leaf) for leaf in leaves if leaf.ndim}) != 1:
        raise JaxMoaiError(
            f"The first batch has arrays of shapes {[leaf.shape for leaf in leaves]}. "
            "Give each array the same number of examples along axis 0."
        )
    return Task(
        model=model,
        optimizer=optimizer,
        shapes=jax.eval_shape(lambda batch: batch, first),
        tokens_per_step=token_count(first),
        load=_loader(batches),
        held_out={"": _loader(held_out)} if held_out else {},
        pins=pins,
        identity={"data": f"a first batch with digest {_digest(*(leaf.tobytes() for leaf in leaves))}"},
    )


def example_count(batch: Tree) -> int:
    """A batch may hold scalars beside its examples."""
    return next(np.shape(leaf)[0] for leaf in jax.tree.leaves(batch) if np.shape(leaf))


def token_count(batch: Tree) -> int:
    """The ids in the batch's largest array of them. Where there are none, an example counts as a token."""
    leaves = [leaf for leaf in jax.tree.leaves(batch) if np.shape(leaf)]
    tokens = [math.prod(leaf.shape[:2]) for leaf in leaves if np.issubdtype(leaf.dtype, np.integer)]
    return max(tokens, default=example_count(batch))


def shape_summary(tree: Tree) -> str:
    """A short text that changes with any leaf's path, shape or dtype."""
    leaves = jax.tree.leaves(tree)
    listing = [(path, leaf.shape, str(leaf.dtype)) for path, leaf in zip(leaf_paths(tree), leaves, strict=True)]
    count = sum(math.prod(leaf.shape) for leaf in leaves)
    return f"{count:,} values in {len(leaves)} arrays ({_digest(json.dumps(listing).encode())})"


def _loader(batches: Callable[..., Tree]) -> Loader:
    if "rows" in inspect.signature(batches).parameters:
        return lambda number, rows: batches(number, rows=rows)
    return lambda number, rows: jax.tree.map(lambda x: np.asarray(x)[rows] if np.ndim(x) else x, batches(number))


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]
