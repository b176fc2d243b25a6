"""Loads this process's rows of each batch, one step ahead, and lays them out on the devices."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

import jax
import numpy as np

from jaxmoai.errors import JaxMoaiError
from jaxmoai.model import Tree
from jaxmoai.paths import leaf_paths
from jaxmoai.training.task import Loader, example_count


class Feed:
    def __init__(self, load: Loader, shapes: Tree, sharding: jax.sharding.Sharding) -> None:
        self._load, self._shapes, self._sharding = load, shapes, sharding
        every = np.arange(example_count(shapes))
        parts = sharding.addressable_devices_indices_map(every.shape).values()
        self.rows = np.unique(np.concatenate([every[part] for part in parts]))

    def batches(self, numbers: Iterable[int]) -> Iterator[Tree]:
        upcoming = None
        for number, following in itertools.pairwise(itertools.chain(numbers, [None])):
            assert number is not None
            rows = upcoming.result() if upcoming else self._load(number, self.rows)
            upcoming = None if following is None else self._load_ahead(following)
            yield self._on_devices(number, rows)

    def _load_ahead(self, number: int) -> Future[Tree]:
        result: Future[Tree] = Future()

        def load() -> None:
            try:
                result.set_result(self._load(number, self.rows))
            except BaseException as error:  # It is raised at the step whose batch this is.
                result.set_exception(error)

        # Not a pool, whose threads would keep a process with a stuck loader from exiting.
        threading.Thread(target=load, daemon=True).start()
        return result

    def _on_devices(self, number: int, rows: Tree) -> Tree:
        found = dict(zip(leaf_paths(rows), map(np.shape, jax.tree.leaves(rows)), strict=True))
        shapes = [like.shape and (len(self.rows), *like.shape[1:]) for like in jax.tree.leaves(self._shapes)]
        wanted = dict(zip(leaf_paths(self._shapes), shapes, strict=True))
        if found != wanted:
            raise JaxMoaiError(
                f"Batch {number} has the shapes {found}, but the step was planned for {wanted}. "
                "Pad every batch to the shapes of the first."
            )
        return jax.tree.map(self._lay_out, self._shapes, rows)

    def _lay_out(self, shape: jax.ShapeDtypeStruct, rows: np.ndarray) -> jax.Array | np.ndarray:
        if not shape.shape:
            return rows  # The job gives a scalar to every device.
        rows = np.asarray(rows, shape.dtype)

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            start, stop, _ = index[0].indices(shape.shape[0])
            first = int(np.searchsorted(self.rows, start))
            return rows[(slice(first, first + stop - start), *index[1:])]

        return jax.make_array_from_callback(shape.shape, self._sharding, shard)
