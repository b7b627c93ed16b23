"""The meat for errors that are correlated between rows: in clusters, or close in time.

Both are Σ score·partner', where a row's partner is the sum of the scores that it is correlated
with. The rows are sorted so that those lie together, and are then read a tile at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import tiling
from .._core.batches import gather, scatter
from .._core.groups import ungrouped
from .._core.linalg import matmul
from .._core.masking import masked
from .._core.rows import Rows
from .._jax.float64 import to_float64
from .._jax.records import PyTree
from .._jax.tiles import Index, fold, tile_length, zeros_like_result


class KnownScores(NamedTuple):
    """Those of heavy rows, which their data would give as rounding noise."""

    numbers: Array  # for each row, which of `scores` it has, from 1; or 0
    scores: Array


class Fitted(NamedTuple):
    rows: Rows
    F: Array
    coef: Array
    known: KnownScores | None = None

    @property
    def groups(self) -> Array:
        """(..., n), without the batch axis of the groups. Without groups, all rows are in one."""
        if self.rows.groups is None:
            return jnp.zeros((*(1,) * self.rows.row_axis, self.rows.n), jnp.int32)
        return self.rows.groups.ids[..., 0, :]

    @property
    def batch(self) -> tuple[int, ...]:
        return tiling.outer_batch(self.rows, self.F, self.coef)

    @property
    def elements(self) -> int:
        """How many values the largest intermediate has, if all rows are one tile."""
        copies = 1 if self.known is None else 2
        return tiling.elements(self.rows, (self.F, self.coef), copies * self.rows.k * self.rows.P)

    def at(self, places: Array) -> "Fitted":
        """The rows at `places`. One past the end is padding."""
        places = places if self.rows.groups is None else places[..., None, :]
        weighted = self.rows.replace(w=self.rows.stored_weights())
        known = self.known and self.known._replace(numbers=gather(places, self.known.numbers))
        return self._replace(rows=weighted.map_rows(lambda a: gather(places, a)), known=known)

    def scores(self) -> Array:
        """w·e·F'x for each row and target, (..., n, k, P)."""
        rows, F, coef = ungrouped(self.rows, self.F, self.coef)
        X, y, w = rows.cleaned()
        scores = (w[..., None] * (y - matmul(X, coef)))[..., None] * matmul(X, F)[..., None, :]
        if self.rows.groups is not None:
            scores = scores.swapaxes(-3, -4)  # the axis of the groups comes back, with size 1
        if self.known is not None:
            numbers, known = self.known
            scores = masked(numbers > 0, gather(numbers.astype(jnp.int32) - 1, known), scores)
        return scores if self.rows.groups is None else scores[..., 0, :, :, :]

    def products(self, scores: Array, partners: Array) -> Array:
        """The symmetric part of Σ score·partner', for each problem or group."""
        if self.rows.groups is None:
            sums = jnp.einsum("...nki,...nkj->...kij", scores, partners)
        else:
            each = scores[..., :, None] * partners[..., None, :]
            sums = scatter(self.groups, each, self.rows.num_groups)
        return (sums + sums.mT) / 2


def _sum_tiles(step: Callable[..., tuple[Array, PyTree]], n: int, size: int) -> Array:
    """The sum of `step(start, carry)[0]` over the tiles. The first carry is None, or zeros."""
    if size == n:
        return step(0, None)[0]

    def add(start: Array, state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        sums, carry = step(start, state[1])
        return state[0] + sums, carry

    return fold(add, n, size, zeros_like_result(lambda: step(0, None)))[0]


def _at(array: Array, positions: Array, outside: int) -> Array:
    inside = (positions >= 0) & (positions < array.shape[-1])
    return jnp.where(inside, jnp.take(array, positions, -1, mode="clip"), outside)


def clustered(fitted: Fitted, ways: list[Array], allowed: float) -> tuple[Array, Array]:
    """The meat, and how many clusters have a row with weight. A cluster has one id in each way."""
    rows, n = fitted.rows, fitted.rows.n
    keys = jnp.broadcast_arrays(fitted.groups, *ways)
    places = jnp.broadcast_to(jnp.arange(n, dtype=jnp.int32), keys[0].shape)
    *keys, order = lax.sort((*keys, places), num_keys=len(keys))
    groups, is_new = keys[0], jnp.stack([key != jnp.roll(key, 1, -1) for key in keys]).any(0)
    numbers = (is_new & (jnp.arange(n) > 0)).cumsum(-1, dtype=jnp.int32)
    size = tile_length(n, fitted.elements, allowed)

    def step(start: Index, before: Array | None) -> tuple[Array, Array]:
        """`before` is the sum so far of the cluster in which the last tile ended."""
        positions = start + jnp.arange(size)
        tile, own = (
            fitted.at(_at(order, positions, n)),
            jnp.take(numbers, positions, -1, mode="clip"),
        )
        scores, local = tile.scores(), own - own[..., :1]
        sums = gather(local, scatter(local, scores, size))
        earlier = jnp.zeros(())
        if before is not None:
            earlier = masked(own == _at(numbers, positions[:1] - 1, -1), before)
        return tile.products(scores, sums + 2 * earlier), (sums + earlier)[..., -1:, :, :]

    w = rows.stored_weights() if rows.groups is None else rows.stored_weights()[..., 0, :]
    position = jnp.arange(n, dtype=jnp.int32)
    present = jnp.where(gather(order, w > 0), position, -1)
    last = gather(numbers, scatter(numbers, present, n, jax.ops.segment_max))
    is_last = (last == position).astype(jnp.int32)
    count = is_last.sum(-1, jnp.int32)
    if rows.groups is not None:
        count = scatter(groups, is_last, rows.num_groups)
    return _sum_tiles(step, n, size), to_float64(count)


def bartlett(fitted: Fitted, lags: int, allowed: float) -> Array:
    """A row's partner is its score plus twice those before it, with Bartlett's weights."""
    n, is_grouped = fitted.rows.n, fitted.rows.groups is not None
    reach, groups = min(lags, n - 1), fitted.groups
    order = jnp.argsort(groups).astype(jnp.int32) if is_grouped else groups + jnp.arange(n)
    # A tile also reads the `reach` rows before it, so it must be longer than that to pay.
    size = min(max(tile_length(n, fitted.elements, allowed), reach), n)
    lead = 0 if size == n else reach

    def step(start: Index, _: None) -> tuple[Array, None]:
        places = _at(order, start + jnp.arange(-lead, size), n)
        tile = fitted.at(places) if is_grouped or size < n else fitted
        scores, groups, row = tile.scores(), tile.groups, jnp.arange(lead + size)

        def add(lag: Array, sums: Array) -> Array:
            same = (jnp.roll(groups, lag, -1) == groups) & (row >= lag)
            return sums + 2 * (1 - lag / (lags + 1)) * masked(same, jnp.roll(scores, lag, -3))

        partners = lax.fori_loop(1, reach + 1, add, scores)
        return tile.products(scores, jnp.where((row >= lead)[:, None, None], partners, 0)), None

    return _sum_tiles(step, n, size)
