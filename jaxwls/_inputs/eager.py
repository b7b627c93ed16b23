"""Run an entry point with its checks, and make that cheap when it is called outside `jit`."""

from collections.abc import Callable

import numpy as np

from .._jax.records import PyTree
from . import bad_values
from .arguments import Data
from .borrowing import borrow
from .kinds import is_known, is_true
from .options import Form, flag

# Signatures that have needed more than the fast path. JAX keeps far more for each of them.
_demanding: set[tuple] = set()


def borrowing(given: Data) -> Data:
    """If all arrays are NumPy's, let the kernels read X, y and w where they lie."""
    if not all(isinstance(a, np.ndarray | float | None) for a in given):
        return given
    return given._replace(X=borrow(given.X), y=borrow(given.y), w=borrow(given.w))


def run(
    entry: Callable[..., tuple], given: Data, form: Form, check: bool, **options: object
) -> PyTree:
    """`entry(given, form=, fast_path_only=, **options)` gives its result, and whether any failed.

    The higher rungs of the ladder are most of the time to compile, and are rarely needed. A checked
    call waits for its status anyway, so it first tries without them.
    """
    arrays = [a for a in given if a is not None and type(a) is not float]
    passed = borrowing(given)
    if flag("check", check) and all(map(is_known, arrays)):
        signature = entry, form, *((a.shape, a.dtype) for a in arrays)
        if signature not in _demanding:
            result, failed = entry(passed, form=form, fast_path_only=True, **options)
            if is_known(failed) and not is_true(failed):
                return result
            _demanding.add(signature)
    result, failed = entry(passed, form=form, fast_path_only=False, **options)
    bad_values.check(check, failed, given, form)
    return result
