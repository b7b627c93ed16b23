"""Robust covariances: F·meat·F', where the meat sums products of the rows' scores w·e·F'x."""

import functools
import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core import tiling
from .._core.batches import scatter
from .._core.layouts import dense
from .._core.masking import divide, finite
from .._core.problem import Problem
from .._core.solution import Solution
from .._jax.autodiff import accelerated
from .._jax.float64 import in_float64
from .._jax.records import Record, static
from .._jax.tiles import map_batch
from .._kernels import passes
from .._kernels.tolerances import LEAST_ONE_MINUS_LEVERAGE
from .._solver import derivatives
from .._solver.derivatives import Results
from .._solver.heavy_fit import HeavyFit, heavy_fit, heavy_scores
from .._solver.heavy_rows import spread_over_groups
from .._solver.stacked import light_rows, top_of
from . import dependent
from .dependent import Fitted, KnownScores

# The power of 1 − leverage by which each divides a row's squared score.
HETEROSKEDASTIC = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


class Clustered(Record):
    ways: list[Array]  # one or two arrays of ids, (..., n), without an axis for the groups


class Autocorrelated(Record):
    lags: int = static()


Covariance: TypeAlias = str | Clustered | Autocorrelated  # the string may also be "classical"


class Meat(NamedTuple):
    sums: Array  # (..., k, P, P)
    is_defined: Array
    df_test: Array  # the degrees of freedom of tests and intervals


def meat(
    problem: Problem,
    solution: Solution,
    found: Results,
    cov: Covariance,
    nobs: Array,
    df_resid: Array,
) -> Meat:
    F, coef = derivatives.range_factor(problem, solution, found), top_of(problem, found.unknowns)
    heavy = heavy_fit(problem, solution, found)
    if isinstance(cov, str):
        light, power = light_rows(problem, solution), HETEROSKEDASTIC[cov]
        sums, is_defined = _independent(Fitted(light, F, coef), power)
        if heavy is not None:
            scores = heavy_scores(problem, found, heavy)
            can_leave = heavy.one_minus_leverage > LEAST_ONE_MINUS_LEVERAGE
            factors = 1 / jnp.where(can_leave, heavy.one_minus_leverage, 1) ** power
            sums += jnp.einsum("...nki,...nkj->...kij", factors[..., None, None] * scores, scores)
            is_defined &= can_leave.all(-1) | (power == 0)
        if cov == "HC1":
            sums = _scaled(sums, divide(nobs, df_resid))
        return Meat(sums, is_defined & (df_resid > 0), df_resid)

    fitted = Fitted(problem.rows.dense(), F, coef, heavy and _known_scores(problem, found, heavy))
    if isinstance(cov, Autocorrelated):
        return Meat(_dependent(fitted, cov)[0], df_resid > 0, df_resid)

    def clustered(*ways: Array) -> tuple[Array, Array]:
        sums, count = _dependent(fitted, Clustered(list(ways)))
        return _scaled(sums, divide(count, count - 1) * divide(nobs - 1, df_resid)), count

    sums, count = clustered(cov.ways[0])
    if len(cov.ways) == 2:  # pairs of rows that share both ids would count twice
        second, second_count = clustered(cov.ways[1])
        sums, count = sums + second - clustered(*cov.ways)[0], jnp.minimum(count, second_count)
    return Meat(sums, (count > 1) & (df_resid > 0), jnp.maximum(count - 1, 0))


def _known_scores(problem: Problem, found: Results, heavy: HeavyFit) -> KnownScores:
    rows, scores = problem.rows, heavy_scores(problem, found, heavy)
    places, scores = (spread_over_groups(rows, a) for a in (heavy.places, scores))
    count = places.shape[-1]
    numbers = jnp.broadcast_to(
        jnp.arange(1, count + 1, dtype=np.min_scalar_type(count)), places.shape
    )
    return KnownScores(scatter(places, numbers, rows.n), scores)


def _scaled(sums: Array, factor: Array) -> Array:
    return factor[..., None, None, None] * sums


def _independent(fitted: Fitted, power: int) -> tuple[Array, Array]:
    rows, F, coef, _ = fitted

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
            sums, count = dependent.clustered(fitted, cov.ways, allowed)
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
