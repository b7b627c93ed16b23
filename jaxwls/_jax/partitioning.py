"""Tell XLA's partitioner how to run an opaque batched function on each device's own shard."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Axes(NamedTuple):
    """What follows an array's batch axes."""

    trailing: int
    has_rows: bool  # whether the first of those runs over rows


class Rule(NamedTuple):
    operands: tuple[Axes, ...]
    trailing_batch: int  # how many of the last batch axes must stay whole
    # Maps the mesh axes that split the rows to the function for one shard. None: rows stay whole.
    over_rows: Callable[[tuple[str, ...]], Callable[..., list]] | None


def is_automatic(axis_context: Any) -> bool:
    """Whether XLA has several devices to spread the program that is being lowered over."""
    if hasattr(axis_context, "manual_axes"):
        sizes = axis_context.mesh.shape
        return math.prod(sizes[a] for a in sizes if a not in axis_context.manual_axes) > 1
    return axis_context.num_devices > 1


def has_mesh(axis_context: Any) -> bool:
    return all(getattr(axis_context, a, None) for a in ("abstract_mesh", "device_assignment"))


@functools.cache
def request_devices() -> Jaxpr:
    """A jaxpr for a primitive's parameters, so that its lowering may use `custom_partitioning`.

    JAX supplies the list of devices only if it finds such a call in the traced program.
    """
    marker = custom_partitioning(lambda x: x)
    marker.def_partition(partition=None, sharding_rule="->")
    return jax.make_jaxpr(marker)(np.float32(0)).jaxpr


def partitioned(
    fun: Callable[..., list],
    wrap: Callable[[Callable[..., list]], Callable[..., list]],
    rule: Rule,
    inputs: Sequence[ShapedArray],
    outputs: Sequence[ShapedArray],
) -> Callable[..., list]:
    """`fun`, shard by shard. XLA traces a shard's function later, inside what `wrap` returns."""
    rank = inputs[0].ndim - rule.operands[0].trailing
    free = rank - rule.trailing_batch
    has_rows = [axes.has_rows and rule.over_rows is not None for axes in rule.operands]
    whole: list[str] = []

    def factors(aval: ShapedArray, rows: bool) -> ArrayMapping:
        names = []
        for axis, size in enumerate(aval.shape):
            if axis < free and size > 1:
                names.append(f"batch{axis}")
            elif axis == rank and rows:
                names.append("rows")
            else:
                whole.append(f"whole{len(whole)}")
                names.append(whole[-1])
        return ArrayMapping(*names)

    operand_factors = [factors(a, rows) for a, rows in zip(inputs, has_rows, strict=True)]
    result_factors = [factors(a, False) for a in outputs]

    def partition(mesh: Mesh, operands: Sequence[jax.ShapeDtypeStruct], _: object) -> tuple:
        # The first operand that splits a factor decides; X comes first, so it is never moved.
        split: dict[str, tuple[str, ...]] = {}
        for names, operand in zip(operand_factors, operands, strict=True):
            for name, axes in zip(names, getattr(operand.sharding, "spec", ()), strict=False):
                axes = (axes,) if isinstance(axes, str) else axes
                taken = {axis for used in split.values() for axis in used}
                if not axes or taken & set(axes) or name in whole:
                    continue
                if operand.shape[names.index(name)] % _size(mesh, axes) == 0:
                    split.setdefault(name, axes)

        def shardings(all_factors: list) -> list:
            return [NamedSharding(mesh, PartitionSpec(*map(split.get, f))) for f in all_factors]

        local = rule.over_rows(split["rows"]) if rule.over_rows and "rows" in split else fun
        return mesh, wrap(local), shardings(result_factors), tuple(shardings(operand_factors))

    closed = jax.jit(lambda *args: fun(*args))  # `custom_partitioning` allows no loose constants
    call = custom_partitioning(lambda *args: closed(*args))
    call.def_partition(
        partition=partition,
        sharding_rule=SdyShardingRule(
            tuple(operand_factors), tuple(result_factors), need_replication_factors=tuple(whole)
        ),
    )
    return call


def _size(mesh: Mesh, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[a] for a in axes)
