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
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import verdicts
from .._core.groups import summed, ungrouped
from .._core.layouts import dense
from .._core.linalg import matmul
from .._core.masking import finite, masked, masked_columns
from .._core.problem import Problem
from .._core.rows import Rows
from .._core.solution import Complete, DualSolution, Solution, Solved
from .._jax import backends
from .._jax.autodiff import Result, is_perturbed, perturbed, sparse_jvp
from .._jax.batching import mapped_like, mapped_like_arguments
from .._jax.float64 import linear_map
from .._kernels import passes
from .._kernels.portable import score, sums
from .._kernels.results import RowTangents, ScoreCotangents, Wanted
from . import dual

# Beyond this, a product with a P × P matrix of zeros costs more than a float64 copy of X.
MOST_COLUMNS_FOR_PROJECTING = 160

# A `change` is a `Problem` that holds tangents, with None for each that is zero.


def _tangent(fun: Callable[[Problem], Result], problem: Problem, change: Problem) -> Result:
    return sparse_jvp(fun, (problem,), (change,))[1]


def _of_rows(change: Problem) -> RowTangents:
    return RowTangents(change.rows.X, change.rows.y, change.rows.w)  # type: ignore[arg-type]


def _moment_tangent(problem: Problem) -> Array | None:
    return None if problem.condensed is None else problem.condensed.moment_tangent


def _changes_beyond_rows(change: Problem) -> bool:
    return is_perturbed((change.ridge, _moment_tangent(change)))


def _without_intercept(problem: Problem, v: Array) -> Array:
    return v.at[..., 0, :].set(0) if problem.intercept else v


def _beyond_rows(problem: Problem, v: Array) -> Array:
    """The part of A·v that comes from the ridge and from condensed rows."""
    product = finite(problem.ridge_diagonal())[..., None] * v
    if (moments := _moment_tangent(problem)) is not None:
        product += matmul(moments[..., : problem.rows.P], v)
    return product


def _gram_times(rows: Rows, v: Array) -> Array:
    X, _, w = rows.cleaned()
    return matmul(X.mT, w[..., None] * matmul(X, v))


def _score_tangents(
    rows: Rows, tangents: RowTangents, coef: Array, t: Array
) -> tuple[Array, Array]:
    """The rows' part of ds, and of dA·t as far as H can see it: as XH = 0, that is dX'·WXt."""
    if not is_perturbed(tangents):
        return jnp.zeros_like(coef), jnp.zeros_like(coef)
    wanted = Wanted(*(tangent is not None for tangent in tangents))

    def forward(fixed: tuple[Rows, Array, Array], tangents: RowTangents) -> tuple[Array, Array]:
        return score.score_tangents(*fixed, tangents)

    def backward(fixed: tuple[Rows, Array, Array], cotangents: tuple[Array, Array]) -> RowTangents:
        (rows, coef, t), (u, h) = fixed, cotangents
        return passes.row_cotangents(rows, ScoreCotangents(coef, u, t, h), wanted=wanted)

    return linear_map(forward, backward, (rows, coef, t), tangents)


def apply_inverse(problem: Problem, solution: Complete, v: Array, null: bool = False) -> Array:
    """G·v, or H·v if `null`. Both are symmetric."""

    def apply(fixed: tuple[Problem, Complete], v: Array) -> Array:
        return _inverse(null, *fixed, v)

    v = jnp.broadcast_to(v, (*solution.verdict.shape, *v.shape[-2:]))
    return linear_map(apply, apply, (problem, solution), v)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@mapped_like_arguments
def _inverse(null: bool, problem: Problem, solution: Complete, v: Array) -> Array:
    if not isinstance(solution, DualSolution):
        B = solution.inverse_factor
        return matmul(B, masked(solution.rank_mask != null, matmul(B.mT, v)))
    apply = functools.partial(dual.apply_inverse, problem.rows, solution.subspace, v, null)
    if not backends.branches_are_free():
        return apply()
    # That reads X twice, and at full rank the null-space terms are zero.
    wanted = (solution.verdict == verdicts.RANK_DEFICIENT).any() if null else v.any()
    return lax.cond(wanted, apply, lambda: jnp.zeros_like(v))


@functools.partial(_inverse.defjvp, symbolic_zeros=True)
def _inverse_jvp(null: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution, v), (change, _, dv) = primals, perturbed(tangents)
    G = functools.partial(apply_inverse, problem, solution)
    H = functools.partial(G, null=True)
    D = functools.partial(_without_intercept, problem)

    def dA(u: Array) -> Array:
        def product(moved: Problem) -> Array:
            return summed(_gram_times, moved.rows, u) + _beyond_rows(moved, u)

        return _tangent(product, problem, change)

    value = mapped_like(G(v, null), primals)
    tangent = jnp.zeros_like(value) if dv is None else G(dv, null)
    if not is_perturbed(change):
        return value, tangent
    if null:
        return value, tangent - G(dA(value)) - H(dA(G(v)))
    return value, tangent + G(D(G(dA(H(v)))) - dA(value)) + H(dA(G(D(value))))


@jax.custom_jvp
@mapped_like_arguments
def coefficients(problem: Problem, solution: Solved) -> Array:
    return solution.coef


