"""The backward pass of problems that share all their rows, as on a path of ridges.

For any β₀, each score is that at β₀ plus X'WX·(β₀ − β). So one pass serves them all.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from .._core.batches import broadcast_batch
from .._core.rows import Rows
from .._jax import backends
from .._kernels import passes
from .._kernels.results import Fixed, RowTangents, Terms, Wanted

LEAST_PROBLEMS = 4  # with fewer, a pass for each is as quick


def _path_axes(rows: Rows, batch: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(batch) if rows.batch[axis] < size]


def applies(rows: Rows, at: Fixed, given: Terms) -> bool:
    batch = rows.batch_with(*at, *given)
    is_long = math.prod(batch[axis] for axis in _path_axes(rows, batch)) >= LEAST_PROBLEMS
    is_of_coefficients = "score" in given.names and given.names <= {"score", "null"}
    return is_long and is_of_coefficients and rows.groups is None and backends.branches_are_free()


def row_cotangents(rows: Rows, at: Fixed, given: Terms, *, wanted: Wanted) -> RowTangents:
    batch = rows.batch_with(*at, *given)
    axes, (coef, u) = _path_axes(rows, batch), broadcast_batch((at.coef, given.score), batch)

    def side_by_side(vectors: Array) -> Array:
        return jnp.moveaxis(vectors, axes, range(-len(axes), 0)).reshape(*rows.batch, rows.P, -1)

    def at_once() -> RowTangents:
        sizes = abs(coef).sum((-2, -1), keepdims=True)  # a huge β₀ would round all the others
        is_least = sizes == sizes.min(axes, keepdims=True)
        base = (is_least * coef).sum(axes, keepdims=True) / is_least.sum(axes, keepdims=True)
        terms = Terms(score=u.sum(axes, keepdims=True), gram=side_by_side(u))
        fixed = Fixed(base, B=side_by_side(base - coef))
        return passes.row_cotangents(rows, fixed, terms, wanted=wanted)

    if given.null is None:
        return at_once()
    return lax.cond(
        given.null.any(), lambda: passes.row_cotangents(rows, at, given, wanted=wanted), at_once
    )
