"""The inverse and the determinant of small square matrices, by the solver's own QR.

`jnp.linalg` would do, but on a CPU several of its batched calls in one program can deadlock.
"""

import jax
import jax.numpy as jnp
from jax import Array

from .._core.linalg import matmul
from .._kernels import passes


@jax.custom_jvp
def invert(A: Array) -> Array:
    """A zero pivot gives zeros, not infinities."""
    P = A.shape[-1]
    both = jnp.concatenate([A, jnp.broadcast_to(jnp.eye(P), A.shape)], -1)
    qr = passes.pivoted_qr(both, P=P, invert=True)
    return matmul(qr.inverse, qr.top[..., P:])


@invert.defjvp
def _invert_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = invert(*primals)
    return inverse, -matmul(matmul(inverse, tangents[0]), inverse)


@jax.custom_jvp
def log_determinant(A: Array) -> Array:
    """log |det A|"""
    qr = passes.pivoted_qr(A, P=A.shape[-1], invert=False)
    return jnp.log(abs(jnp.take_along_axis(qr.top, qr.pivots[..., None], -1))).sum((-2, -1))


@log_determinant.defjvp
def _log_determinant_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return log_determinant(*primals), (invert(*primals).mT * tangents[0]).sum((-2, -1))
