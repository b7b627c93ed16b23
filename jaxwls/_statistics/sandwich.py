"""Robust covariances: F·meat·F', where the meat sums products of the rows' scores w·e·F'x."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import _kernels
from .._algebra import clean_rows, divide, finite, gather, matmul, only, scatter, ungrouped
from .._problem import Problem, Solution, static, wide
from .._solver import derivative
from .influence import factor

HETEROSKEDASTIC = ("HC0", "HC1", "HC2", "HC3")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Cluster:
    """`cov=Cluster(ids)`: errors may be correlated between rows that have the same id.

    `ids` is `(..., n)`: any integers, or labels of any kind in a NumPy array, list or series.
    """

    ids: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NeweyWest:
    """`cov=NeweyWest(lags)`: errors may be correlated between rows at most `lags` apart."""

    lags: int = static()


def meat(
    problem: Problem, solution: Solution, cov: Any, nobs: Array, df_resid: Array
) -> tuple[Array, Array]:
    """The meat, (..., k, P, P), and for each problem whether it is defined."""
    if isinstance(cov, str):
        sums, defined = _independent(problem, solution, cov)
        correction = divide(nobs, df_resid) if cov == "HC1" else jnp.ones(())
    else:
        sums, clusters = _dependent(problem, solution, cov)
        defined, correction = clusters != 1, jnp.ones(())
        if isinstance(cov, Cluster):
            correction = divide(clusters, clusters - 1) * divide(nobs - 1, df_resid)
    return correction[..., None, None, None] * sums, defined & (df_resid > 0)


def _independent(problem: Problem, solution: Solution, cov: str) -> tuple[Array, Array]:
    F, coef = factor(problem, solution), derivative.coefficients(problem, solution)
    power = max(int(cov[-1]) - 1, 0)

    def for_target(y: Array, coef: Array) -> Array:
        return _kernels.score_moments(problem.replace(y=y[..., None]), F, coef[..., None], power)

    if problem.k == 1:
        sums = _kernels.score_moments(problem, F, coef, power)[..., None, :, :]
    else:
        sums = jax.vmap(for_target, -1, -3)(problem.y, coef)
    return finite(sums), jnp.isfinite(sums[..., :1, :1]).all((-3, -2, -1))


def _dependent(problem: Problem, solution: Solution, cov: Any) -> tuple[Array, Array]:
    """Σ score·partner', where a row's partner is the sum of the scores it is correlated with."""
    states = factor(problem, solution), derivative.coefficients(problem, solution)
    rows, F, coef = ungrouped(problem, *states)
    X, y, w = clean_rows(rows)
    scores = (w[..., None] * (y - matmul(X, coef)))[..., None] * matmul(X, F)[..., None, :]
    groups = jnp.zeros((*(1,) * (w.ndim - 1), problem.n), jnp.int32)
    if problem.groups is not None:
        scores, w, groups = scores[..., 0, :, :], w[..., 0], problem.groups[..., 0, :]

    if isinstance(cov, Cluster):
        partners, counted = _cluster_sums(scores, cov.ids, groups, w > 0)
    else:
        partners, counted = (
            _bartlett_sums(scores, cov.lags, groups, problem.groups is not None),
            0 * w,
        )
    if problem.groups is None:
        sums, clusters = jnp.einsum("...nki,...nkj->...kij", scores, partners), counted.sum(-1)
    else:
        products = scores[..., :, None] * partners[..., None, :]
        sums, clusters = (scatter(groups, a, problem.num_groups) for a in (products, counted))
    return (sums + sums.mT) / 2, jax.lax.stop_gradient(clusters)


def _cluster_sums(scores: Array, ids: Array, groups: Array, present: Array) -> tuple[Array, Array]:
    """Each row's cluster sum, and a mark on one row of each cluster that has a present row."""
    ids, groups = jnp.broadcast_arrays(ids, groups)
    n, order = ids.shape[-1], jnp.lexsort((ids, groups))
    keys = [jnp.take_along_axis(a, order, -1) for a in (ids, groups)]
    starts = jnp.stack([key != jnp.roll(key, 1, -1) for key in keys]).any(0) & (jnp.arange(n) > 0)
    numbers = jnp.take_along_axis(starts.cumsum(-1), jnp.argsort(order), -1)
    rows = jnp.where(present, jnp.arange(n), -1)
    last = gather(numbers, scatter(numbers, rows, n, jax.ops.segment_max))
    return gather(numbers, scatter(numbers, scores, n)), wide(last == jnp.arange(n))


def _bartlett_sums(scores: Array, lags: int, groups: Array, grouped: bool) -> Array:
    """Each row's score plus twice those before it in its group, with Bartlett's weights."""
    n = groups.shape[-1]
    if grouped:
        order = jnp.argsort(groups)
        scores, groups = gather(order, scores), gather(order, groups)

    def add(lag: Array, sums: Array) -> Array:
        same = (jnp.roll(groups, lag, -1) == groups) & (jnp.arange(n) >= lag)
        return sums + 2 * (1 - lag / (lags + 1)) * only(same, jnp.roll(scores, lag, -3))

    sums = jax.lax.fori_loop(1, min(lags, n - 1) + 1, add, scores)
    return gather(jnp.argsort(order), sums) if grouped else sums
