"""Numba functions as XLA custom calls, run on XLA's own thread pool.

A task is `task(frame, begin, end)`: it does the units of work from `begin` to `end`. A call has
`parts` units per problem. Operand 0 holds its settings; every operand has the same number of
batch axes, of full size or of size 1.
"""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import llvmlite.binding
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from llvmlite import ir
from numba import types

from .compiler import compiled, link_routines
from .simd import (
    F32,
    F64,
    INT,
    INT32,
    Array,
    allocate,
    as_ints,
    as_words,
    call,
    inlined,
    instruction,
    jitable,
    release,
    skip,
)

# Byte offsets in the structs of jaxlib's include/xla/ffi/api/c_api.h, which a test compares.
EXTENSION, API, CONTEXT, OPERANDS, RESULT_COUNT, RESULTS = 8, 16, 24, 72, 96, 112  # CallFrame
DTYPE, DATA, RANK, DIMS = 16, 24, 32, 40  # Buffer
KIND, METADATA = 8, 24  # Metadata_Extension
MAJOR, MINOR, TRAITS = 24, 28, 32  # Metadata
DESTROY_ERROR, SCHEDULE, THREADS = 64, 136, 144  # Api
METADATA_QUERY, API_VERSION = 1, (0, 3)

TASK, PARTS, GRAIN, OPTIONS = range(4)  # positions in the settings
FRAME, UNITS, NEXT, DONE, OWNERS, REQUEST = 0, 1, 8, 16, 24, 32  # words shared by a call's threads
# Compiled programs name a task by its place here, and outlive the process in JAX's cache.
TASKS = (
    "_help",
    "solve_stack",
    "add_moments",
    "triangularise_stack",
    "pull_back_rows",
    "measure_rows",
    "add_totals",
    "sort_groups",
    "solve_windows",
    "pull_back_lanes",
)
HELPER = 0

# About 30 µs of work: enough to pay for waking a thread.
CYCLES_PER_GRAIN = 100_000

# Cached machine code cannot hold addresses, so it finds the tasks through this symbol.
_tasks = (ctypes.c_int64 * len(TASKS))()
llvmlite.binding.add_symbol("jaxwls_tasks", ctypes.addressof(_tasks))


@instruction(types.int64)
def word(b: Any, address: Any, offset: Any) -> Any:
    return b.load(b.inttoptr(b.add(address, offset), INT.as_pointer()))


@instruction(types.int64)
def _task_at(b: Any, slot: Any) -> Any:
    table = b.module.globals.get("jaxwls_tasks") or ir.GlobalVariable(b.module, INT, "jaxwls_tasks")
    return b.load(b.gep(table, [slot]))


@instruction(types.int64)
def _invoke(b: Any, function: Any, *args: Any) -> Any:
    signature = ir.FunctionType(INT, [a.type for a in args])
    return b.call(b.inttoptr(function, signature.as_pointer()), args)


@instruction(types.void)
def _advise_huge_pages(b: Any, address: Any, length: Any) -> None:
    if sys.platform == "linux":
        call(b, "madvise", INT32, address, length, INT32(mmap.MADV_HUGEPAGE))


_yield_thread = types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", types.int32()
)


_address = instruction(types.int64)(lambda b, pointer: b.ptrtoint(pointer, INT))
_fetch_add = instruction(types.int64)(lambda b, at, step: b.atomic_rmw("add", at, step, "acq_rel"))


class Buffer(NamedTuple):
    array: Array
    dims: Any
    rank: int  # of the batch
    problems: int
    size: int  # elements per problem; 0 for an operand that was left out


@jitable
def _buffer(frame: int, field: int, position: int) -> Buffer:
    buffer = word(word(frame, field), 8 * position)
    rank = word(word(word(frame, OPERANDS), 0), RANK) - 1
    dims, problems, size = as_words(word(buffer, DIMS)), 1, 1
    for axis in range(word(buffer, RANK)):
        if axis < rank:
            problems *= dims[axis]
        else:
            size *= dims[axis]
    array = word(buffer, DATA), as_ints(buffer + DTYPE)[0] + 0
    return Buffer(array, dims, rank, problems, size)


@inlined
def operand(frame: int, position: int) -> Buffer:
    return _buffer(frame, OPERANDS, position + 1)


@inlined
def result(frame: int, position: int) -> Buffer:
    return _buffer(frame, RESULTS, position)


@instruction(types.CPointer(types.int64))
def settings(b: Any, frame: Any) -> Any:
    for offset in (OPERANDS, 0, DATA):
        frame = b.load(b.inttoptr(b.add(frame, INT(offset)), INT.as_pointer()))
    return b.inttoptr(frame, INT.as_pointer())


@inlined
def position(buffer: Buffer, batch: Buffer, problem: int) -> int:
    """Which of the buffer's own problems serves `problem` of the broadcast batch."""
    if buffer.problems == batch.problems:
        return problem
    index, stride, axis = 0, 1, buffer.rank - 1
    while stride < buffer.problems:
        if buffer.dims[axis] > 1:
            index += problem % batch.dims[axis] * stride
        stride *= buffer.dims[axis]
        problem //= batch.dims[axis]
        axis -= 1
    return index


@inlined
def entry(buffer: Buffer, batch: Buffer, problem: int) -> Array:
    """The data of one problem, at address 0 if the operand was left out."""
    if buffer.size == 0:
        return 0, 0
    return skip(buffer.array, position(buffer, batch, problem) * buffer.size)


