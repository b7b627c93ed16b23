"""Householder QR with complete pivoting."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.masking import divide, masked
from ..results import PivotedQR


class _State(NamedTuple):
    rest: Array  # what is left of A; pivot rows and columns are zero
    top: Array
    pivots: Array
    rows: Array
    mean_weights: Array
    is_done_column: Array
    is_done_row: Array


def pivoted_qr(A: Array, weights: Array | None = None, *, P: int, invert: bool) -> PivotedQR:
    """The QR of the first P columns of A, which has at least P rows.

    The pivot is the largest entry left, in any row and column, which keeps the rounding error of
    each row in proportion to that row however uneven the weights are. Rows are not swapped: the
    pivot's row moves to `top` and leaves zeros behind.
    """
    *batch, m, q = A.shape
    state = _State(
        rest=A,
        top=jnp.zeros((*batch, P, q)),
        pivots=jnp.zeros((*batch, P), jnp.int32),
        rows=jnp.zeros((*batch, P), jnp.int32),
        mean_weights=jnp.zeros((*batch, P)),
        is_done_column=jnp.zeros((*batch, q), bool),
        is_done_row=jnp.zeros((*batch, m), bool),
    )
    inverse = jnp.zeros((*batch, P, P) if invert else (*batch, 0, 0))
    if P > 0:
        state = lax.fori_loop(0, P, functools.partial(_eliminate, weights), state)
    if P > 0 and invert:
        inverse = lax.fori_loop(0, P, lambda t, so_far: _substitute(t, state, so_far), inverse)
    leftover = (state.rest[..., P:] ** 2).sum(-2)
    return PivotedQR(state.top, state.pivots, state.rows, state.mean_weights, leftover, inverse)


def _eliminate(weights: Array | None, t: Array, state: _State) -> _State:
    A, (m, q), P = state.rest, state.rest.shape[-2:], state.pivots.shape[-1]
    sizes = jnp.where(state.is_done_column[..., :P], -1, abs(A[..., :P]).max(-2))
    pivot = sizes.argmax(-1)
    column = jnp.take_along_axis(A, pivot[..., None, None], -1)[..., 0]
    row = jnp.where(state.is_done_row, -1, abs(column)).argmax(-1)
    at_row, at_pivot = jnp.arange(m) == row[..., None], jnp.arange(q) == pivot[..., None]

    v = divide(column, sizes.max(-1, keepdims=True), at_row)
    norm = jnp.sqrt((v * v).sum(-1, keepdims=True))
    mean_weight = 0 if weights is None else (v / norm * weights * (v / norm)).sum(-1)
    v = jnp.where(at_row, v * (1 + norm), v)
    amount = (v[..., None] * A).sum(-2) / (norm * (1 + norm))
    A = A - v[..., None] * amount[..., None, :]
    return _State(
        rest=jnp.where(at_row[..., None] | at_pivot[..., None, :], 0, A),
        top=state.top.at[..., t, :].set(masked(at_row, A).sum(-2)),
        pivots=state.pivots.at[..., t].set(pivot.astype(jnp.int32)),
        rows=state.rows.at[..., t].set(row.astype(jnp.int32)),
        mean_weights=state.mean_weights.at[..., t].set(mean_weight),
        is_done_column=state.is_done_column | at_pivot,
        is_done_row=state.is_done_row | at_row,
    )


def _substitute(t: Array, state: _State, inverse: Array) -> Array:
    """Add column t of the inverse, by back substitution."""
    column = jnp.take_along_axis(state.top, state.pivots[..., t, None, None], -1)[..., 0]
    unit = jnp.arange(inverse.shape[-1]) == state.pivots[..., t, None]
    new, pivot = unit - (inverse * column[..., None, :]).sum(-1), column[..., t, None]
    return inverse.at[..., t].set(jnp.where(pivot != 0, new / pivot, 0))
