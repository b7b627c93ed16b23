"""Two ways to carry float64 values through code that runs with x64 off.

`Bits` is exact and has no derivative. A `Pair` holds a value as the sum of two floats, which
keeps 48 bits, and so do its tangents and cotangents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._autodiff import replaced
from ._float64 import linear_map
from ._problem import wide


class Bits(NamedTuple):
    upper: Array
    lower: Array


def _cut(array: Array) -> Bits:
    bits = lax.bitcast_convert_type(array, jnp.uint64)
    return Bits((bits >> 32).astype(jnp.uint32), bits.astype(jnp.uint32))


def _paste(bits: Bits) -> Array:
    whole = bits.upper.astype(jnp.uint64) << 32 | bits.lower.astype(jnp.uint64)
    return lax.bitcast_convert_type(whole, jnp.float64)


# XLA:TPU has no 64-bit bitcast. Its float64 is a sum of two float32, so those two are exact.


def _cut_on_tpu(array: Array) -> Bits:
    return Bits(*(lax.bitcast_convert_type(half, jnp.uint32) for half in _split(array)))


def _paste_on_tpu(bits: Bits) -> Array:
    return _join(Pair(*(lax.bitcast_convert_type(half, jnp.float32) for half in bits)))


def _convert(tree: Any, wanted: Callable[[Any], bool], usual: Callable, on_tpu: Callable) -> Any:
    leaves, structure = jax.tree.flatten(tree, lambda leaf: isinstance(leaf, Bits))
    places = [i for i, leaf in enumerate(leaves) if wanted(leaf)]
    if not places:
        return tree
    converted = lax.platform_dependent(
        [leaves[i] for i in places],
        default=lambda some: list(map(usual, some)),
        tpu=lambda some: list(map(on_tpu, some)),
    )
    return jax.tree.unflatten(structure, replaced(leaves, places, converted))


def to_bits(tree: Any) -> Any:
    return _convert(tree, lambda leaf: leaf.dtype == jnp.float64, _cut, _cut_on_tpu)


def from_bits(tree: Any) -> Any:
    return _convert(tree, lambda leaf: isinstance(leaf, Bits), _paste, _paste_on_tpu)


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
