"""Compile for NVIDIA GPUs without one, through the real jax-triton, XLA:GPU and ptxas.

`test_cuda_kernels.py` runs this file in a process of its own, in which JAX sees only the CPU.
"""

import functools
import os
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib.gpu_triton
import pytest
from conformance import inside_a_region
from jax.experimental import topologies
from workloads import WORKLOADS, host_waits, stack, working_memory

import jaxwls
from jaxwls._core.rows import Rows
from jaxwls._kernels.cuda.backward import row_cotangents
from jaxwls._kernels.cuda.first_pass import cholesky_solve
from jaxwls._kernels.results import Fixed, Terms, Wanted
from jaxwls._kernels.tolerances import tolerances

DUMPS = Path(os.environ["JAX_TRITON_DUMP_DIR"])

# From NVIDIA's data sheets and the CUDA programming guide's table of compute capabilities.
CARDS = {
    "H100": {"capability": 90, "cores": 132, "threads": 2048, "shared_kb": 228, "l2_mb": 50},
    "RTX 4090": {"capability": 89, "cores": 128, "threads": 1536, "shared_kb": 100, "l2_mb": 72},
}


@functools.cache
def describe(name, capability, cores, threads, shared_kb, l2_mb):
    fields = {
        "core_count": cores,
        "fpus_per_core": 128,
        "clock_rate_ghz": 2,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared_kb - 1 << 10,
        "shared_memory_per_core": shared_kb << 10,
        "l2_cache_size": l2_mb << 20,
        "device_memory_size": 24 << 30,
        "memory_bandwidth": 10**12,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "cuda_compute_capability": f"{{ major: {capability // 10} minor: {capability % 10} }}",
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        "compile_time_toolkit_version": '"13.0.0"',
        "cub_version": '"3.1.2"',
    }
    info = " ".join(f"{key}: {value}" for key, value in fields.items())
    config = f'platform_name: "CUDA" device_description_str: "{name}" gpu_device_info {{ {info} }}'
    jax.devices()  # loads the plugin
    topology = topologies.get_topology_desc(name, "cuda", target_config=config, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


@pytest.fixture
def pretend(monkeypatch):
    """Set the one fact that jax-triton asks of a card. Yields the PTX files made from then on."""

    def capability(number):
        monkeypatch.setattr(jaxlib.gpu_triton, "get_compute_capability", lambda device: number)
        jax.clear_caches()
        before = set(DUMPS.glob("*/*.ptx"))
        return lambda: sorted(set(DUMPS.glob("*/*.ptx")) - before)

    return capability


def assemble(path):
    """With the `ptxas` on PATH, as XLA would."""
    target = re.search(r"\.target (\w+)", path.read_text())[1]
    command = ["ptxas", "-arch", target, "-o", path.with_suffix(".cubin"), path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared_bytes = int(path.with_suffix(".compile_info").read_text().split()[-1])
    assert shared_bytes <= 48 << 10  # what every card has without asking
    return target


def lower_both_passes(X, y, w, intercept=False):
    def passes(rows):
        limits = tolerances(rows, is_single=True, complete=True)
        solution = cholesky_solve(rows, None, tolerances=limits, complete=True)
        at, given = Fixed(*[solution.coef] * 2), Terms(*[solution.coef] * 2)
        return solution, row_cotangents(rows, at, given, wanted=Wanted(True, True, True))

    with inside_a_region("cuda"):
        jax.jit(passes).trace(Rows(X, y, w, ones=intercept)).lower(lowering_platforms=("cuda",))


def shapes(batch, n, p, k=1, dtypes=(jnp.float32,) * 3):
    return map(jax.ShapeDtypeStruct, [(batch, n, p), (batch, n, k), (batch, n)], dtypes)


@pytest.mark.parametrize("capability", [75, 80, 86, 90, 100, 120], ids="sm{}".format)
def test_the_kernels_assemble(capability, pretend):
    made = pretend(capability)
    lower_both_passes(*shapes(1000, 50, 2))
    lower_both_passes(*shapes(1000, 50, 19, 2), intercept=True)
    assert [assemble(path).rstrip("a") for path in made()] == [f"sm_{capability}"] * 4


@pytest.mark.parametrize("p", [4, 12])
@pytest.mark.parametrize(
    "dtypes",
    [
        ("float32", "float32", "bfloat16"),
        ("float32", "bfloat16", "float16"),
        ("bfloat16", "float64", "float32"),
        ("float16", "int32", "bool"),
    ],
    ids="-".join,
)
def test_mixed_dtypes_assemble_for_sm90(p, dtypes, pretend):
    made = pretend(90)
    lower_both_passes(*shapes(1000, 50, p, 1, dtypes))
    assert [assemble(path) for path in made()] == ["sm_90a"] * 2


@pytest.mark.parametrize("p", [5, 13])
def test_one_binary_serves_every_n_and_batch_on_sm90(p, pretend):
    made = pretend(90)
    for batch, n in [(4096, 256), (1, 1), (777, 33), (2, 10**6)]:
        lower_both_passes(*shapes(batch, n, p))
    assert sorted(path.name for path in made()) == ["backward.ptx", "first_pass.ptx"]


def compile_for(card, fun, args):
    sharding = describe(card, **CARDS[card])
    args = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in args]
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}  # need a card
    with jax.default_matmul_precision("highest"):
        return jax.jit(fun).lower(*args).compile(options)


@pytest.mark.parametrize(
    ("card", "name"),
    [*(("H100", name) for name in WORKLOADS), ("RTX 4090", "solve"), ("RTX 4090", "targets")],
)
def test_a_whole_program(card, name, pretend):
    pretend(CARDS[card]["capability"])
    workload = WORKLOADS[name]
    program = compile_for(card, workload.fun, workload.args)
    assert working_memory(program) <= workload.memory
    assert host_waits(program) == 1
    assert program.as_text().count('custom_call_target="triton') == workload.launches


def test_the_quickstarts_job_runs_through_a_kernel(pretend):
    pretend(90)
    X, y, _ = stack(21, 3)
    step = jax.grad(lambda y, X, w: jaxwls.solve(X, y, w)[:, 1].std())
    program = compile_for("H100", step, (y, X, stack(100_000, 21, 3)[2]))
    assert 'custom_call_target="triton' in program.as_text()
    assert host_waits(program) == 1
