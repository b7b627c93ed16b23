"""Run plain JAX code over the rows a tile at a time, so that its working memory is bounded."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .._jax import backends, tiles
from .._jax.records import PyTree, Tree
from .._jax.tiles import Index
from .layouts import dense
from .rows import Rows

# A tile's largest float64 array has at most 1/8 of the input's bytes, as a few such are alive at
# once. Below 4 MB, a smaller tile would save nothing that matters, and would cost more launches.
INPUT_BYTES_PER_ELEMENT, LEAST_ELEMENTS = 64, 1 << 19
# A tile of whole problems may overshoot the budget by rounding. That must not cut its rows too.
OVERSHOOT = 1.5


def budget(rows: Rows) -> float:
    """How many float64 values an array of one tile may hold."""
    if backends.partitioned.value:  # slicing an array that is spread over devices would gather it
        return math.inf
    data = (a for a in (rows.X, rows.y, rows.w) if a is not None)
    size = sum(math.prod(a.shape) * a.dtype.itemsize for a in data)
    return max(LEAST_ELEMENTS, size / INPUT_BYTES_PER_ELEMENT)


def take_rows(rows: Rows, start: Index, size: int) -> Rows:
    return rows.map_rows(lambda a: tiles.take(a, start, size, rows.row_axis))


def outer_batch(rows: Rows, *states: PyTree) -> tuple[int, ...]:
    """The batch without the axis of groups, which share their rows."""
    batch = rows.batch_with(*jax.tree.leaves(states))
    return batch if rows.groups is None else batch[:-1]


def elements(rows: Rows, states: PyTree, width: int) -> int:
    """Of a pass that has `width` values for each row; in a group, P times as many."""
    per_row = width if rows.groups is None else width * rows.P
    return math.prod(outer_batch(rows, states)) * rows.n * per_row


def assemble_rows(fun: Callable[..., Tree], rows: Rows, *states: PyTree) -> Tree:
    """`fun(rows, *states)`, if that has a result for each row on its own."""
    width = rows.P + rows.k if rows.groups is None else 1 + rows.k
    size = tiles.tile_length(rows.n, elements(rows, states, width), budget(rows))
    if size == rows.n:
        return fun(rows, *states)
    rows = rows.dense()  # once, outside the loop

    def tile_at(start: Index) -> Tree:
        return fun(take_rows(rows, start, size), *states)

    return tiles.assemble(tile_at, rows.n, size, rows.row_axis)


def sum_rows(fun: Callable[..., Tree], rows: Rows, *states: PyTree) -> Tree:
    """`fun(rows, *states)`, if that is a sum to which a row without weight adds nothing.

    Whole problems make the better tiles, as each of their results is then written only once.
    """
    allowed, width = budget(rows), rows.P + rows.k

    def by_rows(rows: Rows, *states: PyTree) -> Tree:
        size = tiles.tile_length(rows.n, elements(rows, states, width), OVERSHOOT * allowed)
        return fun(rows, *states) if size == rows.n else _add_tiles(fun, rows, states, size)

    batch, whole = outer_batch(rows, states), elements(rows, states, width)
    return tiles.map_batch(
        by_rows, rows.dense(), *states, batch=batch, elements=whole, allowed=allowed
    )


def _add_tiles(fun: Callable[..., Tree], rows: Rows, states: tuple, size: int) -> Tree:
    @jax.jit(inline=True)  # traced once, for its shapes and for the loop
    def tile_sum(first_new: Index) -> Tree:
        start = jnp.minimum(first_new, rows.n - size)
        tile = take_rows(rows, start, size)
        if rows.n % size:  # the last tile overlaps its neighbour
            is_new = (start + jnp.arange(size) >= first_new).reshape(*(1,) * rows.row_axis, size)
            w = (
                is_new.astype(jnp.float32)
                if tile.w is None
                else jnp.where(is_new, dense(tile.w), 0)
            )
            tile = tile.replace(w=w)
        return fun(tile, *states)

    def add(start: Array, sums: Tree) -> Tree:
        return jax.tree.map(jnp.add, sums, tile_sum(start))

    return tiles.fold(add, rows.n, size, tiles.zeros_like_result(lambda: tile_sum(0)))
