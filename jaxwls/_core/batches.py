"""Work on each problem of a batch whose arrays may be shared, without copying those."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from .._jax.records import PyTree, Tree


def batch_shape(arrays: PyTree, batch_axes: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(a.shape[:batch_axes] for a in jax.tree.leaves(arrays)))


def broadcast_batch(arrays: Tree, batch: tuple[int, ...]) -> Tree:
    return jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[len(batch) :]), arrays)


def concatenate(arrays: Sequence[Array], batch_axes: int, axis: int) -> Array:
    """Join arrays along a trailing axis, broadcasting their batch axes."""
    return jnp.concatenate(broadcast_batch(arrays, batch_shape(arrays, batch_axes)), axis)


def insert_axis(arrays: Tree, axis: int) -> Tree:
    return jax.tree.map(lambda a: jnp.expand_dims(a, axis), arrays)


def prepend_axes(arrays: Tree, count: int) -> Tree:
    return jax.tree.map(lambda a: a[(None,) * count], arrays)


def each_problem(fun: Callable[..., Tree], batch_axes: int, *args: PyTree) -> Tree:
    """Map `fun` over the batch axes of every leaf. An axis of size 1 is shared."""
    if batch_axes == 0:
        return fun(*args)
    (size,), (leaves, tree) = batch_shape(args, 1), jax.tree.flatten(args)
    axes = [0 if len(a) == size else None for a in leaves]
    leaves = [a if axis == 0 else a[0] for a, axis in zip(leaves, axes, strict=True)]

    def inner(*leaves: Array) -> Tree:
        return each_problem(fun, batch_axes - 1, *jax.tree.unflatten(tree, leaves))

    return jax.vmap(inner, axes)(*leaves)


def gather(ids: Array, values: Array) -> Array:
    """values[..., ids, ...] along the axis where ids end; zeros for ids past the end."""

    def one(ids: Array, values: Array) -> Array:
        return values.at[ids].get(mode="fill", fill_value=0)

    return each_problem(one, ids.ndim - 1, ids, values)


def scatter(
    ids: Array, values: Array, count: int, reduce: Callable[..., Array] = jax.ops.segment_sum
) -> Array:
    return each_problem(lambda i, v: reduce(v, i, count), ids.ndim - 1, ids, values)


def overwrite(ids: Array, new: Array, values: Array) -> Array:
    """`values`, with `new` where `gather(ids, values)` would read."""

    def one(ids: Array, new: Array, values: Array) -> Array:
        return values.at[ids].set(new, mode="drop")

    return each_problem(one, ids.ndim - 1, ids, new, values)
