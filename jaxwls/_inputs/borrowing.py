"""Let the CPU kernels read a large NumPy array where it lies.

JAX copies host memory unless it starts on a 64-byte boundary, and NumPy's large arrays start 16
bytes after one. That copy would take several times as long as the fit. So JAX is handed a flat
view of whole cache lines around the array, and the array's offset in it.
"""

import mmap

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._core.layouts import Borrowed
from .._jax import backends
from .kinds import Accepted

LINE = 64  # bytes
LEAST_BYTES = 1 << 18  # below this, the copy takes no longer than making the view


def borrow(array: Accepted) -> Accepted:
    if not isinstance(array, np.ndarray) or array.nbytes < LEAST_BYTES:
        return array
    is_plain = array.dtype.kind == "f" and array.flags.c_contiguous and array.flags.aligned
    if not is_plain or backends.for_default_device() != "cpu":
        return array
    # One spare line gives the view the same length at every address, and so one compiled program.
    # Memory can be read a page at a time, so the spare line is left out if it starts a new page.
    begin, length = array.ctypes.data // LINE * LINE, (-(-array.nbytes // LINE) + 1) * LINE
    last_page = (array.ctypes.data + array.nbytes - 1) // mmap.PAGESIZE
    if (begin + length - 1) // mmap.PAGESIZE > last_page:
        length -= LINE
    lead, size = (array.ctypes.data - begin) // array.itemsize, array.itemsize
    start = as_strided(array, (lead + 1,), (-size,), writeable=False)[lead:]
    memory: Accepted = as_strided(start, (length // size,), (size,))
    offset: Accepted = np.array(lead, np.int32)
    return Borrowed(memory, offset, batch=(), trailing=array.shape)
