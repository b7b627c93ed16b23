"""From moments to a judged solution: Cholesky, one Newton step, and a second where it is needed.

The second step takes the moments of the residuals. For an ill-conditioned problem it also takes
those of X·F, which is nearly orthonormal, and so corrects the factor F itself: Cholesky QR twice.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from ..._core import verdicts
from ..._core.linalg import matmul, short_sum
from ..._core.masking import divide, masked
from ..._core.rows import Rows
from ..._core.solution import Solution
from ..._jax.float64 import to_float64
from ..interface import Pass
from ..results import Moments
from ..tolerances import Tolerances

UNROLLED_COLUMNS = 5  # the spelt-out factor has P³/3 operations to compile

SecondPass: TypeAlias = Callable[[Array, Array | None], Moments]  # `moments`, from coef and F


def _by_library(A: Array) -> Array:
    lower = lax.linalg.cholesky(A, symmetrize_input=False)
    identity = jnp.broadcast_to(jnp.eye(A.shape[-1]), A.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).mT


def _one_at_a_time(A: Array) -> Array:
    """A batched LAPACK call waits on XLA's thread pool, so several at once can deadlock it."""
    return lax.map(_by_library, A.reshape(math.prod(A.shape[:-2]), *A.shape[-2:])).reshape(A.shape)


@Pass
def inverse_factor(A: Array, added: Array) -> Array:
    """Upper triangular F with FF' = (A + diag(added))⁻¹; NaN if that is not positive definite.

    A dead column is all zero. A 1 that is `added` there leaves its coefficient at 0.
    """
    P = A.shape[-1]
    A = A + jnp.where(jnp.eye(P, dtype=bool), to_float64(added)[..., None], 0)
    if not 0 < P <= UNROLLED_COLUMNS:
        return lax.platform_dependent(A, cpu=_one_at_a_time, default=_by_library)
    L: dict[tuple[int, int], Array] = {}
    F = {(i, j): jnp.zeros(A.shape[:-2]) for i in range(P) for j in range(P)}
    for j in range(P):
        F[j, j] = 1 / jnp.sqrt(A[..., j, j] - sum(L[j, t] ** 2 for t in range(j)))
        for i in range(j + 1, P):
            L[i, j] = (A[..., i, j] - sum(L[i, t] * L[j, t] for t in range(j))) * F[j, j]
        for i in range(j):
            F[i, j] = -sum(L[j, t] * F[i, t] for t in range(i, j)) * F[j, j]
    return jnp.stack(list(F.values()), -1).reshape(A.shape)


def _or_zero(ridge: Array | None) -> Array:
    return jnp.zeros(1) if ridge is None else ridge


def factor(gram: Array, ridge: Array | None) -> tuple[Array, Array]:
    """The inverse factor of X'WX + Λ, and the diagonal of that matrix."""
    diagonal = jnp.diagonal(gram, axis1=-2, axis2=-1) + _or_zero(ridge)
    return inverse_factor(gram, jnp.where(diagonal == 0, 1, _or_zero(ridge))), diagonal


def newton_step(
    F: Array, score: Array, coef: Array, squares: Array, ridge: Array
) -> tuple[Array, Array]:
    """The minimum and its rss, from F'·score and the sum of squares at `coef`."""
    step = matmul(F, score)
    rss = squares - short_sum(score**2 + ridge[..., None] * step * (2 * coef + step), -2)
    return coef + step, rss


def cancellation(inflation: Array, scale: Array, rss: Array) -> Array:
    ratios = jnp.where(scale > 0, divide(scale, rss, jnp.inf), 0)
    return inflation + ratios.max(-1, initial=0)


