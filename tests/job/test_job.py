"""What a job does besides a plain step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from one_device import (
    DESCENT,
    assert_same_steps,
    checked_job,
    random_params,
    steps_on_mesh,
    steps_on_one_device,
)
from zoo import MLP, floats, fused_qkv, layered, mlp, preset, scanned, shaped

import jaxmoai
from jaxmoai.verify import verify

KEY = jax.random.key(0)
PIPELINE = {"stages": 2, "tensor": 2, "microbatches": 4}


def only_even_layers(params):
    return {"layers": [dict.fromkeys(MLP, i % 2 == 0) for i in range(len(params["layers"]))], "out": False}


OPTIMIZERS = {
    "adamw": optax.adamw(optax.linear_schedule(0.1, 0.01, 3), eps=1e-3, weight_decay=0.5, mask=only_even_layers),
    "lamb": optax.lamb(0.1, eps=1e-3),
    "lars": optax.lars(10.0),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "muon": optax.contrib.muon(0.1),
    "accumulating": optax.apply_if_finite(optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(), 1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_sees_the_models_own_leaves(name):
    """The weights are stacked by layer, and padded, since 8 divides neither 6 nor 10."""
    model, batch = layered(mlp, {"up": (6, 10), "down": (10, 6)}, layers=3, width=6)
    checked_job(model, batch, OPTIMIZERS[name], steps=2, stages=2, fsdp=2, tensor=1, context=1)


@pytest.mark.parametrize("make", [fused_qkv, scanned])
def test_init_draws_what_one_device_draws(make):
    model, batch = make()
    job = jaxmoai.parallelize(model, DESCENT, batch, "cpu-8", **PIPELINE)
    jax.tree.map(
        lambda got, want: np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-7),
        job.params(job.init(KEY)),
        jax.jit(model.init)(KEY),
    )


def test_bfloat16_gradients_add_up_in_float32():
    """Added in bfloat16, 128 equal terms would stop growing long before their sum."""

    def loss(params, batch, key):
        x = batch.astype(jnp.bfloat16)
        for w in params:
            x = x @ w.astype(jnp.bfloat16)
        return x.astype(jnp.float32).mean()

    model, batch = shaped([(8, 8)] * 4, loss), np.tile(floats(1, 8), (512, 1))
    params = random_params(model)
    job = jaxmoai.parallelize(model, DESCENT, batch, "cpu-8", stages=2, tensor=1, context=1, microbatches=128)
    want = steps_on_one_device(model, params, batch)
    assert_same_steps(params, steps_on_mesh(job, params, batch), want, float(jnp.finfo(jnp.bfloat16).eps))


@pytest.mark.slow
def test_a_bfloat16_preset_verifies():
    model, batch = preset("llama-tiny", dtype="bfloat16", layers=2)
    report = verify(jaxmoai.parallelize(model, optax.adamw(1e-3), batch, "cpu-8", **PIPELINE), batch, KEY)
    assert report.passed, str(report)


@pytest.mark.parametrize("examples", [16, 32, 3])
def test_evaluation_takes_batches_of_any_size(examples):
    inner, batch = layered(mlp, MLP)
    model = jaxmoai.Model(inner.init, inner.loss, lambda params, batch: 2 * inner.loss(params, batch, KEY))
    params, other = random_params(model), {"x": floats(examples, 8, 8), "y": floats(examples, 8, 5)}
    job = jaxmoai.parallelize(model, DESCENT, batch, "cpu-8", **PIPELINE)
    got = job.evaluate(job.init(KEY, params), other)["loss"]
    np.testing.assert_allclose(got, 2 * model.loss(params, other, KEY), rtol=1e-5)


def test_a_checkpoint_passes_between_plans_with_and_without_stages(tmp_path):
    model, batch = layered(mlp, MLP, layers=5)
    params = random_params(model)
    jobs = [jaxmoai.parallelize(model, DESCENT, batch, "cpu-8", **p) for p in (PIPELINE, {"fsdp": 8})]
    state, history = jobs[0].init(KEY, params), []
    for number in range(3):
        job = jobs[number % 2]
        state, metrics = job.step(state, batch, jax.random.key(number))
        history.append(metrics)
        job.save(state, tmp_path / str(number))
        state = jobs[1 - number % 2].restore(tmp_path / str(number))
    got = jobs[1].params(state), history
    assert_same_steps(params, got, steps_on_one_device(model, params, batch, steps=3))


def test_pinned_specs_hold_whatever_they_cost():
    specs = {"layers/1/up": P("tensor", "fsdp"), "layers/*/down": P(None, ("tensor", "fsdp")), "out": P()}
    plan = checked_job(*layered(mlp, MLP), fsdp=2, tensor=2, specs=specs).plan
    assert plan.specs["layers"][1]["up"] == P("tensor", "fsdp")
    assert [layer["down"] for layer in plan.specs["layers"]] == [P(None, ("tensor", "fsdp"))] * 4
    assert not any(plan.specs["out"])


def test_copies_of_parameters_outlive_the_state_that_was_donated():
    model, batch = layered(mlp, MLP)
    job, params = jaxmoai.parallelize(model, DESCENT, batch, "cpu-8"), random_params(model)
    state = job.init(KEY, params)
    some = job.params(state, "layers/2/*")
    job.step(state, jax.device_put(batch, job.batch_sharding), KEY)
    assert some["out"] is None
    np.testing.assert_array_equal(some["layers"][2]["up"], params["layers"][2]["up"])
    with pytest.raises(jaxmoai.JaxMoaiError, match="donated"):
        job.step(state, batch, KEY)
    state = job.init(KEY, params)
    with pytest.raises(jaxmoai.JaxMoaiError, match=r"shape \(8, 8, 8\) at 'x'"):
        job.step(state, jax.tree.map(lambda x: x[:8], batch), KEY)
    with pytest.raises(jaxmoai.JaxMoaiError, match="names no parameter"):
        job.params(state, "layer")


PLATEAU = optax.chain(DESCENT, optax.contrib.reduce_on_plateau())


@pytest.mark.parametrize(
    ("optimizer", "missing"),
    [
        (optax.lbfgs(), "'grad' and 'value_fn'"),
        (optax.partition({"a": DESCENT, "b": optax.lbfgs()}, ["a", "b"]), "'grad' and 'value_fn'"),
        (optax.MultiSteps(PLATEAU, 2), "'value'"),
    ],
)
def test_an_optimizer_that_needs_more_than_a_step_gives_is_refused_at_planning(optimizer, missing):
    model = shaped([(8, 8)] * 2, lambda params, batch, key: (batch @ params[0] @ params[1]).mean())
    with pytest.raises(jaxmoai.JaxMoaiError, match=f"update needs {missing}, in"):
        jaxmoai.parallelize(model, optimizer, floats(8, 8), "cpu-1")


def test_an_optimizer_that_takes_the_loss_gets_it():
    model = shaped([(8, 8)], lambda params, batch, key: (batch @ params[0]).mean())
    job = jaxmoai.parallelize(model, PLATEAU, floats(8, 8), "cpu-1")
    state, metrics = job.step(job.init(KEY), floats(8, 8), KEY)
    [best] = (state[place.array] for path, place in job.storage.places.items() if path.endswith("best_value"))
    assert best == metrics["loss"]
