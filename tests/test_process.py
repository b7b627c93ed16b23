"""What jaxwls does to a process, and what outlives one."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from truth import assert_near, sample, single

import jaxwls


def run(script, **environment):
    command, environment = [sys.executable, "-c", script], os.environ | environment
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_training_step_stays_in_the_persistent_cache(tmp_path):
    script = """
import sys, jax, numpy as np
before = dict(jax.config.values)
import jaxwls
assert not {"numba", "optax", "torch", "triton", "pandas"} & set(sys.modules)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
step = jax.jit(jax.grad(lambda y: jaxwls.solve(np.eye(3, 2), y).sum()))
print(step(np.ones(3)), events.count("cache_hits"), events.count("cache_misses"))
assert "torch" not in sys.modules
assert before == {name: jax.config.values[name] for name in before}
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [run(script, **cache) for _ in range(2)] == ["[1. 1. 0.] 0 1\n", "[1. 1. 0.] 1 0\n"]


def test_the_portable_path_exports_with_its_gradient():
    args = single(*sample(0, 3, 12, 6))
    step = jax.jit(jax.value_and_grad(lambda *a: jaxwls.fit(*a).stderr.sum()))
    with jaxwls.backend("portable"):
        exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(*args)
    assert "@jaxwls" not in exported.mlir_module()
    assert_near(jax.export.deserialize(exported.serialize()).call(*args), step(*args), 1e-6)


@pytest.mark.parametrize("name", ["fit", "rolling", "stream", "variance"])
def test_a_program_for_a_tpu_has_no_64_bit_bitcast(name):
    results = {
        "fit": lambda *a: jaxwls.fit(*a, cov=jaxwls.Cluster(np.arange(12) % 3)).pvalues,
        "rolling": lambda *a: jaxwls.rolling(*a, window=5, decay=0.9).conf_int(),
        "stream": lambda *a: jaxwls.Stream.empty(3).update(*a).fit().reml_log_likelihood,
        "variance": lambda X, y, w: jaxwls.fit_variance(X, y, X, w=w).gamma,
    }
    step = jax.jit(jax.value_and_grad(lambda *a: results[name](*a).sum(), (0, 1, 2)))
    text = step.trace(*single(*sample(0, 12, 3))).lower(lowering_platforms=("tpu",)).as_text()
    bitcasts = re.findall("bitcast_convert.*", text)
    assert "f64>" in text
    assert not [line for line in bitcasts if re.search("[fi]64>", line)]


def test_new_shapes_and_dtypes_compile_no_kernel():
    script = """
import numpy as np, jaxwls
from numba.core import event
def compiles(*shape, dtype, **options):
    X = np.random.default_rng(0).normal(size=shape).astype(dtype)
    with event.install_recorder("numba:run_pass") as recorder:
        jaxwls.solve(X, X.sum(-1), **options)
    return len(recorder.buffer) > 0
print(compiles(2, 9, 2, dtype="d"), compiles(70, 14, 6, dtype="f", intercept=True))
"""
    assert run(script, JAX_PLATFORMS="cpu") == "True False\n"


def test_a_warm_cache_notices_a_change_outside_the_kernels(tmp_path):
    copy = shutil.copytree(Path(jaxwls.__file__).parent, tmp_path / "jaxwls")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import jaxwls
print(jaxwls.solve([[1, 2], [2, 4]], [5, 10]).round(9), jaxwls._core.verdicts.NEEDS_QR)
"""
    environment = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "JAX_PLATFORMS": "cpu"}
    assert run(script, **environment) == "[1. 2.] 16\n"
    verdicts = copy / "_core" / "verdicts.py"
    renumbered = re.sub(r"= 1(\d)", lambda m: f"= {17 - int(m[1])}", verdicts.read_text())
    verdicts.write_text(renumbered + "\n")
    assert run(script, **environment) == "[1. 2.] 11\n"


def test_kernels_for_a_cpu_with_narrower_registers(tmp_path):
    script = """
