"""The launch of the backward pass over the rows."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ..._core.batches import broadcast_batch
from ..._core.rows import Rows
from ..._jax.float64 import in_float64
from .. import passes
from ..results import Fixed, RowTangents, Terms, Wanted, score_states
from .launch import Launch
from .operands import over_batch, row_arrays
from .protocol import Sizes

# A row's terms are held in registers. Beyond these sizes, XLA's matrix products are the better way.
MOST_COLUMNS, MOST_TARGETS = 64, 4
MOST_ROWS = 1 << 31  # a row's number has 32 bits in the kernel


class Schedule(NamedTuple):
    rows: int  # to a program
    width: int  # of a block of columns
    warps: int


def _schedule(p: int) -> Schedule:
    """The fastest in float32 on an H200."""
    padded = 1 << (p - 1).bit_length()
    # If it can, a lane loads four columns at once. If not, up to eight lanes read a 32-byte sector.
    width = min(max(padded // 2, 4), 32) if p % 4 == 0 else min(max(padded // 4, 1), 8)
    return Schedule(rows=min(1024 // padded, 128), width=width, warps=4)


def _launch(rows: Rows, states: tuple[Array, ...], wanted: Wanted) -> RowTangents:
    """A cotangent for each problem of the batch, whether or not it shares the array."""
    p, batch = rows.X.shape[-1], rows.batch_with(*states)
    operands, schedule = over_batch(row_arrays(rows), batch), _schedule(p)
    results = tuple(
        jax.ShapeDtypeStruct(batch + array.shape[len(batch) :] if on else (1,), array.dtype)
        for array, on in zip(operands.arrays, wanted, strict=True)
    )
    constants = {"COLUMNS": p, "K": rows.k, "ONES": int(rows.ones), "SHARING": operands.sharing}
    constants |= {"WANTED": tuple(wanted), "ROWS": schedule.rows, "WIDTH": schedule.width}
    sizes = Sizes(math.prod(batch), rows.n)
    programs = -(-sizes.problems * rows.n // schedule.rows)
    launch = Launch("backward", programs, schedule.warps, tuple(constants.items()), results)
    states = broadcast_batch(states, batch)
    found = launch(*operands.arrays, *states, operands.table, np.array(sizes, np.int64))
    return RowTangents(*(a if on else None for a, on in zip(found, wanted, strict=True)))


def _applies(rows: Rows, at: Fixed, given: Terms, *, wanted: Wanted) -> bool:
    """To the coefficients' terms, unless a gradient is a sum over problems that share an array."""
    batch = rows.batch_with(*at, *given)
    is_own = all(a.shape[: len(batch)] == batch for a in jax.tree.leaves(wanted.of(rows)))
    fits = rows.X.shape[-1] <= MOST_COLUMNS and rows.k <= MOST_TARGETS and rows.n <= MOST_ROWS
    return is_own and fits and given.names <= {"score", "null"}


@passes.row_cotangents.kernel("cuda", understands=("w", "ones"), applies=_applies)
def row_cotangents(rows: Rows, at: Fixed, given: Terms, *, wanted: Wanted) -> RowTangents:
    states = score_states(at, given)
    # As a region that broadcasts, the launch can be mapped by `vmap`.
    found = in_float64(functools.partial(_launch, wanted=wanted), rows, states, broadcasts=True)
    return jax.tree.map(lambda a, like: a.astype(like.dtype), found, wanted.of(rows))
