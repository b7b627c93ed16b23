"""Refuse to run in a forked child, where JAX would wait for threads that only the parent has."""

import os

from jax.extend.backend import get_backend

_has_threads = False
_has_lost_threads = False


def _after_fork() -> None:
    global _has_lost_threads
    # The parent may have started JAX without us. Asking for the back end would start it.
    _has_lost_threads = _has_threads or get_backend.cache_info().misses > 0


def require_threads() -> None:
    global _has_threads
    if _has_lost_threads:
        raise RuntimeError(
            "this process was forked after JAX had started, so JAX would hang in it. Start workers "
            "with multiprocessing.get_context('spawn'), or give PyTorch's DataLoader "
            "multiprocessing_context='spawn'"
        )
    _has_threads = True


if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)
