"""Singular problems at nearly the speed of Cholesky: short ones, and those with dependent columns.

Pivoted Cholesky picks *basic* columns until the others are nearly spanned, and so gives a null
vector for each of those. Moments cannot tell a dependence from a near one, or from a direction that
only light rows see. So the rank is accepted only if it equals the number of rows, or if every row,
whatever its weight, is orthogonal to the null vectors. All that is left in doubt goes to QR.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core import verdicts
from ..._core.groups import summed
from ..._core.linalg import matmul
from ..._core.masking import divide, finite, masked, masked_columns
from ..._core.rows import Rows
from ..._core.solution import Solution
from ..._jax.float64 import to_float64
from ..results import Moments
from ..tolerances import LEAST_PIVOT, MOST_MEAN_INFLATION, Tolerances
from . import cholesky


class RowSums(NamedTuple):
    """The passes over a problem's rows, however those are read."""

    n: int
    moments: Callable[[Array | None], Moments]  # from the coefficients
    violations: Callable[[Array], Array]  # from the null vectors


def violations(rows: Rows, null: Array, tolerance: Array) -> Array:
    """How often a row with weight is not orthogonal to a null vector, relative to their terms."""

    def count(rows: Rows, null: Array, tolerance: Array) -> Array:
        X, _, w = rows.cleaned()
        allowed = tolerance[..., None, None] ** 2 * matmul(X**2, null**2)
        return masked(w > 0, ~(matmul(X, null) ** 2 <= allowed), False).sum((-2, -1))

    return summed(count, rows, null, jnp.broadcast_to(tolerance, null.shape[:-2]))


class _Elimination(NamedTuple):
    """Column t of each matrix is from step t."""

    lower: Array  # the factor
    inverse: Array
    shares: Array  # of each column outside the basic ones
    step: Array  # at which each column became basic, or −1


def _pivoted_factor(A: Array, nobs: Array, ones: bool, most: int) -> tuple[Array, Array]:
    """For a unit diagonal: F in the basic columns and null vectors in the rest, and the mask."""
    columns, steps = jnp.arange(A.shape[-1]), jnp.arange(min(A.shape[-1], most))

    def eliminate(t: Array, state: _Elimination) -> _Elimination:
        is_basic = state.step >= 0
        shares = jnp.where(is_basic, 0, state.shares)
        pivot = jnp.where(t < ones, 0, shares.argmax(-1))[..., None]
        share = jnp.take_along_axis(shares, pivot, -1)
        goes_on = (share > LEAST_PIVOT) & (t < nobs[..., None])
        scale, at_pivot = jnp.where(goes_on, lax.rsqrt(share), 0), goes_on & (columns == pivot)
        column, row = (jnp.take_along_axis(a, pivot[..., None], -2) for a in (A, state.lower))
        lower = masked(~is_basic, column[..., 0, :] - (state.lower * row).sum(-1)) * scale
        inverse = (at_pivot - (state.inverse * row).sum(-1)) * scale
        return _Elimination(
            lower=state.lower.at[..., t].set(lower),
            inverse=state.inverse.at[..., t].set(inverse),
            shares=shares - lower**2,
            step=jnp.where(at_pivot, t, state.step),
        )

    nothing, diagonal = jnp.zeros((*A.shape[:-1], len(steps))), jnp.diagonal(A, 0, -2, -1)
    start = _Elimination(nothing, nothing, diagonal, jnp.full(diagonal.shape, -1))
    end = lax.fori_loop(0, len(steps), eliminate, start)
    is_basic = end.step >= 0
    mixes = masked(is_basic, to_float64(end.step[..., None] == steps), -end.lower)
    return matmul(end.inverse, mixes.mT) + masked_columns(
        ~is_basic, jnp.eye(len(columns))
    ), is_basic


def solve(rows: Rows, sums: RowSums, rank_tolerance: Array, tolerances: Tolerances) -> Solution:
    """For problems without a ridge. The verdict is `NEEDS_QR` where the result is no use."""
    plain, P = sums.moments(None), rows.P
    diagonal, is_slope = jnp.diagonal(plain.gram, 0, -2, -1), jnp.arange(P) >= rows.ones
    scales = divide(1, jnp.sqrt(diagonal), 1)[..., None]
    gram, nobs = finite(scales * plain.gram * scales.mT), plain.nobs
    unit, is_basic = _pivoted_factor(gram, nobs, rows.ones, sums.n)
    rank, inflation = is_basic.sum(-1), (masked_columns(is_basic, unit) ** 2).sum((-2, -1))
    F, has_residuals = masked_columns(is_basic, scales * unit), rank < nobs

    # An entry within its error of zero is zero, as in `_solver/rank_revealing_qr.py`.
    sizes = masked_columns(~is_basic & (diagonal > 0), unit**2)
    rounding = (tolerances.null_space_rounding * inflation[..., None]) ** 2 * sizes.sum(-2)
    data_noise = jnp.where(has_residuals, rank_tolerance**2 * inflation, 0)[..., None]
    is_involved = sizes > rounding[..., None, :]
    is_noise = masked(is_basic, sizes < jnp.maximum(rounding, data_noise)[..., None, :], False)
    null = masked_columns(~is_basic, jnp.where(is_noise, 0, scales * unit / scales.mT))

    counts = is_involved.any(-1) & is_slope
    spread = diagonal.max(-1, where=counts, initial=0) / diagonal.min(
        -1, where=counts, initial=jnp.inf
    )
    is_rounded = (is_involved & is_noise).any((-2, -1))
    most = jnp.where(is_rounded, MOST_MEAN_INFLATION * P, tolerances.inflation_for_null_space)
    size = diagonal.sum(-1) + (0 if rows.independent_targets else plain.squares.sum(-1))
    is_solved = jnp.isfinite(size) & (rank > 0) & (rank < P)
    is_solved &= ~((diagonal > 0) & (diagonal < tolerances.smallest_moment)).any(-1)
    is_solved &= inflation * jnp.maximum(spread, 1) < most
    is_solved &= ~has_residuals | (sums.violations(null) == 0)

    coef = matmul(F, matmul(F.mT, plain.cross))
    again = sums.moments(coef)
    coef, rss = cholesky.newton_step(
        F, matmul(F.mT, again.cross), coef, again.squares, jnp.zeros(1)
    )
    rss = masked(has_residuals, jnp.maximum(rss, 0))
    scale = plain.squares + (coef**2 * diagonal[..., None]).sum(-2)

    null = matmul(null, cholesky.inverse_factor(matmul(null.mT * is_slope, null), is_basic))
    both = jnp.concatenate([jnp.broadcast_to(F, (*coef.shape[:-1], P)), coef], -1)
    F, coef = jnp.split(both - matmul(null, matmul(null.mT * is_slope, both)), [P], -1)
    return Solution(
        coef=masked(is_solved, coef),
        verdict=jnp.where(is_solved, verdicts.RANK_DEFICIENT, verdicts.NEEDS_QR).astype(jnp.int8),
        inverse_factor=masked(is_solved, F + null),
        rank_mask=is_basic,
        rss=masked(is_solved, rss),
        nobs=masked(is_solved, nobs),
        cancellation=masked(is_solved, cholesky.cancellation(inflation, scale, rss)),
    )


def may_apply(verdict: Array, ridge: Array | None) -> Array:
    return (verdict == verdicts.NEEDS_QR) & (True if ridge is None else ~ridge.any(-1))
