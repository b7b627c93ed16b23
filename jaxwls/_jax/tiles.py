"""Bound the working memory of plain JAX code, by running it on one tile of an axis at a time.

But for `revise`, the loops have a fixed number of turns, so a GPU need not wait for the host.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from .records import PyTree, Tree

Index: TypeAlias = Array | int


def tile_length(length: int, elements: float, allowed: float) -> int:
    """The length of equal tiles along an axis, for work that takes `elements` when it is whole."""
    tiles = min(max(math.ceil(elements / allowed), 1), max(length, 1))
    return -(-length // tiles)


def take(arrays: Tree, start: Index, size: int, axis: int) -> Tree:
    """A tile of each array. One that is shared along the axis stays as it is."""

    def tile(array: Array) -> Array:
        is_shared = array.shape[axis] == 1
        return array if is_shared else lax.dynamic_slice_in_dim(array, start, size, axis)

    return jax.tree.map(tile, arrays)


def put(whole: Tree, tile: Tree, start: Index, axis: int) -> Tree:
    return jax.tree.map(
        lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, axis), whole, tile
    )


def zeros_like_result(fun: Callable[[], Tree]) -> Tree:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(fun))


def fold(step: Callable[[Array, Tree], Tree], length: int, size: int, state: Tree) -> Tree:
    """`step(start, state)` for the start of each tile in turn."""
    turns = -(-length // size)
    return lax.fori_loop(0, turns, lambda turn, state: step(turn * size, state), state)


def assemble(tile_at: Callable[[Index], Tree], length: int, size: int, axis: int) -> Tree:
    """Join the results of `tile_at(start)` along an axis. The last tile overlaps its neighbour."""
    if size == length:
        return tile_at(0)
    traced_once = jax.jit(tile_at, inline=True)  # for its shapes and for the loop

    def empty(tile: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((*tile.shape[:axis], length, *tile.shape[axis + 1 :]), tile.dtype)

    def add(start: Array, whole: Tree) -> Tree:
        start = jnp.minimum(start, length - size)
        return put(whole, traced_once(start), start, axis)

    return fold(add, length, size, jax.tree.map(empty, jax.eval_shape(traced_once, 0)))


def revise(
    tile_at: Callable[[Array], Tree], whole: Tree, doubtful: Array, size: int, axis: int
) -> Tree:
    """Replace the tiles of `whole` that hold the `doubtful` places along an axis."""
    length = len(doubtful)

    def replace(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
        doubtful, whole = state
        start = jnp.minimum(doubtful.argmax(), length - size)
        is_later = jnp.arange(length) >= start + size
        return doubtful & is_later, put(whole, tile_at(start), start, axis)

    return lax.while_loop(lambda state: state[0].any(), replace, (doubtful, whole))[1]


def map_batch(
    fun: Callable[..., Tree], *args: PyTree, batch: tuple[int, ...], elements: float, allowed: float
) -> Tree:
    """`fun(*args)`, in tiles along the longest of the `batch` axes that lead every array."""
    length = max(batch, default=1)
    size = tile_length(length, elements, allowed)
    if size == length:
        return fun(*args)
    axis = batch.index(length)

    def spread(result: Array) -> Array:
        return jnp.broadcast_to(result, (*result.shape[:axis], size, *result.shape[axis + 1 :]))

    def tile_at(start: Index) -> Tree:
        return jax.tree.map(spread, fun(*take(args, start, size, axis)))

    return assemble(tile_at, length, size, axis)
