"""Tell rounding noise from findings."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.linalg import short_sum
from .._core.masking import divide
from .._core.problem import Problem
from .._kernels.results import Totals
from .totals import constant_column

# The relative noise in the residuals of an exact fit. In float32 it is that of y, which a few
# operations made. In float64 the solver adds its own.
SINGLE_ROUNDING = 2 * float(np.finfo(np.float32).eps)
DOUBLE_ROUNDING = 32 * float(np.finfo(np.float64).eps)
# A factor that takes in one row at a time drifts by √n·eps, which passes that from here on.
LEAST_ROWS_THAT_DRIFT = 1000
# `_free_weight` is a lower bound, which ordinary weights exceed by less than this.
BOUND_MARGIN = 100


def _free_weight(totals: Totals, parameters: Array | int) -> Array:
    """At most the sum of all but the largest `parameters` weights."""
    others, largest = totals.nobs - parameters, totals.largest_weight
    log_mean = divide(totals.log_weight - parameters * jnp.log(largest), others, -jnp.inf)
    by_geometric_mean = jnp.where(largest > 0, others * jnp.exp(log_mean), 0)
    return jnp.maximum(totals.weight - parameters * largest, by_geometric_mean)


def _rounding_squares(
    problem: Problem, totals: Totals, parameters: Array | int, offset: Array | int = 0
) -> Array:
    """The rss, (..., k), that rounding alone could leave in a fit whose constant term is `offset`.

    A fit can pass through as many rows as it has parameters, so those do not count, however heavy.
    """
    totals, parameters, offset = lax.stop_gradient((totals, parameters, offset))
    of_solver = DOUBLE_ROUNDING**2 * (1 + totals.nobs[..., None] / LEAST_ROWS_THAT_DRIFT)
    is_rounded = jnp.issubdtype(problem.y_dtype, jnp.floating) and problem.y_dtype != np.float64
    of_y = SINGLE_ROUNDING**2 if is_rounded else 0
    mean_square = totals.mean**2 + divide(totals.centred_squares, totals.weight[..., None])
    weight = jnp.minimum(totals.weight, BOUND_MARGIN * _free_weight(totals, parameters))
    return weight[..., None] * (of_y * mean_square + of_solver * (mean_square + offset**2))


def varies(problem: Problem, totals: Totals) -> Array:
    """Whether y is more than a constant and its rounding, (..., k)."""
    return totals.centred_squares > _rounding_squares(problem, totals, 1)


def rss_of_exact_fit(problem: Problem, totals: Totals, coef: Array, parameters: Array) -> Array:
    """The largest rss, (..., k), at which a fit is exact up to rounding."""
    offset = short_sum(constant_column(problem, totals)[..., None] * coef, -2)
    return _rounding_squares(problem, totals, parameters, offset)
