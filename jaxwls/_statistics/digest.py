"""A digest: all that a fit needs of some rows, in O(P²) numbers, and mergeable in any order.

The factors in a summary have no derivative where the rows are rank-deficient, as a short chunk's
always are. But a fit depends on its rows only through their moments. So a digest keeps the value
in its summary, and the derivative in `moments` and `squares`, whose own value is always zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _kernels
from .._algebra import clean_rows, divide, finite, matmul, only
from .._problem import Problem, Totals
from .._solver.summary import Summary, condense


class Digest(NamedTuple):
    summary: Summary
    moments: Array  # X'W[X y]
    squares: Array  # y'Wy
    totals: Totals


@jax.custom_jvp
def _slope_only(values: Array) -> Array:
    return jnp.zeros_like(values)


_slope_only.defjvp(lambda values, slopes: (_slope_only(values[0]), slopes[0]))


def broadcast(digest: Digest, batch: tuple[int, ...]) -> Digest:
    rank = digest.summary.nobs.ndim
    return jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[rank:]), digest)


def of_problem(problem: Problem, summary: Summary) -> Digest:
    X, y, w = clean_rows(problem)
    weighted = X.mT * w[..., None, :]
    moments = jnp.concatenate([matmul(weighted, X), matmul(weighted, y)], -1)
    squares = (w[..., None] * y**2).sum(-2)
    totals = _kernels.totals(problem)
    # `summary.invalid` remembers a bad value.
    totals = jax.tree.map(finite, totals)._replace(levels=totals.levels)
    return broadcast(
        Digest(summary, _slope_only(moments), _slope_only(squares), totals), problem.batch
    )


def merge_totals(a: Totals, b: Totals) -> Totals:
    weight, gap, pull = a.weight + b.weight, b.mean - a.mean, a.pull + b.pull
    a_share, b_share = (divide(part.weight, weight)[..., None] for part in (a, b))
    between = a.weight[..., None] * b_share * gap**2 + 2 * gap * (
        a_share * b.pull - b_share * a.pull
    )
    both = jnp.where(a.levels == b.levels, a.levels, jnp.inf)
    return Totals(
        a.nobs + b.nobs,
        weight,
        a.log_weight + b.log_weight,
        a_share * a.mean + b_share * b.mean + divide(pull, weight[..., None]),
        a.spread + b.spread + between,
        only(weight == 0, pull),
        only(a.nobs > 0, only(b.nobs > 0, both, a.levels), b.levels),
    )


def merge(a: Digest, b: Digest) -> Digest:
    batch = jnp.broadcast_shapes(a.summary.nobs.shape, b.summary.nobs.shape)
    a, b = broadcast(a, batch), broadcast(b, batch)
    summary = condense(*lax.stop_gradient((a.summary, b.summary)))
    totals = merge_totals(a.totals, b.totals)
    return Digest(summary, a.moments + b.moments, a.squares + b.squares, totals)


def fade_totals(totals: Totals, log_factor: Array) -> Totals:
    factor = jnp.exp(log_factor)
    return totals._replace(
        weight=totals.weight * factor,
        log_weight=totals.log_weight + totals.nobs * log_factor,
        spread=totals.spread * factor[..., None],
        pull=totals.pull * factor[..., None],
    )


def fade(digest: Digest, log_factor: Array) -> Digest:
    """The digest of the same rows with their weights multiplied by exp(`log_factor`)."""
    summary, factor = digest.summary, jnp.exp(log_factor)[..., None]
    fixed, slope = lax.stop_gradient(factor), _slope_only(factor)
    X, y = jnp.split(summary.rows, [summary.witness.shape[-1]], -1)
    return Digest(
        summary._replace(rows=summary.rows * jnp.sqrt(fixed)[..., None], rss=summary.rss * fixed),
        factor[..., None] * digest.moments + slope[..., None] * matmul(X.mT, summary.rows),
        factor * digest.squares + slope * ((y**2).sum(-2) + summary.rss),
        fade_totals(digest.totals, log_factor),
    )


def leftover(digest: Digest) -> Array:
    """What the digest's rows add to the residual sum of their summary's rows."""
    return digest.summary.rss + _slope_only(digest.squares)