@jitable
def _share_work(shared: Any, wait: bool) -> None:
    frame, units = shared[FRAME], shared[UNITS]
    task, grain = shared[UNITS + 1], shared[UNITS + 2]
    while True:
        begin = _fetch_add(shared + NEXT, grain)
        if begin >= units:
            break
        end = min(begin + grain, units)
        _invoke(task, frame, begin, end)
        _fetch_add(shared + DONE, end - begin)
    # The caller waits for units that were taken, never for a thread to start, so a busy pool
    # cannot deadlock. A late helper finds no work, and the last owner frees the shared words.
    while wait and _fetch_add(shared + DONE, 0) < units:
        _yield_thread()
    if _fetch_add(shared + OWNERS, -1) == 1:
        release(shared)


def _help(shared: int) -> None:
    _share_work(as_words(shared), False)


@jitable
def _ask_xla(frame: int, function: int, request: Any, words: int) -> bool:
    api = word(frame, API)
    request[0], request[1], request[2] = 8 * words, 0, word(frame, CONTEXT)
    error = _invoke(word(api, function), _address(request))
    if error:
        request[0], request[2] = 24, error
        _invoke(word(api, DESTROY_ERROR), _address(request))
    return error == 0


@jitable
def _ask_for_huge_pages(frame: int) -> None:
    """As NumPy does for large arrays. Faulting in 4 KB pages takes longer than filling them."""
    for i in range(word(frame, RESULT_COUNT)):
        out = result(frame, i)
        start, end = out.array[0] & -4096, skip(out.array, out.problems * out.size)[0]
        if out.array[1] in (F32, F64) and end - start >= 1 << 22:
            _advise_huge_pages(start, end - start)


def _handle(frame: int) -> int:
    """The one FFI handler. It returns a null error."""
    extension = word(frame, EXTENSION)
    if extension and as_ints(extension + KIND)[0] == METADATA_QUERY:
        metadata = word(extension, METADATA)
        as_ints(metadata + MAJOR)[0], as_ints(metadata + MINOR)[0] = API_VERSION
        as_ints(metadata + TRAITS)[0] = 0
        return 0
    chosen = settings(frame)
    task, grain = _task_at(chosen[TASK]), chosen[GRAIN]
    units = result(frame, 0).problems * chosen[PARTS]
    if units <= grain:
        _invoke(task, frame, 0, units)
        return 0
    _ask_for_huge_pages(frame)
    shared = as_words(allocate(REQUEST + 6))
    request = shared + REQUEST
    request[3], request[5] = _address(request + 5), 1
    _ask_xla(frame, THREADS, request, 4)
    threads = min(request[5], -(-units // grain))
    shared[FRAME], shared[UNITS], shared[UNITS + 1] = frame, units, task
    shared[UNITS + 2] = grain * max(1, units // (grain * 16 * max(threads, 1)))
    shared[NEXT], shared[DONE], shared[OWNERS] = 0, 0, 1
    for _helper in range(threads - 1):
        _fetch_add(shared + OWNERS, 1)
        request[3], request[4] = _task_at(HELPER), _address(shared)
        if not _ask_xla(frame, SCHEDULE, request, 5):
            _fetch_add(shared + OWNERS, -1)
    _share_work(shared, True)
    return 0


_lock = threading.Lock()


def _install(task: Callable[[int, int, int], None], slot: int) -> None:
    with _lock:
        link_routines()
        if not _tasks[HELPER]:
            handler = jax.ffi.pycapsule(compiled(_handle).ctypes)
            jax.ffi.register_ffi_target("jaxwls", handler, platform="cpu")
            _tasks[HELPER] = compiled(_help).address
        _tasks[slot] = compiled(task).address


# A call's settings. Lowering them compiles its task, so a trace that only asks for shapes, or that
# ends up on a GPU, compiles nothing.
_settings_p = Primitive("jaxwls_settings")
_settings_p.def_abstract_eval(
    lambda *, task, rank, values: jax.core.ShapedArray((*(1,) * rank, len(values)), np.int64)
)


def _lower_settings(ctx: Any, *, task: Callable[..., None], rank: int, values: tuple) -> list:
    _install(task, values[TASK])
    return [mlir.ir_constant(np.array(values, np.int64).reshape(*(1,) * rank, -1))]


mlir.register_lowering(_settings_p, _lower_settings, platform="cpu")


def split_count(problems: int, cycles: int) -> int:
    """Into how many ranges of rows to cut each problem, so that every core has work."""
    wanted = 4 * (os.cpu_count() or 1) // max(problems, 1)
    return max(1, min(wanted, cycles // CYCLES_PER_GRAIN))


def launch(
    task: Callable[[int, int, int], None],
    batch: tuple[int, ...],
    operands: Sequence[jax.Array | None],
    results: Sequence[tuple | None],
    *,
    cycles: int,
    parts: int = 1,
    bundle: int = 1,
    options: Sequence[int] = (),
) -> list[Any]:
    """Run `task` over a batch. Each of `results` is (shape per problem, dtype[, batch shape]).

    The first result's batch counts the problems.
    `cycles` is the rough cost of a problem. A thread takes a multiple of `bundle` units at a
    time. An operand or result that is None appears to the task as empty.
    """
    slot = TASKS.index(task.__name__)
    grain = bundle * max(1, CYCLES_PER_GRAIN * parts // (bundle * max(cycles, 1)))
    ones = (1,) * len(batch)
    chosen = _settings_p.bind(
        task=task, rank=len(batch), values=(slot, parts, grain, *map(int, options))
    )
    nothing = np.zeros((*ones, 0), np.float32)
    specs = [(*(r or ((0,), np.float32)), batch)[:3] for r in results]
    outputs = jax.ffi.ffi_call(
        "jaxwls",
        [jax.ShapeDtypeStruct((*leading, *shape), dtype) for shape, dtype, leading in specs],
        vmap_method="expand_dims",
    )(chosen, *(nothing if a is None else a for a in operands))
    return [a if r else None for a, r in zip(outputs, results, strict=True)]
