"""The verdict on a first pass, as in `normal.first_pass`, for one problem or a vector of them."""

import triton
import triton.language as tl

from .... import _problem
from ... import limits
from ...limits import Limits

OK = tl.constexpr(_problem.OK)
RANK_DEFICIENT = tl.constexpr(_problem.RANK_DEFICIENT)
INVALID_INPUT = tl.constexpr(_problem.INVALID_INPUT)
UNSETTLED = tl.constexpr(_problem.UNSETTLED)
ROUGH = tl.constexpr(_problem.ROUGH)
SKEWED = tl.constexpr(_problem.SKEWED)
SMALLEST_MOMENT = tl.constexpr(limits.SMALLEST_MOMENT)

# What one column can reveal. A problem goes by the worst of its columns.
FINE, ZERO, TINY, BAD_RIDGE = (tl.constexpr(state) for state in range(4))


@triton.jit
def read_limits(LIMITS: tl.tensor) -> tl.tuple:
    trust, whiten, refine = tl.load(LIMITS), tl.load(LIMITS + 1), tl.load(LIMITS + 2)
    cancellation, drift, overflow = tl.load(LIMITS + 3), tl.load(LIMITS + 4), tl.load(LIMITS + 5)
    return Limits(trust, whiten, refine, cancellation, drift, overflow)


@triton.jit
def column_state(diagonal: tl.tensor, ridge: tl.tensor) -> tl.tensor:
    state = tl.where(diagonal == 0, ZERO, FINE)
    state = tl.where((diagonal > 0) & (diagonal < SMALLEST_MOMENT), TINY, state)
    return tl.where((ridge >= 0) & (ridge * 0 == 0), state, BAD_RIDGE)


@triton.jit
def needs_refinement(
    limit: tl.tuple, rss: tl.tensor, scale: tl.tensor, norm: tl.tensor, sensitivity: tl.tensor
) -> tl.tensor:
    """For one target. `norm` is ‖β‖², and `sensitivity` is inflation · trace((X'WX + Λ)⁻¹)."""
    return (rss < scale * limit.cancellation) | (sensitivity * scale * limit.drift > norm)


@triton.jit
def verdict(
    limit: tl.tuple, columns: tl.tensor, size: tl.tensor, inflation: tl.tensor, rough: tl.tensor
) -> tl.tensor:
    """`columns` is the worst `column_state`, and `size` is the sum of the moments' diagonal."""
    status = tl.where(columns == ZERO, RANK_DEFICIENT, OK)
    status = tl.where(rough | (inflation > limit.refine), ROUGH, status)
    status = tl.where(inflation > limit.whiten, SKEWED, status)
    status = tl.where((inflation < limit.trust) & (columns != TINY), status, UNSETTLED)
    status = tl.where(size * 0 == 0, status, tl.where(limit.overflow > 0, UNSETTLED, INVALID_INPUT))
    return tl.where(columns == BAD_RIDGE, INVALID_INPUT, status).to(tl.int8)


@triton.jit
def is_usable(status: tl.tensor) -> tl.tensor:
    return (status != INVALID_INPUT) & (status != UNSETTLED)


@triton.jit
def zero_unless(usable: tl.tensor, values: tl.tuple) -> tl.tuple:
    chosen = ()
    for i in tl.static_range(len(values)):
        chosen = chosen + (tl.where(usable, values[i], 0.0),)
    return chosen
