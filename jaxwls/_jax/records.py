"""Immutable records that are pytrees."""

import dataclasses
from typing import Any, Self, TypeAlias, TypeVar, dataclass_transform

import jax

PyTree: TypeAlias = Any
IfAsked: TypeAlias = Any  # an array if the caller has asked for it, and else None
Tree = TypeVar("Tree")  # a pytree whose structure a function keeps


def static(default: object = dataclasses.MISSING) -> Any:
    """A field that belongs to a pytree's structure rather than to its leaves."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True)
class Record:
    """A subclass is a frozen dataclass and a pytree."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))

    def replace(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
