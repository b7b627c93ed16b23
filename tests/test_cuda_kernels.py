"""The GPU path, as far as it can be tested without a GPU. With one, all other tests use it too."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import assert_near, exact_coef, sample, single

import jaxwls

needs_gpu = pytest.mark.skipif(jaxwls.backend_name() != "cuda", reason="needs a GPU")


def run_apart(*arguments, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    command, folder = [sys.executable, *arguments], Path(__file__).parent
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_in_the_interpreter():
    pytest.importorskip("triton", "3.7")  # the interpreter of 3.6 fails on a recent NumPy
    run_apart("-m", "pytest", "-q", "interpreted_cuda.py", TRITON_INTERPRET="1")


@pytest.mark.parametrize("part", ["test_a_whole_program", "not test_a_whole_program"])
def test_compiled_without_a_card(part, tmp_path):
    if not all(map(importlib.util.find_spec, ["jax_triton", "jax_cuda13_plugin", "nvidia"])):
        pytest.skip("needs the gpu-compile extra")
    pips = [str(Path(folder, "cu13", "bin")) for folder in pytest.importorskip("nvidia").__path__]
    path = os.pathsep.join([os.environ["PATH"], *pips])
    arguments = "-m", "pytest", "-q", "compiled_for_gpu.py", "-k", part
    run_apart(*arguments, JAX_TRITON_DUMP_DIR=str(tmp_path), PATH=path)


def test_a_broken_jax_triton_spares_the_cpu(tmp_path):
    (tmp_path / "jax_triton.py").write_text("import its_missing_dependency")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import jax, numpy as np, jaxwls
jaxwls._jax.backends.for_default_device = lambda: "cuda"  # as when the default device is a GPU
X, y = np.eye(3, 2, dtype="f"), np.arange(3, dtype="f")
print(jaxwls.solve(X, y), jax.grad(lambda y: jaxwls.solve(X, y).sum())(y), "triton" in sys.modules)
def lower():
    jax.jit(jaxwls.solve).trace(X, y).lower(lowering_platforms=("cuda",))
with jaxwls.backend("portable"):
    lower()
try:
    lower()
except RuntimeError as error:
    print(error)
"""
    answers, message = run_apart("-c", script).splitlines()[:2]
    assert answers == "[0. 1.] [1. 1. 0.] False"
    assert "its_missing_dependency" in message
    assert 'backend("portable")' in message


@needs_gpu
def test_more_than_two_to_the_31_elements():
    last = np.random.default_rng(0).normal(size=(256, 5)).astype(np.float16)
    X = jnp.zeros((2**21 + 3, 256, 4), jnp.float16).at[-1].set(last[:, :4])
    y = jnp.asarray(last[:, 4])
    assert_near(jaxwls.solve(X, y)[-1], exact_coef(last[:, :4], last[:, 4]), 2e-7)
    gradient = jax.jit(jax.grad(lambda X: jaxwls.solve(X, y).sum()))
    assert_near(gradient(X)[-1], gradient(X[-1]), 1e-3)


@needs_gpu
@pytest.mark.parametrize("p", [3, 8, 13, 41])
@pytest.mark.parametrize(
    "dtypes", [("float32", "float32", "bfloat16"), ("bfloat16", "float16", "float32")], ids="-".join
)
def test_mixed_dtypes(p, dtypes):
    data = [jnp.asarray(a, dtype) for a, dtype in zip(sample(p, 9, 77, p), dtypes, strict=True)]

    def step(*data):
        coef, pull = jax.vjp(lambda *data: jaxwls.solve(*data, intercept=True), *data)
        return coef, *pull(coef)

    got = jax.jit(step)(*data)
    with jaxwls.backend("portable"):
        want = jax.jit(step)(*single(*data))
    assert_near(got[0], want[0], 2e-7)
    assert_near(got[1:], want[1:], 2**-8)  # a gradient has the dtype of its input
