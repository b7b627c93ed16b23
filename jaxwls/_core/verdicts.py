"""What the solver has found out about a problem so far. Users see only the `Status`.

Verdicts are int8 labels. Their values and their order mean nothing, so test them for equality or
with the functions here. They are plain integers because Numba and Triton compile them in.
"""

import jax.numpy as jnp
from jax import Array

from .status import Status

FULL_RANK = 11
RANK_DEFICIENT = 12
INVALID = 13  # a bad value
NEEDS_REFINEMENT = 14  # the factor is good enough, but the coefficients or the rss are not
NEEDS_CHOLESKY_QR2 = 15  # the factor is good enough only as a preconditioner
NEEDS_QR = 16  # the normal equations tell nothing


def is_solved(verdict: Array) -> Array:
    return (verdict == FULL_RANK) | (verdict == RANK_DEFICIENT)


def needs_second_pass(verdict: Array) -> Array:
    return (verdict == NEEDS_REFINEMENT) | (verdict == NEEDS_CHOLESKY_QR2)


def by_rank(is_full: Array) -> Array:
    return jnp.where(is_full, FULL_RANK, RANK_DEFICIENT).astype(jnp.int8)


def to_status(verdict: Array) -> Array:
    """A problem that the fast path alone has left unsolved counts as failed."""
    solved = jnp.where(verdict == FULL_RANK, Status.OK.value, Status.RANK_DEFICIENT.value)
    return jnp.where(is_solved(verdict), solved, Status.INVALID_INPUT.value).astype(jnp.int8)


def has_failed(status: Array) -> Array:
    return status == Status.INVALID_INPUT.value
