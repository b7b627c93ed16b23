"""Derivatives of a solution, of any order, by the implicit function theorem.

The score s = X'W(y − Xβ) − Λβ vanishes at the solution, so A·dβ = ds, with ds taken at fixed β. At
full rank that is all. Otherwise the minimum norm, N'Dβ = 0, gives the part of dβ in the null space:

    dβ = G·ds + H·dA·GDβ

in the terms of `inverse.py`. Each function here returns a stored value, and each rule is written
with these same functions, so higher derivatives follow without another factorisation. Nothing
takes the root of a weight.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import verdicts
from .._core.batches import broadcast_batch
from .._core.linalg import matmul
from .._core.masking import finite, masked, masked_columns
from .._core.problem import Problem
from .._core.rows import design_only
from .._core.solution import Coefficients, Complete, Solution, Solved
from .._jax.autodiff import accelerated, is_perturbed, perturbed
from .._jax.batching import mapped_like_arguments
from .._jax.float64 import linear_map
from .._jax.records import IfAsked
from .._kernels import passes
from .._kernels.results import Fixed, Projections, RowTangents, Terms, Wanted
from . import heavy_cotangents, heavy_rows, row_sums
from .factor_rule import factor_tangent
from .inverse import inverse, solved_for
from .stacked import (
    changes_beyond_light_rows,
    heavy_of,
    light_rows,
    moment_tangent,
    of_light_rows,
    over_weights,
    slopes,
    stack,
    tangent_of,
    times_the_rest,
    top_of,
)


class Results(NamedTuple):
    """What is asked for together shares one backward pass over the rows."""

    unknowns: Array  # β and μ, stacked
    rss: IfAsked = None
    factor: IfAsked = None  # [F N], stacked. Its tangent keeps FF' equal to G, and NN' to H.
    projections: Projections | None = None  # of rows without groups


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@mapped_like_arguments
def _results(names: tuple[str, ...], problem: Problem, solution: Solved) -> Results:
    heavy = heavy_of(solution)
    found = Results(stack(solution, solution.coef, heavy and heavy.multipliers))
    if "rss" in names:
        assert not isinstance(solution, Coefficients)
        found = found._replace(rss=solution.rss)
    if "factor" in names:
        assert isinstance(solution, Solution)
        B = stack(solution, solution.inverse_factor, heavy and heavy.weighted_factor)
        found = found._replace(factor=broadcast_batch(B, solution.verdict.shape))
    if "projections" in names:
        assert isinstance(solution, Solution)
        F = masked_columns(solution.rank_mask, solution.inverse_factor)
        rows = problem.rows.replace(w=None)
        found = found._replace(projections=passes.projections(rows, F, solution.coef))
    return found


def results(problem: Problem, solution: Solved, *names: str) -> Results:
    """The unknowns, and the other fields with these `names`. The projections need the factor."""
    return _results(names, problem, solution)


# The terms of the rows that the tangent of each result is made from.
TERMS = {"rss": ["squares"], "factor": ["gram"], "projections": ["squared_lengths", "fitted"]}


@functools.partial(_results.defjvp, symbolic_zeros=True)
def _results_jvp(
    names: tuple[str, ...], primals: tuple, tangents: tuple
) -> tuple[Results, Results]:
    (problem, solution), (change, _) = primals, perturbed(tangents)
    found, top = _results(names, *primals), functools.partial(top_of, problem)
    t = solved_for(problem, solution, _deficient_slopes(problem, solution, found.unknowns))
    at = Fixed(top(found.unknowns), top(t))
    if found.factor is not None:
        at = at._replace(B=top(found.factor), rank_mask=solution.rank_mask)
    light = light_rows(problem, solution), of_light_rows(problem, solution, change)
    needed = (term for name in names for term in TERMS[name])
    terms = row_sums.term_tangents(*light, at, "score", "null", *needed)

    moved = Results(_unknowns_tangent(problem, solution, change, found.unknowns, t, terms))
    if found.rss is not None:
        rest = _rest_of_rss_tangent(problem, solution, change, found.unknowns, top(moved.unknowns))
        moved = moved._replace(rss=terms.squares + rest)
    if found.factor is not None:
        moved = moved._replace(
            factor=factor_tangent(problem, solution, change, found.factor, terms.gram)
        )
    if found.projections is not None:
        is_finite = jnp.isfinite(lax.stop_gradient(found.projections.fitted[..., :1])).all(-1)
        design = design_only(problem.rows.X, is_finite, problem.rows.ones)
        F, d_F = (masked_columns(solution.rank_mask, top(a.factor)) for a in (found, moved))
        lengths = terms.squared_lengths + row_sums.length_tangents(design, F, d_F)
        fitted = terms.fitted + row_sums.fitted_tangents(design, top(moved.unknowns))
        moved = moved._replace(projections=Projections(lengths, fitted))
    return found, moved


def _deficient_slopes(problem: Problem, solution: Complete, v: Array) -> Array:
    return masked(solution.verdict == verdicts.RANK_DEFICIENT, slopes(problem, v))


def _unknowns_tangent(
    problem: Problem, solution: Complete, change: Problem, unknowns: Array, t: Array, terms: Terms
) -> Array:
    def beyond_light_rows(moved: Problem) -> tuple[Array, Array]:
        moments, heavy = moment_tangent(moved), solution.heavy
        cross = jnp.zeros_like(solution.coef) if moments is None else moments[..., moved.rows.P :]
        right = stack(solution, cross, heavy and heavy_rows.taken(moved.rows, heavy.places)[1])
        times = functools.partial(times_the_rest, moved, solution)
        return right - times(unknowns), times(t)

    ds, dA_t = stack(solution, terms.score), stack(solution, terms.null)
    if changes_beyond_light_rows(solution, change):
        ds, dA_t = map(jnp.add, (ds, dA_t), tangent_of(beyond_light_rows, problem, change))
    tangent = solved_for(problem, solution, ds)
    if is_perturbed((change.rows.X, moment_tangent(change))):  # nothing else turns the null space
        tangent += solved_for(problem, solution, dA_t, null=True)
    return tangent


def _rest_of_rss_tangent(
    problem: Problem, solution: Complete, change: Problem, unknowns: Array, d_coef: Array
) -> Array:
    """All but that of the light rows at fixed β."""
    coef, multipliers = jnp.split(unknowns, [problem.rows.P], -2)

    def at_fixed_coef(moved: Problem) -> Array:
        total = jnp.zeros_like(solution.rss)
        if (heavy := solution.heavy) is not None:
            X, y, w = heavy_rows.taken(moved.rows, heavy.places)
            r = over_weights(multipliers, heavy_rows.taken(problem.rows, heavy.places)[2])
            total += (w[..., None] * r * r - 2 * multipliers * (y - matmul(X, coef))).sum(-2)
        if (moments := moment_tangent(moved)) is not None:
            gram, cross = jnp.split(moments, [moved.rows.P], -1)
            total += (coef * (matmul(gram, coef) - 2 * cross)).sum(-2)
        return total

    tangent = tangent_of(at_fixed_coef, problem, change)
    if problem.ridge is not None:  # the gradient of the squares in β is −2Λβ
        tangent -= 2 * (finite(problem.ridge_diagonal())[..., None] * coef * d_coef).sum(-2)
    return tangent


def range_factor(problem: Problem, solution: Solution, found: Results) -> Array:
    """F, with zeros in place of N."""
    return masked_columns(solution.rank_mask, top_of(problem, found.factor))


def coefficients(problem: Problem, solution: Solved, found: Results | None = None) -> Array:
    """From results that were `found` already, unless heavy rows have a quicker way."""
    if heavy_of(solution):
        return _coefficients(problem, solution)
    return (found or results(problem, solution)).unknowns


@jax.custom_jvp
@mapped_like_arguments
def _coefficients(problem: Problem, solution: Complete) -> Array:
    """The top of the unknowns, with a backward pass that neither masks nor gathers any rows."""
    return solution.coef


@functools.partial(_coefficients.defjvp, symbolic_zeros=True)
def _coefficients_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    change = perturbed(tangents)[0]
    of_rows = row_sums.row_tangents(change.rows)
    wanted = Wanted.where(of_rows)
    nothing, rest = jax.tree.map(lambda _: None, change), change.with_rows(X=None, y=None, w=None)

    def in_general(at: tuple[Problem, Complete], change: Problem) -> Array:
        return top_of(
            at[0], tangent_of(lambda moved: results(moved, at[1]).unknowns, at[0], change)
        )

    def forward(at: tuple[Problem, Complete], of_rows: RowTangents) -> Array:
        return in_general(at, nothing.with_rows(**of_rows._asdict()))

    def transposed(at: tuple[Problem, Complete], g: Array) -> RowTangents:
        return jax.linear_transpose(functools.partial(forward, at), wanted.of(at[0].rows))(g)[0]

    def in_place(at: tuple[Problem, Complete], g: Array) -> RowTangents:
        (problem, solution), G = at, functools.partial(inverse, False, *at)
        t = G(_deficient_slopes(problem, solution, solution.coef))
        states = results(*at).unknowns, G(g), t, inverse(True, *at, g)
        return heavy_cotangents.row_cotangents(problem.rows, solution, states, wanted)

    value = _coefficients(*primals)
    if not heavy_cotangents.applies(primals[0].rows, primals[1], of_rows):
        return value, in_general(primals, change)
    backward = functools.partial(accelerated, in_place, transposed)
    tangent = linear_map(forward, backward, primals, of_rows)
    return value, tangent + in_general(primals, rest) if is_perturbed(rest) else tangent
