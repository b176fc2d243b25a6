"""Tries a run out where it is to be made, and forecasts its time and disk from what that took."""

import math
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import jax
import numpy as np

from jaxmoai.launch.start import Launcher
from jaxmoai.training.folder import Listener
from jaxmoai.training.journal import Entry, to_json
from jaxmoai.training.places import checkpoint_path, checkpoint_steps
from jaxmoai.training.saving import save_interval
from jaxmoai.training.settings import Options
from jaxmoai.training.task import example_count
from jaxmoai.units import format_bytes, format_seconds

_STEPS = 6
_SAMPLED_BATCHES = 16
# The rest would only tell a person of a run that is not theirs.
_NOT_SHOWN = ("step", "settings_changed", "finished")


@dataclass(frozen=True)
class Needs:
    """`text` is for a person."""

    disk_bytes: int
    free_bytes: int
    text: str


def rehearse(launcher: Launcher, options: Options, run: Path, listener: Listener) -> Needs | None:
    """Trains a few steps beside `run`, which it leaves alone, and resumes for one more. Other ranks get None."""
    task, launch = launcher.task, launcher.launch
    launcher.checked(options, run)
    rows = np.arange(example_count(task.shapes))
    for number in np.unique(np.linspace(1, options.steps, _SAMPLED_BATCHES, dtype=int)).tolist():
        task.load(number, rows)
    scratch, heard = run.with_name(f".{run.name}.rehearsal"), []

    def listen(entry: Entry) -> None:
        heard.append(entry)
        if entry["event"] not in _NOT_SHOWN:
            listener(entry)

    if jax.process_index() == 0:
        shutil.rmtree(scratch, ignore_errors=True)
    began = time.time()
    if checkpoint_steps(run):
        options = replace(options, init_from=None, full_state=False)  # That run may be gone by now.
    quiet = replace(options, checkpoint_every=None, milestone_every=None, profile=None, on_event=None)
    launch(replace(quiet, steps=_STEPS), scratch, listen)
    stopped = time.time()
    launch(replace(quiet, steps=_STEPS + 1), scratch, listen)
    if jax.process_index():
        return None
    # A failure leaves the folder, for its logs.
    size = sum(path.stat().st_size for path in checkpoint_path(scratch, _STEPS + 1).rglob("*") if path.is_file())
    shutil.rmtree(scratch)
    starts = [entry["time"] for entry in heard if entry["event"] in ("started", "resumed")]
    return _needs(launcher, options, run, heard, size, starts[0] - began, starts[-1] - stopped)


def _needs(
    launcher: Launcher,
    options: Options,
    run: Path,
    heard: list[Entry],
    size: int,
    start: float,
    restart: float,
) -> Needs:
    task, cluster = launcher.task, launcher.cluster
    lines, saves = ([entry for entry in heard if entry["event"] == name] for name in ("step", "checkpoint_saved"))
    done = min(max(checkpoint_steps(run), default=0), options.steps)

    def times(every: int | None) -> int:
        return options.steps // every - done // every if every else 0

    steps, step = options.steps - done, median(line["seconds"] for line in lines)
    blocked, saving = saves[-1]["blocked_seconds"], saves[-1]["seconds"]
    interval = options.checkpoint_every * step if options.checkpoint_every else save_interval(blocked, saving, cluster)
    count = math.ceil(steps * step / interval)
    milestones = times(options.milestone_every)
    # A save that is due before the last has ended waits for it.
    seconds = start + steps * step + (count + milestones) * max(blocked, saving - interval) + saving
    seconds += times(options.eval_every) * lines[-1].get("eval_seconds", 0)
    # A new checkpoint is whole before the oldest goes. TensorBoard's copy of the metrics is about as large.
    kept = min(count, options.keep + 1) + milestones + bool(options.init_from)
    disk, free = kept * size + 2 * steps * len(to_json(lines[-1])), shutil.disk_usage(run.parent).free
    epochs = {
        name.removeprefix("epochs").lstrip("/") or "the data": used
        for name, used in task.usage(options.steps).items()
        if name.startswith("epochs")
    }
    rows = {
        "Start": f"{format_seconds(start)}, and {format_seconds(restart)} to start again from a checkpoint",
        "Step": f"{format_seconds(step)}, {task.tokens_per_step / step:,.0f} tokens/s",
        "Checkpoint": f"{format_bytes(size)} in {format_seconds(saving)}, blocking for {format_seconds(blocked)}",
        "Data": ", ".join(f"{used:,.2f} epochs of {name}" for name, used in epochs.items()) or "the model's own",
        "Forecast time": f"{format_seconds(seconds)} for {steps:,} steps, {steps * task.tokens_per_step:,} tokens",
        "Forecast disk": f"{format_bytes(disk)} with up to {kept} checkpoints, of {format_bytes(free)} free",
    }
    text = "\n".join(["The rehearsal stepped, saved and restored.", *(f"  {k:<15}{v}" for k, v in rows.items())])
    return Needs(disk, free, text)
