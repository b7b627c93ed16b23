"""How the score changes with the rows. A gradient spends its time in the transpose of that."""

import functools

import jax
from jax import Array

from ..._core.groups import summed, ungrouped
from ..._core.linalg import matmul
from ..._core.rows import Rows
from ..._jax.autodiff import sparse_jvp
from ..results import RowTangents, ScoreCotangents, Wanted


def score_tangents(rows: Rows, coef: Array, t: Array, tangents: RowTangents) -> tuple[Array, Array]:
    """The tangents of X'W(y − Xβ), and of X'·(WXt) with its second factor held fixed."""
    X_fixed, _, w_fixed = ungrouped(rows)[0].cleaned()

    def terms(moved: Rows, coef: Array, t: Array) -> tuple[Array, Array]:
        X, y, w = moved.cleaned()
        residuals = y - matmul(X, coef)
        null_term = w_fixed[..., None] * matmul(X_fixed, t)
        return matmul(X.mT, w[..., None] * residuals), matmul(X.mT, null_term)

    def of_data(X: Array, y: Array, w: Array | None) -> tuple[Array, Array]:
        return summed(terms, rows.replace(X=X, y=y, w=w), coef, t)

    return sparse_jvp(of_data, (rows.X, rows.y, rows.w), tuple(tangents))[1]


def row_cotangents(rows: Rows, states: ScoreCotangents, *, wanted: Wanted) -> RowTangents:
    """The transpose of `score_tangents`. With r = y − Xβ, that is

    dX = wr·u' − wXu·β' + wXt·h',   dy = wXu,   dw = r·Xu,

    summed over the problems that share an array, and zero on a row that is not finite.
    """
    forward = functools.partial(score_tangents, rows, states.coef, states.t)
    return jax.linear_transpose(forward, wanted.of(rows))((states.u, states.h))[0]


def squares_tangent(rows: Rows, coef: Array, tangents: RowTangents) -> Array:
    """The tangent of Σ w (y − x'β)²."""

    def terms(moved: Rows, coef: Array) -> Array:
        X, y, w = moved.cleaned()
        return (w[..., None] * (y - matmul(X, coef)) ** 2).sum(-2)

    def of_data(X: Array, y: Array, w: Array | None) -> Array:
        return summed(terms, rows.replace(X=X, y=y, w=w), coef)

    return sparse_jvp(of_data, (rows.X, rows.y, rows.w), tuple(tangents))[1]


def squares_cotangents(rows: Rows, coef: Array, s: Array, *, wanted: Wanted) -> RowTangents:
    """The transpose of that: dX = −2swr·β', dy = 2swr and dw = sr², summed in the same way."""
    forward = functools.partial(squares_tangent, rows, coef)
    return jax.linear_transpose(forward, wanted.of(rows))(s)[0]
