"""Derivatives of a solution, of any order, by the implicit function theorem.

Write A = X'WX + Λ. The score s = X'W(y − Xβ) − Λβ vanishes at the solution, so A·dβ = ds, with ds
taken at fixed β. At full rank that is all: dβ = A⁻¹ds.

Otherwise let G = FF' be the inverse that gives the minimum norm, H = NN' for the null basis N,
and D the identity with a zero for the intercept. At constant rank, A·N = 0 gives dN = −G·dA·N,
and the minimum norm, N'Dβ = 0, gives the part of dβ in the null space:

    dβ = G·ds + H·dA·GDβ
    dG = −G·dA·G + H·dA·GDG + GDG·dA·H
    dH = −G·dA·H − H·dA·G

Heavy rows leave those sums. With their multipliers μ = −W·r, and with A for the other rows alone,

    [A   X'  ] [β]   [X'Wy of the others]
    [X  −W⁻¹ ] [μ] = [y                 ]

The same rules hold for this system, which has no large weight to multiply a rounding error by. Its
vectors are *stacked*: P entries, then one for each heavy row.

Each function here returns a stored value, and each rule is written with these same functions, so
higher derivatives follow without another factorisation. Nothing takes the root of a weight.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import verdicts
from .._core.batches import concatenate
from .._core.groups import summed
from .._core.linalg import matmul
from .._core.masking import divide, finite, masked, masked_columns
from .._core.problem import Problem
from .._core.rows import Rows
from .._core.solution import Coefficients, Complete, DualSolution, HeavyRows, Solution, Solved
from .._jax import backends
from .._jax.autodiff import Result, accelerated, is_perturbed, perturbed, sparse_jvp
from .._jax.batching import mapped_like, mapped_like_arguments
from .._jax.float64 import linear_map
from .._kernels.results import RowTangents, ScoreCotangents, Wanted
from . import dual, heavy_cotangents, heavy_rows, row_sums

# A `change` is a `Problem` that holds tangents, with None for each that is zero.


def _tangent(fun: Callable[[Problem], Result], problem: Problem, change: Problem) -> Result:
    return sparse_jvp(fun, (problem,), (change,))[1]


def _heavy(solved: Solved) -> HeavyRows | None:
    return None if isinstance(solved, Coefficients) else solved.heavy


def _stacked(solved: Solved, top: Array, below: Array | None = None) -> Array:
    if (heavy := _heavy(solved)) is None:
        return top
    if below is None:
        below = jnp.zeros((*top.shape[:-2], heavy.places.shape[-1], top.shape[-1]))
    return concatenate([top, below], top.ndim - 2, -2)


def _top(problem: Problem, v: Array) -> Array:
    return v[..., : problem.rows.P, :]


def light_rows(problem: Problem, solved: Solved) -> Rows:
    heavy = _heavy(solved)
    return problem.rows if heavy is None else heavy_rows.light_rows(problem.rows, heavy.places)


def _of_light_rows(problem: Problem, solved: Solved, change: Problem) -> RowTangents:
    tangents = row_sums.row_tangents(change.rows)
    if (heavy := _heavy(solved)) is None or tangents.w is None:
        return tangents
    return tangents._replace(
        w=jnp.where(heavy_rows.are_light(problem.rows, heavy.places), tangents.w, 0)
    )


def _moment_tangent(problem: Problem) -> Array | None:
    return None if problem.condensed is None else problem.condensed.moment_tangent


def _changes_beyond_light_rows(solved: Solved, change: Problem) -> bool:
    return is_perturbed(change if _heavy(solved) else (change.ridge, _moment_tangent(change)))


def _slopes(problem: Problem, v: Array) -> Array:
    """D·v"""
    places = jnp.arange(v.shape[-2])
    return jnp.where(((places >= problem.intercept) & (places < problem.rows.P))[:, None], v, 0)


def _over_weights(values: Array, w: Array) -> Array:
    """values / w, in two steps, since the derivative of one would square a weight."""
    fixed = lax.stop_gradient(w)
    return divide(divide(values, fixed[..., None]), divide(w, fixed)[..., None])


def _beyond_light_rows(problem: Problem, solved: Solved, v: Array) -> Array:
    """The part of the system's matrix times v that is from the ridge, condensed and heavy rows."""
    top, below = jnp.split(v, [problem.rows.P], -2)
    product = finite(problem.ridge_diagonal())[..., None] * top
    if (moments := _moment_tangent(problem)) is not None:
        product += matmul(moments[..., : problem.rows.P], top)
    if (heavy := _heavy(solved)) is None:
        return product
    X, _, w = heavy_rows.taken(problem.rows, heavy.places)
    return _stacked(solved, product + matmul(X.mT, below), matmul(X, top) - _over_weights(below, w))


