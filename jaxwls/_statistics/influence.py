"""Leverage, and what would change if a row were left out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.batches import overwrite
from .._core.layouts import dense
from .._core.masking import divide, finite, root
from .._core.problem import Problem
from .._core.solution import Complete, DualSolution, Solution
from .._jax.autodiff import accelerated
from .._jax.float64 import to_float64
from .._kernels.portable.sums import fitted_values
from .._kernels.tolerances import LEAST_ONE_MINUS_LEVERAGE, ROUNDING, growth
from .._solver import derivatives
from .._solver.derivatives import Results
from .._solver.heavy_fit import HeavyFit, heavy_fit
from .._solver.heavy_rows import NO_ROW
from .._solver.inverse import apply_inverse
from .._solver.stacked import top_of
from .noise import rss_of_exact_fit
from .totals import totals_of

# The rss without a row is a difference. Below this share of the whole rss it has less than four
# digits left in float64, and the row's studentized residual is given as infinite.
LEAST_RSS_SHARE = 1e-10
# So it is where the solver's error leaves fewer digits, but that error is never above 1e-7.
ERROR_MARGIN, MOST_RSS_SHARE = 1e5, 1e-3


class Influence(NamedTuple):
    """The public `Diagnostics` in float64, where all but `leverage` have an axis of targets."""

    fitted: Array
    residuals: Array
    leverage: Array
    loo_residuals: Array
    studentized: Array
    cooks_distance: Array


def _stored_lengths(problem: Problem, solution: DualSolution) -> Array:
    shape = (*solution.verdict.shape, problem.rows.n)
    return jnp.broadcast_to(solution.subspace.squared_lengths, shape)


def _computed_lengths(problem: Problem, solution: DualSolution) -> Array:
    X = problem.rows.cleaned()[0]
    return (X * apply_inverse(problem, solution, X.mT).mT).sum(-1)


def _nearly_exact_rows(problem: Problem, solution: Complete, found: Results) -> HeavyFit | None:
    """The heavy rows, but for those whose leverage is so small that 1 − h would lose it."""
    if (heavy := heavy_fit(problem, solution, found)) is None:
        return None
    return heavy._replace(places=jnp.where(heavy.one_minus_leverage < 0.9, heavy.places, NO_ROW))


def _leverage_and_fitted(
    problem: Problem, solution: Complete, found: Results, heavy: HeavyFit | None
) -> tuple[Array, Array]:
    """The fitted values are NaN where x is not finite."""
    rows, w = problem.rows, problem.rows.weights()
    lengths, fitted = found.projections or (
        accelerated(_stored_lengths, _computed_lengths, problem, solution),
        fitted_values(rows, top_of(problem, found.unknowns)),
    )
    is_fine = jnp.isfinite(fitted[..., 0]) & jnp.isfinite(dense(rows.y)).all(-1) & jnp.isfinite(w)
    leverage = jnp.where(is_fine, w, 0) * jnp.where(is_fine, lengths, 0)
    if heavy is not None:
        leverage = overwrite(heavy.places, 1 - heavy.one_minus_leverage, leverage)
    return leverage, fitted


def hat_trace(problem: Problem, solution: Complete, found: Results) -> Array:
    """The effective number of parameters."""
    rank = to_float64(solution.rank_mask.sum(-1))
    if problem.ridge is None:
        return rank
    if isinstance(solution, DualSolution):
        heavy = _nearly_exact_rows(problem, solution, found)
        return _leverage_and_fitted(problem, solution, found, heavy)[0].sum(-1)
    variances = (derivatives.range_factor(problem, solution, found) ** 2).sum(-1)
    return rank - (finite(problem.ridge_diagonal()) * variances).sum(-1)


def influence(problem: Problem, solution: Complete) -> Influence:
    def in_float64(problem: Problem, solution: Complete) -> Influence:
        # Where leverage is near 1 the terms of a gradient cancel, so they must add in float64.
        ridge = None if problem.ridge is None else to_float64(problem.ridge)
        rows = problem.rows.map_rows(to_float64)
        if isinstance(solution, Solution) and solution.heavy is None:  # one pass adds all of dX
            rows = rows.replace(X=problem.rows.X)
        return _influence(problem.replace(rows=rows, ridge=ridge), solution)

    return accelerated(_influence, in_float64, problem, solution)


def _least_rss_share(problem: Problem, solution: Complete) -> Array:
    """The least share of the rss that means anything, (..., 1, 1)."""
    # For float32 results the solver may stop at the normal equations. Otherwise it equals QR.
    loss = solution.cancellation if problem.is_single else jnp.sqrt(solution.cancellation)
    error = ROUNDING * growth(problem.rows) * loss
    return jnp.clip(ERROR_MARGIN * error, LEAST_RSS_SHARE, MOST_RSS_SHARE)[..., None, None]


def _influence(problem: Problem, solution: Complete) -> Influence:
    of_primal = ("factor", "projections") if isinstance(solution, Solution) else ()
    found = derivatives.results(problem, solution, "rss", *of_primal)
    parameters = hat_trace(problem, solution, found)[..., None, None]
    coef, heavy = top_of(problem, found.unknowns), _nearly_exact_rows(problem, solution, found)
    leverage, fitted = _leverage_and_fitted(problem, solution, found, heavy)
    residuals, one_minus_h = problem.rows.targets() - fitted, 1 - leverage
    if heavy is not None:
        residuals = overwrite(heavy.places, heavy.residuals, residuals)
        one_minus_h = overwrite(heavy.places, heavy.one_minus_leverage, one_minus_h)
    is_known, w = jnp.isfinite(residuals), problem.rows.weights()[..., None]
    is_present = is_known & (w > 0) & jnp.isfinite(w)
    e, w, h = jnp.where(is_known, residuals, 0), jnp.where(is_present, w, 1), leverage[..., None]
    rss = found.rss[..., None, :]
    df_resid = solution.nobs[..., None, None] - parameters

    can_leave = one_minus_h[..., None] > LEAST_ONE_MINUS_LEVERAGE
    one_minus_h = jnp.where(can_leave, one_minus_h[..., None], 0)
    # Each result divides only last, since XLA stores a quotient that several of them share.
    squares = w * e**2
    rest = rss * one_minus_h - squares  # the rss without the row, times 1 − h
    is_gross = rest <= _least_rss_share(problem, solution) * rss * one_minus_h
    studentized = e * root(divide(w * (df_resid - 1), rest))
    studentized = jnp.where(is_gross, jnp.where(e < 0, -jnp.inf, jnp.inf), studentized)
    fixed = lax.stop_gradient(problem)
    has_scatter = (
        rss > rss_of_exact_fit(fixed, totals_of(fixed), coef, parameters[..., 0, 0])[..., None, :]
    )
    cooks_scale = parameters * divide(rss, df_resid)

    def shown(values: Array, is_defined: Array) -> Array:
        return jnp.where(is_present, jnp.where(is_defined, values, jnp.nan), 0)

    return Influence(
        fitted=fitted,
        residuals=residuals,
        leverage=leverage,
        loo_residuals=shown(divide(e, one_minus_h), can_leave),
        studentized=shown(studentized, can_leave & (df_resid > 1) & has_scatter),
        cooks_distance=shown(
            divide(squares * h, one_minus_h**2 * cooks_scale),
            can_leave & (cooks_scale > 0) & has_scatter,
        ),
    )
