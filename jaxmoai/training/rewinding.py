"""Takes a stopped run back to an earlier step, and has it pass over batches. Nothing is deleted."""

import shutil
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from jaxmoai.errors import JaxMoaiError
from jaxmoai.training.board import Board
from jaxmoai.training.description import Description
from jaxmoai.training.journal import Entry, Journal
from jaxmoai.training.lock import RunLock
from jaxmoai.training.places import checkpoint_path, checkpoint_steps, rewinds


def rewind(run: Path, step: int | None, skipped: list[range], forget_skips: bool) -> list[Entry]:
    """Goes back to the newest checkpoint at or before `step`, or before the `skipped` steps. Gives what it recorded.

    The steps are numbered as the run has them now.
    """
    Description.of_run(run)
    try:
        with closing(RunLock(run)), closing(Journal(run / "events.jsonl")) as events:
            description, recorded = Description.of_run(run), []

            def record(entry: Entry) -> None:
                events.append({**entry, "time": time.time()})
                recorded.append(entry)

            step = _checkpoint_before(run, step, skipped)
            if aside := _set_aside_after(run, step):
                record({"event": "rewound", "step": step, "moved_to": str(aside)})
            # Last, so that a crash never leaves a checkpoint that other batches made.
            old = description.skips
            # A branch's first range is no skip: it is where its parent had got to.
            passed = max(step, int(bool(description.settings.get("full_state")) and old.batch_of(1) > 1))
            new = old.before(passed) if forget_skips else old
            batches = [(old.batch_of(steps[0]), old.batch_of(steps[-1])) for steps in skipped]
            replace(description, skips=new.of([*new.ranges, *batches])).write(run)
            if new != old:
                record({"event": "skips_forgotten", "step": step})
            for steps, numbers in zip(skipped, batches, strict=True):
                record({"event": "batches_skipped", "steps": [steps[0], steps[-1]], "batches": list(numbers)})
    except OSError as error:
        raise JaxMoaiError(
            f"Cannot change the run {run}: {error.strerror or error}. Mend that, and try again."
        ) from None
    return recorded


def _checkpoint_before(run: Path, step: int | None, skipped: list[range]) -> int:
    first_skipped = min((steps[0] for steps in skipped), default=None)
    saved = checkpoint_steps(run)
    if step is None:
        step = max(saved, default=0) if first_skipped is None else first_skipped - 1
    elif first_skipped is not None and first_skipped <= step:
        raise JaxMoaiError(
            f"The checkpoints from step {first_skipped} on have learnt from the batches to be skipped. "
            f"Rewind to step {first_skipped - 1} or earlier."
        )
    earlier = [each for each in saved if each <= step]
    if step and saved and not earlier:
        raise JaxMoaiError(
            f"The run {run} has no checkpoint at or before step {step}. It has {', '.join(map(str, saved))}. "
            "Rewind to one of those, or to 0 to start again."
        )
    return max(earlier, default=0)


def _set_aside_after(run: Path, step: int) -> Path | None:
    later = [each for each in checkpoint_steps(run) if each > step]
    with closing(Journal(run / "metrics.jsonl")) as metrics:
        if not later and all(line.get("step", 0) <= step for line in metrics.entries()):
            return None
        aside = run / "rewound" / str(1 + max((int(path.name) for path in rewinds(run)), default=0))
        (aside / "checkpoints").mkdir(parents=True)
        for name in ("metrics.jsonl", "run.json"):
            shutil.copyfile(run / name, aside / name)
        for each in reversed(later):
            checkpoint_path(run, each).rename(checkpoint_path(aside, each))
        metrics.keep_while(lambda line: line.get("step", 0) <= step)
    Board(run / "tensorboard", step).close()
    return aside
