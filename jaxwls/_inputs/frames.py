"""pandas and polars frames and series, read without importing either library."""

from typing import Any

import numpy as np


def _library(value: object) -> str | None:
    for kind in type(value).__mro__:
        if kind.__name__ in ("DataFrame", "Series"):
            library = kind.__module__.partition(".")[0]
            if library in ("pandas", "polars"):
                return library
    return None


def is_frame(value: object) -> bool:
    return _library(value) is not None


def column_names(value: Any) -> tuple[str, ...] | None:
    return tuple(map(str, value.columns)) if is_frame(value) and len(value.shape) == 2 else None


def labelled_entries(value: Any) -> tuple[str, ...] | None:
    """The labels of a pandas series that has one entry for each column of a frame."""
    if hasattr(value, "iloc") and value.index.dtype.kind != "i":
        return tuple(map(str, value.index))
    return None


def same_names(
    new: tuple[str, ...] | None, known: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """Columns are matched by position, so names must agree where both sides have them."""
    if new and known and new != known:
        raise ValueError(f"got the columns {list(new)}, but expected {list(known)}, in that order")
    return known or new


def check_indexes(arguments: dict[str, Any]) -> None:
    """Rows are matched by position, so pandas objects must agree on their labels."""
    indexed = [(name, value.index) for name, value in arguments.items() if hasattr(value, "iloc")]
    for name, index in indexed[1:]:
        if not index.equals(indexed[0][1]):
            raise ValueError(
                f"the pandas indexes of {indexed[0][0]} and {name} differ; align them with "
                "reindex, or pass arrays to match rows by position"
            )


def to_numpy(name: str, value: Any) -> np.ndarray:
    """The values in float64, or float32 if all are that. A missing value becomes NaN."""
    pandas, is_table = _library(value) == "pandas", len(value.shape) == 2
    columns = (
        zip(value.columns, value.dtypes, strict=True) if is_table else [(value.name, value.dtype)]
    )
    single = True
    for column, dtype in columns:
        if not (dtype.kind in "biuf" if pandas else dtype.is_numeric() or str(dtype) == "Boolean"):
            raise TypeError(
                f"column {column!r} of {name} has dtype {dtype}, but must be numeric or boolean; "
                "encode text and categories as dummies, and dates as numbers"
            )
        single &= str(dtype).lower() in ("float32", "float16")
    dtype = np.float32 if single else np.float64
    if pandas:
        return value.to_numpy(dtype, na_value=np.nan).view()
    if is_table:
        return value.cast(float).to_numpy(order="c").astype(dtype, copy=False)
    return value.cast(float).to_numpy().astype(dtype, copy=False)


def labels(name: str, value: Any) -> np.ndarray:
    """Group or cluster labels as they are."""
    missing = value.isna() if _library(value) == "pandas" else value.is_null()
    if missing.any():
        raise ValueError(f"{name} has a missing value in row {np.argmax(missing.to_numpy())}")
    values = value.to_numpy()
    return np.array(values.tolist()) if values.dtype == object else values.view()
