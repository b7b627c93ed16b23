"""The Triton kernels, as far as they can be tested without a GPU. With one, all tests use them."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import assert_near, exact_coef

import jaxwls
from jaxwls._problem import Problem

pytest.importorskip("triton")


def test_in_the_interpreter():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        Path(__file__).with_name("interpreted_cuda.py"),
    ]
    environment = os.environ | {"TRITON_INTERPRET": "1", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize(
    ("shape", "k", "intercept", "dtype"),
    [
        ((2**20, 16, 3), 1, False, jnp.float32),
        ((1, 2**29, 5), 1, True, jnp.float16),
        ((4096, 500, 27), 1, True, jnp.bfloat16),
        ((1024, 1024, 64), 2, False, jnp.float64),
    ],
)
def test_compiles_ahead_of_time(shape, k, intercept, dtype, capability, monkeypatch):
    import triton_on_cpu

    from jaxwls._kernels import cuda

    binaries = []

    def compile_only(launch, operands, results):
        binaries.append(triton_on_cpu.compile_for(capability, launch, operands, results))
        return [jnp.zeros(r.shape, r.dtype) for r in results]

    monkeypatch.setattr(cuda, "run", compile_only)
    data = (jax.ShapeDtypeStruct(s, dtype) for s in (shape, (*shape[:2], k), shape[:2]))
    problem = Problem(*data, intercept=intercept, ones=intercept)
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        jax.eval_shape(lambda problem: cuda.first_pass(problem, intercept, intercept), problem)
    (binary,) = binaries
    assert f".target sm_{capability}" in binary.asm["ptx"]
    assert binary.metadata.shared <= 48 * 1024


@pytest.mark.skipif(jaxwls.backend_name() != "cuda", reason="needs a GPU")
def test_more_than_two_to_the_31_elements():
    last = np.random.default_rng(0).normal(size=(256, 5)).astype(np.float16)
    X = jnp.zeros((2**21 + 3, 256, 4), jnp.float16).at[-1].set(last[:, :4])
    assert_near(jaxwls.solve(X, last[:, 4])[-1], exact_coef(last[:, :4], last[:, 4]), 2e-7)
