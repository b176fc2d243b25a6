import math

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from models_support import random_weights

from jaxmoai import JaxMoaiError
from jaxmoai.models import attention, preset

KEY = jax.random.key(0)


def tokens(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.int32)


@pytest.mark.parametrize(("causal", "key_heads"), [(True, 2), (False, 4)])
def test_both_xla_methods_match_jax_attention(causal, key_heads):
    query, key, value = (
        np.random.default_rng(seed).normal(size=(2, 13, heads, 8)).astype("float32")
        for seed, heads in enumerate([4, key_heads, key_heads])
    )
    segments = np.array([[0] * 5 + [1] * 8, [0] * 13])
    key_mask = np.array([[1] * 13, [1] * 9 + [0] * 4])
    mask = (segments[:, :, None] == segments[:, None]) & (key_mask[:, None] == 1)
    expected = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None], is_causal=causal, scale=0.3)
    for choice in ("xla", "chunked"):
        config = preset("gpt-tiny", attention=choice).config
        method = attention.prepare(config, attention.Visibility(causal, key_mask, segments), 13, 13)
        mixed = jax.jit(type(method).attend)(method, query, key, value, 0.3)
        np.testing.assert_allclose(mixed, expected, atol=1e-6)


def test_chunks_give_the_same_gradients_through_position_bias_and_cross_attention():
    batch = {"input_ids": tokens(2, 22), "labels": tokens(2, 7), "attention_mask": np.arange(22) < [[22], [15]]}
    whole, chunked = (preset("t5-tiny", layers=1, attention=choice) for choice in ("xla", "chunked"))
    params = random_weights(whole)
    expected, found = (jax.jit(jax.value_and_grad(model.eval_loss))(params, batch) for model in (whole, chunked))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), found, expected)


@pytest.mark.parametrize("choice", ["xla", "chunked"])
@pytest.mark.parametrize("name", ["gpt-tiny", "llama-tiny"])
def test_packed_documents_score_as_they_would_apart(name, choice):
    model = preset(name, layers=1, attention=choice)
    params, row, loss = random_weights(model), tokens(1, 16), jax.jit(model.eval_loss)
    packed = loss(params, {"input_ids": row, "labels": row, "segment_ids": np.array([[7] * 5 + [3] * 11])})
    apart = np.stack([row[0, :11], row[0, 5:]])
    labels = np.where(np.arange(11) < [[5], [11]], apart, -100)
    assert packed == pytest.approx(float(loss(params, {"input_ids": apart, "labels": labels})), rel=1e-6)


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


@pytest.mark.parametrize("name", ["gpt-tiny", "llama-tiny", "t5-tiny"])
def test_long_sequences_make_no_full_score_matrix_forward_or_backward(name):
    length = 2**17
    model = preset(name, length=length)
    batch = model.batch(1)
    batch["attention_mask" if name == "t5-tiny" else "segment_ids"] = batch["input_ids"]
    program = jax.make_jaxpr(jax.grad(model.eval_loss))(jax.eval_shape(model.init, KEY), batch)
    largest = max(math.prod(var.aval.shape) for eqn in equations(program.jaxpr) for var in eqn.outvars)
    assert largest <= length**2 / 8


@pytest.mark.parametrize(("settings", "message"), [({}, "dtype is float32"), ({"dtype": "bfloat16"}, "NVIDIA GPU")])
@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda loss: loss])
def test_cudnn_is_refused_with_the_reason_where_it_cannot_run(monkeypatch, settings, message, transform):
    monkeypatch.setattr(attention, "has_cudnn", lambda: False)
    model = preset("gpt-tiny", attention="cudnn", layers=1, **settings)
    params = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(preset("gpt-tiny", layers=1).init, KEY)
    )
    batch = {name: np.zeros(leaf.shape, leaf.dtype) for name, leaf in model.batch(2).items()}
    with pytest.raises(JaxMoaiError, match=message):
        transform(lambda params: jax.tree.leaves(model.eval_loss(params, batch))[0])(params)


def test_cudnn_is_chosen_where_it_runs_unless_it_would_need_a_full_mask(monkeypatch):
    monkeypatch.setattr(attention, "has_cudnn", lambda: True)
    config, xla = (preset("llama-tiny", dtype="bfloat16", attention=choice).config for choice in ("auto", "xla"))
    causal = attention.Visibility(causal=True)
    assert attention.prepare(config, causal, 4096, 4096) == attention.Fused(causal=True)
    assert isinstance(attention.prepare(xla, causal, 4096, 4096), attention.Chunked)
    packed = causal.replace(segments=np.zeros((1, 4096), int))
    assert isinstance(attention.prepare(config, packed, 4096, 4096), attention.Chunked)
