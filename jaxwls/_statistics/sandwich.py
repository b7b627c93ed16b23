"""Robust covariances: F·meat·F', where the meat sums products of the rows' scores w·e·F'x."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import _kernels
from .._algebra import divide, finite
from .._autodiff import accelerated
from .._float64 import in_float64
from .._problem import Problem, Solution, static
from .._solver import derivative
from .._tiling import budget, map_problems
from . import dependent
from .dependent import Fitted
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
    """The meat, and the number of clusters; zero for `NeweyWest`."""

    def whole(fitted: Fitted, cov: Any, allowed: float = math.inf) -> tuple[Array, Array]:
        if isinstance(cov, Cluster):
            sums, count = dependent.clustered(fitted, cov.ids, allowed)
        else:
            sums, count = dependent.bartlett(fitted, cov.lags, allowed), jnp.zeros(())
        return sums, jnp.broadcast_to(count, sums.shape[:-3])

    def in_tiles(fitted: Fitted, cov: Any) -> tuple[Array, Array]:
        allowed = budget(fitted.problem)
        by_rows = functools.partial(whole, allowed=1.5 * allowed)
        return map_problems(
            by_rows, fitted, cov, batch=fitted.batch, elements=fitted.elements, allowed=allowed
        )

    states = factor(problem, solution), derivative.coefficients(problem, solution)
    fitted = Fitted(problem.replace(sources=None), *states)
    return accelerated(functools.partial(in_float64, in_tiles, broadcasts=True), whole, fitted, cov)
