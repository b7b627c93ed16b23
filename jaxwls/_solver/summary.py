"""Summaries: any number of rows condensed to O(P²) numbers by orthogonal transformations."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _backend, _kernels
from .._algebra import divide, only, short_sum
from .._problem import Problem, wide


class Summary(NamedTuple):
    rows: Array  # (..., P, P + k), with the same least-squares problem as √W·[X y]
    # (..., P, P): the same for X with every row scaled to one size. A few very heavy rows make
    # `rows` look rank-deficient, but not these.
    witness: Array
    rss: Array  # (..., k): the part of y that no coefficients can fit
    nobs: Array
    invalid: Array


def even_rows(X: Array) -> Array:
    """Rows scaled to the same size, whatever the units of the columns."""
    scales = divide(1, short_sum(abs(X), -2))
    return X * divide(1, short_sum(abs(X) * scales[..., None, :]))[..., None]


def of_rows(problem: Problem, factors: Array | None = None) -> Summary:
    """The rows as they are, in the shape of a summary that is yet to be condensed.

    `factors` marks the rows for which `problem.witness` has an entry.
    """
    X, y, w = problem.design(), wide(problem.y), problem.weights()
    fine = jnp.isfinite(X).all(-1) & jnp.isfinite(w) & (w > 0)
    fine &= problem.separate or jnp.isfinite(y).all(-1)
    X, y, roots = only(fine, X), only(fine, y), jnp.sqrt(jnp.where(fine, w, 0))
    if factors is None:
        witness = even_rows(X)
    else:  # evening out a factor would turn its rounding noise into rank
        witness = only(factors, problem.witness, even_rows(only(~factors, X)))
    rows = jnp.concatenate([X, y], -1) * roots[..., None]
    rss = jnp.zeros((*y.shape[:-2], problem.k))
    return Summary(rows, witness, rss, wide(fine.sum(-1)), (~fine & (w != 0)).any(-1))


def condense(*parts: Summary) -> Summary:
    """Merge summaries, of any number of rows each, into one of P rows."""
    rows = jnp.concatenate([part.rows for part in parts], -2)
    witness = jnp.concatenate([part.witness for part in parts], -2)
    *batch, m, P = witness.shape
    extra = [(0, 0)] * len(batch) + [(0, max(P - m, 0)), (0, 0)]
    triangle = _kernels.triangularise(jnp.pad(rows, extra), P)
    return Summary(
        triangle.top,
        _kernels.triangularise(jnp.pad(witness, extra), P).top,
        sum((part.rss for part in parts), triangle.leftover),
        sum((part.nobs for part in parts[1:]), parts[0].nobs),
        jnp.stack([part.invalid for part in parts]).any(0),
    )


def pick(array: Array, index: tuple[Array, ...], *more: Array) -> Array:
    """The entries of a broadcast batch at `index`, without broadcasting the array."""
    places = [i * (size > 1) for i, size in zip(index, array.shape, strict=False)]
    if not places:
        return array[more] if more else array[None]
    spare = (None,) * len(more)
    return array.at[(*(i[(..., *spare)] for i in places), *more)].get(mode="promise_in_bounds")


def _sizes(problem: Problem) -> tuple[int, int]:
    """Problems per chunk and rows per tile.

    A chunk costs the same however few of its places are filled, so it is a small share of the
    batch; less so on an accelerator, where every turn of a loop is dear.
    """
    on_cpu = _backend.target.value == "cpu"
    share, least, most = (400, 1 << 11, 1 << 16) if on_cpu else (8, 1 << 16, 1 << 20)
    problems, q = math.prod(problem.batch), problem.P + problem.k
    n = problem.n if problem.groups is None else min(problem.n, 2 * problem.n // problem.num_groups)
    tile = max(1, min(n, max(most // 2 // q, 2 * problem.P)))
    elements = max(tile, 4 * problem.P) * q
    chunk = min(max(problems // share, least // elements), most // elements, problems)
    return max(chunk, 1), tile


def _summarise_chunk(problem: Problem, index: tuple, ranges: Any, tile: int) -> Summary:
    chunk = len(index[0]) if index else 1
    begin, end = jnp.zeros(chunk, int), jnp.full(chunk, problem.n)
    if ranges:
        begin, end = pick(ranges[1], index).T

    def rows_from(offset: Array | int) -> Summary:
        at = begin[:, None] + offset + jnp.arange(tile)
        row = jnp.minimum(at, problem.n - 1)
        row = pick(ranges[0], index, row) if ranges else row
        X, y, w = jax.tree.map(lambda a: pick(a, index, row), (problem.X, problem.y, problem.w))
        w = jnp.where(at < end[:, None], 1 if w is None else w, 0)
        rows = Problem(X, y, w, ones=problem.ones, separate=problem.separate)
        if problem.witness is None:
            return of_rows(rows)
        count = problem.witness.shape[-2]
        witness = pick(problem.witness, index, jnp.minimum(row, count - 1))
        return of_rows(rows.replace(witness=witness), at < count)

    if tile >= problem.n:
        return condense(rows_from(0))
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: condense(rows_from(0))))
    tiles = -(-(end - begin).max() // tile)
    return lax.fori_loop(0, tiles, lambda t, so_far: condense(so_far, rows_from(t * tile)), nothing)


def redo(
    problem: Problem, flagged: Array, results: Any, finish: Callable[[Summary, tuple], Any]
) -> Any:
    """Replace the results of the flagged problems by `finish(their summaries, their index)`.

    The time is in proportion to the number flagged, and the memory does not depend on it.
    """
    batch, (chunk, tile) = flagged.shape, _sizes(problem)
    problems, ranges = flagged.size, _kernels.sorted_rows(problem)
    queue, ends = _kernels.sort_by_group((~flagged).reshape(-1).astype(jnp.int32), 2)

    def mend(state: tuple[Array, Any]) -> tuple[Array, Any]:
        done, results = state
        # The last chunk fills its spare places with the last problem again.
        places = queue[jnp.minimum(done + jnp.arange(chunk), ends[0] - 1)]
        index = jnp.unravel_index(places, batch) if len(batch) != 1 else (places,)
        found = finish(_summarise_chunk(problem, index, ranges, tile), index)

        def update(old: Array, new: Array) -> Array:
            flat = old.reshape(problems, *old.shape[len(batch) :])
            return flat.at[places].set(new, mode="promise_in_bounds").reshape(old.shape)

        return done + chunk, jax.tree.map(update, results, found)

    return lax.while_loop(lambda state: state[0] < ends[0], mend, (jnp.int32(0), results))[1]
