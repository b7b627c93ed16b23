"""The launch of the backward pass over the rows."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._float64 import in_float64
from ..._problem import Problem, readable
from .launch import Launch
from .operands import over_batch
from .protocol import Sizes

# A row's terms are held in registers. Beyond these sizes, XLA's matrix products are the better way.
MOST_COLUMNS, MOST_TARGETS = 64, 4
MOST_ROWS = 1 << 31  # a row's number has 32 bits in the kernel


class Schedule(NamedTuple):
    rows: int  # to a program
    width: int  # of a block of columns
    warps: int


def _schedule(p: int) -> Schedule:
    padded = 1 << (p - 1).bit_length()
    if p % 4 == 0:  # a lane loads four columns at once
        width = min(padded, 32)
    elif p < 8:  # a lane has a row to itself
        width = 1
    else:  # eight lanes read one 32-byte sector
        width = 8
    return Schedule(rows=1024 // max(padded, 4), width=width, warps=4)


def can_pull_back(problem: Problem, batch: tuple[int, ...], wanted: Sequence[bool]) -> bool:
    """Not if a gradient is a sum over problems that share an array."""
    arrays = jax.tree.leaves(list(itertools.compress((problem.X, problem.y, problem.w), wanted)))
    fits = 0 < problem.X.shape[-1] <= MOST_COLUMNS and 0 < problem.k <= MOST_TARGETS
    fits &= 0 < problem.n <= MOST_ROWS and 0 not in batch
    return fits and problem.groups is None and all(a.shape[: len(batch)] == batch for a in arrays)


def _launch(data: tuple, states: Sequence[Array], ones: bool, wanted: tuple[bool, ...]) -> tuple:
    X, y, _ = data
    (n, p), k = X.shape[-2:], y.shape[-1]
    batch = np.broadcast_shapes(*(a.shape[: X.ndim - 2] for a in jax.tree.leaves((data, states))))
    operands = over_batch(data, batch)
    results = tuple(
        jax.ShapeDtypeStruct(batch + array.shape[len(batch) :] if on else (1,), array.dtype)
        for array, on in zip(operands.arrays, wanted, strict=True)
    )
    rows, width, warps = _schedule(p)
    constants = {"COLUMNS": p, "K": k, "ONES": int(ones), "SHARING": operands.sharing}
    constants |= {"WANTED": wanted, "ROWS": rows, "WIDTH": width}
    sizes = Sizes(math.prod(batch), n)
    programs = -(-sizes.problems * n // rows)
    launch = Launch("backward", programs, warps, tuple(constants.items()), results)
    states = [jnp.broadcast_to(a, batch + a.shape[-2:]) for a in states]
    found = launch(*operands.arrays, *states, operands.table, np.array(sizes, np.int64))
    return tuple(gradient if on else None for gradient, on in zip(found, wanted, strict=True))


def pull_back(problem: Problem, states: Sequence[Array], wanted: Sequence[bool]) -> tuple:
    """The gradients in those of X, y and w that are wanted, from the states β, u, t and h."""

    def launch(data: tuple, states: Sequence[Array]) -> tuple:
        return _launch(data, states, problem.ones, tuple(wanted))

    data: tuple = problem.X, problem.y, problem.w
    found = in_float64(launch, tuple(map(readable, data)), states, broadcasts=True)
    return tuple(None if g is None else g.astype(a.dtype) for g, a in zip(found, data, strict=True))
