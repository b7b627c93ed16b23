"""XLA's buffers, as a task sees them.

Every buffer of a call has the same number of batch axes, each of full size or of size 1.
"""

from typing import NamedTuple

from . import ffi_structs as ffi
from .simd import Array, Pointer, as_doubles, as_ints, as_words, inlined, jitable, skip, word


class Buffer(NamedTuple):
    array: Array
    dims: int  # the address of its shape
    rank: int  # the number of batch axes
    problems: int
    size: int  # elements per problem; 0 for an array that was left out


@jitable
def buffer(array: Array, dims: int, axes: int, rank: int) -> Buffer:
    problems, size = 1, 1
    for axis in range(axes):
        if axis < rank:
            problems *= as_words(dims)[axis]
        else:
            size *= as_words(dims)[axis]
    return Buffer(array, dims, rank, problems, size)


@inlined
def settings_buffer(frame: int) -> int:
    """XLA's struct for the first operand, a vector of settings with batch axes of size 1."""
    return word(word(frame, ffi.OPERANDS), 0)


@jitable
def from_frame(frame: int, field: int, place: int) -> Buffer:
    """An operand or a result, by its `place` in that `field` of the call frame."""
    struct = word(word(frame, field), 8 * place)
    array = word(struct, ffi.DATA), as_ints(struct + ffi.DTYPE)[0] + 0
    rank = word(settings_buffer(frame), ffi.RANK) - 1
    return buffer(array, word(struct, ffi.DIMS), word(struct, ffi.RANK), rank)


@inlined
def trailing_size(buffer: Buffer, axis: int) -> int:
    return as_words(buffer.dims)[buffer.rank + axis]


@inlined
def position(buffer: Buffer, batch: Buffer, problem: int) -> int:
    """Which of the buffer's own problems serves `problem` of `batch`. Their last axes align."""
    if buffer.problems == batch.problems:
        return problem
    own, whole = as_words(buffer.dims) + buffer.rank, as_words(batch.dims) + batch.rank
    index, stride, axis = 0, 1, -1
    while stride < buffer.problems:
        if own[axis] > 1:
            index += problem % whole[axis] * stride
        stride *= own[axis]
        problem //= whole[axis]
        axis -= 1
    return index


@inlined
def entry(buffer: Buffer, batch: Buffer, problem: int) -> Array:
    """The data of one problem, at address 0 if the array was left out."""
    if buffer.size == 0:
        return 0, 0
    return skip(buffer.array, position(buffer, batch, problem) * buffer.size)


@inlined
def doubles_of(buffer: Buffer, batch: Buffer, problem: int) -> Pointer:
    return as_doubles(entry(buffer, batch, problem)[0])
