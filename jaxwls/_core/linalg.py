"""Products and sums over short axes, written so that XLA fuses them with their neighbours."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from .._jax import backends
from .._jax.float64 import to_float64

# Up to this many terms, a spelt-out sum beats a library call or a reduction, each of which ends a
# fusion. Beyond it, the longer program costs more to compile than it saves.
SHORT = 10


def matmul(A: Array, B: Array) -> Array:
    """A @ B in float64."""
    A, B = to_float64(A), to_float64(B)
    (rows, inner), columns = A.shape[-2:], B.shape[-1]
    is_thin = columns == 1 or max(rows, inner) <= SHORT // 2
    if 0 < inner <= SHORT and is_thin:
        terms = (A[..., i, None] * B[..., i, None, :] for i in range(inner))
        return functools.reduce(jnp.add, terms)
    if columns == 1 and backends.target.value == "cuda":  # there, a sum fuses with reading A
        return (A * B.mT).sum(-1, keepdims=True)
    return A @ B


def short_sum(values: Array, axis: int = -1) -> Array:
    if 0 < values.shape[axis] <= SHORT:
        return functools.reduce(jnp.add, jnp.unstack(values, axis=axis))
    return values.sum(axis)


def column_lengths(A: Array) -> Array:
    """Without overflow or underflow, and in one reduction, which is quicker to compile."""

    def hypotenuse(a: Array, b: Array) -> Array:
        larger, smaller = lax.max(a, b), lax.min(a, b)
        share = lax.select(larger > 0, smaller / larger, jnp.zeros_like(a))
        return larger * lax.sqrt(1 + share * share)

    return lax.reduce(abs(A), 0.0, hypotenuse, (A.ndim - 2,))
