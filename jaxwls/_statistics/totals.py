"""What the statistics need of the rows, besides the fit."""

import jax.numpy as jnp
from jax import Array

from .._core.problem import Problem
from .._kernels import passes
from .._kernels.results import Totals


def totals_of(problem: Problem) -> Totals:
    """With an intercept, there is no need to look for a constant column."""
    return passes.totals(problem.rows, with_levels=not problem.intercept)


def constant_column(problem: Problem, totals: Totals) -> Array:
    """The value of the intercept's column, or else of the first that is constant; 0 elsewhere."""
    if problem.intercept:
        return jnp.broadcast_to(jnp.eye(1, problem.rows.P)[0], (*totals.nobs.shape, problem.rows.P))
    is_constant = (totals.levels != 0) & jnp.isfinite(totals.levels)
    columns = jnp.arange(problem.rows.P, dtype=jnp.int32)
    first = jnp.where(is_constant, columns, len(columns)).min(-1, initial=len(columns))
    return jnp.where(columns == first[..., None], totals.levels, 0)
