"""Bring together the rows of a group, or the problems that need more work."""

import jax.numpy as jnp
from jax import Array

from ..results import Queue, SortedIds


def sort_ids(ids: Array, *, count: int) -> SortedIds:
    """Of int32 ids from 0 to `count` − 1, along the last axis."""
    sizes = jnp.vectorize(lambda some: jnp.bincount(some, length=count), signature="(n)->(g)")(ids)
    return SortedIds(jnp.argsort(ids).astype(jnp.int32), sizes.cumsum(-1).astype(jnp.int32))


def queue(mask: Array) -> Queue:
    """Of a flat mask that is not empty."""
    counts, places = mask.cumsum(dtype=jnp.int32), jnp.arange(mask.size, dtype=jnp.int32)
    slots = jnp.where(mask, counts - 1, mask.size)
    return Queue(jnp.zeros_like(places).at[slots].set(places, mode="drop"), counts[-1])