def _gram_times(rows: Rows, v: Array) -> Array:
    X, _, w = rows.cleaned()
    return matmul(X.mT, w[..., None] * matmul(X, v))


def apply_inverse(problem: Problem, solution: Complete, v: Array) -> Array:
    """G·v"""
    return _top(problem, _solved_for(problem, solution, _stacked(solution, v)))


def _solved_for(problem: Problem, solution: Complete, v: Array, null: bool = False) -> Array:
    """G·v, or H·v if `null`, for a stacked v. Both are symmetric."""

    def apply(fixed: tuple[Problem, Complete], v: Array) -> Array:
        return _inverse(null, *fixed, v)

    v = jnp.broadcast_to(v, (*solution.verdict.shape, *v.shape[-2:]))
    return linear_map(apply, apply, (problem, solution), v)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@mapped_like_arguments
def _inverse(null: bool, problem: Problem, solution: Complete, v: Array) -> Array:
    """Where it is not differentiated, v need not be stacked: the rest is then taken as zero."""
    heavy, (top, below) = None if null else solution.heavy, jnp.split(v, [problem.rows.P], -2)

    def apply() -> Array:
        extra = matmul(heavy.weighted_factor.mT, below) if heavy and below.size else 0
        if isinstance(solution, DualSolution):
            result, whitened = dual.apply_inverse(problem.rows, solution.subspace, top, null, extra)
        else:
            B = solution.inverse_factor
            whitened = masked(solution.rank_mask != null, matmul(B.mT, top))
            result = matmul(B, whitened + extra)
        if heavy is None:
            return _stacked(solution, result)
        yielded = matmul(heavy.stiffness, below) if below.size else 0
        return _stacked(solution, result, matmul(heavy.weighted_factor, whitened) - yielded)

    if not (isinstance(solution, DualSolution) and backends.branches_are_free()):
        return apply()
    # The dual reads X twice, and at full rank the null-space terms are zero.
    wanted = (solution.verdict == verdicts.RANK_DEFICIENT).any() if null else v.any()
    return lax.cond(wanted, apply, lambda: jnp.zeros_like(_stacked(solution, top)))


@functools.partial(_inverse.defjvp, symbolic_zeros=True)
def _inverse_jvp(null: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution, v), (change, _, dv) = primals, perturbed(tangents)
    G = functools.partial(_solved_for, problem, solution)
    H = functools.partial(G, null=True)
    D = functools.partial(_slopes, problem)

    def dA(u: Array) -> Array:
        def product(moved: Problem) -> Array:
            light = summed(_gram_times, light_rows(moved, solution), _top(problem, u))
            return _stacked(solution, light) + _beyond_light_rows(moved, solution, u)

        return _tangent(product, problem, change)

    value = mapped_like(G(v, null), primals)
    tangent = jnp.zeros_like(value) if dv is None else G(dv, null)
    if not is_perturbed(change):
        return value, tangent
    if null:
        return value, tangent - G(dA(value)) - H(dA(G(v)))
    return value, tangent + G(D(G(dA(H(v)))) - dA(value)) + H(dA(G(D(value))))


def coefficients(problem: Problem, solution: Solved) -> Array:
    return (_coefficients if _heavy(solution) else _unknowns)(problem, solution)


@jax.custom_jvp
@mapped_like_arguments
def _coefficients(problem: Problem, solution: Complete) -> Array:
    """The top of `_unknowns`, with a backward pass that neither masks nor gathers any rows."""
    return solution.coef


