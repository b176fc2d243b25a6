"""On one accelerator with room to spare, the step is that of plain `jax.jit`, with no loop over the layers."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from one_device import DESCENT, assert_same_steps, checked_job, random_params, steps_on_one_device
from zoo import MIXING, MLP, ZOO, layered, mlp

import jaxmoai
from jaxmoai.cluster import emulated

AS_WRITTEN = "as it is written, so its layers are not rolled"
NODE = jaxmoai.load_cluster("dgx-a100", nodes=1)
ONE = emulated(replace(NODE, node=replace(NODE.node, devices=1)))


def with_memory(nbytes):
    return replace(ONE, device=replace(ONE.device, memory=int(nbytes)))


@pytest.mark.parametrize("name", ["scanned", "custom_derivatives", "nonlinear_loss", "weight_penalty", "moe"])
def test_it_matches_one_device(name):
    job = checked_job(*(ZOO | MIXING)[name](), cluster=ONE)
    assert AS_WRITTEN in job.plan.explain()


def test_a_saved_plan_and_its_evaluation_and_checkpoint_serve_as_any_other(tmp_path):
    model, batch = layered(mlp, MLP)
    params, key = random_params(model), jax.random.key(0)
    jaxmoai.parallelize(model, DESCENT, batch, ONE).plan.save(tmp_path / "plan.json")
    job = jaxmoai.parallelize(model, DESCENT, batch, ONE, plan=tmp_path / "plan.json")
    assert AS_WRITTEN in job.plan.explain()
    state = job.init(key, params)
    np.testing.assert_allclose(job.evaluate(state, batch)["loss"], model.loss(params, batch, key), rtol=1e-5)

    state, first = job.step(state, batch, key)
    job.save(state, tmp_path / "step")
    rolled = jaxmoai.parallelize(model, DESCENT, batch, "cpu-8", stages=2)
    state, second = rolled.step(rolled.restore(tmp_path / "step"), batch, jax.random.key(1))
    got = jax.device_get((rolled.params(state), [first, second]))
    assert_same_steps(params, got, steps_on_one_device(model, params, batch, steps=2))


def test_layers_are_rolled_where_they_must_be_recomputed():
    model, batch = layered(mlp, MLP, layers=16)

    def plan(cluster, **pins):
        return jaxmoai.parallelize(model, optax.sgd(0.1), batch, cluster, **pins).plan

    roomy = plan(ONE)
    assert AS_WRITTEN in roomy.explain()
    assert AS_WRITTEN not in plan(ONE, recompute="layer").explain()
    tight = plan(with_memory(0.8 * roomy.forecast.peak_bytes), microbatches=1)
    assert AS_WRITTEN not in tight.explain()
    assert tight.forecast.peak_bytes < 0.8 * roomy.forecast.peak_bytes
