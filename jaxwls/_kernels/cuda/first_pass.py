"""Which Triton kernel makes a problem's first pass, and how it is launched."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ..._core.rows import Rows
from ..._core.solution import Coefficients, Solution, coefficients_only
from .. import passes
from ..portable import cholesky
from ..results import Moments
from ..tolerances import Tolerances
from .launch import Launch
from .operands import UNDERSTOOD, over_batch, row_arrays
from .protocol import Output, Sizes

WARP = 32
MOST_COLUMNS, MOST_TARGETS = 64, 16
MOST_REGISTER_SUMS = 55  # 8 columns, an intercept and one target
BUSY_WARPS = 4096  # enough to fill an H100's 132 multiprocessors
LEAST_SPAN, MOST_SPAN = 256, 1 << 24  # rows in a split; offsets inside one are 32-bit


class Schedule(NamedTuple):
    """It must not depend on n or on the batch, or they would get binaries of their own."""

    lanes: int  # to a problem: a whole warp in the tiled kernel, and a few in the narrow one
    warps: int  # to a program
    steps: int  # loads of each array that a lane has in flight

    @property
    def units(self) -> int:
        return WARP * self.warps // self.lanes


def _schedule(p: int, P: int, k: int, itemsize: int) -> Schedule:
    """The fastest in float32 on an H200. Loads of float64 take twice the registers."""
    depth = 1 if itemsize == 8 else 2
    if p <= 8 and P * (P + 1) // 2 + k * (P + 1) <= MOST_REGISTER_SUMS:
        return Schedule(lanes=4, warps=1, steps=2 * depth)
    return Schedule(lanes=WARP, warps=1, steps=2 if p <= 16 * depth else 1)


def _splits(rows: Rows, problems: int, units_per_warp: int) -> int:
    """Into how many ranges to cut the rows, so that few but tall problems fill the GPU."""
    least = -(-rows.n // MOST_SPAN)
    wanted = BUSY_WARPS * units_per_warp // problems
    if wanted <= 4:  # a quarter of the warps is enough to beat a factor that XLA must launch
        return least
    return max(min(wanted, rows.n // max(LEAST_SPAN, 8 * rows.P)), least)


def _applies(rows: Rows, *_: object, **__: object) -> bool:
    return rows.X.shape[-1] <= MOST_COLUMNS and rows.k <= MOST_TARGETS


@passes.cholesky_solve.kernel("cuda", understands=UNDERSTOOD, applies=_applies)
def cholesky_solve(
    rows: Rows, ridge: Array | None, *, tolerances: Tolerances, complete: bool
) -> Solution | Coefficients:
    p, P, k, batch = rows.X.shape[-1], rows.P, rows.k, rows.batch_with(ridge)
    schedule, problems = _schedule(p, P, k, rows.X.dtype.itemsize), math.prod(batch)
    splits = _splits(rows, problems, WARP // schedule.lanes)
    output, leading = Output.SOLUTION if complete else Output.COEFFICIENTS, batch
    if splits > 1:
        output, leading = Output.MOMENTS, (*batch, splits)

    def result(*shape: int, dtype: type = np.float64) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leading + shape, dtype)

    coefficients = result(P, k), result(dtype=np.int8)
    rest = [result(P, P), result(P, dtype=np.int8), result(k), result(), result()]
    if output == Output.COEFFICIENTS:
        rest = [jax.ShapeDtypeStruct((1,), unused.dtype) for unused in rest]

    operands = over_batch([*row_arrays(rows), ridge], batch)
    constants = {"COLUMNS": p, "K": k, "ONES": int(rows.ones), "SHARING": operands.sharing}
    constants |= {"UNITS": schedule.units, "LANES": schedule.lanes, "STEPS": schedule.steps}
    programs = -(-problems * splits // schedule.units)
    launch = Launch(
        "first_pass", programs, schedule.warps, tuple(constants.items()), (*coefficients, *rest)
    )
    sizes = Sizes(problems, rows.n, splits, -(-rows.n // splits), output)
    numbers = np.array(sizes, np.int64), np.array(tolerances, np.float64)
    found = Solution._make([*launch(*operands.arrays, operands.table, *numbers), None])

    if output == Output.MOMENTS:
        parts = Moments(
            gram=found.inverse_factor, cross=found.coef, squares=found.rss, nobs=found.nobs
        )
        moments = Moments(*(part.sum(len(batch)) for part in parts))
        found = cholesky.solve(rows, moments, ridge, tolerances)
    return found._replace(rank_mask=found.rank_mask != 0) if complete else coefficients_only(found)
