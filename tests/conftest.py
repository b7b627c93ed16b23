"""Tests run as the strictest user would: x64 off, no implicit promotion, two devices."""

import jax
import pytest

jax.config.update("jax_enable_x64", False)
# Compiling is nearly all of the suite's time, and the kernels are not XLA's to optimise.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """XLA maps hundreds of regions of memory for each, and Linux allows a process 65,530."""
    yield
    jax.clear_caches()


@pytest.fixture(params=["auto", "portable"])
def each_backend(request):
    import jaxwls

    with jaxwls.backend(request.param):
        yield
