"""Leverage, and what would change if a row were left out."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .. import _kernels
from .._algebra import clean_rows, divide, finite, matmul, only, root, ungrouped
from .._autodiff import accelerated
from .._kernels.limits import LEAST_SLACK
from .._problem import Problem, Solution, wide
from .._solver import derivative


class Diagnostics(NamedTuple):
    """One value per row, and per target if there are several; `leverage` has no target axis.

    On a row with zero weight, `fitted` and `residuals` are those of a new point and the rest is 0.
    """

    fitted: Any
    residuals: Any  # y − fitted, not weighted
    leverage: Any  # w·x'(X'WX + Λ)⁻¹x
    loo_residuals: Any  # y minus the prediction of the fit without the row
    studentized: Any  # √w·residual over its standard deviation, estimated without the row
    cooks_distance: Any


def factor(problem: Problem, solution: Solution) -> Array:
    return jnp.where(solution.kept[..., None, :], derivative.basis(problem, solution), 0)


def _stored_lengths(problem: Problem, solution: Solution) -> Array:
    return jnp.broadcast_to(solution.subspace.lengths, (*solution.status.shape, problem.n))


def _lengths(problem: Problem, solution: Solution) -> Array:
    X = clean_rows(problem)[0]
    return (X * derivative.apply_inverse(problem, solution, X.mT).mT).sum(-1)


def leverage(problem: Problem, solution: Solution) -> tuple[Array, Array]:
    """Leverage, and fitted values: NaN where x is not finite. Groups come back `ungrouped`."""
    coef = derivative.coefficients(problem, solution)
    rows, F, coef = ungrouped(
        problem, None if solution.basis is None else factor(problem, solution), coef
    )
    if F is None:
        X = clean_rows(problem)[0]
        lengths = accelerated(_stored_lengths, _lengths, problem, solution)
        fitted = only(jnp.isfinite(problem.X).all(-1), matmul(X, coef), jnp.nan)
    else:
        lengths, fitted = _kernels.lengths_and_fitted(rows, F, coef)
    w = rows.weights()
    fine = jnp.isfinite(fitted[..., 0]) & jnp.isfinite(rows.y).all(-1) & jnp.isfinite(w)
    return jnp.where(fine, w, 0) * jnp.where(fine, lengths, 0), fitted


def parameters(problem: Problem, solution: Solution) -> Array:
    """The trace of the hat matrix."""
    rank = wide(solution.kept.sum(-1))
    if problem.ridge is None:
        return rank
    if solution.basis is None:
        return leverage(problem, solution)[0].sum(-1)
    return rank - (finite(problem.penalty()) * (factor(problem, solution) ** 2).sum(-1)).sum(-1)


def diagnose(problem: Problem, solution: Solution) -> Diagnostics:
    def widened(problem: Problem, solution: Solution) -> Diagnostics:
        # Where leverage is near 1 the terms of a gradient cancel, so they must add in float64.
        return _diagnose(jax.tree.map(wide, problem.replace(sources=None)), solution)

    return accelerated(_diagnose, widened, problem, solution)


def _diagnose(problem: Problem, solution: Solution) -> Diagnostics:
    used = parameters(problem, solution)
    h, fitted = leverage(problem, solution)
    residuals = wide(problem.y) - fitted
    known, w = jnp.isfinite(residuals), problem.weights()[..., None]
    present = known & (w > 0) & jnp.isfinite(w)
    e, w, h = jnp.where(known, residuals, 0), jnp.where(present, w, 1), h[..., None]
    rss = derivative.residual_sum(problem, solution)[..., None, :]
    df_resid = (solution.nobs - used)[..., None, None]

    slack = jnp.where(1 - h > LEAST_SLACK, 1 - h, 0)
    loo = divide(e, slack)
    variance_without = divide(rss - w * e * loo, df_resid - 1)
    scale = root(variance_without * slack / w)
    cooks_scale = used[..., None, None] * divide(rss, df_resid)

    def shown(values: Array, defined: Array) -> Array:
        return jnp.where(present, jnp.where(defined, values, jnp.nan), 0)

    return Diagnostics(
        fitted=fitted,
        residuals=residuals,
        leverage=h[..., 0],
        loo_residuals=shown(loo, slack > 0),
        studentized=shown(divide(e, scale), scale > 0),
        cooks_distance=shown(divide(w * loo**2 * h, cooks_scale), (slack > 0) & (cooks_scale > 0)),
    )