@functools.partial(_coefficients.defjvp, symbolic_zeros=True)
def _coefficients_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    change = perturbed(tangents)[0]
    of_rows = row_sums.row_tangents(change.rows)
    wanted = Wanted.where(of_rows)
    nothing, rest = jax.tree.map(lambda _: None, change), change.with_rows(X=None, y=None, w=None)

    def in_general(at: tuple[Problem, Complete], change: Problem) -> Array:
        return _top(at[0], _tangent(lambda moved: _unknowns(moved, at[1]), at[0], change))

    def forward(at: tuple[Problem, Complete], of_rows: RowTangents) -> Array:
        return in_general(at, nothing.with_rows(**of_rows._asdict()))

    def transposed(at: tuple[Problem, Complete], g: Array) -> RowTangents:
        return jax.linear_transpose(functools.partial(forward, at), wanted.of(at[0].rows))(g)[0]

    def in_place(at: tuple[Problem, Complete], g: Array) -> RowTangents:
        (problem, solution), G = at, functools.partial(_inverse, False, *at)
        t = G(_deficient_slopes(problem, solution, solution.coef))
        states = ScoreCotangents(_unknowns(*at), G(g), t, _inverse(True, *at, g))
        return heavy_cotangents.row_cotangents(problem.rows, solution, states, wanted)

    value = _coefficients(*primals)
    if not heavy_cotangents.applies(primals[0].rows, primals[1], of_rows):
        return value, in_general(primals, change)
    backward = functools.partial(accelerated, in_place, transposed)
    tangent = linear_map(forward, backward, primals, of_rows)
    return value, tangent + in_general(primals, rest) if is_perturbed(rest) else tangent


def _deficient_slopes(problem: Problem, solution: Complete, v: Array) -> Array:
    return masked(solution.verdict == verdicts.RANK_DEFICIENT, _slopes(problem, v))


@jax.custom_jvp
@mapped_like_arguments
def _unknowns(problem: Problem, solution: Solved) -> Array:
    """β and μ"""
    heavy = _heavy(solution)
    return _stacked(solution, solution.coef, heavy and heavy.multipliers)


@functools.partial(_unknowns.defjvp, symbolic_zeros=True)
def _unknowns_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution), (change, _) = primals, perturbed(tangents)
    unknowns = _unknowns(problem, solution)
    t = _solved_for(problem, solution, _deficient_slopes(problem, solution, unknowns))

    def beyond_light_rows(moved: Problem) -> tuple[Array, Array]:
        moments, heavy = _moment_tangent(moved), solution.heavy
        cross = jnp.zeros_like(solution.coef) if moments is None else moments[..., moved.rows.P :]
        right = _stacked(solution, cross, heavy and heavy_rows.taken(moved.rows, heavy.places)[1])
        times = functools.partial(_beyond_light_rows, moved, solution)
        return right - times(unknowns), times(t)

    light = light_rows(problem, solution), _of_light_rows(problem, solution, change)
    of_light = row_sums.score_tangents(*light, _top(problem, unknowns), _top(problem, t))
    ds, dA_t = (_stacked(solution, tangent) for tangent in of_light)
    if _changes_beyond_light_rows(solution, change):
        ds, dA_t = map(jnp.add, (ds, dA_t), _tangent(beyond_light_rows, problem, change))
    tangent = _solved_for(problem, solution, ds)
    if is_perturbed((change.rows.X, _moment_tangent(change))):  # nothing else turns the null space
        tangent += _solved_for(problem, solution, dA_t, null=True)
    return unknowns, tangent


@jax.custom_jvp
@mapped_like_arguments
def residual_sum(problem: Problem, solution: Complete) -> Array:
    return solution.rss


@functools.partial(residual_sum.defjvp, symbolic_zeros=True)
def _residual_sum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution), (change, _) = primals, perturbed(tangents)
    coef, multipliers = jnp.split(_unknowns(problem, solution), [problem.rows.P], -2)
    light = light_rows(problem, solution), _of_light_rows(problem, solution, change)

    def beyond_light_rows(moved: Problem) -> Array:
        total = jnp.zeros_like(solution.rss)
        if (heavy := solution.heavy) is not None:
            X, y, w = heavy_rows.taken(moved.rows, heavy.places)
            r = _over_weights(multipliers, heavy_rows.taken(problem.rows, heavy.places)[2])
            total += (w[..., None] * r * r - 2 * multipliers * (y - matmul(X, coef))).sum(-2)
        if (moments := _moment_tangent(moved)) is not None:
            gram, cross = jnp.split(moments, [moved.rows.P], -1)
            total += (coef * (matmul(gram, coef) - 2 * cross)).sum(-2)
        if problem.ridge is not None:  # the gradient of the squares in β is −2Λβ
            ridge_times_coef = finite(problem.ridge_diagonal())[..., None] * coef
            total -= 2 * (ridge_times_coef * coefficients(moved, solution)).sum(-2)
        return total

    tangent = row_sums.squares_tangent(*light, coef) + _tangent(beyond_light_rows, problem, change)
    return residual_sum(problem, solution), tangent


