"""`backend` and `backend_name`: which implementation of the hot passes a computation gets."""

from contextlib import AbstractContextManager

from .._jax import backends


def backend_name() -> str:
    """The back end that serves JAX's default device. Work on another device gets that one's.

    Returns:
        "cpu", "cuda" or "portable".

    >>> import jaxwls
    >>> jaxwls.backend_name() in ("cpu", "cuda", "portable")
    True
    """
    return backends.for_default_device()


def backend(name: str) -> AbstractContextManager:
    """Choose the back end for what is traced inside a `with` block.

    Args:
        name: "portable" uses plain JAX operations only, as `jax.export` needs. "auto", the default,
            uses each device's kernels; so do "cpu" and "cuda", which `backend_name()` may give.

    Returns:
        A context manager.

    >>> import jaxwls
    >>> with jaxwls.backend("portable"):
    ...     jaxwls.backend_name()
    'portable'
    """
    if name not in ("auto", "cpu", "cuda", "portable"):
        raise ValueError(f"backend must be 'auto', 'cpu', 'cuda' or 'portable', not {name!r}")
    return backends.portable_only(name == "portable")
