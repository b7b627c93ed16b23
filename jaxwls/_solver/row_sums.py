"""Sums over the rows at given coefficients, with derivatives of any order that use the hot passes.

The tangent of each sum in the coefficients is the next sum: squares, score, Gram matrix. Its
tangent in the rows is a linear map whose transpose is a backward kernel. A bad value spoils a sum.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from .._core.layouts import Layout, dense
from .._core.linalg import matmul
from .._core.rows import Rows
from .._jax.autodiff import is_perturbed, perturbed
from .._jax.batching import mapped_like_arguments
from .._jax.float64 import in_float64, linear_map
from .._kernels import passes
from .._kernels.portable import score as reference
from .._kernels.results import Moments, RowTangents, ScoreCotangents, Wanted


def row_tangents(change: Rows) -> RowTangents:
    return RowTangents(change.X, change.y, change.w)  # type: ignore[arg-type]


def score_tangents(rows: Rows, tangents: RowTangents, coef: Array, t: Array) -> tuple[Array, Array]:
    """That of X'W(y − Xβ), and that of X'·(WXt) with its second factor held fixed."""
    if not is_perturbed(tangents):
        return jnp.zeros_like(coef), jnp.zeros_like(coef)
    wanted = Wanted.where(tangents)

    def forward(fixed: tuple[Rows, Array, Array], tangents: RowTangents) -> tuple[Array, Array]:
        return reference.score_tangents(*fixed, tangents)

    def backward(fixed: tuple[Rows, Array, Array], cotangents: tuple[Array, Array]) -> RowTangents:
        (rows, coef, t), (u, h) = fixed, cotangents
        return passes.row_cotangents(rows, ScoreCotangents(coef, u, t, h), wanted=wanted)

    return linear_map(forward, backward, (rows, coef, t), tangents)


def squares_tangent(rows: Rows, tangents: RowTangents, coef: Array) -> Array:
    """That of Σ w (y − x'β)², for each target."""
    if not is_perturbed(tangents):
        return jnp.zeros_like(coef[..., 0, :])
    wanted = Wanted.where(tangents)

    def forward(fixed: tuple[Rows, Array], tangents: RowTangents) -> Array:
        return reference.squares_tangent(*fixed, tangents)

    def backward(fixed: tuple[Rows, Array], cotangent: Array) -> RowTangents:
        return passes.squares_cotangents(*fixed, cotangent, wanted=wanted)

    return linear_map(forward, backward, (rows, coef), tangents)


def with_zero_targets(rows: Rows, count: int) -> Rows:
    """X'WX·B is the score of such rows, at the coefficients −B."""
    return rows.replace(y=jnp.zeros((*(1,) * rows.row_axis, rows.n, count), jnp.float32))


def gram_tangent(rows: Rows, tangents: RowTangents, B: Array) -> Array:
    """That of X'WX, times B."""

    def without_bad_y(w: Array | Layout | None) -> Array | None:
        return None if w is None else jnp.where(jnp.isfinite(dense(rows.y)).all(-1), dense(w), 0)

    unfitted = with_zero_targets(rows, B.shape[-1]).replace(w=without_bad_y(rows.w))
    tangents = RowTangents(tangents.X, None, without_bad_y(tangents.w))
    return score_tangents(unfitted, tangents, -B, jnp.zeros_like(B))[0]


def _moments(rows: Rows, coef: Array | None) -> Moments:
    """Of the whole batch at once, also under `vmap`."""
    return in_float64(passes.moments, rows, coef, None, broadcasts=True)


@jax.custom_jvp
@mapped_like_arguments
def squares(rows: Rows, coef: Array) -> Array:
    """Σ w (y − x'β)², (..., k)."""
    return _moments(rows, coef).squares


@jax.custom_jvp
@mapped_like_arguments
def score(rows: Rows, coef: Array) -> Array:
    """X'W(y − Xβ), (..., P, k)."""
    return _moments(rows, coef).cross


@jax.custom_jvp
@mapped_like_arguments
def gram(rows: Rows) -> Array:
    """X'WX"""
    return _moments(rows, None).gram


@functools.partial(squares.defjvp, symbolic_zeros=True)
def _squares_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (rows, coef), (change, d_coef), value = primals, perturbed(tangents), squares(*primals)
    tangent = jnp.zeros_like(value) + squares_tangent(rows, row_tangents(change), coef)
    return value, tangent if d_coef is None else tangent - 2 * (score(*primals) * d_coef).sum(-2)


@functools.partial(score.defjvp, symbolic_zeros=True)
def _score_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (rows, coef), (change, d_coef), value = primals, perturbed(tangents), score(*primals)
    of_rows = score_tangents(rows, row_tangents(change), coef, jnp.zeros_like(coef))[0]
    tangent = jnp.zeros_like(value) + of_rows
    return value, tangent if d_coef is None else tangent - matmul(gram(rows), d_coef)


@functools.partial(gram.defjvp, symbolic_zeros=True)
def _gram_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (rows,), (change,), value = primals, perturbed(tangents), gram(*primals)
    identity = jnp.broadcast_to(jnp.eye(rows.P), value.shape)
    return value, gram_tangent(rows, row_tangents(change), identity)
