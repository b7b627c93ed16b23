"""From a call's traced arrays to a `Problem`. Wrong shapes and dtypes raise here."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from .._core.batches import insert_axis, prepend_axes
from .._core.layouts import Borrowed, dense
from .._core.problem import Problem, uniform_tolerance
from .._core.rows import Groups, Rows
from . import shapes
from .arguments import Data
from .kinds import Accepted
from .options import Form


def result_dtype(*arrays: Accepted) -> DTypeLike:
    """The widest float decides, or else JAX's default float."""
    floats = [a.dtype for a in arrays if a is not None and jnp.issubdtype(a.dtype, jnp.floating)]
    is_double = any(d.itemsize == 8 for d in floats) if floats else jax.enable_x64.value
    return np.float64 if is_double else np.float32


def to_problem(given: Data, form: Form, **others: tuple[Array | None, int]) -> tuple:
    """The problem, then `others` with its batch axes. Each of those is (array, trailing axes)."""
    X = shapes.matrix("X", dense(given.X))
    y = _targets(dense(given.y), X, form)
    w = None if given.w is None else shapes.per_row("w", dense(given.w), X)
    ridge = None if given.ridge is None else _ridge(given.ridge, X, form)
    ids = None if given.groups is None else _group_ids(given.groups, X, form)
    if given.is_unlabelled is not None:
        y, given = _spoiled(y, given.is_unlabelled, X), given._replace(y=None)
    X, y, w, ridge, ids, *rest = shapes.aligned(
        X=(X, 2), y=(y, 2), w=(w, 1), ridge=(ridge, 1), groups=(ids, 1), **others
    )
    groups = None if ids is None else Groups(ids, form.num_groups)
    problem = Problem(
        rows=Rows(X, y, w, groups, ones=form.intercept),
        rank_tolerance=_tolerance(given.rank_tolerance, X),
        ridge=ridge,
        intercept=form.intercept,
        dtype=result_dtype(X, y, w),
        y_dtype=y.dtype,
    )
    if groups is not None:
        problem = insert_axis(problem, X.ndim - 2)
    return problem.replace(rows=_in_place(problem.rows, given)), *rest


def _targets(y: Array, X: Array, form: Form) -> Array:
    if not form.multi_target:
        return shapes.per_row("y", y, X)[..., None]
    y, n = shapes.real("y", y), X.shape[-2]
    if y.ndim < 2 or y.shape[-2] != n:
        raise ValueError(
            f"with multi_target=True, y must have shape (..., {n}, k) to match X of shape "
            f"{X.shape}, but has shape {y.shape}; for one target, leave multi_target out"
        )
    return y


def _spoiled(y: Array, is_unlabelled: Array, X: Array) -> Array:
    """A row without a label is a bad value if it has weight, and is absent if not, as with NaN."""
    is_unlabelled = shapes.per_row("the labels", is_unlabelled, X)
    return jnp.where(is_unlabelled[..., None], jnp.nan, y)


def _tolerance(given: Array | None, X: Array) -> Array:
    own = uniform_tolerance(X.dtype, X.ndim - 2)
    return own if given is None else jnp.full_like(own, given)


def _ridge(ridge: Array, X: Array, form: Form) -> Array:
    ridge, p = jnp.atleast_1d(shapes.real("ridge", ridge)), X.shape[-1]
    if ridge.shape[-1] not in (1, p):
        advice = "; the intercept has no entry" if form.intercept else ""
        raise ValueError(
            f"ridge must be a scalar or have shape (..., 1) or (..., {p}), but has shape "
            f"{ridge.shape}; write ridge[..., None] for one value per problem{advice}"
        )
    return ridge


def _group_ids(ids: Array, X: Array, form: Form) -> Array:
    ids = shapes.per_row("groups", ids, X)
    if not jnp.issubdtype(ids.dtype, jnp.integer) and ids.dtype != bool:
        raise TypeError(f"groups must be integers from 0, but has dtype {ids.dtype}")
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    return jnp.where((ids >= 0) & (ids < form.num_groups), ids, form.num_groups).astype(jnp.int32)


def _in_place(rows: Rows, given: Data) -> Rows:
    """Put back the arrays that were borrowed, in their final shapes."""
    for name in ("X", "y", "w"):
        if isinstance(borrowed := getattr(given, name), Borrowed):
            shape, axes = getattr(rows, name).shape, rows.row_axis
            borrowed = prepend_axes(borrowed, axes).replace(
                batch=shape[:axes], trailing=shape[axes:]
            )
            rows = rows.replace(**{name: borrowed})
    return rows
