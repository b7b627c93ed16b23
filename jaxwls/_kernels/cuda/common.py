"""Pieces of both Triton kernels. Each works on one problem, or on a vector of problems."""

import triton
import triton.language as tl

from ... import _problem
from .. import limits

# Which of an operand's own problems a problem of the batch reads.
ABSENT, SHARED, OWN, INDEXED = (tl.constexpr(mode) for mode in range(4))
# What a kernel stores: coef and status; a whole `Solution`; or the moments of a range of rows.
LIGHT, FULL, MOMENTS = (tl.constexpr(output) for output in range(3))

OK = tl.constexpr(_problem.OK)
RANK_DEFICIENT = tl.constexpr(_problem.RANK_DEFICIENT)
INVALID_INPUT = tl.constexpr(_problem.INVALID_INPUT)
UNSETTLED = tl.constexpr(_problem.UNSETTLED)
ROUGH = tl.constexpr(_problem.ROUGH)
SKEWED = tl.constexpr(_problem.SKEWED)
SMALLEST_MOMENT = tl.constexpr(limits.SMALLEST_MOMENT)
NAN = tl.constexpr(float("nan"))


@triton.jit
def position(index: tl.tensor, problem: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    own = problem
    if MODE == INDEXED:
        own = tl.load(index + problem).to(tl.int64)
    elif MODE != OWN:
        own = problem * 0
    return own


@triton.jit
def _widened(tile: tl.tensor) -> tl.tensor:
    wide = tile.to(tl.float64)
    if tile.dtype.primitive_bitwidth < 32:
        # Triton sizes a dot's operands by the narrowest load behind them, and then cannot compile
        # float64. It does not look past a reduction.
        wide = tl.sum(wide[:, :, None], 2)
    return wide


@triton.jit
def weights(pointer: tl.tensor, inside: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """A negative weight becomes NaN, which marks its problem like any other bad value."""
    w = inside.to(tl.float64)
    if MODE != ABSENT:
        w = _widened(tl.load(pointer, inside, 0.0))
        w = tl.where(w < 0, NAN, w)
    return w


@triton.jit
def values(pointer: tl.tensor, inside: tl.tensor, w: tl.tensor) -> tl.tensor:
    # The load does not wait for w, so both are in flight together.
    return _widened(tl.where(w != 0, tl.load(pointer, inside, 0.0), 0.0))


@triton.jit
def column_state(diagonal: tl.tensor, ridge: tl.tensor) -> tl.tensor:
    """The status that one column alone forces; a problem's is the maximum, with 9 for invalid."""
    state = tl.where(diagonal == 0, RANK_DEFICIENT, OK)
    state = tl.where((diagonal > 0) & (diagonal < SMALLEST_MOMENT), UNSETTLED, state)
    return tl.where((ridge >= 0) & (ridge * 0 == 0), state, 9)


@triton.jit
def verdict(
    columns: tl.tensor,
    size: tl.tensor,
    inflation: tl.tensor,
    rough: tl.tensor,
    TRUST: tl.constexpr,
    WHITEN: tl.constexpr,
    REFINE: tl.constexpr,
    OVERFLOW: tl.constexpr,
) -> tl.tensor:
    """As in `normal.first_pass`. `size` is the sum of the moments' diagonal."""
    status = tl.where(rough | (inflation > REFINE), ROUGH, columns)
    status = tl.where(inflation > WHITEN, SKEWED, status)
    status = tl.where((inflation < TRUST) & (columns != UNSETTLED), status, UNSETTLED)
    status = tl.where(size * 0 == 0, status, UNSETTLED if OVERFLOW > 0 else INVALID_INPUT)
    return tl.where(columns == 9, INVALID_INPUT, status).to(tl.int8)


@triton.jit
def usable(status: tl.tensor) -> tl.tensor:
    return (status != INVALID_INPUT) & (status != UNSETTLED)