def inverse_factor(problem: Problem, solution: Solution) -> Array:
    """[F N], whose tangent keeps FF' equal to G and NN' equal to H."""
    return _top(problem, _stacked_factor(problem, solution))


@jax.custom_jvp
@mapped_like_arguments
def _stacked_factor(problem: Problem, solution: Solution) -> Array:
    heavy = solution.heavy
    B = _stacked(solution, solution.inverse_factor, heavy and heavy.weighted_factor)
    return jnp.broadcast_to(B, solution.verdict.shape + B.shape[-2:])


@functools.partial(_stacked_factor.defjvp, symbolic_zeros=True)
def _stacked_factor_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (problem, solution), (change, _) = primals, perturbed(tangents)
    stacked, rows = _stacked_factor(problem, solution), light_rows(problem, solution)
    B, tangents = _top(problem, stacked), _of_light_rows(problem, solution, change)
    dA_B = _stacked(solution, row_sums.gram_tangent(rows, tangents, B))
    if _changes_beyond_light_rows(solution, change):
        dA_B += _tangent(
            lambda moved: _beyond_light_rows(moved, solution, stacked), problem, change
        )

    # F'·dA·F = S asks only that turn + turn' = −S, so any `shares` of an entry will do.
    heavy, (top, low) = solution.heavy, jnp.split(dA_B, [rows.P], -2)
    in_F_row, in_F_column = solution.rank_mask[..., :, None], solution.rank_mask[..., None, :]
    shares = jnp.full((1, 1), 0.5) if heavy is None else _shares(heavy)
    own, rest = jnp.where(in_F_column, shares, 1), jnp.where(in_F_column, shares.mT, 0)
    weighted = stacked[..., rows.P :, :]
    of_top, of_low = matmul(B.mT, top), 0 if heavy is None else matmul(weighted.mT, low)
    S = of_top + of_low
    overlap = jnp.where(in_F_row & in_F_column, matmul(B.mT, _slopes(problem, B)), 0)
    tangent = matmul(B, jnp.where(in_F_row, -own * S, matmul(S, overlap)))
    if heavy is None:
        return stacked, tangent
    # W·X·F changes by W·X·dF + W·low. With W = stiffness + WXF·(WXF)', their large parts cancel.
    minus_stiff = _solved_for(problem, solution, _stacked(solution, jnp.zeros_like(B), low))
    below = matmul(weighted, rest * of_low - own * of_top) - minus_stiff[..., rows.P :, :]
    return stacked, _stacked(solution, tangent, below)


def _shares(heavy: HeavyRows) -> Array:
    """A light direction turns towards a heavy one. The reverse would give F a huge tangent."""
    weights = (lax.stop_gradient(heavy.weighted_factor) ** 2).sum(-2)
    return divide(weights[..., :, None], weights[..., :, None] + weights[..., None, :], 0.5)


def range_factor(problem: Problem, solution: Solution) -> Array:
    """F, with zeros in place of N."""
    return masked_columns(solution.rank_mask, inverse_factor(problem, solution))


class HeavyFit(NamedTuple):
    """What the statistics need of each heavy row. Where there is none, w and r are 0."""

    places: Array
    w: Array
    residuals: Array
    one_minus_leverage: Array


def heavy_fit(problem: Problem, solution: Complete) -> HeavyFit | None:
    if (heavy := solution.heavy) is None:
        return None
    P, (*batch, count) = problem.rows.P, heavy.places.shape
    w = heavy_rows.taken(problem.rows, heavy.places)[2]
    unit = jnp.eye(P + count, count, -P).reshape(*(1,) * len(batch), P + count, count)
    stiffness = -jnp.diagonal(_solved_for(problem, solution, unit), -P, -2, -1)
    residuals = -_over_weights(_unknowns(problem, solution)[..., P:, :], w)
    one_minus_leverage = jnp.where(w > 0, _over_weights(stiffness[..., None], w)[..., 0], 1)
    return HeavyFit(heavy.places, w, residuals, one_minus_leverage)


def heavy_scores(problem: Problem, solution: Solution) -> Array:
    """w·r·F'x for each heavy row and target, (..., H, k, P)."""
    fit = heavy_fit(problem, solution)
    assert fit is not None
    weighted = _stacked_factor(problem, solution)[..., problem.rows.P :, :]
    return fit.residuals[..., None] * weighted[..., None, :]
