"""The few numbers that a `Fit` stores, from which every statistic follows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core import verdicts
from .._core.masking import divide, finite, masked, masked_columns, root
from .._core.problem import Problem
from .._core.solution import Complete, Solution
from .._jax.double_float import DoubleFloat, join, split
from .._jax.float64 import to_float64
from .._jax.records import Record, static
from .._kernels.results import Totals
from .._solver import derivatives
from .._solver.stacked import top_of
from . import noise, sandwich
from .influence import hat_trace
from .output import Output, output_for
from .sandwich import Covariance
from .totals import constant_column, totals_of


class Robust(NamedTuple):
    # (..., k, P, P): the covariance is rss·F·meat·F'. NaN if it is not defined. One noisy group of
    # rows can fill all of it, and leave the others' variances in its last digits.
    meat: DoubleFloat
    df_test: Array


class Prior(NamedTuple):
    """A ridge, read as the prior β ~ N(0, φΛ⁺)."""

    root_penalty: Array  # √(β'Λβ)
    log_determinant: Array  # of Λ's positive part
    rank: Array


class Estimates(Record):
    """Arrays as users see them: rounded, NaN where a problem failed, k only if `multi_target`."""

    coef: DoubleFloat
    status: Array
    rank: Array
    nobs: Array
    rss: Array
    df_resid: Array
    dispersion: Array
    parameters: Array  # the trace of the hat matrix, which is the rank if there is no ridge
    # Statistics start from square roots, as a sum of squares of float32 data may overflow float32.
    root_rss: Array
    root_explained: Array  # signed. Explained is the rss of the mean (or of zero) minus the fit's
    varies: Array  # whether y leaves anything to explain
    root_rounding: Array  # of the rss that rounding could leave, if the fit is exact; else 0
    constant: Array  # (..., P): marks the constant's column, if the model has one
    log_weight: Array  # Σ log w
    rank_tolerance: Array
    inverse_factor: DoubleFloat | None  # see `Solution`
    rank_mask: Array | None
    robust: Robust | None
    prior: Prior | None
    intercept: bool = static()
    multi_target: bool = static()


class Underlying(NamedTuple):
    """What a solution does not tell of the rows that it was found from."""

    totals: Totals
    rss: Array  # to be added to the solution's


def _prior(problem: Problem, coef: Array, output: Output) -> Prior:
    ridge = masked(output.valid, finite(problem.ridge_diagonal()))
    return Prior(
        root_penalty=output.per_target(root((ridge[..., None] * coef**2).sum(-2))),
        log_determinant=output.for_all_targets(jnp.log(jnp.where(ridge > 0, ridge, 1)).sum(-1)),
        rank=(ridge > 0).sum(-1).astype(jnp.int32),
    )


def estimate(
    problem: Problem,
    solution: Complete,
    cov: Covariance | None,
    multi_target: bool,
    underlying: Underlying | None = None,
) -> Estimates:
    """Pass `underlying` if the problem's rows are not the user's own."""
    output, batch = output_for(problem, solution, multi_target), solution.verdict.shape
    totals, leftover = underlying or (totals_of(problem), 0)
    totals = jax.tree.map(lambda a: masked(output.valid, a), totals)
    nobs = totals.nobs if underlying else masked(output.valid, solution.nobs)
    has_factor = isinstance(solution, Solution) and (cov is not None or problem.ridge is not None)
    found = derivatives.results(problem, solution, "rss", *["factor"] * has_factor)
    rss = masked(output.valid, found.rss + leftover)
    coef = derivatives.coefficients(problem, solution, found)
    parameters = masked(output.valid, hat_trace(problem, solution, found))
    df_resid = jnp.maximum(nobs - parameters, 0) if problem.ridge is None else nobs - parameters

    constant = constant_column(problem, totals) != 0
    centred, varies = constant.any(-1), noise.varies(problem, totals)
    of_mean = totals.weight[..., None] * totals.mean**2
    total_squares = totals.centred_squares + masked(~centred, of_mean)
    rounding = noise.rss_of_exact_fit(problem, totals, coef, parameters)
    explained = total_squares - rss
    if problem.ridge is None:  # then only rounding can make a fit worse than its constant
        explained = jnp.maximum(explained, 0)

    inverse_factor = rank_mask = robust = None
    if cov is not None:
        assert isinstance(solution, Solution)
        inverse_factor = split(top_of(problem, found.factor), problem.dtype)
        rank_mask = jnp.broadcast_to(solution.rank_mask, (*batch, problem.rows.P))
        if cov != "classical":
            sums, is_defined, df_test = sandwich.meat(problem, solution, found, cov, nobs, df_resid)
            meat = masked(is_defined, divide(sums, rss[..., None, None]), jnp.nan)
            robust = Robust(split(meat, problem.dtype), output.for_all_targets(df_test))
    return Estimates(
        coef=split(output.unrounded(coef), problem.dtype),
        status=verdicts.to_status(solution.verdict),
        rank=masked(output.valid, solution.rank_mask.sum(-1)).astype(jnp.int32),
        nobs=nobs.astype(jnp.int32),
        rss=output.per_target(rss),
        df_resid=output.for_all_targets(df_resid),
        dispersion=output.per_target(divide(rss, df_resid[..., None], jnp.nan)),
        parameters=output.for_all_targets(parameters),
        root_rss=output.per_target(root(rss)),
        root_explained=output.per_target(root(explained) - root(-explained)),
        varies=jnp.broadcast_to(varies, rss.shape),
        root_rounding=output.per_target(root(jnp.where(rss <= rounding, rounding, 0))),
        constant=constant,
        log_weight=output.for_all_targets(totals.log_weight),
        rank_tolerance=jnp.broadcast_to(problem.rank_tolerance, batch).astype(jnp.float32),
        inverse_factor=inverse_factor,
        rank_mask=rank_mask,
        robust=robust,
        prior=None if problem.ridge is None else _prior(problem, coef, output),
        intercept=problem.intercept,
        multi_target=multi_target,
    )


class WorkingEstimates:
    """`Estimates` in float64, with a target axis, and with zeros in place of NaN.

    A statistic is computed from these and gets its NaN last, so that no gradient meets one.
    """

    def __init__(self, stored: Estimates) -> None:
        in_range = jnp.isfinite(stored.root_rss)
        valid = in_range.all(-1) if stored.multi_target else in_range

        def per_target(values: Array) -> Array:
            return finite(to_float64(values if stored.multi_target else values[..., None]))

        def per_problem(values: Array) -> Array:
            return finite(to_float64(values))[..., None]

        self.stored, self.intercept = stored, stored.intercept
        self.output = Output(valid, stored.rss.dtype, stored.multi_target)
        self.coef = per_target(join(stored.coef))
        self.rss = per_target(stored.root_rss) ** 2
        self.root_rounding = per_target(stored.root_rounding)
        root_explained = per_target(stored.root_explained)
        self.explained = root_explained * abs(root_explained)
        self.df_resid = per_problem(stored.df_resid)
        self.df_test = per_problem(stored.robust.df_test) if stored.robust else self.df_resid
        self.parameters = per_problem(stored.parameters)
        self.centred = per_problem(stored.constant.any(-1))
        self.log_weight = per_problem(stored.log_weight)
        self.nobs = self.df_resid + self.parameters  # `stored.nobs` stops at 2³¹ − 1
        self.dispersion = divide(self.rss, self.df_resid)

        # Of the marginal likelihood: the rows less the directions with a flat prior.
        self.marginal_count = jnp.round(self.nobs) - per_problem(stored.rank)
        self.penalised_rss, self.log_determinant_of_ridge = self.rss, jnp.zeros(())
        if stored.prior is not None:
            self.marginal_count += per_problem(stored.prior.rank)
            self.penalised_rss += per_target(stored.prior.root_penalty) ** 2
            self.log_determinant_of_ridge = per_problem(stored.prior.log_determinant)

    @property
    def meat(self) -> Array | None:
        if self.stored.robust is None:
            return None
        return finite(join(self.stored.robust.meat)) * self.rss[..., None, None]

    @property
    def inverse_factor(self) -> Array:
        return self._factor_and_mask()[0]

    @property
    def range_factor(self) -> Array:
        factor, rank_mask = self._factor_and_mask()
        return masked_columns(rank_mask, factor)

    @property
    def null_basis(self) -> Array:
        factor, rank_mask = self._factor_and_mask()
        return masked_columns(~rank_mask, factor)

    def _factor_and_mask(self) -> tuple[Array, Array]:
        if self.stored.inverse_factor is None or self.stored.rank_mask is None:
            raise ValueError("this statistic needs the covariance, but the fit used cov=None")
        return join(self.stored.inverse_factor), self.stored.rank_mask
