"""`jaxmoai batch`."""

import argparse
import itertools
import re
from dataclasses import replace

import jax
import numpy as np

from jaxmoai.checkpoint.files import local_path
from jaxmoai.errors import JaxMoaiError
from jaxmoai.paths import leaf_paths
from jaxmoai.training.assembly import model_and_tokenizer, task_of
from jaxmoai.training.data import Tokenizer
from jaxmoai.training.description import Description
from jaxmoai.training.resolving import settings_of_run
from jaxmoai.training.settings import step_number, step_range
from jaxmoai.training.task import example_count

_NOT_TEXT = ("attention_mask", "segment_ids", "position_ids")
# Control characters in a corpus must not steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("step", metavar="STEP", help="any step, made or not, from 1")
    parser.add_argument("--rows", metavar="A:B", help="only these rows, from 1")


def run(arguments: argparse.Namespace) -> None:
    folder, step = local_path(arguments.run), step_number(arguments.step, least=1)
    saved = Description.of_run(folder)
    settings = replace(settings_of_run(folder), plan=None, pins={})
    task = task_of(settings)
    Description.of(task, settings).changes_from_run(folder)  # Refuses data that has changed since.
    count = example_count(task.shapes)
    rows = step_range(arguments.rows, "--rows") if arguments.rows is not None else range(1, count + 1)
    if rows[-1] > count:
        raise JaxMoaiError(f"A batch has {count} rows, so there is no row {rows[-1]}. Lower --rows.")
    number = saved.skips.batch_of(step)
    batch = task.load(number, np.array(rows) - 1)
    arrays = dict(zip(leaf_paths(batch), jax.tree.leaves(batch), strict=True))
    tokenizer = model_and_tokenizer(settings)[1] if "tokenizer" in task.identity else None
    print(f"Step {step} has batch {number} of the data.")
    for name in [name for name, array in arrays.items() if not np.ndim(array)]:
        print(f"\n--- every row, {name}\n{arrays.pop(name)}")
    for index, row in enumerate(rows):
        shown: list[np.ndarray] = []
        for name, array in arrays.items():
            is_repeat = any(np.array_equal(array[index], other) for other in shown)
            if not (tokenizer and (name in _NOT_TEXT or is_repeat)):
                shown.append(array[index])
                print(f"\n--- row {row}, {name}\n{_text(array[index], tokenizer) if tokenizer else array[index]}")


def _text(ids: np.ndarray, tokenizer: Tokenizer) -> str:
    """Shows what decoding drops: ends of documents, tokens with no loss, and special tokens."""

    special = {int(tokenizer.encode(token)[-1]): token for token in tokenizer.special_tokens}

    def mark(token: int) -> str | None:
        if token < 0:
            return "<no loss>"
        if token == tokenizer.eos_id:
            return "<end>"
        return f"<{token}>" if token >= tokenizer.vocab_size else special.get(token)

    parts = (name or tokenizer.decode(list(run)) for name, run in itertools.groupby(ids.ravel().tolist(), mark))
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], "".join(parts))
