"""From a user's arguments to a `Problem`. Wrong shapes, dtypes and options raise here."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arrays import accept, frames
from ._arrays.borrow import Borrowed
from ._problem import Problem, Source, rank_tolerance


class Data(NamedTuple):
    """The arrays of a call, as the user shaped them."""

    X: Any
    y: Any
    w: Any = None
    ridge: Any = None
    groups: Any = None
    Z: Any = None
    clusters: Any = None


class Form(NamedTuple):
    intercept: bool = False
    multi_target: bool = False
    num_groups: int = 1
    hasty: bool = False


def data(X: Any, y: Any, w: Any = None, ridge: Any = None, Z: Any = None) -> Data:
    if X is None or y is None:
        raise TypeError(f"{'X' if X is None else 'y'} must be an array, but is None")
    if hasattr(ridge, "iloc") and ridge.index.dtype.kind != "i":  # a series labelled by column
        frames.same_names(tuple(map(str, ridge.index)), frames.column_names(X))
    X, y, w, Z = accept(X=X, y=y, w=w, Z=Z)
    return Data(X, y, w, penalty(ridge), None, Z)


def penalty(ridge: Any) -> Any:
    """None for no ridge, which saves its work."""
    return float(ridge) or None if type(ridge) in (int, float) else accept(ridge=ridge)[0]


def labels(name: str, value: Any, **rows: Any) -> Any:
    """Ids for the rows of `rows`, without turning integers into floats."""
    if frames.is_frame(value):
        frames.check_indexes(rows | {name: value})
        return frames.labels(name, value)
    return np.asarray(value) if isinstance(value, list | tuple | range) else value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}; under jit, make it static")
    return bool(value)


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be an integer, not {value!r}; under jit, make it static"
        ) from None
    if number < least or isinstance(value, bool):
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return number


def form(intercept: Any, multi_target: Any, num_groups: int = 1) -> Form:
    return Form(flag("intercept", intercept), flag("multi_target", multi_target), num_groups)


def real(name: str, array: Any) -> Array:
    array = jnp.asarray(array)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        what = "complex" if jnp.iscomplexobj(array) else "not numeric"
        raise TypeError(f"{name} is {what} ({array.dtype}); jaxwls fits real data only")
    return array


def matrix(name: str, array: Any, width: str = "p") -> Array:
    array = real(name, array)
    if array.ndim < 2:
        raise ValueError(
            f"{name} must have shape (..., n, {width}), but has shape {array.shape}; write "
            f"{name}[:, None] for one column, or {name}[None] for one row"
        )
    return array


def per_row(name: str, array: Any, X: Array) -> Array:
    array, n = real(name, array), X.shape[-2]
    if array.ndim == 0 or array.shape[-1] != n:
        advice = ""
        if array.ndim > 1 and array.shape[-2] == n:
            advice = f"; write {name}[..., 0] for a single column"
            advice += ", or pass multi_target=True" * (name == "y")
        raise ValueError(
            f"{name} must have shape (..., {n}) to match X of shape {X.shape}, but has shape "
            f"{array.shape}{advice}"
        )
    return array


def aligned(**arrays: tuple[Array | None, int]) -> list:
    """Give each (array, number of trailing axes) the same number of batch axes."""
    batches = {
        name: a.shape[: a.ndim - core] for name, (a, core) in arrays.items() if a is not None
    }
    try:
        rank = len(np.broadcast_shapes(*batches.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {batch}" for name, batch in batches.items())
        raise ValueError(f"the leading axes do not broadcast: {shapes}") from None
    return [
        None if a is None else a[(None,) * (rank + core - a.ndim)] for a, core in arrays.values()
    ]


def is_single(*arrays: Array | None) -> bool:
    """Whether results are float32: the widest float decides, or else JAX's default float."""
    sizes = [
        a.dtype.itemsize for a in arrays if a is not None and jnp.issubdtype(a.dtype, jnp.floating)
    ]
    return max(sizes) < 8 if sizes else not jax.enable_x64.value


def to_problem(given: Data, form: Form, **others: tuple[Array, int]) -> tuple:
    """The problem, then `others` with its batch axes. Each of those is (array, trailing axes)."""
    lent = {name: a for name, a in given._asdict().items() if isinstance(a, Borrowed)}
    given = given._replace(**{name: Source(a.flat).value(a.shape) for name, a in lent.items()})
    X = matrix("X", given.X)
    n, p = X.shape[-2:]
    if form.multi_target:
        y = real("y", given.y)
        if y.ndim < 2 or y.shape[-2] != n:
            raise ValueError(
                f"with multi_target=True, y must have shape (..., {n}, k) to match X of shape "
                f"{X.shape}, but has shape {y.shape}"
            )
    else:
        y = per_row("y", given.y, X)[..., None]
    w = None if given.w is None else per_row("w", given.w, X)
    ridge = None if given.ridge is None else jnp.atleast_1d(real("ridge", given.ridge))
    if ridge is not None and ridge.shape[-1] not in (1, p):
        raise ValueError(
            f"ridge must be a scalar or have shape (..., 1) or (..., {p}), but has shape "
            f"{ridge.shape}; write ridge[..., None] for one value per problem"
            + "; the intercept has no entry"
            * form.intercept
        )
    groups = None
    if given.groups is not None:
        ids = per_row("groups", given.groups, X)
        if not jnp.issubdtype(ids.dtype, jnp.integer) and ids.dtype != bool:
            raise TypeError(f"groups must be integers from 0, but has dtype {ids.dtype}")
        ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
        groups = jnp.where((ids >= 0) & (ids < form.num_groups), ids, form.num_groups).astype(
            jnp.int32
        )

    X, y, w, ridge, groups, *rest = aligned(
        X=(X, 2), y=(y, 2), w=(w, 1), ridge=(ridge, 1), groups=(groups, 1), **others
    )
    problem = Problem(
        X,
        y,
        w,
        ridge,
        groups,
        sources={name: Source(a.flat[(None,) * (X.ndim - 2)]) for name, a in lent.items()} or None,
        num_groups=form.num_groups,
        intercept=form.intercept,
        ones=form.intercept,
        hasty=form.hasty,
        single=is_single(X, y, w),
        tolerance=rank_tolerance(X.dtype),
    )
    if groups is not None:
        problem = jax.tree.map(lambda a: jnp.expand_dims(a, X.ndim - 2), problem)
    return problem, *rest
