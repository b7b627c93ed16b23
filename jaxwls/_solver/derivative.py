"""Derivatives of a solution, of any order, by the implicit function theorem.

Write A = X'WX + Λ. The score s = X'W(y − Xβ) − Λβ vanishes at the solution, so A·dβ = ds, with ds
taken at fixed β. At full rank that is all: dβ = A⁻¹ds.

Otherwise let G = FF' be the inverse that gives the minimum norm, H = NN' for the null basis N,
and D the identity with a zero for the intercept. At constant rank, A·N = 0 gives dN = −G·dA·N,
and the minimum norm, N'Dβ = 0, gives the part of dβ in the null space:

    dβ = G·ds + H·dA·GDβ
    dG = −G·dA·G + H·dA·GDG + GDG·dA·H
    dH = −G·dA·H − H·dA·G

Each function here returns a stored value, and each rule is written with these same functions, so
higher derivatives follow without another factorisation. Nothing takes the root of a weight.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import _backend, _kernels
from .._algebra import clean_rows, finite, matmul, only, summed, ungrouped
from .._autodiff import moving, sparse_jvp
from .._float64 import linear_map
from .._problem import RANK_DEFICIENT, Problem, Solution, wide
from . import dual


def _slope(fun: Any, problem: Problem, change: Problem) -> Any:
    return sparse_jvp(fun, (problem,), (change,))[1]


def _without_intercept(problem: Problem, v: Array) -> Array:
    return v.at[..., 0, :].set(0) if problem.intercept else v


def _beyond_rows(problem: Problem, v: Array) -> Array:
    """The part of A·v that comes from the ridge and from condensed rows."""
    product = finite(problem.penalty())[..., None] * v
    if problem.moments is not None:
        product += matmul(problem.moments[..., : problem.P], v)
    return product


def _rows_times(problem: Problem, v: Array) -> Array:
    def product(rows: Problem, v: Array) -> Array:
        X, _, w = clean_rows(rows)
        return matmul(X.mT, w[..., None] * matmul(X, v))

    return summed(product, problem, v)


def _row_terms(problem: Problem, coef: Array, t: Array, at: Problem) -> tuple[Array, Array]:
    """X'W(y − Xβ), and X'·(WXt) with the second factor taken `at` a fixed problem.

    Since XH = 0, only that first X matters in H·dA·t.
    """

    def terms(rows: Problem, coef: Array, t: Array) -> tuple[Array, Array]:
        X, y, w = clean_rows(rows)
        X_fixed, _, w_fixed = clean_rows(ungrouped(at)[0])
        weighted = w[..., None] * (y - matmul(X, coef)), w_fixed[..., None] * matmul(X_fixed, t)
        return matmul(X.mT, weighted[0]), matmul(X.mT, weighted[1])

    return summed(terms, problem, coef, t)


def _push_rows(fixed: tuple, change: tuple) -> tuple[Array, Array]:
    problem, coef, t = fixed

    def terms(X: Array, y: Array, w: Array | None) -> tuple[Array, Array]:
        return _row_terms(problem.replace(X=X, y=y, w=w), coef, t, problem)

    return sparse_jvp(terms, (problem.X, problem.y, problem.w), change)[1]


def _pull_rows(wanted: list[bool], fixed: tuple, cotangents: tuple[Array, Array]) -> tuple:
    """The transpose of `_push_rows`, for those of X, y and w that are wanted."""

    def transposed(problem: Problem, coef: Array, u: Array, t: Array, h: Array) -> tuple:
        arrays = problem.X, problem.y, problem.w
        like = tuple(a if on else None for a, on in zip(arrays, wanted, strict=True))
        return jax.linear_transpose(functools.partial(_push_rows, (problem, coef, t)), like)(
            (u, h)
        )[0]

    (problem, coef, t), (u, h) = fixed, cotangents
    return _kernels.pull_back(transposed, wanted, problem, coef, u, t, h)


def _row_slopes(problem: Problem, change: Problem, coef: Array, t: Array) -> tuple[Array, Array]:
    """The slopes of `_row_terms`. A gradient spends its time in this pass over the rows."""
    rows = change.X, change.y, change.w
    if not jax.tree.leaves(rows):
        return jnp.zeros_like(coef), jnp.zeros_like(coef)
    pull = functools.partial(_pull_rows, [a is not None for a in rows])
    return linear_map(_push_rows, pull, (problem, coef, t), rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _inverse(null: bool, problem: Problem, solution: Solution, v: Array) -> Array:
    if solution.subspace is not None:
        apply = functools.partial(dual.apply_inverse, problem, solution.subspace, v, null)
        if _backend.target.value != "cpu":  # where a branch would wait for the host
            return apply()
        # This reads X twice, and at full rank the null-space terms are zero.
        wanted = (solution.status == RANK_DEFICIENT).any() if null else v.any()
        return jax.lax.cond(wanted, apply, lambda: jnp.zeros_like(v))
    columns = jnp.where((solution.kept != null)[..., None], matmul(solution.basis.mT, v), 0)
    return matmul(solution.basis, columns)


def apply_inverse(problem: Problem, solution: Solution, v: Array, null: bool = False) -> Array:
    """G·v, or H·v if `null`. Both are symmetric."""

    def apply(fixed: tuple, v: Array) -> Array:
        return _inverse(null, *fixed, v)

    v = jnp.broadcast_to(v, (*solution.status.shape, *v.shape[-2:]))
    return linear_map(apply, apply, (problem, solution), v)


@functools.partial(_inverse.defjvp, symbolic_zeros=True)
def _inverse_jvp(null: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution, v), (change, _, dv) = primals, moving(tangents)
    G = functools.partial(apply_inverse, problem, solution)
    H = functools.partial(G, null=True)
    D = functools.partial(_without_intercept, problem)

    def dA(u: Array) -> Array:
        return _slope(lambda p: _rows_times(p, u) + _beyond_rows(p, u), problem, change)

    value = G(v, null)
    slope = jnp.zeros_like(value) if dv is None else G(dv, null)
    if jax.tree.leaves(change):
        g, h = (G(v), value) if null else (value, H(v))
        if null:
            slope -= G(dA(h)) + H(dA(g))
        else:
            slope += G(D(G(dA(h))) - dA(g)) + H(dA(G(D(g))))
    return value, slope


@jax.custom_jvp
def coefficients(problem: Problem, solution: Solution) -> Array:
    return solution.coef


@functools.partial(coefficients.defjvp, symbolic_zeros=True)
def _coefficients_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution), (change, _) = primals, moving(tangents)
    coef = coefficients(problem, solution)
    deficient = solution.status == RANK_DEFICIENT
    t = apply_inverse(problem, solution, only(deficient, _without_intercept(problem, coef)))

    def other_terms(problem: Problem) -> tuple[Array, Array]:
        cross = 0 if problem.moments is None else problem.moments[..., problem.P :]
        return cross - _beyond_rows(problem, coef), _beyond_rows(problem, t)

    score, null_term = _row_slopes(problem, change, coef, t)
    if jax.tree.leaves((change.ridge, change.moments)):
        score, null_term = map(jnp.add, (score, null_term), _slope(other_terms, problem, change))
    slope = apply_inverse(problem, solution, score)
    if change.X is not None or change.moments is not None:
        slope += apply_inverse(problem, solution, null_term, null=True)
    return coef, slope


@jax.custom_jvp
def residual_sum(problem: Problem, solution: Solution) -> Array:
    return solution.rss


@functools.partial(residual_sum.defjvp, symbolic_zeros=True)
def _residual_sum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution), (change, _) = primals, moving(tangents)
    coef = coefficients(problem, solution)

    def squares(rows: Problem, coef: Array) -> Array:
        fixed = ungrouped(problem)[0]
        residuals = wide(fixed.y) - _kernels.fitted(fixed, coef)
        known = jnp.isfinite(residuals).all(-1) & jnp.isfinite(fixed.weights())
        r, w = only(known, residuals), jnp.where(known, fixed.weights(), 0)[..., None]
        # Linear in `rows`, with the slopes of Σ w·r².
        X = only(jnp.isfinite(fixed.X).all(-1), rows.design())
        moved = only(known, wide(rows.y) - matmul(X, coef))
        return (only(known, rows.weights())[..., None] * r**2 + 2 * w * r * moved).sum(-2)

    def at_fixed_coef(moved: Problem) -> Array:
        total = summed(squares, moved, coef)
        if moved.moments is not None:
            gram, cross = jnp.split(moved.moments, [problem.P], -1)
            total += (coef * (matmul(gram, coef) - 2 * cross)).sum(-2)
        if problem.ridge is not None:  # the slope of the squares in β is −2Λβ
            pull = finite(problem.penalty())[..., None] * coef
            total -= 2 * (pull * coefficients(moved, solution)).sum(-2)
        return total

    return residual_sum(problem, solution), _slope(at_fixed_coef, problem, change)


@jax.custom_jvp
def basis(problem: Problem, solution: Solution) -> Array:
    """[F N], moving so that FF' stays G and NN' stays H."""
    return jnp.broadcast_to(solution.basis, solution.status.shape + solution.basis.shape[-2:])


@functools.partial(basis.defjvp, symbolic_zeros=True)
def _basis_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution), (change, _) = primals, moving(tangents)
    B, kept = basis(problem, solution), solution.kept

    # A·B is the score of P targets that are zero, at the coefficients −B.
    def without_y(moved: Problem) -> Problem:
        w = None if moved.w is None else jnp.where(jnp.isfinite(problem.y).all(-1), moved.w, 0)
        return moved.replace(y=jnp.zeros((*(1,) * (B.ndim - 2), problem.n, problem.P)), w=w)

    rows = without_y(problem), without_y(change).replace(y=None)
    product = _row_slopes(*rows, -B, jnp.zeros_like(B))[0]
    if jax.tree.leaves((change.ridge, change.moments)):
        product += _slope(lambda moved: _beyond_rows(moved, B), problem, change)
    S = matmul(B.mT, product)  # B'·dA·B
    row, column = kept[..., :, None], kept[..., None, :]
    overlap = jnp.where(row & column, matmul(B.mT, _without_intercept(problem, B)), 0)
    turn = jnp.where(row, jnp.where(column, -S / 2, -S), matmul(S, overlap))
    return B, matmul(B, turn)
