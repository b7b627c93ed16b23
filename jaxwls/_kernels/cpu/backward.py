"""The launch of the backward pass over the rows."""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.rows import Rows
from ..._jax.records import PyTree
from .. import passes
from ..interface import readable
from ..results import Fixed, RowTangents, Terms, Wanted, score_states
from .backward_lanes import backward_in_lanes
from .backward_task import Call, backward_pass
from .calls import Result, launch, split_count
from .row_buffers import row_arguments
from .simd import LANES


def _shared_axes(shape: tuple[int, ...], batch: tuple[int, ...]) -> list[int]:
    return [i for i, size in enumerate(batch) if shape[i] != size]


def _owners(rows: Rows, batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch with its last axes, as far as they share X, reduced to 1."""
    own = max((i + 1 for i, size in enumerate(rows.X.shape[:-2]) if size > 1), default=0)
    return batch[:own] + (1,) * (len(batch) - own)


def _applies(rows: Rows, *states: PyTree, wanted: Wanted) -> bool:
    """Not if that would take a dX for every problem that shares an X."""
    return (
        not wanted.X
        or _owners(rows, rows.batch_with(*jax.tree.leaves(states))) == rows.X.shape[:-2]
    )


@passes.row_cotangents.kernel("cpu", understands=("w", "ones"), applies=_applies)
def row_cotangents(rows: Rows, at: Fixed, given: Terms, *, wanted: Wanted) -> RowTangents:
    n, p, k, batch = rows.n, rows.X.shape[-1], rows.k, rows.batch_with(*at, *given)
    B, U, rank_mask = None, given.gram, None
    if given.squared_lengths is not None:
        U, rank_mask = jnp.zeros_like(at.B) if U is None else U, readable(at.rank_mask)
    if U is not None:
        B = at.B
    m = 0 if B is None else B.shape[-1]
    owners = _owners(rows, batch) if wanted.X else batch
    run, cycles = math.prod(batch) // math.prod(owners), 200 + n * (4 + p + (k + m) * (2 + p // 2))
    parts = split_count(math.prod(owners), run * cycles)
    is_narrow = k == run == parts == 1 and p <= LANES and math.prod(batch) >= 8 * LANES
    in_lanes = is_narrow and given.names <= {"score", "null", "squares"}
    X, y, w = wanted.of(rows)
    sums_dw = run > 1 and w is not None and all(map(operator.le, w.shape, owners))

    def result(array: jax.Array | None, is_summed: bool) -> Result:
        if array is None:
            return Result((0,), np.float32, owners if is_summed else batch)
        shape = array.shape[len(batch) :]
        if is_summed and run > 1:
            return Result((parts, *shape), np.float64, owners)
        is_summed_later = bool(_shared_axes(array.shape, batch))
        return Result(
            shape, np.float64 if is_summed_later or array.dtype == np.float64 else np.float32
        )

    call = Call(
        row_arguments(rows),
        *score_states(at, given),
        s=given.squares,
        B=B,
        U=U,
        rank_mask=rank_mask,
        a=given.squared_lengths,
        c=given.fitted,
        run=run,
        sums_dw=sums_dw,
        dX=result(X, True),
        dy=result(y, False),
        dw=result(w, sums_dw),
    )
    task, bundle = (backward_in_lanes, LANES) if in_lanes else (backward_pass, 1)
    done = launch(task, call, batch, cycles=run * cycles, parts=parts, bundle=bundle)

    def reduced(array: jax.Array | None, gradient: jax.Array) -> jax.Array | None:
        if array is None:
            return None
        gradient = gradient.sum(len(batch)) if gradient.ndim > array.ndim else gradient
        return gradient.sum(_shared_axes(array.shape, batch), keepdims=True).astype(array.dtype)

    return RowTangents(reduced(X, done.dX), reduced(y, done.dy), reduced(w, done.dw))
