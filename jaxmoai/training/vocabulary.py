"""Refuses a model that would silently take some of its tokenizer's ids for others."""

from collections.abc import Callable

import jax
import numpy as np

from jaxmoai.errors import JaxMoaiError
from jaxmoai.graph.lookups import Overrun, overruns
from jaxmoai.graph.program import Program
from jaxmoai.model import Tree

# More than the last, since a model may set its special tokens apart.
_IDS_TRIED = 7


def check_vocabulary(id_count: int, batch_of: Callable[[np.ndarray], Tree], program: Program) -> None:
    """`batch_of` gives a whole batch whose text is the ids that it gets."""

    def overruns_with(batch: Tree) -> list[Overrun]:
        given = dict(zip(program.batch, jax.tree.leaves(batch), strict=True))
        return list(overruns(program.forward, given | {program.key: jax.random.key(0)}))

    try:
        highest = batch_of(np.arange(id_count, dtype=np.int32)[::-1][:_IDS_TRIED])
        lowest = batch_of(np.zeros(1, np.int32))
    except Exception:  # The model refuses such ids itself, and the data may hold none.
        return
    found = overruns_with(highest)
    # What overruns whatever the ids are is the model's own doing.
    anyway = overruns_with(lowest) if found else []
    for _, row, rows in (each for each in found if each not in anyway):
        raise JaxMoaiError(
            f"The model's vocabulary is too small: the tokenizer has {id_count:,} ids, which make the model look up "
            f"row {row:,} in a table of {rows:,} rows. Enlarge the table, or use a --tokenizer with fewer ids. "
            "If the model discards that row, clip the index with jnp.minimum."
        )
