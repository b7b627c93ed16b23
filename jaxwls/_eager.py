"""Run an entry point with its checks, and make that cheap when it is called outside `jit`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import _arguments, _bad_values
from ._arguments import Data, Form
from ._arrays import is_known, is_true
from ._arrays.borrow import borrow

# Signatures that have needed more than the fast pass. JAX keeps far more for each of them.
_demanding: set[tuple] = set()


def borrowing(given: Data) -> Data:
    """If all arrays are NumPy's, let the kernels read X, y and w where they lie."""
    if not all(isinstance(a, np.ndarray | float | None) for a in given):
        return given
    return given._replace(X=borrow(given.X), y=borrow(given.y), w=borrow(given.w))


def run(entry: Callable[..., tuple], given: Data, form: Form, check: Any, **options: Any) -> Any:
    """`entry(given, form=form, **options)` returns its result and whether any problem failed.

    The careful solver is most of the time to compile, and is rarely needed. A checked call waits
    for its status anyway, so it first tries without.
    """
    arrays = [a for a in given if a is not None and type(a) is not float]
    passed = borrowing(given)
    if _arguments.flag("check", check) and all(map(is_known, arrays)):
        signature = entry, form, *((a.shape, a.dtype) for a in arrays)
        if signature not in _demanding:
            result, failed = entry(passed, form=form._replace(hasty=True), **options)
            if is_known(failed) and not is_true(failed):
                return result
            _demanding.add(signature)
    result, failed = entry(passed, form=form, **options)
    _bad_values.check(check, failed, given, form)
    return result
