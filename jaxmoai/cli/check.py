"""`jaxmoai check`."""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from jaxmoai.checkpoint.files import local_path
from jaxmoai.cli.flags import CLUSTER, add_settings, read_settings
from jaxmoai.errors import JaxMoaiError
from jaxmoai.launch.checking import Verdict, check_nodes
from jaxmoai.launch.slurm import in_allocation
from jaxmoai.launch.start import platform_for
from jaxmoai.training.assembly import cluster_of
from jaxmoai.units import format_seconds

# Each fake node is a process of its own, up to this many.
_MOST_FAKE_NODES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, [*CLUSTER, "emulate", "processes", "node_check", "step_timeout"])
    text = "also test that each node can write to this run folder"
    parser.add_argument("--out", metavar="DIR", default=argparse.SUPPRESS, help=text)


def run(arguments: argparse.Namespace) -> int:
    settings = replace(read_settings(arguments), spares=0)
    cluster, folder = cluster_of(settings), _nearest_folder(settings.out) if settings.out else None
    if not (in_allocation() or settings.processes):
        nodes = min(cluster.nodes, _MOST_FAKE_NODES) if cluster.emulate or cluster.platform == "cpu" else 1
        cluster, settings = cluster.with_nodes(nodes), replace(settings, processes=nodes)
    with platform_for(cluster, settings) as platform, tempfile.TemporaryDirectory() as logs:
        verdicts = check_nodes(platform, platform.nodes, settings, Path(logs) / "check.log", folder=folder)
    width = max(map(len, verdicts))
    for node, verdict in verdicts.items():
        print(f"{node:{width}}  {_describe(verdict)}")
    failed = sum(bool(verdict.fault) for verdict in verdicts.values())
    print(f"{len(verdicts) - failed} of {len(verdicts)} nodes passed.")
    return 1 if failed else 0


def _nearest_folder(out: str) -> Path:
    """The run's, or the one that it will be made in."""
    run = local_path(out)
    nearest = next(path for path in (run, *run.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise JaxMoaiError(f"{nearest} is a file, so it cannot hold a run. Choose another --out.")
    return nearest


def _describe(verdict: Verdict) -> str:
    if verdict.fault:
        return f"FAILED  {verdict.fault}"
    if verdict.slowness:
        return f"slow    {verdict.slowness}"
    return f"ok      a matrix product takes {format_seconds(verdict.seconds)}"
