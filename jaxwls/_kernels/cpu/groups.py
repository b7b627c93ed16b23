"""A counting sort of the rows by group, which is many times faster than XLA's sort."""

import numpy as np
from jax import Array

from .simd import as_ints
from .xla import launch, operand, result


def sort_groups(frame: int, begin: int, end: int) -> None:
    groups, orders, all_ends = operand(frame, 0), result(frame, 0), result(frame, 1)
    n, count = groups.size, all_ends.size
    for problem in range(begin, end):
        ids, order = as_ints(groups.array[0]) + problem * n, as_ints(orders.array[0]) + problem * n
        ends = as_ints(all_ends.array[0]) + problem * count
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


def sort_by_group(groups: Array, count: int) -> list[Array]:
    """The stable order of int32 ids in 0..count-1, and where each id's run ends."""
    n = groups.shape[-1]
    shapes = [((n,), np.int32), ((count,), np.int32)]
    return launch(sort_groups, groups.shape[:-1], [groups], shapes, cycles=10 * n)
