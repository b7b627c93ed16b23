"""Which Triton kernel makes a problem's first pass, and how it is launched."""

import math
from typing import NamedTuple

import jax
import numpy as np

from ..._problem import Moments, Problem, Solution, readable
from .. import normal
from ..limits import limits
from .launch import Launch
from .operands import over_batch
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


def _schedule(p: int, P: int, k: int) -> Schedule:
    if p <= 8 and P * (P + 1) // 2 + k * (P + 1) <= MOST_REGISTER_SUMS:
        return Schedule(lanes=4, warps=4, steps=2)
    return Schedule(lanes=WARP, warps=1, steps=2 if p <= 16 else 1)


def applies(problem: Problem) -> bool:
    sizes = problem.X.size, problem.y.size, math.prod(problem.batch)
    fits = problem.X.shape[-1] <= MOST_COLUMNS and problem.k <= MOST_TARGETS
    return fits and 0 not in sizes and problem.groups is None and not problem.separate


def _splits(problem: Problem, units_per_warp: int) -> int:
    """Into how many ranges to cut the rows, so that few but tall problems fill the GPU."""
    wanted = BUSY_WARPS * units_per_warp // math.prod(problem.batch)
    possible = problem.n // max(LEAST_SPAN, 8 * problem.P)
    return max(min(wanted, possible) if wanted > 4 else 1, -(-problem.n // MOST_SPAN), 1)


def first_pass(problem: Problem, basis: bool, full: bool) -> Solution:
    p, P, k, batch = problem.X.shape[-1], problem.P, problem.k, problem.batch
    schedule = _schedule(p, P, k)
    splits = _splits(problem, WARP // schedule.lanes)
    output = Output.MOMENTS if splits > 1 else Output.SOLUTION if basis else Output.COEFFICIENTS
    sizes = Sizes(math.prod(batch), problem.n, splits, -(-problem.n // splits), output)

    def result(*shape: int, dtype: type = np.float64, always: bool = False) -> jax.ShapeDtypeStruct:
        if output == Output.COEFFICIENTS and not always:
            return jax.ShapeDtypeStruct((1,), dtype)
        return jax.ShapeDtypeStruct(
            (*batch, splits, *shape) if splits > 1 else batch + shape, dtype
        )

    ridge = None if problem.ridge is None else problem.penalty()
    operands = over_batch([*map(readable, (problem.X, problem.y, problem.w)), ridge], batch)
    constants = {"COLUMNS": p, "K": k, "ONES": int(problem.ones), "SHARING": operands.sharing}
    constants |= {"UNITS": schedule.units, "LANES": schedule.lanes, "STEPS": schedule.steps}
    results = (
        result(P, k, always=True),
        result(dtype=np.int8, always=True),
        result(P, P),
        result(P, dtype=np.int8),
        result(k),
        result(),
    )
    programs = -(-sizes.problems * splits // schedule.units)
    launch = Launch("first_pass", programs, schedule.warps, tuple(constants.items()), results)
    numbers = np.array(sizes, np.int64), np.array(limits(problem, full))
    coef, status, factor, kept, rss, nobs = launch(*operands.arrays, operands.table, *numbers)
    if output == Output.MOMENTS:
        moments = Moments(*(a.sum(len(batch)) for a in (factor, coef, rss, nobs)))
        return normal.first_pass(problem, moments, full)
    return Solution(coef, status, factor, kept != 0, rss, nobs) if basis else Solution(coef, status)
