"""Summaries: any number of rows condensed to O(P²) numbers by orthogonal transformations."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .. import _kernels
from .._algebra import divide, only, short_sum
from .._problem import Problem, wide


class Summary(NamedTuple):
    rows: Array  # (..., P, P + k), with the same least-squares problem as √W·[X y]
    # (..., P, P): the same for X with every row scaled to one size. A few very heavy rows make
    # `rows` look rank-deficient, but not these.
    witness: Array
    rss: Array  # (..., k): the part of y that no coefficients can fit
    nobs: Array
    invalid: Array


def even_rows(X: Array) -> Array:
    """Rows scaled to the same size, whatever the units of the columns."""
    scales = divide(1, short_sum(abs(X), -2))
    return X * divide(1, short_sum(abs(X) * scales[..., None, :]))[..., None]


def of_rows(problem: Problem, factors: Array | None = None) -> Summary:
    """The rows as they are, in the shape of a summary that is yet to be condensed.

    `factors` marks the rows for which `problem.witness` has an entry.
    """
    X, y, w = problem.design(), wide(problem.y), problem.weights()
    fine = jnp.isfinite(X).all(-1) & jnp.isfinite(w) & (w > 0)
    fine &= problem.separate or jnp.isfinite(y).all(-1)
    X, y, roots = only(fine, X), only(fine, y), jnp.sqrt(jnp.where(fine, w, 0))
    if factors is None or problem.witness is None:
        witness = even_rows(X)
    else:  # evening out a factor would turn its rounding noise into rank
        witness = only(factors, problem.witness, even_rows(only(~factors, X)))
    rows = jnp.concatenate([X, y], -1) * roots[..., None]
    rss = jnp.zeros((*y.shape[:-2], problem.k))
    return Summary(rows, witness, rss, wide(fine.sum(-1)), (~fine & (w != 0)).any(-1))


def condense(*parts: Summary) -> Summary:
    """Merge summaries, of any number of rows each, into one of P rows."""
    rows = jnp.concatenate([part.rows for part in parts], -2)
    witness = jnp.concatenate([part.witness for part in parts], -2)
    *batch, m, P = witness.shape
    extra = [(0, 0)] * len(batch) + [(0, max(P - m, 0)), (0, 0)]
    triangle = _kernels.triangularise(jnp.pad(rows, extra), P)
    return Summary(
        triangle.top,
        _kernels.triangularise(jnp.pad(witness, extra), P).top,
        sum((part.rss for part in parts), triangle.leftover),
        sum((part.nobs for part in parts[1:]), parts[0].nobs),
        jnp.stack([part.invalid for part in parts]).any(0),
    )
