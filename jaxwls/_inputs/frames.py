"""Data frames and series of any library that narwhals reads."""

from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies

from .._core.problem import rank_tolerance
from .pytorch.loading import is_tensor

Frame = nw.DataFrame | nw.Series


def is_plain(value: object) -> bool:
    """The usual arguments. They carry no labels, and looking for some would slow a small call."""
    return value is None or is_tensor(value) or isinstance(value, (np.ndarray, float, jax.Array))


def read(value: Any) -> Frame | None:
    """None for what is neither a frame nor a column."""
    if is_plain(value) or isinstance(value, list | tuple):
        return None
    pandas, arrow = dependencies.get_pandas(), dependencies.get_pyarrow()
    if pandas and isinstance(value, pandas.Index):
        value = pandas.Series(value.to_flat_index())
    elif pandas and isinstance(value, pandas.api.extensions.ExtensionArray):
        value = pandas.Series(value)
    elif pandas and isinstance(value, pandas.DataFrame) and not value.columns.is_unique:
        value = value.set_axis(range(value.shape[1]), axis="columns")
    elif arrow and isinstance(value, arrow.Array):
        value = arrow.chunked_array([value])
    elif arrow and isinstance(value, arrow.RecordBatch):
        value = arrow.table(value)
    is_frame = dependencies.is_into_dataframe(value) or dependencies.is_into_series(value)
    return nw.from_native(value, eager_only=True, allow_series=True) if is_frame else None


def _dtypes(frame: Frame) -> dict[str, nw.dtypes.DType]:
    return {frame.name: frame.dtype} if isinstance(frame, nw.Series) else dict(frame.schema)


def _is_narrow(dtype: nw.dtypes.DType) -> bool:
    return dtype.is_float() and dtype != nw.Float64


def coarse_tolerance(value: object) -> float | None:
    """The rank tolerance of a frame with a float32 column, whose rounding a wider dtype hides."""
    if is_plain(value):
        return None
    if isinstance(value, list | tuple):
        return max(
            filter(None, map(coarse_tolerance, value if is_stack(value) else ())), default=None
        )
    frame = read(value)
    if frame is not None and any(map(_is_narrow, _dtypes(frame).values())):
        return rank_tolerance(np.float32)
    return None


def is_stack(value: object) -> bool:
    """Whether this is a list, perhaps nested, that starts with a frame or a column."""
    if not (isinstance(value, list | tuple) and value):
        return False
    return read(value[0]) is not None or is_stack(value[0])


def to_numpy(name: str, frame: Frame) -> np.ndarray:
    """The values in float64, or float32 if all are that. A missing value becomes NaN."""
    dtypes = _dtypes(frame)
    for column, dtype in dtypes.items():
        if not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Object, nw.Unknown)):
            raise _not_numeric(name, column, dtype)
    is_single = all(map(_is_narrow, dtypes.values()))
    values: np.ndarray = frame.to_numpy()
    if values.dtype.kind not in "biuf":  # decimals, or missing values that NumPy cannot hold
        columns: Any = [frame] if isinstance(frame, nw.Series) else frame.iter_columns()
        values = np.stack([_as_floats(name, c) for c in columns], -1).reshape(values.shape)
    return values.astype(np.float32 if is_single else np.float64, copy=False).view()


def _as_floats(name: str, column: nw.Series) -> np.ndarray:
    values = np.where(column.is_null().to_numpy(), np.nan, column.to_numpy())
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError):
        raise _not_numeric(name, column.name, column.dtype) from None


def _not_numeric(name: str, column: str, dtype: nw.dtypes.DType) -> TypeError:
    return TypeError(
        f"column {column!r} of {name} has dtype {dtype}, but must be numeric or boolean; "
        "encode text and categories as dummies, and dates as numbers"
    )
