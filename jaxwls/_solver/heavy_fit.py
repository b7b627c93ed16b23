"""The residuals, leverages and scores of heavy rows, which their data would give as noise."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import Problem
from .._core.solution import Complete
from . import heavy_rows
from .derivatives import Results
from .inverse import solved_for
from .stacked import over_weights


class HeavyFit(NamedTuple):
    """What the statistics need of each heavy row. Where there is none, w and r are 0."""

    places: Array
    w: Array
    residuals: Array
    one_minus_leverage: Array


def heavy_fit(problem: Problem, solution: Complete, found: Results) -> HeavyFit | None:
    if (heavy := solution.heavy) is None:
        return None
    P, (*batch, count) = problem.rows.P, heavy.places.shape
    w = heavy_rows.taken(problem.rows, heavy.places)[2]
    unit = jnp.eye(P + count, count, -P).reshape(*(1,) * len(batch), P + count, count)
    stiffness = -jnp.diagonal(solved_for(problem, solution, unit), -P, -2, -1)
    residuals = -over_weights(found.unknowns[..., P:, :], w)
    one_minus_leverage = jnp.where(w > 0, over_weights(stiffness[..., None], w)[..., 0], 1)
    return HeavyFit(heavy.places, w, residuals, one_minus_leverage)


def heavy_scores(problem: Problem, found: Results, fit: HeavyFit) -> Array:
    """w·r·F'x for each heavy row and target, (..., H, k, P)."""
    return fit.residuals[..., None] * found.factor[..., problem.rows.P :, None, :]
