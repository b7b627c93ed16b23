"""Declare the axes of a record's arrays, once, where the field is defined.

Every array in a record has the same number of batch axes, each of full size or of size 1. Chunks,
tiles and sharding all go by these declarations, so a new field needs no code in them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from jax import Array

from .._jax.partitioning import Axes
from .._jax.records import Record

SomeRecord = TypeVar("SomeRecord", bound=Record)


def per_row(trailing: int, default: object = dataclasses.MISSING) -> Any:
    """A field with `trailing` axes after the batch's, of which the first runs over the rows."""
    return dataclasses.field(default=default, metadata={"axes": Axes(trailing, has_rows=True)})


def per_problem(trailing: int, default: object = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"axes": Axes(trailing, has_rows=False)})


def map_arrays(fun: Callable[[Array, Axes], Array], record: SomeRecord) -> SomeRecord:
    """Apply `fun` to each array and its axes, in nested records too, in the leaves' order."""
    changes: dict[str, object] = {}
    for field in dataclasses.fields(record):  # type: ignore[arg-type]
        value = getattr(record, field.name)
        if value is None or field.metadata.get("static"):
            continue
        if isinstance(value, Record):
            changes[field.name] = map_arrays(fun, value)
        elif "axes" in field.metadata:
            changes[field.name] = fun(value, field.metadata["axes"])
        else:
            raise TypeError(f"declare {type(record).__name__}.{field.name} per_row or per_problem")
    return record.replace(**changes)


def axes_of_leaves(record: Record) -> tuple[Axes, ...]:
    found = []

    def note(array: Array, axes: Axes) -> Array:
        found.append(axes)
        return array

    map_arrays(note, record)
    return tuple(found)