@functools.partial(coefficients.defjvp, symbolic_zeros=True)
def _coefficients_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution), (change, _) = primals, perturbed(tangents)
    coef = coefficients(problem, solution)
    is_deficient = solution.verdict == verdicts.RANK_DEFICIENT
    t = apply_inverse(problem, solution, masked(is_deficient, _without_intercept(problem, coef)))

    def beyond_rows(moved: Problem) -> tuple[Array, Array]:
        moments = _moment_tangent(moved)
        cross = 0 if moments is None else moments[..., moved.rows.P :]
        return cross - _beyond_rows(moved, coef), _beyond_rows(moved, t)

    ds, dA_t = _score_tangents(problem.rows, _of_rows(change), coef, t)
    if _changes_beyond_rows(change):
        ds, dA_t = map(jnp.add, (ds, dA_t), _tangent(beyond_rows, problem, change))
    tangent = apply_inverse(problem, solution, ds)
    if is_perturbed((change.rows.X, _moment_tangent(change))):  # nothing else turns the null space
        tangent += apply_inverse(problem, solution, dA_t, null=True)
    return coef, tangent


def _fitted(rows: Rows, coef: Array) -> Array:
    rows, no_factor = rows.replace(w=None), jnp.zeros((*(1,) * rows.row_axis, rows.P, rows.P))
    if rows.P <= MOST_COLUMNS_FOR_PROJECTING and passes.projections.has_kernel(
        rows, no_factor, coef
    ):
        return passes.projections(rows, no_factor, coef).fitted
    return sums.fitted_values(rows, coef)


@jax.custom_jvp
@mapped_like_arguments
def residual_sum(problem: Problem, solution: Complete) -> Array:
    return solution.rss


@functools.partial(residual_sum.defjvp, symbolic_zeros=True)
def _residual_sum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution), (change, _) = primals, perturbed(tangents)
    coef, fixed = coefficients(problem, solution), ungrouped(problem.rows)[0]

    def squares(moved: Rows, coef: Array) -> Array:
        """Linear in `moved`, with the tangents of Σ w·r²."""
        residuals = fixed.targets() - _fitted(fixed, coef)
        is_known = jnp.isfinite(residuals).all(-1) & jnp.isfinite(fixed.weights())
        r, w = masked(is_known, residuals), masked(is_known, fixed.weights())[..., None]
        X = masked(jnp.isfinite(dense(fixed.X)).all(-1), moved.design())
        moved_r = masked(is_known, moved.targets() - matmul(X, coef))
        return (masked(is_known, moved.weights())[..., None] * r**2 + 2 * w * r * moved_r).sum(-2)

    def at_fixed_coef(moved: Problem) -> Array:
        total = summed(squares, moved.rows, coef)
        if (moments := _moment_tangent(moved)) is not None:
            gram, cross = jnp.split(moments, [moved.rows.P], -1)
            total += (coef * (matmul(gram, coef) - 2 * cross)).sum(-2)
        if problem.ridge is not None:  # the gradient of the squares in β is −2Λβ
            ridge_times_coef = finite(problem.ridge_diagonal())[..., None] * coef
            total -= 2 * (ridge_times_coef * coefficients(moved, solution)).sum(-2)
        return total

    return residual_sum(problem, solution), _tangent(at_fixed_coef, problem, change)


@jax.custom_jvp
@mapped_like_arguments
def inverse_factor(problem: Problem, solution: Solution) -> Array:
    """[F N], whose tangent keeps FF' equal to G and NN' equal to H."""
    B = solution.inverse_factor
    return jnp.broadcast_to(B, solution.verdict.shape + B.shape[-2:])


@functools.partial(inverse_factor.defjvp, symbolic_zeros=True)
def _inverse_factor_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution), (change, _) = primals, perturbed(tangents)
    B, rows = inverse_factor(problem, solution), problem.rows

    # A·B is the score of P targets that are zero, at the coefficients −B.
    def without_bad_y(w: Array | None) -> Array | None:
        return None if w is None else jnp.where(jnp.isfinite(rows.y).all(-1), w, 0)

    zero_targets = jnp.zeros((*(1,) * rows.row_axis, rows.n, rows.P))
    unfitted = rows.replace(y=zero_targets, w=without_bad_y(rows.w))
    row_tangents = RowTangents(change.rows.X, None, without_bad_y(change.rows.w))
    dA_B = _score_tangents(unfitted, row_tangents, -B, jnp.zeros_like(B))[0]
    if _changes_beyond_rows(change):
        dA_B += _tangent(lambda moved: _beyond_rows(moved, B), problem, change)

    S = matmul(B.mT, dA_B)
    in_F_row, in_F_column = solution.rank_mask[..., :, None], solution.rank_mask[..., None, :]
    overlap = jnp.where(in_F_row & in_F_column, matmul(B.mT, _without_intercept(problem, B)), 0)
    turn = jnp.where(in_F_row, jnp.where(in_F_column, -S / 2, -S), matmul(S, overlap))
    return B, matmul(B, turn)


def range_factor(problem: Problem, solution: Solution) -> Array:
    """F, with zeros in place of N."""
    return masked_columns(solution.rank_mask, inverse_factor(problem, solution))
