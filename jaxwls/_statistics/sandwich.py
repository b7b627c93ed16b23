"""Robust covariances: F·meat·F', where the meat sums products of the rows' scores w·e·F'x."""

import functools
import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from .._core import tiling
from .._core.layouts import dense
from .._core.masking import divide, finite
from .._core.problem import Problem
from .._core.solution import Solution
from .._jax.autodiff import accelerated
from .._jax.float64 import in_float64
from .._jax.records import Record, static
from .._jax.tiles import map_batch
from .._kernels import passes
from .._solver import derivatives
from . import dependent
from .dependent import Fitted

# The power of 1 − leverage by which each divides a row's squared score.
HETEROSKEDASTIC = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


class Clustered(Record):
    ids: Array  # (..., n), without an axis for the groups


class Autocorrelated(Record):
    lags: int = static()


Covariance: TypeAlias = str | Clustered | Autocorrelated  # the string may also be "classical"


def meat(
    problem: Problem, solution: Solution, cov: Covariance, nobs: Array, df_resid: Array
) -> tuple[Array, Array]:
    """The meat, (..., k, P, P), and for each problem whether it is defined."""
    F, coef = (
        derivatives.range_factor(problem, solution),
        derivatives.coefficients(problem, solution),
    )
    fitted, correction = Fitted(problem.rows, F, coef), jnp.ones(())
    if isinstance(cov, str):
        sums, is_defined = _independent(fitted, HETEROSKEDASTIC[cov])
        if cov == "HC1":
            correction = divide(nobs, df_resid)
    else:
        sums, clusters = _dependent(fitted._replace(rows=problem.rows.dense()), cov)
        is_defined = clusters != 1
        if isinstance(cov, Clustered):
            correction = divide(clusters, clusters - 1) * divide(nobs - 1, df_resid)
    return correction[..., None, None, None] * sums, is_defined & (df_resid > 0)


def _independent(fitted: Fitted, power: int) -> tuple[Array, Array]:
    rows, F, coef = fitted

    def of_target(y: Array, coef: Array) -> Array:
        return passes.sandwich_meat(rows.replace(y=y[..., None]), F, coef[..., None], power=power)

    if rows.k == 1:
        sums = passes.sandwich_meat(rows, F, coef, power=power)[..., None, :, :]
    else:
        sums = jax.vmap(of_target, -1, -3)(dense(rows.y), coef)
    return finite(sums), jnp.isfinite(sums[..., :1, :1]).all((-3, -2, -1))


def _dependent(fitted: Fitted, cov: Clustered | Autocorrelated) -> tuple[Array, Array]:
    """The meat, and the number of clusters, which is zero if there are none."""

    def whole(
        fitted: Fitted, cov: Clustered | Autocorrelated, allowed: float = math.inf
    ) -> tuple[Array, Array]:
        if isinstance(cov, Clustered):
            sums, count = dependent.clustered(fitted, cov.ids, allowed)
        else:
            sums, count = dependent.bartlett(fitted, cov.lags, allowed), jnp.zeros(())
        return sums, jnp.broadcast_to(count, sums.shape[:-3])

    def in_tiles(fitted: Fitted, cov: Clustered | Autocorrelated) -> tuple[Array, Array]:
        allowed, batch = tiling.budget(fitted.rows), fitted.batch
        by_rows = functools.partial(whole, allowed=tiling.OVERSHOOT * allowed)
        return map_batch(
            by_rows, fitted, cov, batch=batch, elements=fitted.elements, allowed=allowed
        )

    return accelerated(functools.partial(in_float64, in_tiles, broadcasts=True), whole, fitted, cov)
