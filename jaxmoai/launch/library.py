"""`jaxmoai.train`: the command's loop and supervision, for a user's own script."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxmoai.checkpoint.files import local_path
from jaxmoai.cluster import Cluster, local_cluster
from jaxmoai.cluster.files import given_cluster
from jaxmoai.errors import JaxMoaiError
from jaxmoai.launch import program
from jaxmoai.launch.slurm import in_allocation
from jaxmoai.launch.start import Launcher, is_supervised, platform_for
from jaxmoai.model import Tree
from jaxmoai.training.branching import with_origin
from jaxmoai.training.places import checkpoint_path, checkpoint_steps
from jaxmoai.training.progress import ProgressDisplay
from jaxmoai.training.settings import Options, from_names
from jaxmoai.training.task import task_of_functions


def train(
    model: Any,
    optimizer: Any,
    batches: Callable[..., Tree],
    *,
    out: str | os.PathLike[str],
    cluster: Cluster | str | os.PathLike[str] | None = None,
    held_out: Callable[..., Tree] | None = None,
    pins: Mapping[str, Any] | None = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    **options: Any,
) -> Path:
    """Trains to step `steps`, resuming the run in `out` if there is one. Gives its last checkpoint, for `job.restore`.

    With `processes`, or in a Slurm allocation, this process supervises. Each worker then runs the script again up
    to this call, and only this process goes on past it. A signal to stop saves the step and raises `SystemExit`.

    Args:
        batches: `batches(step)` gives that step's whole batch, the same every time. Steps count from 1. If it also
            takes `rows=None`, a process passes the indices of the rows that it needs, and gets only those.
        held_out: The same for the batches of an evaluation, counted from 0.
        pins: Keywords for `parallelize`.
        callback: Gets each event, and each step's metrics as the event "step", in order, in a thread of this process.
        **options: The flags of `jaxmoai train` that do not describe a model, data or an optimizer, such as `steps`,
            `seed`, `checkpoint_every`, `eval_every`, `init_from`, `processes` and `spares`.
    """
    run, chosen = local_path(out), from_names(Options, options)
    if program.rerun:
        if program.rerun.out == str(run) and program.rerun.steps == chosen.steps:
            program.rerun.train(task_of_functions(model, optimizer, batches, held_out, pins or {}))
        # An earlier call of the script, which its supervisor has already carried out.
        return checkpoint_path(run, max(checkpoint_steps(run), default=0))
    if not (callback is None or callable(callback)):
        raise JaxMoaiError(f"The callback is {callback!r:.60}. Pass a function that takes one dict.")
    cluster = given_cluster(cluster)
    chosen, supervision = with_origin(chosen, run), None
    if is_supervised(cluster, chosen):
        script = program.this_script(run, chosen.steps)
        cluster = cluster or _this_machine(chosen.processes or 1)
        supervision = platform_for(cluster, chosen), script
    task = task_of_functions(model, optimizer, batches, held_out, pins or {})
    with ProgressDisplay() as display:
        step = Launcher(task, cluster or local_cluster(), supervision).launch(chosen, run, display, callback)
    return checkpoint_path(run, step)


def _this_machine(processes: int) -> Cluster:
    """Fake devices are made to order, so each process that cannot have a share of them gets its own."""
    cluster = local_cluster()
    is_short = cluster.platform == "cpu" and jax.device_count() % processes and not in_allocation()
    return cluster.with_nodes(processes) if is_short else cluster
