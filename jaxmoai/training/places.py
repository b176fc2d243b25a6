"""Where things lie in a run folder."""

import re
from pathlib import Path

from jaxmoai.errors import JaxMoaiError

# A checkpoint that holds a file of this name is never deleted.
MILESTONE = "milestone"


def checkpoint_steps(run: Path) -> list[int]:
    """Of the run's checkpoints, oldest first."""
    names = (path.name for path in (run / "checkpoints").glob("*"))
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / str(step)


def rewinds(run: Path) -> list[Path]:
    """The folders that rewinds have set aside, oldest first."""
    return sorted((path for path in run.glob("rewound/*") if path.name.isdecimal()), key=lambda path: int(path.name))


def find_checkpoint(run: Path, step: int | None) -> tuple[Path, int]:
    """The run and step that a person named. `run` may be one of its checkpoints, and None is the newest."""
    if run.parent.name == "checkpoints" and run.name.isdecimal() and step in (None, int(run.name)):
        run, step = run.parent.parent, int(run.name)
    steps = checkpoint_steps(run)
    if not steps and (aside := [each for each in rewinds(run) if checkpoint_steps(each)]):
        raise JaxMoaiError(
            f"The run {run} has no checkpoint, since it was rewound to its start. "
            f"Train it again, or give {aside[-1]}, which holds what the rewind set aside."
        )
    if not steps and (run / "run.json").is_file():
        raise JaxMoaiError(f"The run {run} has no checkpoint yet. Train it until it has saved one.")
    if not steps:
        raise JaxMoaiError(f"{run} is not a run with a checkpoint. Give the folder that `jaxmoai train --out` wrote.")
    if step not in (None, *steps):
        raise JaxMoaiError(f"{run} has no checkpoint of step {step}. Choose from: {', '.join(map(str, steps))}.")
    return run, steps[-1] if step is None else step


def staging_path(run: Path, attempt: int) -> Path:
    """A folder while the attempt lasts, and then a file, under which nothing can be created."""
    return run / ".attempts" / str(attempt)
