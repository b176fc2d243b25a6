"""A task's job, on processes that must each have a part in it."""

import math
from contextlib import suppress
from dataclasses import replace

from jaxmoai.cluster import Cluster
from jaxmoai.errors import PlanError
from jaxmoai.job import Job, parallelize
from jaxmoai.training.task import Task


def planned(task: Task, cluster: Cluster) -> Job:
    job = parallelize(task.model, task.optimizer, task.shapes, cluster=cluster, **task.pins)
    task.check(job.program)
    return job


def devices_used(job: Job) -> int:
    return math.prod(job.plan.axes.values())


def planned_for_processes(task: Task, cluster: Cluster, processes: int) -> Job:
    job = planned(task, cluster)
    if devices_used(job) > cluster.device_count - cluster.device_count / processes:
        return job
    if not task.pins:
        with suppress(PlanError):
            # Any pin makes the planner use every device.
            return planned(replace(task, pins={"expert": job.plan.axes["expert"]}), cluster)
    raise PlanError(
        f"The plan uses {devices_used(job):,} of {cluster.device_count:,} devices, which leaves some of the "
        f"{processes:,} processes with none. Use a larger batch, or fewer processes with --nodes to match."
    )
