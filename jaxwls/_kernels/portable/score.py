"""How a fit's terms change with the rows. A gradient spends its time in the transpose of that."""

import functools

import jax
from jax import Array

from ..._core.batches import broadcast_batch
from ..._core.groups import summed, ungrouped
from ..._core.linalg import matmul
from ..._core.masking import masked_columns
from ..._core.rows import Rows
from ..._jax.autodiff import sparse_jvp
from ..results import Fixed, RowTangents, Terms, Wanted


def term_tangents(rows: Rows, at: Fixed, tangents: RowTangents, names: frozenset[str]) -> Terms:
    """The terms with these `names`. Those for each row are not for rows in groups."""
    X_fixed, _, w_fixed = ungrouped(rows)[0].cleaned()

    def terms(moved: Rows, at: Fixed) -> Terms:
        X, y, w = moved.cleaned()
        fitted, w = matmul(X, at.coef), w[..., None]
        formulas = {
            "score": lambda: matmul(X.mT, w * (y - fitted)),
            "null": lambda: matmul(X.mT, w_fixed[..., None] * matmul(X_fixed, at.t)),
            "squares": lambda: (w * (y - fitted) ** 2).sum(-2),
            "gram": lambda: matmul(X.mT, w * matmul(X, at.B)),
            "squared_lengths": lambda: (matmul(X, masked_columns(at.rank_mask, at.B)) ** 2).sum(-1),
            "fitted": lambda: fitted,
        }
        return Terms(**{name: formula() for name, formula in formulas.items() if name in names})

    def of_data(X: Array, y: Array, w: Array | None) -> Terms:
        found = summed(terms, rows.replace(X=X, y=y, w=w), at)
        return broadcast_batch(found, rows.batch_with(*at))

    return sparse_jvp(of_data, (rows.X, rows.y, rows.w), tuple(tangents))[1]


def row_cotangents(rows: Rows, at: Fixed, given: Terms, *, wanted: Wanted) -> RowTangents:
    """The transpose of `term_tangents`. With r = y − x'β, and u, h, s, U, a and c `given`:

        dx = wr·u − (w·x'u + 2swr − c)·β + w·x't·h + w·(UB' + BU')x + 2a·FF'x
        dy = w·x'u + 2swr
        dw = r·x'u + sr² + x'BU'x

    These are summed over the targets and over the problems that share an array. All but the terms
    in a and c are zero on a row that is not finite, and those two are where x is not.
    """
    at, given = broadcast_batch((at, given), rows.batch_with(*at, *given))
    forward = functools.partial(term_tangents, rows, at, names=given.names)
    return jax.linear_transpose(forward, wanted.of(rows))(given)[0]
