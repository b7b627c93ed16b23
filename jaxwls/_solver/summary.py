"""Summaries: any number of rows condensed to O(P²) numbers by orthogonal transformations."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _backend, _kernels
from .._algebra import divide, only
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
    relative = divide(abs(X), abs(X).max(-2, keepdims=True, initial=0))
    return divide(X, relative.max(-1, keepdims=True, initial=0))


def of_rows(problem: Problem) -> Summary:
    """The rows as they are, in the shape of a summary that is yet to be condensed."""
    X, y, w = problem.design(), wide(problem.y), problem.weights()
    fine = jnp.isfinite(X).all(-1) & jnp.isfinite(y).all(-1) & jnp.isfinite(w) & (w > 0)
    X, y, roots = only(fine, X), only(fine, y), jnp.sqrt(jnp.where(fine, w, 0))
    witness = even_rows(X) if problem.witness is None else only(fine, problem.witness)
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
        data = problem.X, problem.y, problem.w, problem.witness
        X, y, w, witness = jax.tree.map(lambda a: pick(a, index, row), data)
        w = jnp.where(at < end[:, None], 1 if w is None else w, 0)
        return of_rows(Problem(X, y, w, witness=witness, ones=problem.ones))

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
    queue = jnp.flatnonzero(flagged, size=-(-problems // chunk) * chunk, fill_value=problems)

    def mend(turn: Array, results: Any) -> Any:
        places = lax.dynamic_slice_in_dim(queue, turn * chunk, chunk)
        index = jnp.unravel_index(jnp.where(places < problems, places, places[0]), batch)
        found = finish(_summarise_chunk(problem, index, ranges, tile), index)

        def update(old: Array, new: Array) -> Array:
            flat = old.reshape(problems, *old.shape[len(batch) :])
            return flat.at[places].set(new, mode="drop").reshape(old.shape)

        return jax.tree.map(update, results, found)

    return lax.fori_loop(0, -(-flagged.sum() // chunk), mend, results)
