"""Rows and columns are matched by position, so the labels that arguments carry must agree."""

import itertools
import sys
from typing import Any

from . import frames

Names = tuple[str, ...] | None
MATRICES = ("X", "Z")  # their rows are on the last axis but one


def _is_xarray(value: object) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.DataArray)


def _members(value: Any) -> list:
    """The items of a list of labelled arrays, or else the one value."""
    if (
        isinstance(value, list | tuple)
        and value
        and (frames.is_stack(value) or _is_xarray(value[0]))
    ):
        return [member for item in value for member in _members(item)]
    return [value]


def _own_names(value: Any) -> Names:
    if _is_xarray(value):
        names = value.indexes.get(value.dims[-1]) if value.ndim > 1 else None
    elif (frame := frames.read(value)) is None or len(frame.shape) == 1:
        names = None
    else:
        names = value.columns if hasattr(value, "iloc") else frame.columns  # pandas repeats names
    return None if names is None else tuple(map(str, names))


def column_names(value: object) -> Names:
    if frames.is_plain(value):
        return None
    known = None
    for member in _members(value):
        known = same_names(_own_names(member), known)
    return known


def labelled_entries(value: Any) -> Names:
    """The labels of a series that has one entry for each column of a frame."""
    if frames.is_plain(value):
        return None
    index = _row_index(value, -1) if len(getattr(value, "shape", ())) == 1 else None
    return None if index is None or index.dtype.kind == "i" else tuple(map(str, index))


def same_names(new: Names, known: Names) -> Names:
    if new and known and new != known:
        raise ValueError(f"got the columns {list(new)}, but expected {list(known)}, in that order")
    return known or new


def _row_index(value: Any, axis: int, may_be_transposed: bool = False) -> Any:
    if len(getattr(value, "shape", ())) < -axis:
        return None
    if _is_xarray(value):
        return value.indexes.get(value.dims[axis])
    if not hasattr(value, "iloc"):
        return None
    return value.axes[axis] if may_be_transposed else value.index


def _row_axes(name: str, value: Any) -> tuple[int, ...]:
    """Where the rows may be. y has them first if it has several targets."""
    return (-2,) if name in MATRICES else (-1, -2) if name == "y" and value.ndim > 1 else (-1,)


def _dims_line_up(a: Any, a_rows: int, b: Any, b_rows: int) -> bool:
    def offset(array: Any, dim: str, rows: int) -> int:
        return array.dims.index(dim) - array.ndim - rows

    return all(offset(a, d, a_rows) == offset(b, d, b_rows) for d in set(a.dims) & set(b.dims))


def _agree(a_name: str, a: Any, b_name: str, b: Any) -> bool:
    axes = list(itertools.product(_row_axes(a_name, a), _row_axes(b_name, b)))
    if _is_xarray(a) and _is_xarray(b):
        shared = set(a.indexes) & set(b.indexes)
        return all(a.indexes[dim].equals(b.indexes[dim]) for dim in shared) and any(
            _dims_line_up(a, i, b, j) for i, j in axes
        )
    pairs = [(_row_index(a, i, a_name == "y"), _row_index(b, j, b_name == "y")) for i, j in axes]
    matches = [u.equals(v) for u, v in pairs if u is not None and v is not None]
    return any(matches) or not matches


def check_rows(arguments: dict[str, Any]) -> None:
    labelled = {}
    for name, value in arguments.items():
        if frames.is_plain(value):
            continue
        members = _members(value)
        if all(hasattr(member, "iloc") or _is_xarray(member) for member in members):
            labelled[name] = members
    for (a_name, these), (b_name, those) in itertools.combinations(labelled.items(), 2):
        in_step = len(these) == len(those)
        pairs = zip(these, those, strict=True) if in_step else itertools.product(these, those)
        if not all(_agree(a_name, a, b_name, b) for a, b in pairs):
            raise ValueError(
                f"the indexes of {a_name} and {b_name} differ; give both the same labels and "
                "axes in the same order, as with reindex_like and transpose, or pass their "
                ".to_numpy() to match them by position"
            )
