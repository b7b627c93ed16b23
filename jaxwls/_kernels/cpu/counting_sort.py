"""A counting sort, which is many times faster than XLA's sort."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import passes
from ..results import Queue, SortedIds
from .calls import Input, Output, Result, launch, unpack
from .handler import FINISHED
from .simd import as_ints


class Call(NamedTuple):
    ids: Input
    order: Output
    ends: Output


def counting_sort(frame: int, begin: int, end: int) -> int:
    call = unpack(frame, Call)
    n, count = call.ids.size, call.ends.size
    for problem in range(begin, end):
        ids = as_ints(call.ids.array[0]) + problem * n
        order = as_ints(call.order.array[0]) + problem * n
        ends = as_ints(call.ends.array[0]) + problem * count
        for g in range(count):
            ends[g] = 0
        for i in range(n):
            ends[ids[i]] += 1
        filled = 0
        for g in range(count):
            ends[g], filled = filled, filled + ends[g]
        for i in range(n):
            order[ends[ids[i]]] = i
            ends[ids[i]] += 1
    return FINISHED


@passes.sort_ids.kernel("cpu")
def sort_ids(ids: Array, *, count: int) -> SortedIds:
    n = ids.shape[-1]
    call = Call(ids, order=Result((n,), np.int32), ends=Result((count,), np.int32))
    done = launch(counting_sort, call, ids.shape[:-1], cycles=10 * n)
    return SortedIds(done.order, done.ends)


@passes.queue.kernel("cpu")
def queue(mask: Array) -> Queue:
    order, ends = sort_ids((~mask).astype(jnp.int32), count=2)
    return Queue(order, ends[0])
