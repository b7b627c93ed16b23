"""The passes over the rows in plain JAX: what the kernels compute, for any device."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._algebra import (
    clean_rows,
    divide,
    finite,
    matmul,
    only,
    regrouped,
    summed,
    ungrouped,
)
from .._problem import Moments, Problem, Totals, Triangle, wide
from .._tiling import summed_in_tiles
from .limits import LEAST_SLACK

PAIRWISE_COLUMNS = 6


def row_elements(problem: Problem) -> int:
    """The size of a row's largest intermediate. In a group, that is its outer product."""
    return (problem.P + problem.k) * (1 if problem.groups is None else problem.P)


def moments(problem: Problem, coef: Array | None, basis: Array | None) -> Moments:
    """Moments of X and y; or of X and y − X·coef; or of X·basis and y − X·coef.

    A negative weight, or a value that is not finite on a row with w ≠ 0, spoils its moments.
    """
    whole = functools.partial(summed, _moments)
    return summed_in_tiles(whole, problem, coef, basis, per_row=row_elements(problem))


def _moments(problem: Problem, coef: Array | None, basis: Array | None) -> Moments:
    X, y, w = problem.design(), wide(problem.y), problem.weights()
    present, P = w != 0, problem.P
    shared = X.shape[:-2] != jnp.broadcast_shapes(X.shape[:-2], w.shape[:-1])
    bad = (w < 0) | (present & ~jnp.isfinite(X).all(-1)) if shared else w < 0
    X, y = finite(X) if shared else only(present, X), only(present, y)
    if coef is not None:
        y = y - matmul(X, coef)
    if basis is not None:
        X, shared = matmul(X, basis), False
    wy = w[..., None] * y
    if shared:
        gram = jnp.einsum("...n,...nij->...ij", w, X[..., :, None] * X[..., None, :])
        cross = X.mT @ wy
    elif 0 < P < P + problem.k <= PAIRWISE_COLUMNS:
        # Separate sums fuse into one pass that reads X as it is.
        x = jnp.unstack(X, axis=-1)
        pair = {(i, j): (w * x[i] * x[j]).sum(-1) for i in range(P) for j in range(i + 1)}
        gram = jnp.stack([pair[max(i, j), min(i, j)] for i in range(P) for j in range(P)], -1)
        gram = gram.reshape(*gram.shape[:-1], P, P)
        cross = jnp.stack([(column[..., None] * wy).sum(-2) for column in x], -2)
    else:
        gram, cross = matmul(X.mT * w[..., None, :], X), matmul(X.mT, wy)
    gram, squares = (only(~bad.any(-1), a, jnp.nan) for a in (gram, (wy * y).sum(-2)))
    return Moments(gram, cross, squares, wide((w > 0).sum(-1)))


def triangularise(A: Array, P: int, invert: bool) -> Triangle:
    """Householder QR of the first P columns of A, which has at least P rows.

    The pivot is the largest entry left, in any row and column, which keeps the rounding error of
    each row in proportion to that row however uneven the weights are. Rows are not swapped: the
    pivot's row moves to `top` and leaves zeros behind.
    """
    *batch, m, q = A.shape
    if P == 0:
        none = A[..., :0, :]
        return Triangle(none, none.sum(-1).astype(jnp.int32), (A**2).sum(-2), none[..., :0])

    def step(t: Array, state: tuple) -> tuple:
        A, top, order, done, taken = state
        sizes = jnp.where(done[..., :P], -1, abs(A[..., :P]).max(-2))
        pivot = sizes.argmax(-1)
        column = jnp.take_along_axis(A, pivot[..., None, None], -1)[..., 0]
        at_row = jnp.arange(m) == jnp.where(taken, -1, abs(column)).argmax(-1)[..., None]
        at_pivot = jnp.arange(q) == pivot[..., None]
        size = sizes.max(-1, keepdims=True)
        v = divide(column, size, at_row)
        norm = jnp.sqrt((v * v).sum(-1, keepdims=True))
        v = jnp.where(at_row, v * (1 + norm), v)
        amount = (v[..., None] * A).sum(-2) / (norm * (1 + norm))
        A = A - v[..., None] * amount[..., None, :]
        top = top.at[..., t, :].set(only(at_row, A).sum(-2))
        A = jnp.where(at_row[..., None] | at_pivot[..., None, :], 0, A)
        order = order.at[..., t].set(pivot.astype(jnp.int32))
        return A, top, order, done | at_pivot, taken | at_row

    def empty(*shape: int, dtype: type = float) -> Array:
        return jnp.zeros((*batch, *shape), dtype)

    start = A, empty(P, q), empty(P, dtype=jnp.int32), empty(q, dtype=bool), empty(m, dtype=bool)
    A, top, order, _, _ = lax.fori_loop(0, P, step, start)

    def substitute(t: Array, inverse: Array) -> Array:
        column = jnp.take_along_axis(top, order[..., t, None, None], -1)[..., 0]
        new = (jnp.arange(P) == order[..., t, None]) - (inverse * column[..., None, :]).sum(-1)
        pivot = column[..., t, None]
        return inverse.at[..., t].set(jnp.where(pivot != 0, new / pivot, 0))

    inverse = lax.fori_loop(0, P, substitute, empty(P, P)) if invert else None
    return Triangle(top, order, (A[..., P:] ** 2).sum(-2), inverse)


