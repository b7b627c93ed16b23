"""The CPU back end as a whole, on large and empty batches, and its bond with XLA."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import assert_near, sample, single

import jaxwls
from jaxwls._kernels.cpu import ffi_structs
from jaxwls._kernels.cpu.calls import Output, Result, launch, unpack
from jaxwls._kernels.cpu.handler import FINISHED, NO_MEMORY
from jaxwls._kernels.cpu.simd import allocate, is_null, release


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def ragged(batch, n, p, k):
    rng = np.random.default_rng(n + p)
    X, _, w = sample(n, *batch, n, p)
    y, absent = rng.normal(size=(*batch, n, k)), rng.random(w.shape) < 0.1
    X[absent], w[absent] = np.nan, 0
    return X, y, w


@pytest.mark.parametrize(
    ("batch", "n", "p", "k", "intercept"),
    [
        ((3,), 0, 2, 1, False),
        ((3,), 5, 0, 1, True),
        ((3,), 5, 0, 1, False),
        ((0,), 5, 2, 1, False),
        ((), 1, 1, 1, False),
        ((3, 23), 129, 7, 1, True),
        ((67,), 33, 2, 1, False),
        ((67,), 13, 4, 2, True),
        ((9,), 97, 17, 9, False),
        ((2,), 211, 64, 2, True),
        ((), 30_011, 13, 1, True),
        ((), 401, 167, 3, False),
        ((), 37, 3, 523, True),
    ],
)
def test_values_and_gradients(batch, n, p, k, intercept):
    def run(*args):
        options = {"ridge": 0.25, "intercept": intercept, "multi_target": True}
        coef, pull = jax.vjp(lambda *a: jaxwls.solve(*a, **options), *args)
        return coef, *pull(jnp.cos(coef))

    args = single(*ragged(batch, n, p, k))
    got = jax.jit(run)(*args)
    with jaxwls.backend("portable"):
        assert_near(got, jax.jit(run)(*args), 1e-6)


@pytest.mark.quick
def test_concurrent_calls():
    problems = [single(*sample(seed, 3000, 24, 5)) for seed in range(4)]
    want = [np.asarray(jaxwls.solve(*problem)) for problem in problems]
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda i: np.asarray(jaxwls.solve(*problems[i % 4])), range(200)))
    np.testing.assert_array_equal(got, want * 50)


@pytest.mark.usefixtures("each_backend")
def test_large_batches_side_by_side_do_not_deadlock():
    X, y, w = single(*sample(0, 4099, 9, 6))
    X = X.at[..., 2].set(X[..., 1])

    def run(X):
        return [jaxwls.fit(X * s, y, w).reml_log_likelihood + 5 * np.log(s).item() for s in (1, 2)]

    assert_near(*jax.jit(run)(X), 1e-5)


FIELDS = {
    "CallFrame": "extension_start=EXTENSION api=API ctx=CONTEXT args.args=OPERANDS "
    "rets.size=RESULT_COUNT rets.rets=RESULTS",
    "Buffer": "dtype=DTYPE data=DATA rank=RANK dims=DIMS",
    "Metadata_Extension": "extension_base.type=KIND metadata=METADATA",
    "Metadata": "api_version.major_version=MAJOR api_version.minor_version=MINOR traits=TRAITS",
    "Api": "XLA_FFI_Error_Create=CREATE_ERROR XLA_FFI_Error_Destroy=DESTROY_ERROR "
    "XLA_FFI_ThreadPool_Schedule=SCHEDULE XLA_FFI_ThreadPool_NumThreads=THREADS",
}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to read jaxlib's header")
@pytest.mark.quick
def test_offsets_match_jaxlibs_header():
    checks = [
        f"_Static_assert(offsetof(struct XLA_FFI_{struct}, {field}) == "
        f'{getattr(ffi_structs, name)}, "");'
        for struct, fields in FIELDS.items()
        for field, name in re.findall(r"(\S+)=(\S+)", fields)
    ]
    source = "\n".join(['#include "xla/ffi/api/c_api.h"', *checks])
    command = ["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-x", "c", "-"]
    run = subprocess.run(command, input=source, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("  void* data;\n  int64_t rank;", "  int64_t rank;\n  void* data;", "Buffer"),
        ("  _XLA_FFI_API_STRUCT_FIELD(XLA_FFI_Stream_Get);", "", "Api"),
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1", "API_MAJOR"),
    ],
)
def test_a_changed_header_is_refused(old, new, named):
    header = ffi_structs.installed_header()
    ffi_structs.require_known_layout(header)
    with pytest.raises(RuntimeError, match=f"XLA_FFI_{named},.*portable"):
        ffi_structs.require_known_layout(header.replace(old, new))


class Greedy(NamedTuple):
    count: int
    out: Output


def allocate_for_the_last(frame: int, begin: int, end: int) -> int:
    call = unpack(frame, Greedy)
    memory = allocate(call.count if end == call.out.problems else 1)
    if is_null(memory):
        return NO_MEMORY
    release(memory)
    return FINISHED


@pytest.mark.parametrize("problems", [1, 1000])
def test_a_task_without_memory_raises(problems):
    def run(count):
        call = Greedy(count, Result((1,)))
        with jax.enable_x64(True):
            done = jax.jit(
                lambda: launch(allocate_for_the_last, call, (problems,), cycles=10**6).out
            )
            return done().block_until_ready()

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*scratch"):
        run(2**58)
    assert run(8).shape == (problems, 1)
