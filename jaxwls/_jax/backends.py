"""Which back end a program is being traced for."""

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


def for_default_device() -> str:
    if portable_only.value:
        return "portable"
    device = jax.default_device.value
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    is_cuda = "cuda" in device.client.platform_version.lower()
    return for_platform("cuda" if is_cuda else device.platform)


def branches_are_free() -> bool:
    """On an accelerator, each branch and each open-ended loop waits for the host."""
    return target.value == "cpu"
