"""The verdict on a first pass, as in `portable/cholesky.py`, for one problem or for a vector."""

import triton
import triton.language as tl

from ...._core import verdicts
from ...tolerances import Tolerances
from .operands import load_each

FULL_RANK = tl.constexpr(verdicts.FULL_RANK)
RANK_DEFICIENT = tl.constexpr(verdicts.RANK_DEFICIENT)
INVALID = tl.constexpr(verdicts.INVALID)
NEEDS_REFINEMENT = tl.constexpr(verdicts.NEEDS_REFINEMENT)
NEEDS_CHOLESKY_QR2 = tl.constexpr(verdicts.NEEDS_CHOLESKY_QR2)
NEEDS_QR = tl.constexpr(verdicts.NEEDS_QR)
TOLERANCES = tl.constexpr(len(Tolerances._fields))

# What one column can reveal. A problem goes by the worst of its columns.
FINE, ZERO, TINY, BAD_RIDGE = (tl.constexpr(state) for state in range(4))


@triton.jit
def read_tolerances(pointer: tl.tensor) -> tl.tuple:
    return Tolerances(*load_each(pointer, TOLERANCES))


@triton.jit
def column_state(limit: tl.tuple, diagonal: tl.tensor, ridge: tl.tensor) -> tl.tensor:
    state = tl.where(diagonal == 0, ZERO, FINE)
    state = tl.where((diagonal > 0) & (diagonal < limit.smallest_moment), TINY, state)
    return tl.where((ridge >= 0) & (ridge * 0 == 0), state, BAD_RIDGE)


@triton.jit
def needs_refinement(
    limit: tl.tuple, rss: tl.tensor, scale: tl.tensor, norm: tl.tensor, sensitivity: tl.tensor
) -> tl.tensor:
    """For one target. `norm` is ‖β‖², and `sensitivity` is inflation · trace((X'WX + Λ)⁻¹)."""
    return (rss < scale * limit.least_rss_share) | (sensitivity * scale * limit.drift > norm)


@triton.jit
def scale_over_rss(scale: tl.tensor, rss: tl.tensor) -> tl.tensor:
    return tl.where(scale > 0, scale / tl.where(rss > 0, rss, 0.0), 0.0)


@triton.jit
def judge(
    limit: tl.tuple,
    columns: tl.tensor,
    size: tl.tensor,
    inflation: tl.tensor,
    is_inexact: tl.tensor,
) -> tl.tensor:
    """`columns` is the worst `column_state`, and `size` is the sum of the moments' diagonal."""
    verdict = tl.where(columns == ZERO, RANK_DEFICIENT, FULL_RANK)
    verdict = tl.where(
        is_inexact | (inflation > limit.inflation_for_refinement), NEEDS_REFINEMENT, verdict
    )
    verdict = tl.where(inflation > limit.inflation_for_cholesky_qr2, NEEDS_CHOLESKY_QR2, verdict)
    verdict = tl.where((inflation < limit.inflation_for_qr) & (columns != TINY), verdict, NEEDS_QR)
    verdict = tl.where(size * 0 == 0, verdict, tl.where(limit.may_overflow > 0, NEEDS_QR, INVALID))
    return tl.where(columns == BAD_RIDGE, INVALID, verdict).to(tl.int8)


@triton.jit
def is_usable(verdict: tl.tensor) -> tl.tensor:
    return (verdict != INVALID) & (verdict != NEEDS_QR)


@triton.jit
def zero_unless(usable: tl.tensor, values: tl.tuple) -> tl.tuple:
    chosen = ()
    for i in tl.static_range(len(values)):
        chosen = chosen + (tl.where(usable, values[i], 0.0),)
    return chosen
