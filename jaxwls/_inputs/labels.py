"""The labels of groups and clusters, as ids from 0."""

from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np

from . import alignment, frames
from .kinds import Accepted, accept, is_known, is_tensor, to_host
from .options import whole_number

# Ids this far beyond the number of rows are names, such as dates, and would fill memory with empty
# fits. Five-digit codes still pass.
MOST_SPARE_GROUPS = 100_000


class Ids(NamedTuple):
    values: Accepted  # −1 where the label is missing
    is_missing: np.ndarray | None = None  # None if no label is
    names: np.ndarray | None = None  # the label of each id, unless the labels are the ids


class Labels(NamedTuple):
    present: np.ndarray  # flat, without the missing ones
    is_missing: np.ndarray  # in the shape that was given
    categories: list | None = None  # in their own order


def _is_missing(label: Any) -> bool:
    """NaN and NaT differ from themselves, and pandas' NA does not know."""
    is_itself = label == label
    return label is None or not (isinstance(is_itself, bool | np.bool_) and is_itself)


def _from_array(value: Any) -> Labels:
    is_list = isinstance(value, list | tuple)  # NumPy would turn a NaN among text into "nan"
    array = np.ma.array(value, object if is_list else None)
    values = np.asarray(array)
    if values.dtype.kind in "OT":
        is_missing = np.vectorize(_is_missing, [bool])(values.astype(object))
    else:
        is_missing = values != values
    is_missing = is_missing | np.ma.getmaskarray(array)
    return Labels(_typed(values[~is_missing] if is_missing.any() else values.ravel()), is_missing)


def _typed(values: np.ndarray) -> np.ndarray:
    """Numbers and text sort many times faster in their own dtype than as objects."""
    is_plain = values.dtype == object and values.size and np.isscalar(values[0])
    typed = np.array(values.tolist()) if is_plain else values
    # Integers on both sides of 2⁶³ have no common dtype but a float, which would merge some.
    is_rounded = is_plain and typed.dtype.kind == "f" and (typed.astype(object) != values).any()
    return values if is_rounded else typed


def _from_series(series: nw.Series) -> Labels:
    is_missing = series.is_null()
    if series.dtype.is_float():
        is_missing = is_missing | series.is_nan().fill_null(True)
    present = _typed(series.filter(~is_missing).to_numpy())
    # An unordered polars or Arrow column lists its categories as it met them, which means nothing.
    has_order = series.dtype in (nw.Categorical, nw.Enum) and (
        nw.is_ordered_categorical(series) or series.implementation.is_pandas_like()
    )
    categories = series.cat.get_categories().to_list() if has_order else None
    return Labels(present, is_missing.to_numpy().astype(bool), categories)


def _read(name: str, value: Any, rows: dict[str, object]) -> Labels:
    frame = frames.read(value)
    if isinstance(frame, nw.DataFrame):
        if len(frame.columns) != 1:
            raise ValueError(
                f"{name} must be one column, but got {frame.columns}. Pick one, or join them into "
                "one label; Cluster(a, b) takes two columns and clusters both ways"
            )
        frame = frame[:, 0]
    alignment.check_rows(rows | {name: value})
    labels = _from_array(value) if frame is None else _from_series(frame)
    if labels.is_missing.ndim == 0:
        raise ValueError(f"{name} must have shape (..., n), but got {value!r}")
    return labels


def _spread(ids: np.ndarray, labels: Labels, names: np.ndarray | None = None) -> Ids:
    if not labels.is_missing.any():
        return Ids(ids.reshape(labels.is_missing.shape), None, names)
    values = np.full(labels.is_missing.shape, -1)
    values[~labels.is_missing] = ids
    return Ids(values, labels.is_missing, names)


def _numbered(labels: Labels) -> Ids:
    names, ids = np.unique(labels.present, return_inverse=True)
    if labels.categories is not None:
        dtype = object if names.dtype.kind in "US" else names.dtype  # a width would cut some short
        place = {name: i for i, name in enumerate(np.array(labels.categories, dtype))}
        order = np.argsort([place[name] for name in names])
        names, ids = names[order], np.argsort(order)[ids]
    return _spread(ids.astype(np.int32), labels, names)


def _is_on_device(value: object) -> bool:
    return isinstance(value, jax.Array) or is_tensor(value)


def cluster_ids(value: object, rows: dict[str, object]) -> Ids:
    """`rows` are the call's other arguments that have rows, by name."""
    if _is_on_device(value):
        return Ids(accept(ids=value)[0])
    if isinstance(value, tuple) and value and np.ndim(value[0]):
        raise ValueError(
            "the cluster ids are a tuple of arrays; write Cluster(a, b) to cluster both ways, or "
            "pass a list for one set of ids in each problem"
        )
    return _numbered(_read("the cluster ids", value, rows))


def group_ids(value: object, rows: dict[str, object]) -> Ids:
    if _is_on_device(value):
        return Ids(accept(groups=value)[0])
    labels = _read("groups", value, rows)
    kind = labels.present.dtype.kind if labels.categories is None else "O"
    if kind in "fc" and labels.present.size:
        raise TypeError(
            "groups must be integers from 0, text, categories or dates, but holds floats; "
            "numpy.unique(groups, return_inverse=True)[1] numbers them"
        )
    return _spread(accept(groups=labels.present)[0], labels) if kind in "biu" else _numbered(labels)


def counted(ids: Ids, w: Accepted, num_groups: int | None) -> tuple[Accepted, int]:
    """The ids, such that JAX cannot wrap a large one into range, and the number of groups."""
    values = ids.values
    if ids.names is not None:
        if num_groups is not None and num_groups != len(ids.names):
            raise ValueError(
                f"groups holds {len(ids.names)} labels, so leave num_groups={num_groups} out"
            )
        num_groups = max(len(ids.names), 1)
    count = whole_number("num_groups", _count(values, w) if num_groups is None else num_groups, 1)
    if isinstance(values, np.ndarray) and values.itemsize == 8:
        values = values.clip(None, count).astype(np.int64).clip(-1).astype(np.int32)
    return values, count


def _count(ids: Accepted, w: Accepted) -> int:
    if not is_known(ids):
        raise ValueError(
            "under jit, vmap or export, pass num_groups: it decides the shape of the result"
        )
    ids = to_host(ids)
    if w is not None and is_known(w) and np.shape(w)[-1:] == ids.shape[-1:]:
        ids = np.where(to_host(w) != 0, ids, 0)  # padding adds no group
    largest, rows = int(ids.max(initial=0)), ids.shape[-1] if ids.ndim else 0
    if largest >= rows + MOST_SPARE_GROUPS:
        raise ValueError(
            f"groups holds the id {largest:,} but has {rows:,} rows, and each id from 0 gets a "
            "fit. Number the groups with numpy.unique(groups, return_inverse=True)[1], or pass "
            "num_groups if you want that many"
        )
    return largest + 1
