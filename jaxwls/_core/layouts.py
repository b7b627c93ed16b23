"""Arrays that lie in memory in another form than they are used in.

A kernel that understands a layout reads it in place. All other code asks for `dense(array)`, which
XLA copies only in a branch that is taken. An array in such a layout is never differentiated.
"""

import math
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._jax.records import Record, static
from .axes import per_problem


class Transposed(Record):
    """The transpose of `memory`, with zeros for the rows of that which are not `live`."""

    memory: Array = per_problem(2)
    live: Array | None = per_problem(1, None)

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.memory.shape
        return (*batch, columns, rows)

    @property
    def dtype(self) -> np.dtype:
        return self.memory.dtype

    def dense(self) -> Array:
        if self.live is None:
            return self.memory.mT
        return jnp.where(self.live[..., None], self.memory, 0).mT


class Borrowed(Record):
    """A run of the flat `memory`, from `offset` on. `_inputs/borrowing.py` says why."""

    memory: Array = per_problem(1)  # its batch axes all have size 1
    offset: Array = per_problem(0)
    batch: tuple[int, ...] = static()
    trailing: tuple[int, ...] = static()

    @property
    def shape(self) -> tuple[int, ...]:
        added_by_vmap = self.offset.ndim - len(self.batch)
        return (1,) * added_by_vmap + self.batch + self.trailing

    @property
    def dtype(self) -> np.dtype:
        return self.memory.dtype

    def dense(self) -> Array:
        size, offset = math.prod(self.shape), self.offset.reshape(())
        return lax.dynamic_slice_in_dim(self.memory.ravel(), offset, size).reshape(self.shape)


Layout: TypeAlias = Transposed | Borrowed


def dense(array: Array | Layout) -> Array:
    return array.dense() if isinstance(array, Layout) else array
