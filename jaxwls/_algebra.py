"""Array helpers that the solver and the statistics share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import _backend
from ._problem import Problem, wide

SHORT = 10


def matmul(A: Array, B: Array) -> Array:
    """A @ B in float64. Thin products are spelt out, so that they fuse with their neighbours."""
    A, B = wide(A), wide(B)
    (rows, inner), columns = A.shape[-2:], B.shape[-1]
    if 0 < inner <= SHORT and (columns == 1 or max(rows, inner) <= SHORT // 2):
        terms = (A[..., i, None] * B[..., i, None, :] for i in range(inner))
        return functools.reduce(jnp.add, terms)
    if columns == 1 and _backend.target.value == "cuda":  # there, a sum fuses with reading A
        return (A * B.mT).sum(-1, keepdims=True)
    return A @ B


def short_sum(values: Array, axis: int = -1) -> Array:
    """The sum over an axis; if that is short, spelt out like `matmul`'s."""
    if 0 < values.shape[axis] <= SHORT:
        return functools.reduce(jnp.add, jnp.unstack(values, axis=axis))
    return values.sum(axis)


def only(mask: Array, values: Array, otherwise: Any = 0) -> Array:
    """`values` where `mask` holds. The mask covers the leading axes."""
    return jnp.where(
        mask.reshape(*mask.shape, *(1,) * (values.ndim - mask.ndim)), values, otherwise
    )


def divide(top: Any, bottom: Array, otherwise: Any = 0) -> Array:
    """top / bottom where bottom > 0. Masked before the division too, to keep gradients finite."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), otherwise)


def root(values: Array) -> Array:
    """The square root, with a slope of zero at zero."""
    return jnp.where(values > 0, jnp.sqrt(jnp.where(values > 0, values, 1)), 0)


def finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def clean_rows(problem: Problem) -> tuple[Array, Array, Array]:
    """X, y and w in float64, with zeros in place of what is not finite.

    Such a row is padding, or belongs to a failed problem; its weight is 0 with slope 0. X keeps
    its own batch shape, so a shared X is not copied.
    """
    X, y, w = problem.design(), wide(problem.y), problem.weights()
    good_X, good_y = jnp.isfinite(X).all(-1), jnp.isfinite(y).all(-1)
    return only(good_X, X), only(good_y, y), jnp.where(good_X & good_y & jnp.isfinite(w), w, 0)


def each_problem(fun: Callable[..., Any], rank: int, *args: Any) -> Any:
    """Map `fun` over the first `rank` axes of every leaf. An axis of size 1 is shared."""
    if rank == 0:
        return fun(*args)
    (size,) = jnp.broadcast_shapes(*(a.shape[:1] for a in jax.tree.leaves(args)))
    leaves, tree = jax.tree.flatten(args)
    axes = [0 if len(a) == size else None for a in leaves]
    leaves = [a if axis == 0 else a[0] for a, axis in zip(leaves, axes, strict=True)]
    return jax.vmap(lambda *a: each_problem(fun, rank - 1, *jax.tree.unflatten(tree, a)), axes)(
        *leaves
    )


def gather(ids: Array, values: Array) -> Array:
    """values[..., ids, ...] along the axis where ids end; zeros for ids out of range."""
    return each_problem(
        lambda i, v: v.at[i].get(mode="fill", fill_value=0), ids.ndim - 1, ids, values
    )


def scatter(ids: Array, values: Array, count: int, reduce: Any = jax.ops.segment_sum) -> Array:
    return each_problem(lambda i, v: reduce(v, i, count), ids.ndim - 1, ids, values)


def ungrouped(problem: Problem, *states: Any) -> tuple:
    """A grouped problem as n problems of one row, each with its group's share of `states`."""
    if problem.groups is None:
        return problem, *states
    ids, axis = problem.groups[..., 0, :], problem.X.ndim - 3
    X, y, w = jax.tree.map(lambda a: a.swapaxes(axis, axis + 1), (problem.X, problem.y, problem.w))
    rows = problem.replace(X=X, y=y, w=w, groups=None, num_groups=1)
    return rows, *jax.tree.map(lambda state: gather(ids, state), states)


def regrouped(problem: Problem, sums: Any, reduce: Any = jax.ops.segment_sum) -> Any:
    """Combine the results of `ungrouped` problems by group."""
    if problem.groups is None:
        return sums
    ids, axis = problem.groups[..., 0, :], problem.X.ndim - 3

    def combine(a: Array) -> Array:
        a = jnp.broadcast_to(a, (*a.shape[:axis], problem.n, *a.shape[axis + 1 :]))
        return scatter(ids, a, problem.num_groups, reduce)

    return jax.tree.map(combine, sums)


def summed(fun: Callable[..., Any], problem: Problem, *states: Any) -> Any:
    """`fun(problem, *states)` for a function that is a sum over the rows, groups or not."""
    return regrouped(problem, fun(*ungrouped(problem, *states)))
