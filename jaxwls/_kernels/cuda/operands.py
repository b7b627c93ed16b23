"""How arrays of any broadcast shape are handed to a kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.rows import Rows
from ..interface import readable
from .protocol import Sharing

UNDERSTOOD = ("w", "ones", "Borrowed", "Transposed")  # of `Rows.features`; the layouts by a copy


def row_arrays(rows: Rows) -> tuple[Array, Array, Array | None]:
    rows = rows.map_rows(readable)
    return rows.X, rows.y, rows.w  # type: ignore[return-value]


class Operands(NamedTuple):
    arrays: list[Array]  # with a stand-in for each that is absent
    table: Array  # for each array and problem, a position in the array
    sharing: tuple[int, ...]


def _sharing(array: Array | None, batch: tuple[int, ...]) -> Sharing:
    if array is None:
        return Sharing.ABSENT
    own = array.shape[: len(batch)]
    if own == batch:
        return Sharing.OWN
    return Sharing.SHARED if math.prod(own) == 1 else Sharing.INDEXED


def over_batch(arrays: Sequence[Array | None], batch: tuple[int, ...]) -> Operands:
    sharing = [_sharing(array, batch) for array in arrays]
    table = jnp.asarray(np.zeros(1, np.int32))
    if Sharing.INDEXED in sharing:
        shapes = [() if array is None else array.shape[: len(batch)] for array in arrays]
        positions = [jnp.arange(math.prod(s), dtype=jnp.int32).reshape(s) for s in shapes]
        table = jnp.stack([jnp.broadcast_to(own, batch) for own in positions])
    present = [table if array is None else array for array in arrays]
    return Operands(present, table, tuple(map(int, sharing)))
