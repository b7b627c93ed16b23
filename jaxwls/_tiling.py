"""Bound the working memory of plain JAX code, by running it on one tile of its data at a time.

The loops have a fixed number of turns, so XLA runs them on a GPU without waiting for the host.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import _backend
from ._problem import Problem

# A tile's largest float64 array has at most 1/8 of the input's bytes, as a few such are alive at
# once. Below 4 MB, a smaller tile would save nothing that matters, and would cost more launches.
INPUT_BYTES_PER_ELEMENT, LEAST_ELEMENTS = 64, 1 << 19


def budget(problem: Problem) -> float:
    """How many float64 values an array of one tile may hold."""
    if _backend.partitioned.value:  # slicing an array that is spread over devices would gather it
        return math.inf
    data = jax.tree.leaves((problem.X, problem.y, problem.w))
    return max(
        LEAST_ELEMENTS, sum(a.size * a.dtype.itemsize for a in data) / INPUT_BYTES_PER_ELEMENT
    )


def tile_length(length: int, elements: float, allowed: float) -> int:
    """The length of equal tiles along an axis, for work that takes `elements` when it is whole."""
    tiles = min(max(math.ceil(elements / allowed), 1), max(length, 1))
    return -(-length // tiles)


def take(arrays: Any, start: Array | int, size: int, axis: int) -> Any:
    """A tile of each array. One that is shared along the axis stays as it is."""
    return jax.tree.map(
        lambda a: a if a.shape[axis] == 1 else lax.dynamic_slice_in_dim(a, start, size, axis),
        arrays,
    )


def put(whole: Any, tile: Any, start: Array | int, axis: int) -> Any:
    return jax.tree.map(
        lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, axis), whole, tile
    )


def fold(step: Callable[[Array, Any], Any], length: int, size: int, state: Any) -> Any:
    """`step(start, state)` for the start of each tile in turn."""
    turns = -(-length // size)
    return lax.fori_loop(0, turns, lambda turn, state: step(turn * size, state), state)


def assemble(tile_at: Callable[[Any], Any], length: int, size: int, axis: int) -> Any:
    """Join the results of `tile_at(start)` along an axis. The last tile overlaps its neighbour."""
    if size == length:
        return tile_at(0)
    tile_at = jax.jit(tile_at, inline=True)  # traced once for the shapes and the loop

    def empty(tile: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((*tile.shape[:axis], length, *tile.shape[axis + 1 :]), tile.dtype)

    def add(start: Array, whole: Any) -> Any:
        start = jnp.minimum(start, length - size)
        return put(whole, tile_at(start), start, axis)

    return fold(add, length, size, jax.tree.map(empty, jax.eval_shape(tile_at, 0)))


def revise(
    tile_at: Callable[[Array], Any], whole: Any, doubtful: Array, size: int, axis: int
) -> Any:
    """Replace the tiles of `whole` that hold the `doubtful` places along an axis."""
    length = len(doubtful)

    def replace(state: tuple[Array, Any]) -> tuple[Array, Any]:
        doubtful, whole = state
        start = jnp.minimum(doubtful.argmax(), length - size)
        return doubtful & (jnp.arange(length) >= start + size), put(
            whole, tile_at(start), start, axis
        )

    return lax.while_loop(lambda state: state[0].any(), replace, (doubtful, whole))[1]


def map_problems(
    fun: Callable[..., Any], *args: Any, batch: tuple[int, ...], elements: float, allowed: float
) -> Any:
    """`fun(*args)`, in tiles along the longest of the `batch` axes that lead every array."""
    length = max(batch, default=1)
    size = tile_length(length, elements, allowed)
    if size == length:
        return fun(*args)
    axis = batch.index(length)

    def tile_at(start: Array) -> Any:
        def spread(a: Array) -> Array:
            return jnp.broadcast_to(a, (*a.shape[:axis], size, *a.shape[axis + 1 :]))

        return jax.tree.map(spread, fun(*take(args, start, size, axis)))

    return assemble(tile_at, length, size, axis)


def sum_rows(
    fun: Callable[..., Any], problem: Problem, *states: Any, elements: float, allowed: float
) -> Any:
    """`fun(problem, *states)` in tiles of rows, if it is a sum to which padding adds nothing."""
    n, axis = problem.n, problem.X.ndim - 2
    size = tile_length(n, elements, allowed)
    if size == n:
        return fun(problem, *states)

    def tile_sum(first_new: Array) -> Any:
        start = jnp.minimum(first_new, n - size)
        X, y, w, groups = take((problem.X, problem.y, problem.w, problem.groups), start, size, axis)
        if n % size:  # the last tile overlaps its neighbour
            is_new = (start + jnp.arange(size) >= first_new).reshape(*(1,) * axis, size)
            w = is_new.astype(jnp.float32) if w is None else jnp.where(is_new, w, 0)
        return fun(problem.replace(X=X, y=y, w=w, groups=groups), *states)

    tile_sum = jax.jit(tile_sum, inline=True)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(tile_sum, 0))
    return fold(lambda start, sums: jax.tree.map(jnp.add, sums, tile_sum(start)), n, size, zeros)


def summed_in_tiles(fun: Callable[..., Any], problem: Problem, *states: Any, per_row: int) -> Any:
    """A sum over rows that takes `per_row` float64 values for each row of each problem.

    Whole problems make the better tiles, as each of their results is then written only once.
    """
    allowed, rank = budget(problem), problem.X.ndim - 2 - (problem.groups is not None)

    def batch_of(*arrays: Any) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(a.shape[:rank] for a in jax.tree.leaves(arrays)))

    def by_rows(*args: Any) -> Any:
        elements = math.prod(batch_of(*args)) * problem.n * per_row
        return sum_rows(fun, *args, elements=elements, allowed=1.5 * allowed)

    args = problem.from_sources(), *states
    batch = batch_of(*args)
    elements = math.prod(batch) * problem.n * per_row
    return map_problems(by_rows, *args, batch=batch, elements=elements, allowed=allowed)


def map_rows(fun: Callable[..., Any], problem: Problem, *states: Any, per_row: int) -> Any:
    """`fun(problem, *states)` in tiles of rows, if it has a result for each row on its own."""
    axis, grouped = problem.X.ndim - 2, problem.groups is not None
    batch = jnp.broadcast_shapes(
        *(a.shape[: axis - grouped] for a in jax.tree.leaves((problem, states)))
    )
    size = tile_length(problem.n, math.prod(batch) * problem.n * per_row, budget(problem))
    if size == problem.n:
        return fun(problem, *states)

    def tile_at(start: Array) -> Any:
        X, y, w, groups = take((problem.X, problem.y, problem.w, problem.groups), start, size, axis)
        return fun(problem.replace(X=X, y=y, w=w, groups=groups), *states)

    return assemble(tile_at, problem.n, size, axis)