import numpy as np, jaxwls
from jaxwls._kernels.cpu.simd import LANES
X, y = np.random.default_rng(0).normal(size=(2, 21, 45, 13))
X[0, :, 1], X[1, :, 1] = X[0, :, 0], X[1, :, 0] + 1e-3 * X[1, :, 1]
want = np.linalg.pinv(X, 1e-10) @ y
np.testing.assert_allclose(jaxwls.solve(X, y, multi_target=True), want, atol=1e-9)
print(LANES)
"""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "JAX_PLATFORMS": "cpu"}
    assert run(script, NUMBA_CACHE_DIR=str(tmp_path), **generic) == "4\n"


WEIGHTED_MEAN = (
    "import jaxwls; print(jaxwls.solve([[1], [1], [1]], [2, 4, 10], [1, 2, 1]).round(9))"
)


def test_a_truncated_kernel_cache_heals(tmp_path):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    run(WEIGHTED_MEAN, **environment)
    # Two small functions are enough: one with its index cut, and one with its code.
    damaged = [*tmp_path.rglob("*._help_*.nbi"), *tmp_path.rglob("*._handle_*.nbc")]
    assert len(damaged) == 2
    for file in damaged:
        file.write_bytes(file.read_bytes()[:40])
    assert run(WEIGHTED_MEAN, **environment) == "[5.]\n"
    assert all(file.stat().st_size > 40 for file in damaged)


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_full_disk_only_costs_the_cache(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64)); "
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    assert run(limit + WEIGHTED_MEAN, JAX_PLATFORMS="cpu", **environment) == "[5.]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_result_beyond_memory_raises():
    script = """
import resource, jax, numpy as np, jaxwls
resource.setrlimit(resource.RLIMIT_AS, (2**37, 2**37))
try:
    jaxwls.hessian(np.zeros(300_000), np.ones((2, 300_000)), np.ones(2))
except jax.errors.JaxRuntimeError as error:
    print(error)
"""
    assert "memory" in run(script, JAX_PLATFORMS="cpu")


@pytest.mark.skipif(os.name != "posix", reason="forks")
@pytest.mark.parametrize(
    ("parent", "said"),
    [
        ("", "[5.]"),
        ("jax.numpy.ones(3)", "spawn"),
        ("jaxwls.solve([[1]], [1]); jax.clear_caches()", "spawn"),
    ],
)
def test_a_forked_child_answers_or_names_spawn(parent, said):
    script = f"""
import multiprocessing, jax, jaxwls
{parent}
def work():
    try:
        {WEIGHTED_MEAN}
    except RuntimeError as error:
        print(error)
child = multiprocessing.get_context("fork").Process(target=work)
child.start(), child.join(300), child.kill()
"""
    assert said in run(script, JAX_PLATFORMS="cpu")


def test_a_stored_executable_needs_its_kernels_first(tmp_path):
    start = f"""
import pathlib, pickle, jax, numpy as np, jaxwls
from jax.experimental import serialize_executable as executable
file, X, y = pathlib.Path({str(tmp_path / "step")!r}), np.eye(3, 2, dtype="f"), np.ones(3, "f")
"""
    store = """
file.write_bytes(pickle.dumps(executable.serialize(jax.jit(jaxwls.solve).lower(X, y).compile())))
"""
    load = """
for _ in range(2):
    try:
        print(executable.deserialize_and_load(*pickle.loads(file.read_bytes()))(X, y))
    except jax.errors.JaxRuntimeError as error:
        print("jaxwls_" in str(error))
        jax.jit(jaxwls.solve).lower(X, y)
"""
    one_cpu = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    run(start + store, **one_cpu)
    assert run(start + load, **one_cpu) == "True\n[1. 1.]\n"


def test_a_backward_pass_in_a_forked_child_names_spawn():
    pytest.importorskip("torch")
    script = """
import multiprocessing, torch, jaxwls
loss = jaxwls.solve(torch.ones(3, 1, requires_grad=True), torch.ones(3)).sum()
def work():
    try:
        loss.backward()
    except RuntimeError as error:
        print(error)
child = multiprocessing.get_context("fork").Process(target=work)
child.start(), child.join(300), child.kill()
"""
    assert "multiprocessing_context='spawn'" in run(script, JAX_PLATFORMS="cpu")
