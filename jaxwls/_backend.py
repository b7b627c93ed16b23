"""Which implementation of the hot passes a computation gets."""

import contextlib
import functools
import importlib.util

import jax

# These are part of jit's cache key.
portable_only = jax.make_user_context(False)  # the user's choice
target = jax.make_user_context("portable")  # the back end that is being traced for
partitioned = jax.make_user_context(False)  # whether XLA will spread that program over devices


@functools.cache
def for_platform(platform: str | None) -> str:
    if platform == "cuda" and importlib.util.find_spec("jax_triton"):
        return "cuda"
    return "cpu" if platform == "cpu" else "portable"


def backend_name() -> str:
    """The back end that serves JAX's default device: "cpu", "cuda" or "portable".

    A computation on another device gets the back end of that device.

    >>> import jaxwls
    >>> with jaxwls.backend("portable"):
    ...     jaxwls.backend_name()
    'portable'
    """
    if portable_only.value:
        return "portable"
    device = jax.default_device.value
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    is_cuda = "cuda" in device.client.platform_version.lower()
    return for_platform("cuda" if is_cuda else device.platform)


def backend(name: str) -> contextlib.AbstractContextManager:
    """Choose the back end for what is traced inside a `with` block.

    "portable" uses plain JAX operations only, as `jax.export` needs. "auto", the default, uses
    each device's kernels; so do "cpu" and "cuda", the other values of `backend_name()`.
    """
    if name not in ("auto", "cpu", "cuda", "portable"):
        raise ValueError(f"backend must be 'auto', 'cpu', 'cuda' or 'portable', not {name!r}")
    return portable_only(name == "portable")
