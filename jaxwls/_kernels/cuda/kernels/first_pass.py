"""The entry of the first pass: find the rows of a program's problems, and hand them on."""

import triton
import triton.language as tl

from .narrow import narrow
from .operands import Results, Rows, position, read_sizes
from .tiled import tiled


@triton.jit
def first_pass(
    X: tl.tensor,
    Y: tl.tensor,
    W: tl.tensor,
    RIDGE: tl.tensor,
    TABLE: tl.tensor,
    SIZES: tl.tensor,
    TOLERANCES: tl.tensor,
    COEF: tl.tensor,
    VERDICT: tl.tensor,
    INVERSE_FACTOR: tl.tensor,
    RANK_MASK: tl.tensor,
    RSS: tl.tensor,
    NOBS: tl.tensor,
    CANCELLATION: tl.tensor,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    ONES: tl.constexpr,
    SHARING: tl.constexpr,
    UNITS: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """A unit is one range of one problem's rows. With several `UNITS`, the kernel is `narrow`."""
    P: tl.constexpr = COLUMNS + ONES
    sizes = read_sizes(SIZES)
    unit = tl.program_id(0).to(tl.int64) * UNITS
    if UNITS > 1:
        # Spare lanes repeat the last unit, and so store what is stored anyway.
        unit = tl.minimum(
            unit + tl.arange(0, UNITS * LANES) // LANES, sizes.problems * sizes.splits - 1
        )
    problem, first = unit, unit * 0
    if sizes.splits > 1:
        problem, first = unit // sizes.splits, unit % sizes.splits * sizes.span
    rows = Rows(
        X + (position(TABLE, problem, SHARING[0]) * sizes.n + first) * COLUMNS,
        Y + (position(TABLE + sizes.problems, problem, SHARING[1]) * sizes.n + first) * K,
        W + position(TABLE + 2 * sizes.problems, problem, SHARING[2]) * sizes.n + first,
        RIDGE + position(TABLE + 3 * sizes.problems, problem, SHARING[3]) * P,
        tl.minimum(sizes.span, sizes.n - first).to(tl.int32),
    )
    results = Results(
        COEF + unit * P * K,
        VERDICT + unit,
        INVERSE_FACTOR + unit * P * P,
        RANK_MASK + unit * P,
        RSS + unit * K,
        NOBS + unit,
        CANCELLATION + unit,
    )
    if UNITS > 1:
        narrow(rows, results, sizes, TOLERANCES, COLUMNS, K, ONES, SHARING, LANES, STEPS)
    else:
        tiled(rows, results, sizes, TOLERANCES, COLUMNS, K, ONES, SHARING, STEPS)