def lengths_and_fitted(problem: Problem, basis: Array, coef: Array) -> list[Array]:
    """‖x'·basis‖² and x'·coef for each row. Where x is not finite, neither is x'·coef."""
    X, good = clean_rows(problem)[0], jnp.isfinite(problem.X).all(-1)
    return [(matmul(X, basis) ** 2).sum(-1), only(good, matmul(X, coef), jnp.nan)]


def score_moments(problem: Problem, basis: Array, coef: Array, power: int) -> Array:
    """Σ zz'·(w·r)² / (1 − w‖z‖²)^power, with z = basis'x, for one target. NaN if that is 0/0."""

    def sums(rows: Problem, basis: Array, coef: Array) -> Array:
        X, y, w = clean_rows(rows)
        Z = matmul(X, basis)
        slack = 1 - w * (Z**2).sum(-1) if power else jnp.ones_like(w)
        slack = jnp.where(slack > LEAST_SLACK, slack, 0)
        weights = divide((w * (y - matmul(X, coef))[..., 0]) ** 2, slack**power)
        return only((slack > 0).all(-1), matmul(Z.mT * weights[..., None, :], Z), jnp.nan)

    return summed(sums, problem, basis, coef)


def totals(problem: Problem) -> Totals:
    def first(rows: Problem) -> tuple:
        _, y, w = clean_rows(rows)
        logs = jnp.log(jnp.where(w > 0, w, 1))
        return wide((w > 0).sum(-1)), w.sum(-1), logs.sum(-1), (w[..., None] * y).sum(-2)

    def second(rows: Problem, mean: Array) -> tuple[Array, Array]:
        _, y, w = clean_rows(rows)
        centred = y - mean[..., None, :]
        return (w[..., None] * centred**2).sum(-2), (w[..., None] * centred).sum(-2)

    nobs, weight, log_weight, moment = summed(first, problem)
    mean = divide(moment, weight[..., None])

    (rows,) = ungrouped(problem)
    X = lax.stop_gradient(wide(rows.X))[..., : 0 if problem.intercept else None]
    highest = (only(rows.weights() > 0, s * X, -jnp.inf).max(-2, initial=-jnp.inf) for s in (1, -1))
    high, minus_low = regrouped(problem, tuple(highest), jax.ops.segment_max)
    levels = only(nobs > 0, jnp.where(high == -minus_low, high, jnp.inf))
    spread, pull = summed(second, problem, mean)
    return Totals(nobs, weight, log_weight, mean, spread, only(weight == 0, pull), levels)


def sort_by_group(groups: Array, count: int) -> list[Array]:
    """The stable order of ids in 0..count-1, and where each id's run ends."""
    sizes = jnp.vectorize(lambda ids: jnp.bincount(ids, length=count), signature="(n)->(g)")(groups)
    return [jnp.argsort(groups).astype(jnp.int32), sizes.cumsum(-1).astype(jnp.int32)]


def flagged_first(flagged: Array) -> tuple[Array, Array]:
    counts = flagged.cumsum(dtype=jnp.int32)
    places = jnp.arange(flagged.size, dtype=jnp.int32)
    targets = jnp.where(flagged, counts - 1, flagged.size)
    return jnp.zeros_like(places).at[targets].set(places, mode="drop"), counts[-1]
