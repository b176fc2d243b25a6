"""Shows a run's entries to a person: a progress bar on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from jaxmoai.training.journal import Entry

_LINE_SECONDS = 5.0
_NEWS = {
    "planned": "{summary}",
    "resumed": "Resumed from step {step}.",
    "branched": "The run starts from {origin}.",
    "profile_saved": "The trace of steps {first} to {step} is in {path}.",
    "verified": "The run has reached step {step}, and its checkpoint is intact.",
    "checkpoint_saved": "Saved step {step}.",
    "stopped": "Stopped at step {step} ({cause}). The same command resumes the run.",
    "finished": "Finished at step {step}. The run is in {run}.",
    "requeued": "Slurm will start the job again.",
    "rewound": "The run is back at step {step}. Its later checkpoints and metrics are in {moved_to}.",
    "skips_forgotten": "No batch after step {step} is skipped any more.",
    "batches_skipped": "The run will pass over the batches that steps {steps[0]} to {steps[1]} had.",
}
_TROUBLE = {
    "checkpoint_damaged": "The checkpoint of step {step} is damaged: {cause}. It was moved to {moved_to}, and the run "
    "goes back to the newest good checkpoint, or to the start if there is none.",
    "fault": "Fault: {cause}",
    "node_left_out": "Node {node} is left out: {cause}",
    "spare_used": "The spare node {node} joins the run.",
    "replanned": "The run goes on with {nodes} nodes, where it had {before}.",
    "nodes_idle": "The plan is fastest on {nodes} of the {offered} nodes, so the others stand by as spares.",
    "pins_dropped": "The pins cannot hold on the nodes that are left, so the planner chooses freely.",
    "restarting": "Restart {restart} of at most {most} begins in {seconds:g} s.",
    "slow_node": "Node {node} is slow: {cause}",
}


def sentence(entry: Entry) -> str:
    """An event in words, or nothing for one that is not shown."""
    if entry["event"] == "settings_changed":
        return "\n".join(_change(name, *values) for name, values in dict(entry["changes"]).items())
    return (_NEWS | _TROUBLE).get(entry["event"], "").format(**entry)


def _change(name: str, *values: object) -> str:
    old, new = ("unset" if value is None else value for value in values)
    return f"Changed since the last start: {name}, from {old} to {new}."


@contextmanager
def tokenizing_bar() -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the bytes done and in all. Nothing shows until it is called."""
    bar = Progress(console=Console(), transient=True, disable=not sys.stdout.isatty())
    task = bar.add_task("tokenizing")

    def show(done: int, total: int) -> None:
        bar.start()
        bar.update(task, completed=done, total=total)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


class ProgressDisplay:
    """A listener for a run. Enter it, so that the terminal is put back afterwards."""

    def __init__(self) -> None:
        self._last_step, self._last_line, self._summary = 0, -_LINE_SECONDS, ""
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        self._bar = Progress(*columns, console=Console(), disable=not sys.stdout.isatty())
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def __call__(self, entry: Entry) -> None:
        # A reader that has gone away, as in `train | head`, is no reason to end a run.
        with suppress(OSError):
            self._show(entry)

    def _show(self, entry: Entry) -> None:
        event = entry["event"]
        if event in ("started", "resumed"):
            self._last_step = entry["steps"]
            self._bar.reset(self._task, total=entry["steps"], completed=entry["step"])
            self._bar.start()
        if event == "planned" and entry["summary"] == self._summary:
            return
        self._summary = entry.get("summary", self._summary)
        if event == "step":
            self._show_step(entry)
        elif text := sentence(entry):
            print(text, file=sys.stderr if event in _TROUBLE else sys.stdout, flush=True)

    def _show_step(self, entry: Entry) -> None:
        step, figures = entry["step"], f"loss {entry['loss']:.4f}  {entry['tokens_per_s']:,.0f} tokens/s"
        self._bar.update(self._task, completed=step, description=figures)
        line_is_due = step == self._last_step or time.monotonic() - self._last_line >= _LINE_SECONDS
        if "eval_loss" in entry:
            print(f"step {step}/{self._last_step}  {figures}  held-out loss {entry['eval_loss']:.4f}", flush=True)
        elif self._bar.disable and line_is_due:
            self._last_line = time.monotonic()
            print(f"step {step}/{self._last_step}  {figures}", flush=True)
