"""The meat for errors that are correlated between rows: in clusters, or close in time.

Both are Σ score·partner', where a row's partner is the sum of the scores that it is correlated
with. The rows are sorted so that those lie together, and are then read a tile at a time.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._algebra import clean_rows, gather, matmul, only, scatter, ungrouped
from .._problem import Problem, wide
from .._tiling import fold, tile_length


class Fitted(NamedTuple):
    problem: Problem
    F: Array
    coef: Array

    @property
    def groups(self) -> Array:
        """(..., n), without the batch axis of the groups. Without groups, all rows are in one."""
        if self.problem.groups is None:
            return jnp.zeros((*(1,) * (self.problem.X.ndim - 2), self.problem.n), jnp.int32)
        return self.problem.groups[..., 0, :]

    @property
    def batch(self) -> tuple[int, ...]:
        rank = self.groups.ndim - 1
        return jnp.broadcast_shapes(*(a.shape[:rank] for a in jax.tree.leaves(self)))

    @property
    def elements(self) -> int:
        """How many values the largest intermediate has, if all rows are one tile."""
        problem = self.problem
        per_row = problem.k * problem.P * (1 if problem.groups is None else problem.P)
        return math.prod(self.batch) * problem.n * per_row

    def rows(self, places: Array) -> "Fitted":
        """The rows at `places`. One past the end is padding."""
        problem = self.problem
        places = places if problem.groups is None else places[..., None, :]
        data = problem.X, problem.y, problem.weights(), problem.groups
        X, y, w, groups = jax.tree.map(lambda a: gather(places, a), data)
        return self._replace(problem=problem.replace(X=X, y=y, w=w, groups=groups))

    def scores(self) -> Array:
        """w·e·F'x for each row and target, (..., n, k, P)."""
        rows, F, coef = ungrouped(*self)
        X, y, w = clean_rows(rows)
        scores = (w[..., None] * (y - matmul(X, coef)))[..., None] * matmul(X, F)[..., None, :]
        return scores if self.problem.groups is None else scores[..., 0, :, :]

    def products(self, scores: Array, partners: Array) -> Array:
        """The symmetric part of Σ score·partner', for each problem or group."""
        if self.problem.groups is None:
            sums = jnp.einsum("...nki,...nkj->...kij", scores, partners)
        else:
            each = scores[..., :, None] * partners[..., None, :]
            sums = scatter(self.groups, each, self.problem.num_groups)
        return (sums + sums.mT) / 2


def _sum_tiles(step: Callable[..., tuple[Array, Any]], n: int, size: int) -> Array:
    """The sum of `step(start, carry)[0]` over the tiles. The first carry is None, or zeros."""
    if size == n:
        return step(0, None)[0]

    def add(start: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
        sums, carry = step(start, state[1])
        return state[0] + sums, carry

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: step(0, None)))
    return fold(add, n, size, zeros)[0]


def _at(array: Array, positions: Array, outside: int) -> Array:
    inside = (positions >= 0) & (positions < array.shape[-1])
    return jnp.where(inside, jnp.take(array, positions, -1, mode="clip"), outside)


def clustered(fitted: Fitted, ids: Array, allowed: float) -> tuple[Array, Array]:
    """The meat, and the number of clusters that have a row with weight."""
    problem, n = fitted.problem, fitted.problem.n
    ids, groups = jnp.broadcast_arrays(ids, fitted.groups)
    groups, ids, order = lax.sort(
        (groups, ids, lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)), num_keys=2
    )
    is_new = (groups != jnp.roll(groups, 1, -1)) | (ids != jnp.roll(ids, 1, -1))
    numbers = (is_new & (jnp.arange(n) > 0)).cumsum(-1, dtype=jnp.int32)
    size = tile_length(n, fitted.elements, allowed)

    def step(start: Array | int, before: Array | None) -> tuple[Array, Array]:
        """`before` is the sum so far of the cluster in which the last tile ended."""
        positions = start + jnp.arange(size)
        tile, own = (
            fitted.rows(_at(order, positions, n)),
            jnp.take(numbers, positions, -1, mode="clip"),
        )
        scores, local = tile.scores(), own - own[..., :1]
        sums = gather(local, scatter(local, scores, size))
        earlier = jnp.zeros(())
        if before is not None:
            earlier = only(own == _at(numbers, positions[:1] - 1, -1), before)
        return tile.products(scores, sums + 2 * earlier), (sums + earlier)[..., -1:, :, :]

    w = problem.weights() if problem.groups is None else problem.weights()[..., 0, :]
    rows = jnp.where(gather(order, w > 0), jnp.arange(n, dtype=jnp.int32), -1)
    is_last = wide(gather(numbers, scatter(numbers, rows, n, jax.ops.segment_max)) == jnp.arange(n))
    count = (
        is_last.sum(-1) if problem.groups is None else scatter(groups, is_last, problem.num_groups)
    )
    return _sum_tiles(step, n, size), count


def bartlett(fitted: Fitted, lags: int, allowed: float) -> Array:
    """A row's partner is its score plus twice those before it, with Bartlett's weights."""
    n, is_grouped = fitted.problem.n, fitted.problem.groups is not None
    reach, groups = min(lags, n - 1), fitted.groups
    order = jnp.argsort(groups).astype(jnp.int32) if is_grouped else groups + jnp.arange(n)
    # A tile also reads the `reach` rows before it, so it must be longer than that to pay.
    size = min(max(tile_length(n, fitted.elements, allowed), reach), n)
    lead = 0 if size == n else reach

    def step(start: Array | int, _: None) -> tuple[Array, None]:
        places = _at(order, start + jnp.arange(-lead, size), n)
        tile = fitted.rows(places) if is_grouped or size < n else fitted
        scores, groups, row = tile.scores(), tile.groups, jnp.arange(lead + size)

        def add(lag: Array, sums: Array) -> Array:
            same = (jnp.roll(groups, lag, -1) == groups) & (row >= lag)
            return sums + 2 * (1 - lag / (lags + 1)) * only(same, jnp.roll(scores, lag, -3))

        partners = lax.fori_loop(1, reach + 1, add, scores)
        return tile.products(scores, jnp.where((row >= lead)[:, None, None], partners, 0)), None

    return _sum_tiles(step, n, size)
