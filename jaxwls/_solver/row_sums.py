"""Sums over the rows at given coefficients, with derivatives of any order that use the hot passes.

The tangent of each sum in the coefficients is the next sum: squares, score, Gram matrix. Its
tangent in the rows is a linear map whose transpose is a backward kernel. A bad value spoils a sum.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from .._core.batches import broadcast_batch, prepend_axes
from .._core.linalg import matmul
from .._core.rows import Rows
from .._jax.autodiff import is_perturbed, perturbed
from .._jax.batching import mapped_like_arguments
from .._jax.float64 import in_float64, linear_map
from .._jax.tiles import zeros_like_result
from .._kernels import passes
from .._kernels.portable import score as reference
from .._kernels.results import Fixed, Moments, RowTangents, Terms, Wanted
from . import ridge_path


def row_tangents(change: Rows) -> RowTangents:
    return RowTangents(change.X, change.y, change.w)  # type: ignore[arg-type]


def term_tangents(rows: Rows, tangents: RowTangents, at: Fixed, *names: str) -> Terms:
    """The terms with these `names`. However many have a cotangent, there is one backward pass."""
    wanted = Wanted.where(tangents)

    def forward(fixed: tuple[Rows, Fixed], tangents: RowTangents) -> Terms:
        return reference.term_tangents(*fixed, tangents, frozenset(names))

    def backward(fixed: tuple[Rows, Fixed], given: Terms) -> RowTangents:
        if ridge_path.applies(*fixed, given):
            return ridge_path.row_cotangents(*fixed, given, wanted=wanted)
        return passes.row_cotangents(*fixed, given, wanted=wanted)

    if not is_perturbed(tangents):
        return zeros_like_result(lambda: forward((rows, at), tangents))
    return linear_map(forward, backward, (rows, at), tangents, symbolic_zeros=True)


def fitted_tangents(design: Rows, d_coef: Array) -> Array:
    """Those of x'β at fixed rows. The `design` is as for `passes.times`."""

    def backward(design: Rows, cotangent: Array) -> Array:
        return passes.transpose_times(design.replace(y=cotangent), None)

    d_coef = broadcast_batch(d_coef, design.batch_with(d_coef))
    return linear_map(passes.times.reference, backward, design, d_coef)


def length_tangents(design: Rows, F: Array, d_F: Array) -> Array:
    """Those of ‖F'x‖² at fixed rows."""

    def forward(fixed: tuple[Rows, Array], d_F: Array) -> Array:
        design, F = fixed
        return 2 * (passes.times.reference(design, F) * passes.times.reference(design, d_F)).sum(-1)

    def backward(fixed: tuple[Rows, Array], cotangent: Array) -> Array:
        design, F = fixed
        return 2 * passes.transpose_times(design.replace(y=cotangent[..., None]), F)

    d_F = broadcast_batch(d_F, design.batch_with(F, d_F))
    return linear_map(forward, backward, (design, F), d_F)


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
    return broadcast_batch(_moments(rows, None).gram, rows.batch)


@functools.partial(squares.defjvp, symbolic_zeros=True)
def _squares_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (rows, coef), (change, d_coef), value = primals, perturbed(tangents), squares(*primals)
    tangent = term_tangents(rows, row_tangents(change), Fixed(coef), "squares").squares
    return value, tangent if d_coef is None else tangent - 2 * (score(*primals) * d_coef).sum(-2)


@functools.partial(score.defjvp, symbolic_zeros=True)
def _score_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (rows, coef), (change, d_coef), value = primals, perturbed(tangents), score(*primals)
    tangent = term_tangents(rows, row_tangents(change), Fixed(coef), "score").score
    return value, tangent if d_coef is None else tangent - matmul(gram(rows), d_coef)


@functools.partial(gram.defjvp, symbolic_zeros=True)
def _gram_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (rows,), (change,), value = primals, perturbed(tangents), gram(*primals)
    at = prepend_axes(Fixed(jnp.zeros((rows.P, rows.k)), B=jnp.eye(rows.P)), rows.row_axis)
    tangent = term_tangents(rows, row_tangents(change), at, "gram").gram
    return broadcast_batch((value, tangent), rows.batch)
