"""Let the CPU kernels read a large NumPy array where it lies.

JAX copies host memory unless it starts on a 64-byte boundary, and NumPy's large arrays start 16
bytes after one. That copy would take several times as long as the fit. So JAX is handed a flat
view that starts at the boundary, and the array is its tail.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._problem import static

BOUNDARY, LEAST_BYTES = 64, 1 << 18


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Borrowed:
    flat: Any
    shape: tuple[int, ...] = static()


def borrow(array: Any) -> Any:
    if not isinstance(array, np.ndarray) or array.nbytes < LEAST_BYTES:
        return array
    if array.dtype.kind != "f" or not (array.flags.c_contiguous and array.flags.aligned):
        return array
    lead = array.ctypes.data % BOUNDARY // array.itemsize
    if lead == 0:
        return array
    # The bytes before the array share a cache line with it, so they can be read. They are not used.
    stride = np.lib.stride_tricks.as_strided
    start = stride(array, (lead + 1,), (-array.itemsize,), writeable=False)[lead:]
    return Borrowed(stride(start, (lead + array.size,), (array.itemsize,)), array.shape)
