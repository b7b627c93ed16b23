"""The few numbers that a `Fit` stores, from which every statistic follows."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .. import _kernels
from .._algebra import divide, finite, only, root
from .._pairs import Pair, join, split
from .._problem import INVALID_INPUT, Problem, Solution, Totals, static, wide
from .._solver import derivative
from . import sandwich
from .influence import parameters


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Estimates:
    """Arrays as users see them: rounded, NaN where a problem failed, k only if `multi_target`."""

    coef: Pair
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
    centred: Array
    log_weight: Array  # Σ log w
    tolerance: Array  # of the rank decision
    basis: Pair | None  # see `Solution`
    kept: Array | None
    meat: Array | None  # (..., k, P, P): a robust covariance is rss·F·meat·F'
    intercept: bool = static()
    multi_target: bool = static()


class Output(NamedTuple):
    """Turns a float64 result, with targets on its last axis, into what users see."""

    valid: Array
    dtype: Any
    multi_target: bool

    def precise(self, values: Array, targets: bool = True) -> Array:
        values = only(self.valid, values, jnp.nan)
        return values[..., 0] if targets and not self.multi_target else values

    def __call__(self, values: Array, targets: bool = True) -> Array:
        return self.precise(values, targets).astype(self.dtype)


def output_for(problem: Problem, solution: Solution, multi_target: bool) -> Output:
    return Output(solution.status != INVALID_INPUT, problem.dtype, multi_target)


def estimate(
    problem: Problem,
    solution: Solution,
    cov: Any,
    multi_target: bool,
    behind: tuple[Totals, Array] | None = None,
) -> Estimates:
    """`behind` has the totals and the extra residual sum of the rows behind a condensed problem."""
    output, batch = output_for(problem, solution, multi_target), solution.status.shape
    totals, leftover = behind or (_kernels.totals(problem), 0)
    totals = jax.tree.map(lambda a: only(output.valid, a), totals)
    nobs = totals.nobs if behind else only(output.valid, solution.nobs)
    rss = only(output.valid, derivative.residual_sum(problem, solution) + leftover)
    used = only(output.valid, parameters(problem, solution))
    df_resid = jnp.maximum(nobs - used, 0) if problem.ridge is None else nobs - used
    centred = ((totals.levels != 0) & jnp.isfinite(totals.levels)).any(-1) | problem.intercept
    level = totals.weight[..., None] * totals.mean**2
    # A constant y has no spread to explain, though rounding leaves it some.
    baseline = only(totals.spread > 1e-30 * level, totals.spread) + only(~centred, level)

    basis = kept = meat = None
    if cov is not None:
        basis = split(derivative.basis(problem, solution), problem.dtype)
        kept = jnp.broadcast_to(solution.kept, (*batch, problem.P))
        if cov != "classical":
            sums, defined = sandwich.meat(problem, solution, cov, nobs, df_resid)
            meat = only(defined, divide(sums, rss[..., None, None]), jnp.nan).astype(problem.dtype)
    return Estimates(
        coef=split(output.precise(derivative.coefficients(problem, solution)), problem.dtype),
        status=solution.status,
        rank=only(output.valid, solution.kept.sum(-1)).astype(jnp.int32),
        nobs=nobs.astype(jnp.int32),
        rss=output(rss),
        df_resid=output(df_resid, False),
        dispersion=output(divide(rss, df_resid[..., None], jnp.nan)),
        parameters=output(used, False),
        root_rss=output(root(rss)),
        root_explained=output(root(baseline - rss) - root(rss - baseline)),
        varies=jnp.broadcast_to(baseline > 0, rss.shape),
        centred=centred,
        log_weight=output(totals.log_weight, False),
        tolerance=jnp.broadcast_to(problem.rank_tolerance(), batch).astype(jnp.float32),
        basis=basis,
        kept=kept,
        meat=meat,
        intercept=problem.intercept,
        multi_target=multi_target,
    )


class Opened:
    """`Estimates` in float64, with a target axis, and with zeros in place of NaN.

    A statistic is computed from these and gets its NaN last, so that no gradient meets one.
    """

    def __init__(self, stored: Estimates) -> None:
        in_range = jnp.isfinite(stored.root_rss)
        valid = in_range.all(-1) if stored.multi_target else in_range

        def per_target(values: Array) -> Array:
            return finite(wide(values if stored.multi_target else values[..., None]))

        def per_problem(values: Array) -> Array:
            return finite(wide(values))[..., None]

        self.stored, self.intercept = stored, stored.intercept
        self.output = Output(valid, stored.rss.dtype, stored.multi_target)
        self.coef = per_target(join(stored.coef))
        self.rss, explained = per_target(stored.root_rss) ** 2, per_target(stored.root_explained)
        self.explained = explained * abs(explained)
        self.df_resid, self.parameters = (
            per_problem(stored.df_resid),
            per_problem(stored.parameters),
        )
        self.centred, self.log_weight = per_problem(stored.centred), per_problem(stored.log_weight)
        self.nobs = self.df_resid + self.parameters  # `stored.nobs` stops at 2³¹ − 1
        self.dispersion = divide(self.rss, self.df_resid)

    @property
    def meat(self) -> Array | None:
        meat = self.stored.meat
        return None if meat is None else finite(wide(meat)) * self.rss[..., None, None]

    @property
    def basis(self) -> Array:
        if self.stored.basis is None:
            raise ValueError("this statistic needs the covariance, but the fit used cov=None")
        return join(self.stored.basis)

    def columns(self, kept: bool) -> Array:
        """F if `kept`, else the null basis, with zeros in the other columns."""
        basis = self.basis
        assert self.stored.kept is not None
        return jnp.where((self.stored.kept == kept)[..., None, :], basis, 0)
