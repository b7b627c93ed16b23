"""The linear system whose solution is differentiated.

Without heavy rows it is A·β = X'Wy, for A = X'WX + Λ. Heavy rows leave those sums. With their
multipliers μ = −W·r, and with A for the other rows alone,

    [A   X'  ] [β]   [X'Wy of the others]
    [X  −W⁻¹ ] [μ] = [y                 ]

has no large weight to multiply a rounding error by. Its vectors are *stacked*: P entries, then one
for each heavy row.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._core.batches import concatenate
from .._core.linalg import matmul
from .._core.masking import divide, finite
from .._core.problem import Problem
from .._core.rows import Rows
from .._core.solution import Coefficients, HeavyRows, Solved
from .._jax.autodiff import Result, is_perturbed, sparse_jvp
from .._kernels.results import RowTangents
from . import heavy_rows, row_sums

# A `change` is a `Problem` that holds tangents, with None for each that is zero.


def tangent_of(fun: Callable[[Problem], Result], problem: Problem, change: Problem) -> Result:
    return sparse_jvp(fun, (problem,), (change,))[1]


def heavy_of(solved: Solved) -> HeavyRows | None:
    return None if isinstance(solved, Coefficients) else solved.heavy


def stack(solved: Solved, top: Array, below: Array | None = None) -> Array:
    if (heavy := heavy_of(solved)) is None:
        return top
    if below is None:
        below = jnp.zeros((*top.shape[:-2], heavy.places.shape[-1], top.shape[-1]))
    return concatenate([top, below], top.ndim - 2, -2)


def top_of(problem: Problem, v: Array) -> Array:
    return v[..., : problem.rows.P, :]


def light_rows(problem: Problem, solved: Solved) -> Rows:
    heavy = heavy_of(solved)
    return problem.rows if heavy is None else heavy_rows.light_rows(problem.rows, heavy.places)


def of_light_rows(problem: Problem, solved: Solved, change: Problem) -> RowTangents:
    tangents = row_sums.row_tangents(change.rows)
    if (heavy := heavy_of(solved)) is None or tangents.w is None:
        return tangents
    return tangents._replace(
        w=jnp.where(heavy_rows.are_light(problem.rows, heavy.places), tangents.w, 0)
    )


def moment_tangent(problem: Problem) -> Array | None:
    return None if problem.condensed is None else problem.condensed.moment_tangent


def changes_beyond_light_rows(solved: Solved, change: Problem) -> bool:
    return is_perturbed(change if heavy_of(solved) else (change.ridge, moment_tangent(change)))


def slopes(problem: Problem, v: Array) -> Array:
    """D·v"""
    places = jnp.arange(v.shape[-2])
    return jnp.where(((places >= problem.intercept) & (places < problem.rows.P))[:, None], v, 0)


def over_weights(values: Array, w: Array) -> Array:
    """values / w, in two steps, since the derivative of one would square a weight."""
    fixed = lax.stop_gradient(w)
    return divide(divide(values, fixed[..., None]), divide(w, fixed)[..., None])


def times_the_rest(problem: Problem, solved: Solved, v: Array) -> Array:
    """The part of the system's matrix times v that is from the ridge, condensed and heavy rows."""
    top, below = jnp.split(v, [problem.rows.P], -2)
    product = finite(problem.ridge_diagonal())[..., None] * top
    if (moments := moment_tangent(problem)) is not None:
        gram = moments[..., : problem.rows.P]
        # The transpose of a spelt-out product would pad each column to a whole matrix.
        product += (gram * top.mT).sum(-1, keepdims=True) if top.shape[-1] == 1 else gram @ top
    if (heavy := heavy_of(solved)) is None:
        return product
    X, _, w = heavy_rows.taken(problem.rows, heavy.places)
    return stack(solved, product + matmul(X.mT, below), matmul(X, top) - over_weights(below, w))
