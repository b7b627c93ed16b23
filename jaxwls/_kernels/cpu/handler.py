"""The FFI handler through which XLA runs a task, on its own thread pool and without the GIL."""

import mmap
import os
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import ffi_structs as ffi
from .buffers import from_frame, settings_buffer
from .compiler import compiled, link_routines
from .simd import (
    F32,
    F64,
    INT,
    INT32,
    Builder,
    Pointer,
    Value,
    allocate,
    as_ints,
    as_words,
    call,
    inlined,
    instruction,
    is_null,
    jitable,
    release,
    skip,
    word,
)

Task: TypeAlias = Callable[[int, int, int], int]
FINISHED, NO_MEMORY = range(2)  # what a task returns

# The words that a call's threads share. Each counter has a cache line of its own.
FRAME, TASK, UNITS, GRAIN = range(4)
NEXT, DONE, FAILURES, OWNERS, REQUEST = 8, 16, 24, 32, 40
# The words of a request to XLA: a header, and then its own fields.
SIZE, EXTENSION, SUBJECT, FIRST, SECOND, ANSWER = range(6)

TURNS_PER_THREAD = 16  # enough to even out the threads, and too few to contend for the counter
HUGE_PAGES_FROM = 1 << 22  # bytes, as in NumPy


class Schedule(NamedTuple):
    """What every call's settings start with."""

    parts: int  # units of work for each problem
    grain: int  # the fewest units that are worth another thread


@inlined
def schedule(frame: int) -> Schedule:
    settings = as_words(word(settings_buffer(frame), ffi.DATA))
    return Schedule(settings[0], settings[1])


@instruction(types.int64)
def _invoke(b: Builder, function: Value, *args: Value) -> Value:
    signature = ir.FunctionType(INT, [a.type for a in args])
    return b.call(b.inttoptr(function, signature.as_pointer()), args)


@instruction(types.void)
def _advise_huge_pages(b: Builder, address: Value, length: Value) -> None:
    if sys.platform == "linux":
        call(b, "madvise", INT32, address, length, INT32(mmap.MADV_HUGEPAGE))


_yield_thread = types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", types.int32()
)
_address = instruction(types.int64)(lambda b, pointer: b.ptrtoint(pointer, INT))
_fetch_add = instruction(types.int64)(lambda b, at, step: b.atomic_rmw("add", at, step, "acq_rel"))


@jitable
def _share_work(shared: Pointer, wait: bool) -> bool:
    """Whether no unit has failed so far."""
    frame, task, units, grain = shared[FRAME], shared[TASK], shared[UNITS], shared[GRAIN]
    while True:
        begin = _fetch_add(shared + NEXT, grain)
        if begin >= units:
            break
        end = min(begin + grain, units)
        if _invoke(task, frame, begin, end) != FINISHED:
            _fetch_add(shared + FAILURES, 1)
        _fetch_add(shared + DONE, end - begin)
    # The caller waits for units that were taken, never for a thread to start, so a busy pool
    # cannot deadlock. A late helper finds no work, and the last owner frees the shared words.
    while wait and _fetch_add(shared + DONE, 0) < units:
        _yield_thread()
    failures = _fetch_add(shared + FAILURES, 0)
    if _fetch_add(shared + OWNERS, -1) == 1:
        release(shared)
    return failures == 0


def _help(shared: int) -> None:
    _share_work(as_words(shared), False)


@jitable
def _ask_xla(frame: int, function: int, request: Pointer, last: int) -> bool:
    """Call a function of XLA's API, with the words of `request` up to `last`."""
    api = word(frame, ffi.API)
    request[SIZE], request[EXTENSION] = 8 * (last + 1), 0
    request[SUBJECT] = word(frame, ffi.CONTEXT)
    error = _invoke(word(api, function), _address(request))
    if error:
        request[SIZE], request[SUBJECT] = 8 * (SUBJECT + 1), error
        _invoke(word(api, ffi.DESTROY_ERROR), _address(request))
    return error == 0


