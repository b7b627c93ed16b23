"""Check the shapes and dtypes of traced arrays, and give them the same number of batch axes."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def real(name: str, array: ArrayLike) -> Array:
    array = jnp.asarray(array)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        what = "complex" if jnp.iscomplexobj(array) else "not numeric"
        raise TypeError(f"{name} is {what} ({array.dtype}); jaxwls fits real data only")
    return array


def matrix(name: str, array: ArrayLike, width: str = "p") -> Array:
    array = real(name, array)
    if array.ndim < 2:
        raise ValueError(
            f"{name} must have shape (..., n, {width}), but has shape {array.shape}; write "
            f"{name}[:, None] for one column, or {name}[None] for one row. For a series, write "
            f"{name}.to_frame()"
        )
    return array


def _for_columns(name: str, count: int) -> str:
    """Advice for an argument that has `count` columns where it should have none."""
    if count == 1:
        return "take the column with [..., 0], or from a frame by its name" + (
            ", or pass multi_target=True" if name == "y" else ""
        )
    return {
        "y": "for several targets, pass multi_target=True",
        "w": "for weights that differ by target, make the targets a batch: pass "
        "numpy.swapaxes(numpy.asarray(a), -1, -2) of y and of w, without multi_target",
        "the cluster ids": "to cluster two ways, pass the two columns as Cluster(a, b)",
    }.get(name, "pick one column")


def per_row(name: str, array: ArrayLike, X: Array) -> Array:
    array, n = real(name, array), X.shape[-2]
    if array.ndim == 0 or array.shape[-1] != n:
        has_columns = array.ndim > 1 and array.shape[-2] == n
        advice = f"; {_for_columns(name, array.shape[-1])}" if has_columns else ""
        raise ValueError(
            f"{name} must have shape (..., {n}) to match X of shape {X.shape}, but has shape "
            f"{array.shape}{advice}"
        )
    return array


def aligned(**arrays: tuple[Array | None, int]) -> list:
    """Give each (array, number of trailing axes) the same number of batch axes."""
    batches = {
        name: a.shape[: a.ndim - trailing]
        for name, (a, trailing) in arrays.items()
        if a is not None
    }
    try:
        batch_axes = len(np.broadcast_shapes(*batches.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {batch}" for name, batch in batches.items())
        raise ValueError(f"the leading axes do not broadcast: {shapes}") from None
    return [
        None if a is None else a[(None,) * (batch_axes + trailing - a.ndim)]
        for a, trailing in arrays.values()
    ]
