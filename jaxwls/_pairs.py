"""Two ways to carry float64 values through code that runs with x64 off.

`Bits` is exact and has no derivative. A `Pair` holds a value as the sum of two floats, which
keeps 48 bits, and so do its tangents and cotangents.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._float64 import linear_map
from ._problem import wide


class Bits(NamedTuple):
    upper: Array
    lower: Array


def to_bits(tree: Any) -> Any:
    def pack(array: Array) -> Array | Bits:
        if array.dtype != jnp.float64:
            return array
        bits = lax.bitcast_convert_type(array, jnp.uint64)
        return Bits((bits >> 32).astype(jnp.uint32), bits.astype(jnp.uint32))

    return jax.tree.map(pack, tree)


def from_bits(tree: Any) -> Any:
    def unpack(leaf: Any) -> Array:
        if not isinstance(leaf, Bits):
            return leaf
        bits = leaf.upper.astype(jnp.uint64) << 32 | leaf.lower.astype(jnp.uint64)
        return lax.bitcast_convert_type(bits, jnp.float64)

    return jax.tree.map(unpack, tree, is_leaf=lambda leaf: isinstance(leaf, Bits))


class Pair(NamedTuple):
    high: Any  # the value, rounded
    low: Any  # the remainder; None or unused if `high` is float64


def split(value: Array, dtype: Any) -> Pair:
    return Pair(value, None) if dtype == jnp.float64 else _split(value)


def join(pair: Pair) -> Array:
    return wide(pair.high) if pair.low is None or pair.high.dtype == jnp.float64 else _join(pair)


def ready_for_float32(tree: Any) -> Any:
    """Give NumPy's float64 pairs a remainder, for when JAX, with x64 off, rounds their `high`."""

    def with_low(leaf: Any) -> Any:
        if isinstance(leaf, Pair) and leaf.low is None and isinstance(leaf.high, np.ndarray):
            with np.errstate(all="ignore"):
                low = np.nan_to_num(leaf.high - leaf.high.astype(np.float32))
            return Pair(leaf.high, low.astype(np.float32))
        return leaf

    if jax.enable_x64.value:
        return tree
    return jax.tree.map(with_low, tree, is_leaf=lambda leaf: isinstance(leaf, Pair))


# Each is the other's transpose, so a cotangent crosses as a pair too.


@jax.custom_jvp
def _split(value: Array) -> Pair:
    # XLA may remove a conversion to float32 and back, but not this.
    high = lax.reduce_precision(value, exponent_bits=8, mantissa_bits=23)
    low = jnp.where(jnp.isfinite(high), value - high, 0)
    return Pair(high.astype(jnp.float32), low.astype(jnp.float32))


@jax.custom_jvp
def _join(pair: Pair) -> Array:
    return wide(pair.high) + wide(pair.low)


def _transposes_to(forward: Any, backward: Any) -> None:
    def rule(primals: tuple, tangents: tuple) -> tuple:
        slope = linear_map(lambda _, t: forward(t), lambda _, c: backward(c), (), *tangents)
        return forward(*primals), slope

    forward.defjvp(rule)


_transposes_to(_split, _join)
_transposes_to(_join, _split)
