"""Carry float64 values exactly, but without derivatives, through code that runs with x64 off."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .autodiff import replaced
from .double_float import DoubleFloat, join, split
from .records import PyTree


class Bits(NamedTuple):
    """One array, so that XLA cancels a conversion with its inverse."""

    words: Array  # (..., 2)


def to_bits(tree: PyTree) -> PyTree:
    return _convert(tree, lambda leaf: leaf.dtype == jnp.float64, _cut, _cut_on_tpu)


def from_bits(tree: PyTree) -> PyTree:
    return _convert(tree, lambda leaf: isinstance(leaf, Bits), _paste, _paste_on_tpu)


def _convert(tree: PyTree, wanted: Callable, usual: Callable, on_tpu: Callable) -> PyTree:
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


def _cut(array: Array) -> Bits:
    return Bits(lax.bitcast_convert_type(array, jnp.uint32))


def _paste(bits: Bits) -> Array:
    return lax.bitcast_convert_type(bits.words, jnp.float64)


# XLA:TPU has no 64-bit bitcast. Its float64 is a sum of two float32, so those two are exact.


def _cut_on_tpu(array: Array) -> Bits:
    halves = jax.tree.leaves(split(array, jnp.float32))
    return Bits(lax.bitcast_convert_type(jnp.stack(halves, -1), jnp.uint32))


def _paste_on_tpu(bits: Bits) -> Array:
    halves = lax.bitcast_convert_type(bits.words, jnp.float32)
    return join(DoubleFloat(halves[..., 0], halves[..., 1]))
