"""Carry float64 values, with their derivatives, through code that runs with x64 off.

A `DoubleFloat` holds a value as the sum of two floats. In float32 that keeps 48 bits, and so do
its tangents and cotangents.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from .float64 import linear_map, to_float64
from .records import PyTree, Tree


class DoubleFloat(NamedTuple):
    high: Array  # the value, rounded
    low: Array | None  # the remainder. It counts only if it has the dtype of `high`.


def is_double_float(node: object) -> bool:
    return isinstance(node, DoubleFloat)


def split(value: Array, dtype: DTypeLike) -> DoubleFloat:
    """`high` is the value in `dtype`, fit to be shown."""
    return DoubleFloat(value, None) if dtype == jnp.float64 else _split(value)


def split_durably(value: Array, dtype: DTypeLike) -> DoubleFloat:
    """Two parts in float64 too, so that the value survives if JAX later rounds both to float32."""
    if dtype == jnp.float32:
        return _split(value)
    _, low = _parts(lax.stop_gradient(value), exponent_bits=11)
    return DoubleFloat(value - low, low)


def join(pair: DoubleFloat) -> Array:
    high, low = pair
    if low is None or low.dtype != high.dtype:
        return to_float64(high)
    return high + low if high.dtype == jnp.float64 else _join(pair)


def join_all(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda a: join(a) if is_double_float(a) else a, tree, is_leaf=is_double_float
    )


def ready_for_float32(tree: Tree) -> Tree:
    """Give NumPy's float64 values a remainder, for when JAX, with x64 off, rounds their `high`."""

    def with_low(node: PyTree) -> PyTree:
        if not (is_double_float(node) and node.low is None and isinstance(node.high, np.ndarray)):
            return node
        with np.errstate(all="ignore"):
            low = np.nan_to_num(node.high - node.high.astype(np.float32))
        return node._replace(low=low.astype(np.float32))

    return tree if jax.enable_x64.value else jax.tree.map(with_low, tree, is_leaf=is_double_float)


def _parts(value: Array, exponent_bits: int) -> tuple[Array, Array]:
    # XLA may remove a conversion to float32 and back, but not this.
    high = lax.reduce_precision(value, exponent_bits, mantissa_bits=23)
    return high, jnp.where(jnp.isfinite(high), value - high, 0)


@jax.custom_jvp
def _split(value: Array) -> DoubleFloat:
    high, low = _parts(value, exponent_bits=8)
    return DoubleFloat(high.astype(jnp.float32), low.astype(jnp.float32))


@jax.custom_jvp
def _join(pair: DoubleFloat) -> Array:
    high, low = jax.tree.map(to_float64, pair)
    return high + low


def _transposes_to(forward: jax.custom_jvp, backward: Callable) -> None:
    def rule(primals: tuple, tangents: tuple) -> tuple:
        tangent = linear_map(lambda _, t: forward(t), lambda _, c: backward(c), (), *tangents)
        return forward(*primals), tangent

    forward.defjvp(rule)


# Each is the other's transpose, so a cotangent crosses as a double-float too.
_transposes_to(_split, _join)
_transposes_to(_join, _split)
