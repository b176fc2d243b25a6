"""Keeps a run going through faults. It stands outside the workers, and is the only writer of the run's folder."""

import signal
import time
from dataclasses import dataclass, fields, replace

from jaxmoai.errors import JaxMoaiError, PlanError
from jaxmoai.launch.attempt import Attempt, Done, Fault
from jaxmoai.launch.checking import check_nodes
from jaxmoai.launch.crew import Crew
from jaxmoai.launch.program import Program
from jaxmoai.launch.roster import Roster
from jaxmoai.launch.sizing import Size, Sizer
from jaxmoai.training.folder import RunFolder
from jaxmoai.training.journal import Entry
from jaxmoai.training.places import checkpoint_steps
from jaxmoai.training.settings import Options
from jaxmoai.training.signals import Stopped, StopRequest
from jaxmoai.training.task import RunFailed

_LONGEST_PAUSE = 60.0
# Before the time limit, beside the measured time of a step and a save.
_MARGIN_SECONDS = 30.0


@dataclass
class Stop(Exception):
    """Why the job ends before the run does."""

    cause: str
    wants_requeue: bool
    signal: int = signal.SIGTERM


class Supervisor:
    def __init__(self, sizer: Sizer, options: Options, program: Program, folder: RunFolder, stop: StopRequest) -> None:
        self._sizer, self._platform, self._options = sizer, sizer.platform, options
        self._program, self._folder, self._stop = program, folder, stop
        self._roster = Roster(self._platform.nodes, folder.record)
        self._logs = folder.path / "logs"
        self._restarts, self._size = 0, Size(0)
        self._seconds: dict[str, float] = {}

    def run(self) -> int:
        """Gives the step that was reached. Raises `Stopped` if that is not the last."""
        self._logs.mkdir(exist_ok=True)
        try:
            self._check()
            while True:
                ending = self._attempt()
                self._folder.end_attempt()
                if isinstance(ending, Done) and ending.step is not None and ending.step >= self._options.steps:
                    return ending.step
                if isinstance(ending, Fault):
                    self._recover(ending)
                else:
                    self._make_way(ending)
        except Stop as stop:
            step = max(checkpoint_steps(self._folder.path), default=0)
            self._folder.record({"event": "stopped", "step": step, "cause": stop.cause})
            if stop.wants_requeue and self._platform.requeue():
                self._folder.record({"event": "requeued"})
            raise Stopped(stop.signal) from None

    def _attempt(self) -> Done | Fault:
        size = self._next_size()
        nodes, number = self._roster.choose(size.nodes), self._folder.begin_attempt()
        cluster, log = self._platform.cluster_of(size.nodes), self._logs / f"attempt-{number}.log"
        orders = {
            "program": self._program,
            "options": {option.name: getattr(self._options, option.name) for option in fields(Options)},
            "cluster": cluster.to_json(),
            "emulate": cluster.emulate,
            "is_pinned": size.is_pinned,
            "run": str(self._folder.path),
            "attempt": number,
            "skips": self._folder.skips.ranges,
        }
        with Crew(self._platform, [nodes], self._platform.tasks, self._options, log) as crew:
            return Attempt(crew, self._record, lambda: self._reason_to_stop() or self._draining(), log).run(
                nodes, orders
            )

    def _next_size(self) -> Size:
        offered = min(len(self._roster.healthy), self._platform.wanted)
        try:
            if not offered:
                node, cause = next(iter(self._roster.left_out.items()))
                raise PlanError(f"No node is fit to train on. {node} is left out: {cause}")
            size = self._sizer.size(offered)
        except PlanError as refusal:
            if self._platform.news().lost:
                raise Stop("too few of its nodes are left", wants_requeue=True) from None
            if not self._folder.attempt:
                raise JaxMoaiError(str(refusal)) from None
            raise RunFailed(f"The run cannot go on with the {offered} nodes that are left. {refusal}") from None
        if self._size.is_pinned and not size.is_pinned:
            self._folder.record({"event": "pins_dropped"})
        if size.nodes < offered and size != self._size:
            self._folder.record({"event": "nodes_idle", "nodes": size.nodes, "offered": offered})
        self._size = size
        return size

    def _recover(self, fault: Fault) -> None:
        self._folder.record({"event": "fault", "cause": fault.cause, "node": fault.node})
        self._platform.news(fresh=True)
        self._raise_if_stopping()
        self._restarts += 1
        if self._restarts > self._options.max_restarts:
            raise RunFailed(
                f"The run gives up after {self._options.max_restarts} restarts with no new checkpoint. The last fault: "
                f"{fault.cause.rstrip('.')}. Mend that, and the same command resumes the run."
            )
        if fault.node:
            self._roster.blame(fault.node)
        # Most faults come alone, so the first restart does not wait.
        pause = min(2.0 ** min(self._restarts - 2, 10), _LONGEST_PAUSE) if self._restarts > 1 else 0.0
        restart = {"restart": self._restarts, "most": self._options.max_restarts, "seconds": pause}
        self._folder.record({"event": "restarting", **restart})
        until = time.monotonic() + pause
        while time.monotonic() < until:
            self._raise_if_stopping()
            time.sleep(0.1)
        self._check()

    def _make_way(self, done: Done) -> None:
        """The workers have stopped early, on purpose. Either the whole job is to end, or some nodes are to be left."""
        self._platform.news(fresh=True)
        self._raise_if_stopping()
        if done.signalled == set(self._roster.working):
            raise Stop("its workers were told to end", wants_requeue=False)
        # Only ending the job gives a node back to the scheduler.
        if (draining := self._draining()) and self._platform.requeue():
            cause = f"the scheduler wants {', '.join(sorted(draining))} back"
            self._folder.record({"event": "requeued"})
            raise Stop(cause, wants_requeue=False)
        for node in sorted(done.signalled | draining):
            self._roster.leave_out(node, "the run was told to leave it.")

    def _check(self) -> None:
        for node in sorted(self._platform.news().lost):
            self._roster.leave_out(node, "the scheduler has taken it away.")
        if nodes := self._roster.healthy:
            began, log = time.monotonic(), self._logs / "check.log"
            verdicts = check_nodes(
                self._platform, nodes, self._options, log, self._raise_if_stopping, self._folder.path
            )
            # Where nodes have written before and now none can, the file system is at fault, and may come back.
            if self._folder.attempt and all(verdict.fault for verdict in verdicts.values()):
                verdicts = {node: replace(verdict, write_failure="") for node, verdict in verdicts.items()}
            passed = sum(not verdict.fault for verdict in verdicts.values())
            self._folder.record({"event": "nodes_checked", "passed": passed, "seconds": time.monotonic() - began})
            self._roster.note_check(verdicts)

    def _record(self, entry: Entry) -> None:
        self._folder.record(entry)
        if entry["event"] in ("step", "checkpoint_saved"):
            self._seconds[entry["event"]] = entry["seconds"]
        if entry["event"] == "checkpoint_saved":
            self._restarts = 0
            self._roster.note_progress()

    def _reason_to_stop(self) -> Stop | None:
        news, number = self._platform.news(), self._stop.signal
        if news.is_preempted:
            return Stop("a job of higher priority needs its nodes", wants_requeue=True)
        if number:
            return Stop(signal.Signals(number).name, number == signal.SIGUSR1, number)
        # A job too short to make one step would be requeued for ever. The save may have to wait for an earlier one.
        if self._seconds and news.seconds_left < _MARGIN_SECONDS + 3 * sum(self._seconds.values()):
            return Stop("its time limit is near", wants_requeue=True)
        return None

    def _raise_if_stopping(self) -> None:
        if stop := self._reason_to_stop():
            raise stop

    def _draining(self) -> frozenset[str]:
        return self._platform.news().draining & set(self._roster.healthy)
