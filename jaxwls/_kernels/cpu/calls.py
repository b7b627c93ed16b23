"""Call a Numba function from JAX, with arguments that both sides know by name.

A *task* is `task(frame, begin, end)`, which does the units of work from `begin` to `end` and
returns `FINISHED` or `NO_MEMORY`. Its arguments are a named tuple, whose fields are `Input`,
`Output`, int, float, bool, or such tuples.

`launch` takes that tuple with arrays in it, and `unpack` gives the task the same with `Buffer`s.
"""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import DTypeLike
from numba import types
from numba.core.typing import signature
from numba.extending import intrinsic

from . import ffi_structs as ffi
from .buffers import Buffer, from_frame
from .compiler import is_record, numba_type
from .handler import Schedule, Task, register
from .simd import DOUBLE, INT, Builder, Value

Input = Annotated[Any, "an array or None; in the task, a Buffer"]
Output = Annotated[Any, "a Result or None; in the task, a Buffer; after `launch`, an array or None"]
Call = TypeVar("Call", bound=tuple)

# About 30 µs of work: enough to pay for waking a thread.
CYCLES_PER_GRAIN = 100_000
MOST_SPLITS = 32  # of a sum over the rows: each is an array that XLA then adds


class Result(NamedTuple):
    shape: tuple[int, ...]  # for each problem
    dtype: DTypeLike = np.float64
    batch: tuple[int, ...] | None = None  # if it is not the call's


def split_count(problems: int, cycles: int) -> int:
    """Into how many ranges of rows to cut each problem, so that all cores have work.

    With four ranges to a core, one that is late or busy delays the rest by only a quarter.
    """
    wanted = 4 * (os.cpu_count() or 1) // max(problems, 1)
    return max(1, min(wanted, cycles // CYCLES_PER_GRAIN))


def add_splits(sums: jax.Array, axis: int) -> jax.Array:
    """XLA adds whole arrays much faster than it sums over an axis that is not the last."""
    return functools.reduce(jnp.add, jnp.unstack(sums, axis=axis))


def launch(
    task: Task, call: Call, batch: tuple[int, ...], *, cycles: int, parts: int = 1, bundle: int = 1
) -> Call:
    """Run `task`, and return `call` with its outputs filled in.

    There are `parts` units for each problem of the first output. `cycles` is the rough cost of a
    problem. A thread takes a multiple of `bundle` units at a time.
    """
    grain = bundle * max(1, CYCLES_PER_GRAIN * parts // (bundle * max(cycles, 1)))
    fields = [*_fields(Schedule(parts, grain)), *_fields(call)]
    words = tuple(_word(hint, value) for hint, value in fields if hint not in (Input, Output))
    nothing = np.zeros((*(1,) * len(batch), 0), np.float32)
    inputs = [nothing if value is None else value for hint, value in fields if hint is Input]
    results = [value or Result((0,), np.float32) for hint, value in fields if hint is Output]
    shapes = [
        jax.ShapeDtypeStruct((batch if r.batch is None else r.batch) + r.shape, r.dtype)
        for r in results
    ]
    settings = _settings_p.bind(task=task, rank=len(batch), words=words)
    outputs = jax.ffi.ffi_call(_target(task), shapes, vmap_method="expand_dims")(settings, *inputs)
    return _with_outputs(call, iter(outputs))


def _fields(record: tuple) -> Iterator[tuple[Any, Any]]:
    for hint, value in zip(type(record).__annotations__.values(), record, strict=True):
        if is_record(hint):
            yield from _fields(value)
        else:
            yield hint, value


def _word(hint: type, value: float) -> int:
    return int(np.float64(value).view(np.int64)) if hint is float else int(value)


def _with_outputs(record: Call, outputs: Iterator[jax.Array]) -> Call:
    values = []
    for hint, value in zip(type(record).__annotations__.values(), record, strict=True):
        if is_record(hint):
            value = _with_outputs(value, outputs)
        elif hint is Output:
            array = next(outputs)
            value = None if value is None else array
        values.append(value)
    return type(record)(*values)


def _target(task: Task) -> str:
    """Compiled programs outlive a process in JAX's cache, and know their tasks by this name."""
    return f"jaxwls_{task.__name__}"


# A call's settings. Lowering them compiles its task, so a trace that only asks for shapes, or that
# ends up on a GPU, compiles nothing.
_settings_p = Primitive("jaxwls_settings")


@_settings_p.def_abstract_eval
def _settings_type(*, task: Task, rank: int, words: tuple[int, ...]) -> jax.core.ShapedArray:
    return jax.core.ShapedArray((*(1,) * rank, len(words)), np.int64)


def _lower_settings(
    ctx: mlir.LoweringRuleContext, *, task: Task, rank: int, words: tuple[int, ...]
) -> Sequence:
    register(_target(task), task)
    return [mlir.ir_constant(np.array(words, np.int64).reshape(*(1,) * rank, -1))]


mlir.register_lowering(_settings_p, _lower_settings, platform="cpu")


def _type_in_task(hint: Any) -> types.Type:
    if is_record(hint):
        fields = [_type_in_task(field) for field in hint.__annotations__.values()]
        return types.BaseTuple.from_types(fields, hint)
    return numba_type(Buffer if hint in (Input, Output) else hint)


@intrinsic
def unpack(typing_context: object, frame: types.Type, record: types.NamedTupleClass) -> tuple:
    """`unpack(frame, Call)` in a task: the arguments that were given to `launch`."""

    def lower(context: Any, b: Builder, _: object, args: Sequence[Value]) -> Value:
        settings = args[0]
        for offset in (ffi.OPERANDS, 0, ffi.DATA):
            settings = b.load(b.inttoptr(b.add(settings, INT(offset)), INT.as_pointer()))
        settings = b.inttoptr(settings, INT.as_pointer())
        # The settings are the first operand, and start with the schedule.
        places = {Input: itertools.count(1), Output: itertools.count()}
        words = itertools.count(len(Schedule._fields))
        describe = signature(numba_type(Buffer), types.int64, types.int64, types.int64)

        def load(hint: Any) -> Value:
            if is_record(hint):
                fields = [load(field) for field in hint.__annotations__.values()]
                return context.make_tuple(b, _type_in_task(hint), fields)
            if hint in places:
                field = ffi.OPERANDS if hint is Input else ffi.RESULTS
                where = args[0], INT(field), INT(next(places[hint]))
                return context.compile_internal(b, from_frame, describe, where)
            value = b.load(b.gep(settings, [INT(next(words))]))
            if hint is bool:
                return b.icmp_signed("!=", value, INT(0))
            return b.bitcast(value, DOUBLE) if hint is float else value

        return load(record.instance_class)

    return _type_in_task(record.instance_class)(frame, record), lower
