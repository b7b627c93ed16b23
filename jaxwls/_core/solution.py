"""Solved problems, in float64. One that is not solved holds zeros."""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from . import verdicts
from .masking import masked


class Coefficients(NamedTuple):
    """All that `solve` needs where nothing is differentiated."""

    coef: Array  # (..., P, k)
    verdict: Array


class HeavyRows(NamedTuple):
    """Up to P rows that count as soft constraints; see `_solver/heavy_rows.py`.

    All but `places` is zero where a problem has fewer.
    """

    places: Array  # (..., H) row numbers, or one past any row
    multipliers: Array  # −W·r, (..., H, k)
    weighted_factor: Array  # W·X·F, (..., H, P); in the dual, for the reduced problem
    stiffness: Array  # W − W·X·FF'·X'W, (..., H, H)


class Solution(NamedTuple):
    coef: Array
    verdict: Array
    # (..., P, P). The columns in `rank_mask` form F, with FF' the inverse of X'WX + Λ that gives
    # the minimum norm. The others span the null space, and are orthonormal but for the intercept.
    inverse_factor: Array
    rank_mask: Array  # (..., P) bool
    rss: Array  # (..., k)
    nobs: Array
    # The inflation plus the largest scale / rss (see `_kernels/tolerances.py`): by about this
    # factor, terms cancel in the squares of a row's residual and of its x'F.
    cancellation: Array
    heavy: HeavyRows | None = None


class Block(NamedTuple):
    """The columns that share one kind of ridge in the dual; see `_solver/dual.py`."""

    ridge: Array  # (..., 1), in this block's coordinates
    S: Array  # (..., p), with zeros for the picked columns
    factor: Array  # F, (..., n, n)
    picked: Array  # (..., n) column numbers
    scales: Array  # (..., n): their √S, or 0 if none were picked


class Subspace(NamedTuple):
    """Coordinates run over the intercept, then each block's span, then each block's picks."""

    live: Array  # (..., n): the rows of X that span it
    blocks: list[Block]
    inverse_factor: Array  # of the reduced problem
    rank_mask: Array
    squared_lengths: Array  # x'(X'WX + Λ)⁻¹x for the live rows


class DualSolution(NamedTuple):
    """A `Solution` with nothing P × P."""

    coef: Array
    verdict: Array
    subspace: Subspace
    rank_mask: Array  # only its count means anything
    rss: Array
    nobs: Array
    cancellation: Array
    heavy: HeavyRows | None = None


Complete: TypeAlias = Solution | DualSolution
Solved: TypeAlias = Coefficients | Solution | DualSolution


def coefficients_only(solved: Solved) -> Coefficients:
    return Coefficients(solved.coef, solved.verdict)


def invalidated(solved: Solved, invalid: Array) -> Solved:
    """Mark more problems as invalid. Their factor may be shared, so it stays."""
    verdict = jnp.where(invalid, verdicts.INVALID, solved.verdict)
    solved = solved._replace(coef=masked(~invalid, solved.coef), verdict=verdict)
    if isinstance(solved, Coefficients):
        return solved
    return solved._replace(rss=masked(~invalid, solved.rss))
