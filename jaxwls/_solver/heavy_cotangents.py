"""The backward pass of the coefficients where some rows are heavy.

The kernel takes all rows alike, and the few heavy ones are then overwritten in place. So where a
branch would cost a wait for the host, a batch without such rows still pays nothing for each row.
"""

import jax
from jax import Array

from .._core.batches import broadcast_batch, overwrite
from .._core.linalg import matmul, short_sum
from .._core.masking import divide
from .._core.rows import Rows
from .._core.solution import Complete
from .._kernels import passes
from .._kernels.results import Fixed, RowTangents, Terms, Wanted
from .heavy_rows import spread_over_groups, taken


def _places(solution: Complete) -> Array:
    """For each problem, though those that differ only in y share them."""
    assert solution.heavy is not None
    return broadcast_batch(solution.heavy.places, solution.verdict.shape)


def applies(rows: Rows, solution: Complete, tangents: RowTangents) -> bool:
    """Not to an array that problems share, as its cotangent is a sum over them."""
    batch = spread_over_groups(rows, _places(solution)).shape[:-1]
    arrays = jax.tree.leaves(tangents)
    return bool(arrays) and all(a.shape[: len(batch)] == batch for a in arrays)


def row_cotangents(
    rows: Rows, solution: Complete, stacked: tuple[Array, ...], wanted: Wanted
) -> RowTangents:
    """From the `stacked` β, u, t and h, which end in the heavy rows' −wr, wXu and wXt."""
    places = _places(solution)
    coef, u, t, h = (v[..., : rows.P, :] for v in stacked)
    multipliers, wXu, wXt, _ = (v[..., rows.P :, :] for v in stacked)
    w = taken(rows, places)[2][..., None]
    dX = matmul(wXt, h.mT) - matmul(multipliers, u.mT) - matmul(wXu, coef.mT)
    dw = -short_sum(divide(multipliers, w) * divide(wXu, w))
    of_heavy = RowTangents(dX[..., int(rows.ones) :], wXu, dw)
    of_all = passes.row_cotangents(rows, Fixed(coef, t), Terms(score=u, null=h), wanted=wanted)

    def corrected(whole: Array | None, heavy: Array | None) -> Array | None:
        if whole is None or heavy is None:
            return None
        new = spread_over_groups(rows, heavy).astype(whole.dtype)
        return overwrite(spread_over_groups(rows, places), new, whole)

    return RowTangents(*map(corrected, of_all, of_heavy))