@instruction(types.int64)
def _no_memory_error(b: Builder, create_error: Value) -> Value:
    """The request is on the stack, as the heap has just refused."""
    text = cgutils.make_bytearray(b"jaxwls ran out of memory for a kernel's scratch space\0")
    message = b.ptrtoint(cgutils.global_constant(b.module, "no_memory", text), INT)
    fields = [INT(8 * (FIRST + 1)), INT(0), message, INT(ffi.RESOURCE_EXHAUSTED)]
    request = cgutils.alloca_once_value(b, cgutils.pack_array(b, fields))
    signature = ir.FunctionType(INT, [request.type])
    return b.call(b.inttoptr(create_error, signature.as_pointer()), [request])


@jitable
def _ask_for_huge_pages(frame: int) -> None:
    """Faulting in a large result by 4 KB pages takes longer than filling it."""
    for place in range(word(frame, ffi.RESULT_COUNT)):
        out = from_frame(frame, ffi.RESULTS, place)
        start, end = out.array[0] & -4096, skip(out.array, out.problems * out.size)[0]
        if out.array[1] in (F32, F64) and end - start >= HUGE_PAGES_FROM:
            _advise_huge_pages(start, end - start)


def _handle(frame: int, task: int, helper: int) -> int:
    """Returns the address of an error of XLA's, or 0."""
    extension = word(frame, ffi.EXTENSION)
    if extension and as_ints(extension + ffi.KIND)[0] == ffi.METADATA_QUERY:
        metadata = word(extension, ffi.METADATA)
        as_ints(metadata + ffi.MAJOR)[0], as_ints(metadata + ffi.MINOR)[0] = ffi.API_VERSION
        as_ints(metadata + ffi.TRAITS)[0] = 0
        return 0

    parts, grain = schedule(frame)
    units = from_frame(frame, ffi.RESULTS, 0).problems * parts
    if units <= grain:
        finished = _invoke(task, frame, 0, units) == FINISHED
    else:
        finished = _run_on_pool(frame, task, helper, units, grain)
    return 0 if finished else _no_memory_error(word(word(frame, ffi.API), ffi.CREATE_ERROR))


@jitable
def _run_on_pool(frame: int, task: int, helper: int, units: int, grain: int) -> bool:
    _ask_for_huge_pages(frame)
    shared = as_words(allocate(REQUEST + ANSWER + 1))
    if is_null(shared):
        return False
    request = shared + REQUEST
    request[FIRST], request[ANSWER] = _address(request + ANSWER), 1
    _ask_xla(frame, ffi.THREADS, request, FIRST)
    threads = max(1, min(request[ANSWER], -(-units // grain)))
    shared[FRAME], shared[TASK], shared[UNITS] = frame, task, units
    shared[GRAIN] = grain * max(1, units // (grain * TURNS_PER_THREAD * threads))
    shared[NEXT], shared[DONE], shared[FAILURES], shared[OWNERS] = 0, 0, 0, 1
    for _ in range(threads - 1):
        _fetch_add(shared + OWNERS, 1)
        request[FIRST], request[SECOND] = helper, _address(shared)
        if not _ask_xla(frame, ffi.SCHEDULE, request, SECOND):
            _fetch_add(shared + OWNERS, -1)
    return _share_work(shared, True)


_lock = threading.Lock()
_entries: dict[str, object] = {}  # keeps their machine code alive


def register(target: str, task: Task) -> None:
    """Compile `task` or load it from the cache, and make it known to XLA as `target`."""
    with _lock:
        if target in _entries:
            return
        if not _entries:
            ffi.require_known_layout(ffi.installed_header())
        link_routines()
        handle, run, helper = (compiled(function).address for function in (_handle, task, _help))

        # Cached machine code cannot hold addresses, so this one line is compiled in each process.
        @numba.cfunc(types.int64(types.int64), _nrt=False)
        def entry(frame: int) -> int:
            return _invoke(handle, frame, run, helper)

        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(entry.ctypes), platform="cpu")
        _entries[target] = entry
