"""Solve the system of `stacked.py` with a solution's own factor, with derivatives of any order.

Let G = FF' be the inverse of A that gives the minimum norm, H = NN' for the null basis N, and D the
identity with a zero for the intercept. At constant rank, A·N = 0 gives dN = −G·dA·N, and

    dG = −G·dA·G + H·dA·GDG + GDG·dA·H
    dH = −G·dA·H − H·dA·G
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import verdicts
from .._core.groups import summed
from .._core.linalg import matmul
from .._core.masking import masked
from .._core.problem import Problem
from .._core.rows import Rows, design_only
from .._core.solution import Complete, DualSolution
from .._jax import backends
from .._jax.autodiff import is_perturbed, perturbed
from .._jax.batching import mapped_like, mapped_like_arguments
from .._jax.float64 import linear_map
from .._kernels import passes
from . import dual
from .stacked import light_rows, slopes, stack, tangent_of, times_the_rest, top_of

# From this many terms in a product with the factor, a CPU's passes beat XLA's fused sums.
LEAST_TERMS_FOR_PASSES = 64


def _gram_times(rows: Rows, v: Array) -> Array:
    X, _, w = rows.cleaned()
    return matmul(X.mT, w[..., None] * matmul(X, v))


def apply_inverse(problem: Problem, solution: Complete, v: Array) -> Array:
    """G·v"""
    return top_of(problem, solved_for(problem, solution, stack(solution, v)))


def solved_for(problem: Problem, solution: Complete, v: Array, null: bool = False) -> Array:
    """G·v, or H·v if `null`, for a stacked v. Both are symmetric."""

    def apply(fixed: tuple[Problem, Complete], v: Array) -> Array:
        return inverse(null, *fixed, v)

    v = jnp.broadcast_to(v, (*solution.verdict.shape, *v.shape[-2:]))
    return linear_map(apply, apply, (problem, solution), v)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@mapped_like_arguments
def inverse(null: bool, problem: Problem, solution: Complete, v: Array) -> Array:
    """Where it is not differentiated, v need not be stacked: the rest is then taken as zero."""
    heavy, (top, below) = None if null else solution.heavy, jnp.split(v, [problem.rows.P], -2)
    in_dual, on_cpu = isinstance(solution, DualSolution), backends.branches_are_free()
    by_passes = on_cpu and problem.rows.P * top.shape[-2] * top.shape[-1] >= LEAST_TERMS_FOR_PASSES

    def apply() -> Array:
        extra = matmul(heavy.weighted_factor.mT, below) if heavy and below.size else 0
        if isinstance(solution, DualSolution):
            result, whitened = dual.apply_inverse(problem.rows, solution.subspace, top, null, extra)
        else:
            B = solution.inverse_factor
            found = passes.transpose_times(Rows(B, top), None) if by_passes else matmul(B.mT, top)
            whitened = masked(solution.rank_mask != null, found)
            z = whitened + extra
            result = passes.times(design_only(B), z) if by_passes else matmul(B, z)
        if heavy is None:
            return stack(solution, result)
        yielded = matmul(heavy.stiffness, below) if below.size else 0
        return stack(solution, result, matmul(heavy.weighted_factor, whitened) - yielded)

    if not (by_passes or (in_dual and on_cpu)):
        return apply()
    # At full rank the null-space terms are zero, and these are large enough to be worth a branch.
    wanted = (solution.verdict == verdicts.RANK_DEFICIENT).any() if null else v.any()
    return lax.cond(wanted, apply, lambda: jnp.zeros_like(stack(solution, top)))


@functools.partial(inverse.defjvp, symbolic_zeros=True)
def _inverse_jvp(null: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution, v), (change, _, dv) = primals, perturbed(tangents)
    G = functools.partial(solved_for, problem, solution)
    H = functools.partial(G, null=True)
    D = functools.partial(slopes, problem)

    def dA(u: Array) -> Array:
        def product(moved: Problem) -> Array:
            light = summed(_gram_times, light_rows(moved, solution), top_of(problem, u))
            return stack(solution, light) + times_the_rest(moved, solution, u)

        return tangent_of(product, problem, change)

    value = mapped_like(G(v, null), primals)
    tangent = jnp.zeros_like(value) if dv is None else G(dv, null)
    if not is_perturbed(change):
        return value, tangent
    if null:
        return value, tangent - G(dA(value)) - H(dA(G(v)))
    return value, tangent + G(D(G(dA(H(v)))) - dA(value)) + H(dA(G(D(value))))
