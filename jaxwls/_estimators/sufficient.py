"""Sufficient statistics: all that a fit needs of some rows, in O(P²) numbers that can be merged.

The value is kept in an R factor. The derivative is kept in that too, and in two arrays whose own
value is always zero; `_solver/factor_tangents.py` says why.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.batches import broadcast_batch
from .._core.masking import divide, finite, masked
from .._core.problem import Problem
from .._jax.autodiff import tangent_only
from .._kernels.results import Totals
from .._solver import tsqr
from .._solver.factor_tangents import factor_tangents
from .._solver.tsqr import RFactor
from .._statistics.estimates import Underlying
from .._statistics.totals import totals_of


class SufficientStatistics(NamedTuple):
    factor: RFactor
    moment_tangent: Array  # of what the factor leaves of X'W[X y]
    squares_tangent: Array  # of what it leaves of y'Wy
    totals: Totals

    @property
    def batch(self) -> tuple[int, ...]:
        return self.factor.nobs.shape

    @property
    def differentiable_factor(self) -> RFactor:
        return lax.stop_gradient(self.factor)._replace(R=self.factor.R)

    def underlying(self) -> Underlying:
        """What these rows add to a solution that is found from their factor."""
        return Underlying(
            self.totals, lax.stop_gradient(self.factor.rss) + tangent_only(self.squares_tangent)
        )


def of_problem(problem: Problem, factor: RFactor) -> SufficientStatistics:
    tangents, totals = factor_tangents(*problem.rows.cleaned(), factor), totals_of(problem)
    # The factor notes a bad value.
    totals = jax.tree.map(finite, totals)._replace(levels=totals.levels)
    factor = factor._replace(R=factor.R + tangents.R)
    found = SufficientStatistics(factor, tangents.moments, tangents.squares, totals)
    return broadcast_batch(found, problem.batch)


def merge_totals(a: Totals, b: Totals) -> Totals:
    """Chan's update, with the terms that carry the tangent of a part without weight."""
    weight, gap, centred_sum = a.weight + b.weight, b.mean - a.mean, a.centred_sum + b.centred_sum
    a_share, b_share = (divide(part.weight, weight)[..., None] for part in (a, b))
    between = a.weight[..., None] * b_share * gap**2
    between += 2 * gap * (a_share * b.centred_sum - b_share * a.centred_sum)
    # From the heavier part's mean, so equal means stay equal and a light part adds no rounding.
    mean = masked(a.weight > b.weight, a.mean + b_share * gap, b.mean - a_share * gap)
    common_levels = jnp.where(a.levels == b.levels, a.levels, jnp.inf)
    return Totals(
        nobs=a.nobs + b.nobs,
        weight=weight,
        largest_weight=jnp.maximum(a.largest_weight, b.largest_weight),
        log_weight=a.log_weight + b.log_weight,
        mean=mean + divide(centred_sum, weight[..., None]),
        centred_squares=a.centred_squares + b.centred_squares + between,
        centred_sum=masked(weight == 0, centred_sum),
        levels=masked(a.nobs > 0, masked(b.nobs > 0, common_levels, a.levels), b.levels),
    )


def merge(a: SufficientStatistics, b: SufficientStatistics) -> SufficientStatistics:
    a, b = broadcast_batch((a, b), jnp.broadcast_shapes(a.batch, b.batch))
    factor = tsqr.merge(*lax.stop_gradient((a.factor, b.factor)))
    rows = jnp.concatenate([a.factor.R, b.factor.R], -2)
    X, y = jnp.split(rows, [factor.P], -1)
    tangents = factor_tangents(X, y, jnp.ones(rows.shape[:-1]), factor)
    return SufficientStatistics(
        factor=factor._replace(R=factor.R + tangents.R),
        moment_tangent=a.moment_tangent + b.moment_tangent + tangents.moments,
        squares_tangent=a.squares_tangent + b.squares_tangent + tangents.squares,
        totals=merge_totals(a.totals, b.totals),
    )


def forget_totals(totals: Totals, log_factor: Array) -> Totals:
    factor = jnp.exp(log_factor)
    return totals._replace(
        weight=totals.weight * factor,
        largest_weight=totals.largest_weight * factor,
        log_weight=totals.log_weight + totals.nobs * log_factor,
        centred_squares=totals.centred_squares * factor[..., None],
        centred_sum=totals.centred_sum * factor[..., None],
    )


def forget(rows: SufficientStatistics, log_factor: Array) -> SufficientStatistics:
    """Those of the same rows with their weights multiplied by exp(`log_factor`)."""
    old, root = rows.differentiable_factor, jnp.exp(log_factor / 2)[..., None]
    origin, scale = old.origin.scaled(lax.stop_gradient(root)), root**2
    rss = lax.stop_gradient(scale) * old.rss
    return SufficientStatistics(
        factor=old._replace(R=old.R * root[..., None], origin=origin, rss=rss),
        moment_tangent=scale[..., None] * rows.moment_tangent,
        squares_tangent=scale * rows.squares_tangent + tangent_only(scale) * old.rss,
        totals=forget_totals(rows.totals, log_factor),
    )
