"""Go back over some problems of a batch, a chunk of problems and a tile of rows at a time.

The time is in proportion to their number, and the memory does not depend on it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import tiling
from .._core.axes import map_arrays
from .._core.problem import Problem
from .._core.rows import Rows
from .._jax import backends
from .._jax.partitioning import Axes
from .._jax.records import Tree
from .._jax.tiles import Index, zeros_like_result
from .._kernels import passes
from .._kernels.sorted_rows import SortedRows, sorted_rows
from . import tsqr

# A chunk costs the same however few of its places are filled, and QR costs 40 to 80 times the
# first pass. So on a CPU a chunk is 1/400 of the batch, which then adds at most a fifth, but has
# enough elements to pay for its dispatch and few enough to stay in the cache.
CPU_SHARE, CPU_LEAST_ELEMENTS, CPU_MOST_ELEMENTS = 400, 1 << 11, 1 << 16
# On an accelerator each turn of the loop launches hundreds of kernels, which take as long as QR on
# about this many elements.
ACCELERATOR_MOST_ELEMENTS = 1 << 22


def _sizes(problem: Problem) -> tuple[int, int]:
    """Problems per chunk and rows per tile."""
    rows, problems = problem.rows, math.prod(problem.batch)
    on_cpu, width = backends.target.value == "cpu", rows.P + rows.k
    # QR keeps twice as many copies of its rows as a sum does.
    most = (
        CPU_MOST_ELEMENTS
        if on_cpu
        else int(min(tiling.budget(rows) / 2, ACCELERATOR_MOST_ELEMENTS))
    )
    n = min(rows.n, 2 * rows.n // rows.num_groups)  # most groups are below twice the mean
    # A tile leaves room for a second problem, but has at least twice the rows that a merge adds.
    tile = max(1, min(n, max(most // 2 // width, 2 * rows.P)))
    elements = max(tile, 4 * rows.P) * width  # the rank decision has two views of 2P rows
    chunk = max(problems // CPU_SHARE, CPU_LEAST_ELEMENTS // elements) if on_cpu else problems
    return max(1, min(chunk, most // elements, problems)), tile


class Tile(NamedTuple):
    rows: Rows  # of a flat stack of problems, without groups
    positions: Array  # of those rows in the order of reading, which may run past the end


class Chunk(NamedTuple):
    problem: Problem  # the whole batch
    places: tuple[Array, ...]  # of the chunk's problems in it
    sorted_rows: SortedRows | None
    tile_length: int

    def pick(self, array: Array, rows: Array | None = None) -> Array:
        """The chunk's entries of an array, which is not broadcast to the batch for this."""
        places = [i * (size > 1) for i, size in zip(self.places, array.shape, strict=False)]
        if not places:
            return array[None] if rows is None else array[rows]
        index = places if rows is None else [*(i[:, None] for i in places), rows]
        return array.at[tuple(index)].get(mode="promise_in_bounds")

    def _stack(self, rows: Array) -> Problem:
        def pick(array: Array, axes: Axes) -> Array:
            return self.pick(array, rows if axes.has_rows else None)

        return map_arrays(
            pick, self.problem.replace(rows=self.problem.rows.dense().replace(groups=None))
        )

    def without_rows(self) -> Problem:
        """The chunk as a flat stack of problems, for all that is not in their rows."""
        return self._stack(jnp.zeros((1, 0), int))

    def fold(self, first: Callable[[Tile], Tree], add: Callable[[Tree, Tile], Tree]) -> Tree:
        """`first(tile)` if one tile has all rows; else `add(so far, tile)` for each, from zeros."""
        n, count = self.problem.rows.n, len(self.places[0]) if self.places else 1
        begin, end = jnp.zeros(count, int), jnp.full(count, n)
        if self.sorted_rows:
            begin, end = self.pick(self.sorted_rows.bounds).T

        def tile(offset: Index) -> Tile:
            at = begin[:, None] + offset + jnp.arange(self.tile_length)
            numbers = jnp.minimum(at, n - 1)
            if self.sorted_rows:
                numbers = self.pick(self.sorted_rows.order, numbers)
            rows = self._stack(numbers).rows
            return Tile(rows.replace(w=jnp.where(at < end[:, None], rows.weights(), 0)), at)

        if self.tile_length >= n:
            return first(tile(0))

        def step(turn: Array, so_far: Tree) -> Tree:
            return add(so_far, tile(turn * self.tile_length))

        turns = -(-(end - begin).max() // self.tile_length)
        return lax.fori_loop(0, turns, step, zeros_like_result(lambda: first(tile(0))))

    def sum(self, of_rows: Callable[[Rows], Tree]) -> Tree:
        def add(sums: Tree, tile: Tile) -> Tree:
            return jax.tree.map(jnp.add, sums, of_rows(tile.rows))

        return self.fold(lambda tile: of_rows(tile.rows), add)

    def r_factor(self) -> tsqr.RFactor:
        def unmerged(tile: Tile) -> tsqr.RFactor:
            if self.problem.condensed is None:
                return tsqr.of_rows(tile.rows, self.problem.intercept)
            origin = self.problem.condensed.origin
            count = origin.root_weights.shape[-1]
            places = jnp.minimum(tile.positions, count - 1)
            own = jax.tree.map(self.pick, origin).replace(
                equilibrated=self.pick(origin.equilibrated, places),
                root_weights=self.pick(origin.root_weights, places),
            )
            return tsqr.of_rows(tile.rows, self.problem.intercept, (tile.positions < count, own))

        return self.fold(
            lambda tile: tsqr.merge(unmerged(tile)),
            lambda so_far, tile: tsqr.merge(so_far, unmerged(tile)),
        )


def redo(
    problem: Problem, wanted: Array, results: Tree, solve: Callable[[Chunk, Tree], Tree]
) -> Tree:
    """Replace the results of the `wanted` problems by `solve(chunk, its results so far)`."""
    batch, (size, tile_length) = wanted.shape, _sizes(problem)
    problem = problem.replace(rows=problem.rows.dense())  # once, outside the loop
    queue, in_order = passes.queue(wanted.ravel()), sorted_rows(problem.rows)

    def step(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
        done, results = state
        # The last chunk fills its spare places with the last problem again.
        flat = queue.places[jnp.minimum(done + jnp.arange(size), queue.length - 1)]
        places = (flat,) if len(batch) == 1 else jnp.unravel_index(flat, batch)
        chunk = Chunk(problem, places, in_order, tile_length)

        def update(old: Array, new: Array) -> Array:
            stack = old.reshape(wanted.size, *old.shape[len(batch) :])
            return stack.at[flat].set(new, mode="promise_in_bounds").reshape(old.shape)

        found = solve(chunk, jax.tree.map(chunk.pick, results))
        return done + size, jax.tree.map(update, results, found)

    start = jnp.int32(0), results
    if wanted.size == 1:  # XLA would hoist all of the work out of a loop, even if that never turns
        return lax.cond(wanted.any(), lambda: step(start)[1], lambda: results)
    return lax.while_loop(lambda state: state[0] < queue.length, step, start)[1]
