"""cuDNN's attention for a machine that only plans. It can be traced, and refuses to run.

JAX traces the real one only beside an NVIDIA GPU. These two calls have its names and operands, so the planner's
rules and prices for it apply.
"""

from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxmoai.errors import JaxMoaiError
from jaxmoai.graph.ir import FUSED_ATTENTION

# A bias, lengths, offsets and page tables.
_UNUSED_OPERANDS = 7


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise JaxMoaiError(
        "attention = 'cudnn' can be planned here but not compiled or run: JAX is not running on an NVIDIA GPU of "
        "compute capability 8.0 or later. Use attention = 'auto'."
    )


def _kernel(name: str, results: Any) -> Primitive:
    kernel = Primitive(name)
    kernel.multiple_results = True
    kernel.def_abstract_eval(results)
    kernel.def_impl(_refuse)
    mlir.register_lowering(kernel, _refuse)
    batching.fancy_primitive_batchers[kernel] = _refuse
    return kernel


def _mixed_and_row_sums(query: Any, *_: Any, **__: Any) -> list[Any]:
    batch, tokens, heads, _size = query.shape
    return [query, jax.core.ShapedArray((batch, heads, tokens), jnp.float32)]


_FORWARD_NAME, _BACKWARD_NAME = FUSED_ATTENTION
_FORWARD = _kernel(_FORWARD_NAME, _mixed_and_row_sums)
_BACKWARD = _kernel(_BACKWARD_NAME, lambda *operands, **_: operands[:3])


def _call(kernel: Primitive, causal: bool, *operands: jax.Array) -> Any:
    unused, mask_type = [jnp.zeros(0)] * _UNUSED_OPERANDS, "CAUSAL" if causal else "NO_MASK"
    return kernel.bind(*operands[:3], *unused, *operands[3:], layout=0, dropout_rate=0.0, mask_type=mask_type)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def attend(query: jax.Array, key: jax.Array, value: jax.Array, causal: bool) -> jax.Array:
    """All of [batch, tokens, heads, head_size]."""
    return _call(_FORWARD, causal, query, key, value)[0]


def _forward(query: jax.Array, key: jax.Array, value: jax.Array, causal: bool) -> tuple[jax.Array, Any]:
    mixed, row_sums = _call(_FORWARD, causal, query, key, value)
    return mixed, (query, key, value, row_sums, mixed)


attend.defvjp(_forward, lambda causal, kept, cotangent: tuple(_call(_BACKWARD, causal, *kept, cotangent)))
