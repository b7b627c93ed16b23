"""From moments to a judged solution: Cholesky, one Newton step, and a second where it is needed.

The second step takes the moments of the residuals. For an ill-conditioned problem it also takes
those of X·F, which is nearly orthonormal, and so corrects the factor F itself (Cholesky QR twice).
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._algebra import matmul, only, short_sum
from .._problem import (
    INVALID_INPUT,
    OK,
    RANK_DEFICIENT,
    ROUGH,
    SKEWED,
    UNSETTLED,
    Moments,
    Problem,
    Solution,
)
from .limits import SMALLEST_MOMENT, limits

UNROLLED_COLUMNS = 5


def _by_library(G: Array) -> Array:
    lower = lax.linalg.cholesky(G, symmetrize_input=False)
    identity = jnp.broadcast_to(jnp.eye(G.shape[-1]), G.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).mT


def _one_at_a_time(G: Array) -> Array:
    """A batched LAPACK call waits on XLA's thread pool, so several at once can deadlock it."""
    return lax.map(_by_library, G.reshape(math.prod(G.shape[:-2]), *G.shape[-2:])).reshape(G.shape)


def inverse_factor(G: Array) -> Array:
    """Upper triangular F with FF' = G⁻¹; NaN if G is not positive definite."""
    P = G.shape[-1]
    if not 0 < P <= UNROLLED_COLUMNS:
        return lax.platform_dependent(G, cpu=_one_at_a_time, default=_by_library)
    L: dict[tuple[int, int], Array] = {}
    F = {(i, j): jnp.zeros(G.shape[:-2]) for i in range(P) for j in range(P)}
    for j in range(P):
        F[j, j] = 1 / jnp.sqrt(G[..., j, j] - sum(L[j, t] ** 2 for t in range(j)))
        for i in range(j + 1, P):
            L[i, j] = (G[..., i, j] - sum(L[i, t] * L[j, t] for t in range(j))) * F[j, j]
        for i in range(j):
            F[i, j] = -sum(L[j, t] * F[i, t] for t in range(i, j)) * F[j, j]
    return jnp.stack(list(F.values()), -1).reshape(G.shape)


def _with_unit_diagonal(G: Array, dead: Array) -> Array:
    """An all-zero column gets a pivot of 1, which leaves its coefficient at 0."""
    return jnp.where(jnp.eye(G.shape[-1], dtype=bool) & dead[..., None], 1, G)


def factor(gram: Array, ridge: Array) -> tuple[Array, Array]:
    """The inverse factor of X'WX + Λ, and the diagonal of that matrix."""
    G = gram + ridge[..., None] * jnp.eye(gram.shape[-1])
    diagonal = jnp.diagonal(G, axis1=-2, axis2=-1)
    return inverse_factor(_with_unit_diagonal(G, diagonal == 0)), diagonal


def _step(basis: Array, slope: Array, coef: Array, squares: Array, ridge: Array) -> tuple:
    """The minimum and its residual sum, from the score at `coef` in the basis's coordinates."""
    step = matmul(basis, slope)
    rss = squares - short_sum(slope**2 + ridge[..., None] * step * (2 * coef + step), -2)
    return coef + step, rss


def first_pass(problem: Problem, moments: Moments, full: bool) -> Solution:
    """Solve, and judge the result by the `limits` of a solution that is `full` or not."""
    limit, ridge = limits(problem, full), problem.penalty()
    basis, diagonal = factor(moments.gram, ridge)
    slope = matmul(basis.mT, moments.cross)
    coef, rss = _step(basis, slope, jnp.zeros(()), moments.squares, ridge)

    variances = jnp.where(diagonal == 0, 0, short_sum(basis**2))
    inflation = short_sum(variances * diagonal)
    scale = moments.squares + short_sum(coef**2 * diagonal[..., None], -2)
    drift = (inflation * short_sum(variances))[..., None] * scale * limit.drift
    rough = ~(rss >= scale * limit.cancellation) | (drift > short_sum(coef**2, -2))
    tiny = ((diagonal > 0) & (diagonal < SMALLEST_MOMENT)).any(-1)
    size = short_sum(diagonal) + (0 if problem.separate else short_sum(moments.squares))

    status = jnp.broadcast_to(_settled(diagonal != 0), problem.batch)
    status = jnp.where(rough.any(-1) | (inflation > limit.refine), ROUGH, status)
    status = jnp.where(inflation > limit.whiten, SKEWED, status)
    status = jnp.where(tiny | ~(inflation < limit.trust), UNSETTLED, status)
    status = jnp.where(jnp.isfinite(size), status, UNSETTLED if limit.overflow else INVALID_INPUT)
    status = jnp.where(((ridge >= 0) & jnp.isfinite(ridge)).all(-1), status, INVALID_INPUT)

    usable = (status != INVALID_INPUT) & (status != UNSETTLED)
    found = coef, basis, jnp.maximum(rss, 0), moments.nobs
    coef, basis, rss, nobs = (only(usable, a) for a in found)
    kept = jnp.broadcast_to(diagonal != 0, (*status.shape, problem.P))
    return Solution(coef, status, basis, kept, rss, nobs)


def _settled(kept: Array) -> Array:
    return jnp.where(kept.all(-1), OK, RANK_DEFICIENT).astype(jnp.int8)


SecondPass = Callable[[Array, Array | None], Moments]  # as `portable.moments`, from coef and basis


def _refined(first: Solution, ridge: Array, basis: Array, slope: Array, squares: Array) -> Solution:
    wanted = first.status >= ROUGH
    coef, rss = _step(basis, slope, first.coef, squares, ridge)
    return first._replace(
        coef=only(wanted, coef, first.coef),
        status=jnp.where(wanted, _settled(first.kept), first.status),
        basis=only(wanted, basis, first.basis),
        rss=None if first.rss is None else only(wanted, jnp.maximum(rss, 0), first.rss),
    )


def by_residuals(first: Solution, ridge: Array, moments: SecondPass) -> Solution:
    again = moments(first.coef, None)
    slope = matmul(first.basis.mT, again.cross - ridge[..., None] * first.coef)
    return _refined(first, ridge, first.basis, slope, again.squares)


def whiten(first: Solution, ridge: Array, moments: SecondPass) -> Solution:
    F, again = first.basis, moments(first.coef, first.basis)
    G = again.gram + matmul(F.mT, ridge[..., None] * F)
    correction = inverse_factor(_with_unit_diagonal(G, ~first.kept))
    slope = matmul(correction.mT, again.cross - matmul(F.mT, ridge[..., None] * first.coef))
    return _refined(first, ridge, matmul(F, correction), slope, again.squares)


def refine(first: Solution, ridge: Array, moments: SecondPass) -> Solution:
    """Take the second step for the problems that were judged ROUGH or SKEWED."""
    need = (first.status >= ROUGH).any().astype(jnp.int32) + (first.status == SKEWED).any()
    ways = (functools.partial(way, first, ridge, moments) for way in (by_residuals, whiten))
    return lax.switch(need, [lambda: first, *ways])
