"""Check that a saved plan was made for this model and batch, and has its devices."""

from jaxmoai.cluster import Cluster
from jaxmoai.errors import PlanError
from jaxmoai.graph.flat import Leaves
from jaxmoai.planner.plan import Plan


def check_saved(plan: Plan, cluster: Cluster, params: Leaves, batch: Leaves) -> None:
    saved = (
        ("parameter", {each.path: each.shape for each in plan.parameters}, params),
        ("batch array", plan.batch, batch),
    )
    for kind, shapes, leaves in saved:
        found = {path: leaf.shape for path, leaf in zip(leaves.paths, leaves.shapes, strict=True)}
        for path in sorted({*shapes, *found}):
            if shapes.get(path) != found.get(path):
                raise PlanError(
                    f"The saved plan was made for other shapes: the {kind} {path!r} is {shapes.get(path, 'absent')} in "
                    f"it and {found.get(path, 'absent')} here. Leave it out to plan again."
                )
    if plan.layout.devices > cluster.device_count:
        raise PlanError(
            f"The saved plan needs {plan.layout.devices:,} devices, but {cluster.name} has {cluster.device_count:,}. "
            "Leave it out to plan again, or use more nodes."
        )
