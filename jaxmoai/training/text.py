"""The task of training a model on a corpus."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from jaxmoai.errors import JaxMoaiError
from jaxmoai.model import Tree
from jaxmoai.training.data import Batches, Mixture, Tokenizer, open_corpus, read_sources
from jaxmoai.training.settings import DEFAULT_BATCH, Settings
from jaxmoai.training.task import Task, token_count
from jaxmoai.training.vocabulary import check_vocabulary

_DEFAULT_LENGTH = 64
_KEYS = ("input_ids", "labels", "attention_mask")


@dataclass(frozen=True)
class TextForm:
    """How a model takes its text: `make_batch` turns rows of `window` corpus tokens into a batch of `shapes`."""

    shapes: Tree
    window: int
    make_batch: Callable[[np.ndarray, Sequence[np.random.Generator]], Tree]

    @classmethod
    def of(cls, model: Any, examples: int) -> Self:
        if hasattr(model, "make_batch") and hasattr(model, "window"):
            row = model.make_batch(np.zeros((1, model.window), np.int32), [np.random.default_rng(0)])
            shapes = jax.tree.map(lambda leaf: _shape((examples, *leaf.shape[1:]), leaf.dtype), row)
            return cls(shapes, model.window, model.make_batch)
        ids = _shape((examples, getattr(model, "length", _DEFAULT_LENGTH)), np.int32)
        shapes = model.batch(examples) if hasattr(model, "batch") else {"input_ids": ids, "labels": ids}
        is_named = isinstance(shapes, dict) and (len(shapes) == 1 or shapes.keys() <= set(_KEYS))
        leaves = jax.tree.leaves(shapes)
        is_ids = all(leaf.ndim == 2 and not np.issubdtype(leaf.dtype, np.inexact) for leaf in leaves)
        if not (is_named and is_ids and len({leaf.shape for leaf in leaves}) == 1):
            raise JaxMoaiError(
                f"Text cannot fill the model's batch, which is not a dict of one array of ids, or of {_KEYS} "
                "in one shape. Give the model `window` and `make_batch(windows, generators)`, or `batches(step)`."
            )

        def make_batch(windows: np.ndarray, _: object) -> Tree:
            return {name: np.ones_like(windows) if name == "attention_mask" else windows for name in shapes}

        return cls(shapes, leaves[0].shape[1], make_batch)

    def with_segments(self) -> Tree:
        ids = _shape((jax.tree.leaves(self.shapes)[0].shape[0], self.window), np.int32)
        return {**self.shapes, "segment_ids": ids, "position_ids": ids}


def corpus_paths(settings: Settings) -> dict[str, tuple[str, ...]]:
    """The files of each source. Plain `data` is one source with no name."""
    if settings.data and settings.sources:
        raise JaxMoaiError("Both data and sources are set. Make that data one of the sources.")
    return {name: source.data for name, source in read_sources(settings.sources).items()} or {"": settings.data}


def text_task(
    model: Any, optimizer: Any, tokenizer: Tokenizer, settings: Settings, progress: Callable[[int, int], None] | None
) -> Task:
    examples, share = settings.batch or DEFAULT_BATCH, settings.held_out or 0.0
    form = TextForm.of(model, examples)
    corpora = {name: open_corpus(paths, tokenizer, progress=progress) for name, paths in corpus_paths(settings).items()}
    cut = partial(Batches, window=form.window, batch=examples, seed=settings.seed, make_batch=form.make_batch)
    sources = {name: cut(corpus, held_out=share, segments=settings.segments) for name, corpus in corpora.items()}
    held_out = {name: partial(_held_out, batches) for name, batches in sources.items() if batches.held_out_batches}
    if settings.eval_every and not held_out:
        raise JaxMoaiError(
            f"There is nothing to evaluate on: the run holds out {share:.0%} of its data, which is no whole example. "
            "Remove --eval-every, or start a new run with more data or a larger --held-out."
        )
    data = {name: f"{corpus.token_count:,} tokens ({corpus.fingerprint[:12]})" for name, corpus in corpora.items()}
    if settings.sources:
        weights = {name: source.weight for name, source in read_sources(settings.sources).items()}
        mixture = Mixture(sources, weights)
        load, usage = mixture.train, mixture.usage
        described = ", ".join(f"{name} at weight {weights[name]:g} of {text}" for name, text in data.items())
    else:
        load, usage, described = sources[""].train, partial(_epochs, sources[""]), data[""]
    shapes = form.with_segments() if settings.segments else form.shapes
    return Task(
        model=model,
        optimizer=optimizer,
        shapes=shapes,
        tokens_per_step=token_count(shapes),
        load=load,
        held_out=held_out,
        identity={"tokenizer": tokenizer.identity, "data": described, "held-out share": share},
        usage=usage,
        check=partial(check_vocabulary, tokenizer.vocab_size, partial(_filled, form, shapes)),
    )


def _filled(form: TextForm, shapes: Tree, ids: np.ndarray) -> Tree:
    """A batch of `shapes` whose text is these ids, over and over."""
    row = form.make_batch(np.resize(ids, (1, form.window)), [np.random.default_rng(0)])
    if shapes is not form.shapes:
        row = dict.fromkeys(shapes, 0) | row
    return jax.tree.map(lambda like, leaf: np.broadcast_to(np.asarray(leaf, like.dtype), like.shape), shapes, row)


def _held_out(batches: Batches, index: int, rows: np.ndarray) -> Tree:
    return batches.held_out(index % batches.held_out_batches, rows)


def _epochs(batches: Batches, number: int) -> dict[str, float]:
    return {"epochs": number * batches.batch / batches.train_examples}


def _shape(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
