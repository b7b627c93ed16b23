"""The rows of each group, for code that reads them by number."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.rows import Rows
from . import passes


class SortedRows(NamedTuple):
    order: Array  # (..., 1, n): row numbers, sorted by group
    bounds: Array  # (..., groups, 2): where each group begins and ends among them


def sorted_rows(rows: Rows) -> SortedRows | None:
    if rows.groups is None:
        return None
    order, ends = passes.sort_ids(rows.groups.ids, count=rows.groups.count + 1)
    ends = ends[..., 0, :-1]  # the last run holds the ids that were out of range
    begins = jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], -1)
    return SortedRows(order, jnp.stack([begins, ends], -1))
