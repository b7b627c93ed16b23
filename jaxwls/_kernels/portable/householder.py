"""Householder QR with complete pivoting."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.masking import divide, masked
from ..results import PivotedQR


class _State(NamedTuple):
    rest: Array  # what is left of A; pivot rows and columns are zero
    is_done_column: Array
    is_done_row: Array


def pivoted_qr(A: Array, weights: Array | None = None, *, P: int, invert: bool) -> PivotedQR:
    """The QR of the first P columns of A, which has at least P rows.

    The pivot is the largest entry left, in any row and column, which keeps the rounding error of
    each row in proportion to that row however uneven the weights are. Rows are not swapped: the
    pivot's row moves to `top` and leaves zeros behind.
    """
    *batch, m, q = A.shape
    state = _State(A, jnp.zeros((*batch, P), bool), jnp.zeros((*batch, m), bool))
    steps, inverse = jnp.zeros((0, *batch, q + 3)), jnp.zeros((*batch, P * invert, P * invert))
    if P > 0:
        state, steps = lax.scan(functools.partial(_eliminate, weights), state, length=P)
    top, notes = jnp.split(jnp.moveaxis(steps, 0, -2), [q], -1)
    pivots, rows, mean_weights = notes[..., 0].astype(jnp.int32), notes[..., 1], notes[..., 2]
    if P > 0 and invert:
        inverse = lax.fori_loop(0, P, functools.partial(_substitute, top, pivots), inverse)
    leftover = (state.rest[..., P:] ** 2).sum(-2)
    return PivotedQR(top, pivots, rows.astype(jnp.int32), mean_weights, leftover, inverse)


def _eliminate(weights: Array | None, state: _State, _: None) -> tuple[_State, Array]:
    """Also gives a row of `top`, followed by its pivot's column, row and mean weight.

    One array for those, and one search, keep the number of GPU kernels to compile down.
    """
    A, (*batch, m, q), P = state.rest, state.rest.shape, state.is_done_column.shape[-1]
    is_done = state.is_done_column[..., None] | state.is_done_row[..., None, :]
    place = jnp.where(is_done, -1, abs(A[..., :P].mT)).reshape(*batch, P * m).argmax(-1)[..., None]
    pivot, row = lax.div(place, m), lax.rem(place, m)
    at_row, at_pivot = jnp.arange(m) == row, jnp.arange(q) == pivot
    column = jnp.take_along_axis(A, pivot[..., None], -1, "clip")[..., 0]

    v = divide(column, abs(jnp.take_along_axis(column, row, -1, "clip")), at_row)
    norm = jnp.sqrt((v * v).sum(-1, keepdims=True))
    mean_weight = (
        0 * norm if weights is None else (v / norm * weights * (v / norm)).sum(-1)[..., None]
    )
    v = jnp.where(at_row, v * (1 + norm), v)
    amount = (v[..., None] * A).sum(-2) / (norm * (1 + norm))
    A = A - v[..., None] * amount[..., None, :]
    state = _State(
        rest=jnp.where(at_row[..., None] | at_pivot[..., None, :], 0, A),
        is_done_column=state.is_done_column | at_pivot[..., :P],
        is_done_row=state.is_done_row | at_row,
    )
    return state, jnp.concatenate([masked(at_row, A).sum(-2), pivot, row, mean_weight], -1)


def _substitute(top: Array, pivots: Array, t: Array, inverse: Array) -> Array:
    """Add column t of the inverse, by back substitution."""
    column = jnp.take_along_axis(top, pivots[..., t, None, None], -1, "clip")[..., 0]
    unit = jnp.arange(inverse.shape[-1]) == pivots[..., t, None]
    new, pivot = unit - (inverse * column[..., None, :]).sum(-1), column[..., t, None]
    return inverse.at[..., t].set(jnp.where(pivot != 0, new / pivot, 0))
