"""Let code that is written for whole problems serve groups of rows too."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .._jax.records import PyTree, Tree
from .batches import gather, scatter
from .rows import Rows


def ungrouped(rows: Rows, *states: PyTree) -> tuple:
    """Grouped rows as n problems of one row, each with its group's share of `states`."""
    if rows.groups is None:
        return rows, *states
    ids, axis = rows.groups.ids[..., 0, :], rows.row_axis
    apart = rows.replace(groups=None).map_rows(lambda a: a.swapaxes(axis - 1, axis))
    return apart, *jax.tree.map(lambda state: gather(ids, state), states)


def regrouped(rows: Rows, sums: Tree, reduce: Callable[..., Array] = jax.ops.segment_sum) -> Tree:
    """Combine the results of `ungrouped` problems by group."""
    if rows.groups is None:
        return sums
    ids, axis = rows.groups.ids[..., 0, :], rows.row_axis - 1

    def combine(a: Array) -> Array:
        a = jnp.broadcast_to(a, (*a.shape[:axis], rows.n, *a.shape[axis + 1 :]))
        return scatter(ids, a, rows.num_groups, reduce)

    return jax.tree.map(combine, sums)


def summed(fun: Callable[..., Tree], rows: Rows, *states: PyTree) -> Tree:
    """`fun(rows, *states)` for a function that is a sum over the rows, groups or not."""
    return regrouped(rows, fun(*ungrouped(rows, *states)))
