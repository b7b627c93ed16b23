"""What the guarantees cost: hard problems in a batch, tiny calls, and starting up."""

import functools
import os
import subprocess
import sys
import tempfile
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm

import jaxwls

from .peers import NORMAL, fastest
from .stacks import SHAPES
from .structure import dual_ridge
from .tools import (
    jax_gradient,
    milliseconds,
    problems,
    ratio,
    row,
    size,
    table,
    to_jax,
    to_torch,
    torch_gradient,
)


def hard_batches():
    cases = "1% rank-deficient", "half empty", "a zero column in all"
    table("Time over that of a clean batch", "batch × n × p", *cases)
    solve = jax.jit(jaxwls.solve)
    for shape in SHAPES:
        X, y, w = to_jax(*problems(*shape))
        variants = [(X.at[::100, :, -1].set(X[::100, :, 0]), y, w), (X, y, w.at[::2].set(0))]
        variants.append((X.at[..., 1].set(0), y, w))
        clean = milliseconds(solve, X, y, w)
        row(size(shape), *(ratio(milliseconds(solve, *args), clean) for args in variants))


def in_scan(solve):
    def run(X, y, w):
        def step(w, _):
            return w + 1e-6 * solve(X, y, w)[..., :1] ** 2, None

        return jax.lax.scan(step, w, length=1000)[0]

    return run


def small_fits():
    header = "jit", "eager", "fastest peer", "scan step", "peer's scan step"
    table("Small problems, µs", "shape", *header)
    for shape in [(32, 4), (200, 10), (256, 64, 8)]:
        arrays = problems(*shape)
        args = to_jax(*arrays)
        calls = milliseconds(jax.jit(jaxwls.solve), *args), milliseconds(jaxwls.solve, *args)
        scans = [("jax", in_scan(fun)) for library, fun in NORMAL.values() if library == "jax"]
        steps = milliseconds(jax.jit(in_scan(jaxwls.solve)), *args), fastest(scans, arrays)
        row(size(shape), *(1e3 * t for t in (*calls, fastest(NORMAL.values(), arrays))), *steps)


FIRST_CALL = """
import time, jax, numpy as np
X = jax.device_put(np.random.default_rng(0).random((1000, 64, 9), np.float32))
X, y = jax.block_until_ready((X[..., 1:], X[..., 0]))
start = time.perf_counter()
import jaxwls
imported = time.perf_counter()
jax.block_until_ready({}(X, y))
print(imported - start, time.perf_counter() - imported)
"""


def startup():
    table("Seconds", "first call", "import jaxwls", "first process", "later process")
    for call in ("jaxwls.solve", "jax.jit(jaxwls.solve)"):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", FIRST_CALL.format(call)]
            environment = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
            first, later = (
                subprocess.check_output(command, env=environment).split() for _ in range(2)
            )
        row(f"`{call}`", float(later[0]), float(first[1]), float(later[1]))


def _seconds(fun, *args):
    start = time.perf_counter()
    jax.block_until_ready(fun(*args))
    return time.perf_counter() - start


def _in_the_dual(X, y, w):
    return dual_ridge(jnp.linalg.solve, X, y[..., None], w)


def new_shapes():
    """The kernels are compiled already, so each figure is of the second of two shapes."""
    header = "jitted step", "hand-written", "ratio", "eager PyTorch step"
    table("Seconds for the first step with gradients, at a new n", "batch × n × p", *header)
    for p, ridge, peer in [
        (6, 0.0, NORMAL["JAX normal equations, LU"][1]),
        (500, 1.0, _in_the_dual),
    ]:
        layer = functools.partial(jaxwls.solve, ridge=ridge)
        for n in (63, 64):
            arrays = problems(32, n, p)
            ours, by_hand = (_seconds(jax_gradient(f), *to_jax(*arrays)) for f in (layer, peer))
            eager = _seconds(torch_gradient(layer), *to_torch(*arrays, grad=True))
        row(size((32, n, p)), ours, by_hand, ratio(ours, by_hand), eager)

    X, y, _ = problems(50, 1000, dtype=np.float64)
    table("`fit` at 50 × 1,000 in float64, ms", "jaxwls", "statsmodels")
    with warnings.catch_warnings(action="ignore"):  # statsmodels warns of the rank in each call
        row(milliseconds(jaxwls.fit, X, y), milliseconds(lambda: sm.OLS(y, X).fit().params))
