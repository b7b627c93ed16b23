"""Go back over the flagged problems of a batch, a chunk of problems and a tile of rows at a time.

The time is in proportion to the number flagged, and the memory does not depend on it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _backend, _kernels
from .._problem import Problem
from .._tiling import budget
from .summary import Summary, condense, of_rows


def _sizes(problem: Problem) -> tuple[int, int]:
    """Problems per chunk and rows per tile.

    A chunk costs the same however few of its places are filled, so on a CPU it is a small share
    of the batch, and stays in the cache. On an accelerator, every turn of a loop is dear.
    """
    problems, q = math.prod(problem.batch), problem.P + problem.k
    if _backend.target.value == "cpu":
        share, least, most = 400, 1 << 11, 1 << 16
    else:  # QR keeps twice as many copies of its rows as a sum does
        share, least, most = 1, 1, int(min(budget(problem) / 2, 1 << 22))
    n = problem.n if problem.groups is None else min(problem.n, 2 * problem.n // problem.num_groups)
    tile = max(1, min(n, max(most // 2 // q, 2 * problem.P)))
    elements = max(tile, 4 * problem.P) * q
    chunk = min(max(problems // share, least // elements), most // elements, problems)
    return max(chunk, 1), tile


class Chunk(NamedTuple):
    problem: Problem
    places: tuple[Array, ...]  # of its problems in the batch
    sorted_rows: tuple[Array, Array] | None
    tile: int

    def pick(self, array: Array, *rows: Array) -> Array:
        """The chunk's entries of an array, which is not broadcast to the batch for this."""
        places = [i * (size > 1) for i, size in zip(self.places, array.shape, strict=False)]
        if not places:
            return array[rows] if rows else array[None]
        places = [i[:, None] if rows else i for i in places]
        return array.at[(*places, *rows)].get(mode="promise_in_bounds")

    def fold(self, first: Callable[..., Any], add: Callable[..., Any]) -> Any:
        """`first(tile)` if one tile has all rows; else `add(so far, tile)` for each, from zeros.

        A tile is a `Problem`, and a mask of its rows that are factors.
        """
        problem, size = self.problem, len(self.places[0]) if self.places else 1
        begin, end = jnp.zeros(size, int), jnp.full(size, problem.n)
        if self.sorted_rows:
            begin, end = self.pick(self.sorted_rows[1]).T

        def tile(offset: Array | int) -> tuple[Problem, Array | None]:
            at = begin[:, None] + offset + jnp.arange(self.tile)
            row = jnp.minimum(at, problem.n - 1)
            row = self.pick(self.sorted_rows[0], row) if self.sorted_rows else row
            X, y, w = jax.tree.map(lambda a: self.pick(a, row), (problem.X, problem.y, problem.w))
            w = jnp.where(at < end[:, None], 1 if w is None else w, 0)
            rows = Problem(X, y, w, ones=problem.ones, separate=problem.separate)
            if problem.witness is None:
                return rows, None
            count = problem.witness.shape[-2]
            witness = self.pick(problem.witness, jnp.minimum(row, count - 1))
            return rows.replace(witness=witness), at < count

        if self.tile >= problem.n:
            return first(*tile(0))
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: first(*tile(0))))
        tiles = -(-(end - begin).max() // self.tile)
        return lax.fori_loop(0, tiles, lambda t, so_far: add(so_far, *tile(t * self.tile)), zeros)

    def summary(self) -> Summary:
        return self.fold(
            lambda *tile: condense(of_rows(*tile)),
            lambda so_far, *tile: condense(so_far, of_rows(*tile)),
        )


def redo(problem: Problem, flagged: Array, results: Any, solve: Callable[[Chunk, Any], Any]) -> Any:
    """Replace the results of the flagged problems by `solve(chunk, its results so far)`."""
    batch, (chunk, tile) = flagged.shape, _sizes(problem)
    problems, ranges = flagged.size, _kernels.sorted_rows(problem)
    queue, count = _kernels.flagged_first(flagged.reshape(-1))

    def mend(state: tuple[Array, Any]) -> tuple[Array, Any]:
        done, results = state
        # The last chunk fills its spare places with the last problem again.
        places = queue[jnp.minimum(done + jnp.arange(chunk), count - 1)]
        index = jnp.unravel_index(places, batch) if len(batch) != 1 else (places,)
        some = Chunk(problem, index, ranges, tile)
        found = solve(some, jax.tree.map(some.pick, results))

        def update(old: Array, new: Array) -> Array:
            flat = old.reshape(problems, *old.shape[len(batch) :])
            return flat.at[places].set(new, mode="promise_in_bounds").reshape(old.shape)

        return done + chunk, jax.tree.map(update, results, found)

    return lax.while_loop(lambda state: state[0] < count, mend, (jnp.int32(0), results))[1]