def solve(rows: Rows, moments: Moments, ridge: Array | None, tolerances: Tolerances) -> Solution:
    batch = rows.batch_with(ridge)
    F, diagonal = factor(moments.gram, ridge)
    ridge = _or_zero(ridge)
    coef, rss = newton_step(F, matmul(F.mT, moments.cross), jnp.zeros(()), moments.squares, ridge)

    variances = jnp.where(diagonal == 0, 0, short_sum(F**2))
    inflation = short_sum(variances * diagonal)
    scale = moments.squares + short_sum(coef**2 * diagonal[..., None], -2)
    drift = (inflation * short_sum(variances))[..., None] * scale * tolerances.drift
    is_inexact = ~(rss >= scale * tolerances.least_rss_share) | (drift > short_sum(coef**2, -2))
    is_tiny = ((diagonal > 0) & (diagonal < tolerances.smallest_moment)).any(-1)
    size = short_sum(diagonal) + (0 if rows.independent_targets else short_sum(moments.squares))

    # A later finding overrides an earlier one.
    findings = (
        (is_inexact.any(-1), verdicts.NEEDS_REFINEMENT),
        (inflation > tolerances.inflation_for_refinement, verdicts.NEEDS_REFINEMENT),
        (inflation > tolerances.inflation_for_cholesky_qr2, verdicts.NEEDS_CHOLESKY_QR2),
        (is_tiny | ~(inflation < tolerances.inflation_for_qr), verdicts.NEEDS_QR),
        (~jnp.isfinite(size), verdicts.NEEDS_QR if tolerances.may_overflow else verdicts.INVALID),
        (~((ridge >= 0) & jnp.isfinite(ridge)).all(-1), verdicts.INVALID),
    )
    verdict = jnp.broadcast_to(verdicts.by_rank((diagonal != 0).all(-1)), batch)
    for applies, finding in findings:
        verdict = jnp.where(applies, finding, verdict)

    is_usable = verdicts.is_solved(verdict) | verdicts.needs_second_pass(verdict)
    return Solution(
        coef=masked(is_usable, coef),
        verdict=verdict,
        inverse_factor=masked(is_usable, F),
        rank_mask=jnp.broadcast_to(diagonal != 0, (*batch, rows.P)),
        rss=masked(is_usable, jnp.maximum(rss, 0)),
        nobs=masked(is_usable, moments.nobs),
        cancellation=masked(is_usable, cancellation(inflation, scale, rss)),
    )


def _second_step(first: Solution, ridge: Array, F: Array, score: Array, squares: Array) -> Solution:
    wanted = verdicts.needs_second_pass(first.verdict)
    coef, rss = newton_step(F, score, first.coef, squares, ridge)
    return first._replace(
        coef=masked(wanted, coef, first.coef),
        verdict=jnp.where(wanted, verdicts.by_rank(first.rank_mask.all(-1)), first.verdict),
        inverse_factor=masked(wanted, F, first.inverse_factor),
        rss=masked(wanted, jnp.maximum(rss, 0), first.rss),
    )


def iterative_refinement(first: Solution, ridge: Array | None, moments: SecondPass) -> Solution:
    F, ridge, again = first.inverse_factor, _or_zero(ridge), moments(first.coef, None)
    score = matmul(F.mT, again.cross - ridge[..., None] * first.coef)
    return _second_step(first, ridge, F, score, again.squares)


def cholesky_qr2(first: Solution, ridge: Array | None, moments: SecondPass) -> Solution:
    F, ridge = first.inverse_factor, _or_zero(ridge)
    again = moments(first.coef, F)
    correction = inverse_factor(again.gram + matmul(F.mT, ridge[..., None] * F), ~first.rank_mask)
    score = matmul(correction.mT, again.cross - matmul(F.mT, ridge[..., None] * first.coef))
    return _second_step(first, ridge, matmul(F, correction), score, again.squares)


def refine(first: Solution, ridge: Array | None, moments: SecondPass) -> Solution:
    """The cheapest second pass that serves all problems of the batch."""
    needs_any = verdicts.needs_second_pass(first.verdict).any()
    needs_factor = (first.verdict == verdicts.NEEDS_CHOLESKY_QR2).any()
    ways: list[Callable[[], Solution]] = [
        lambda: first,
        functools.partial(iterative_refinement, first, ridge, moments),
        functools.partial(cholesky_qr2, first, ridge, moments),
    ]
    return lax.switch(needs_any.astype(jnp.int32) + needs_factor, ways)
