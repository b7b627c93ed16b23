"""The public functions on the Triton kernels, in Triton's interpreter.

`test_cuda_kernels.py` runs this file in a process of its own, as the interpreter is a global mode.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton_on_cpu
from test_accuracy import hard_problems
from truth import assert_near, exact_coef, sample, single, stacked, with_condition

import jaxwls
from jaxwls import _backend
from jaxwls._kernels import cuda, normal, portable
from jaxwls._kernels.cuda.launch import Launch
from jaxwls._kernels.cuda.protocol import Sharing
from jaxwls._problem import Problem


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    jax.config.update("jax_enable_x64", True)
    triton_on_cpu.launched.clear()
    monkeypatch.setattr(_backend, "for_platform", lambda platform: "cuda")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize(
    ("n", "p", "k", "intercept", "dtype"),
    [
        (1, 1, 1, False, "float32"),
        (13, 3, 2, True, "float16"),
        (17, 8, 1, True, "float64"),
        (37, 11, 1, False, "float32"),
        (67, 17, 3, True, "float16"),
        (131, 64, 1, True, "float32"),
        (521, 2, 1, True, "float32"),
        (521, 19, 2, True, "float64"),
        (59, 41, 16, True, "float32"),
        (41, 4, 9, False, "float64"),
    ],
)
def test_first_pass_equals_the_portable_one(n, p, k, intercept, dtype):
    X, _, w = sample(n, 7, n, p)
    y, ridge = sample(p, 7, n, k)[0], np.zeros((7, 1))
    X[0, -1], w[0, -1], X[1, :, 0], w[2], ridge[3] = np.nan, 0, 0, 0, 2
    w[4, 0], y[5, 0], ridge[6] = -1, np.inf, -1
    data = (a.astype(dtype) for a in (X, y, w))
    problem = Problem(*data, ridge, intercept=intercept, ones=intercept, single=dtype != "float64")

    @jax.jit
    def both(problem):
        want = normal.first_pass(problem, portable.moments(problem, None, None), True)
        return cuda.first_pass(problem, True, True), want

    got, want = both(problem)
    np.testing.assert_array_equal(got.status, want.status)
    np.testing.assert_array_equal(got.kept[:4], want.kept[:4])
    for name in ("coef", "basis", "rss", "nobs"):
        np.testing.assert_allclose(getattr(got, name), getattr(want, name), 1e-9, 1e-10)


def test_hard_problems():
    args = single(*stacked(hard_problems()))
    for coef, *problem in zip(*map(np.array, (jaxwls.solve(*args), *args)), strict=True):
        assert_near(coef, exact_coef(*problem), 2e-7)


def test_hard_problems_in_two_blocks_with_shared_weights():
    X, y, w = stacked(
        with_condition(s, 48, 40, k, 1e-3) for s, k in enumerate([3e2, 1e3, 9e4, 1e12])
    )
    X[0, :, 1] = X[0, :, 0] + 1e-3 * X[0, :, 1]
    X[3, :, 39] = X[3, :, 0]
    args = single(X.reshape(2, 2, 48, 40), y.reshape(2, 2, 48), w[:2])
    got = jaxwls.solve(*args, return_status=True)
    with jaxwls.backend("portable"):
        want = jaxwls.solve(*args, return_status=True)
    np.testing.assert_array_equal(got[1], want[1])
    assert_near(tuple(got[0].reshape(4, 40)), want[0].reshape(4, 40), 2e-7)


@pytest.mark.parametrize("p", [2, 11])
def test_weights_whose_sum_overflows(p):
    X, y, w = sample(0, 40, p)
    coef, status = jaxwls.solve(X, y, 1e307 * w, intercept=True, return_status=True)
    assert status == jaxwls.Status.OK
    assert_near(coef, exact_coef(X, y, w, intercept=True), 1e-13)


@pytest.mark.parametrize(
    ("n", "p", "k", "intercept"), [(7, 3, 1, False), (21, 4, 2, True), (33, 19, 1, True)]
)
def test_gradients_equal_the_portable_ones(n, p, k, intercept):
    X, _, w = sample(n, 5, n, p)
    y = sample(p, 5, n, k)[0]
    X[0, -1], w[0, -1], X[1, :, 0], w[2, :2], w[3, 0] = np.nan, 0, X[1, :, 1], 0, -1

    def loss(X, y, w):
        coef = jaxwls.solve(X, y, w, intercept=intercept, multi_target=True, check=False)
        return (jnp.nan_to_num(coef) ** 2).sum()

    got = jax.grad(loss, (0, 1, 2))(X, y, w)
    assert triton_on_cpu.launched == ["first_pass", "backward"]
    with jaxwls.backend("portable"):
        assert_near(got, jax.grad(loss, (0, 1, 2))(X, y, w), 1e-11)


def test_a_jacobian_in_the_weights_of_a_shared_design():
    X, y, w = sample(0, 3, 9, 2)

    def jacobian():
        return jax.jacrev(lambda w: jaxwls.solve(X[0], y, w))(w)

    got = jacobian()
    assert "backward" in triton_on_cpu.launched
    with jaxwls.backend("portable"):
        assert_near(got, jacobian(), 1e-12)


@pytest.mark.parametrize("p", [4, 16])
def test_offsets_beyond_32_bits(p, monkeypatch):
    """Point a small launch at the last problem of a huge X, whose other pages are never touched."""
    count, (X, y, _) = 2**31 // (32 * p) + 2, sample(0, 32, p)
    huge = np.zeros((count, 32, p), np.float16)
    huge[-1] = X

    def run(launch, _, y, w, ridge, table, *numbers):
        constants = dict(launch.constants)
        constants["SHARING"] = (int(Sharing.INDEXED), *constants["SHARING"][1:])
        launch = dataclasses.replace(launch, constants=constants)
        table = np.array([count - 1], np.int32)
        return triton_on_cpu.on_host(launch, huge, y, w, ridge, table, *numbers)

    monkeypatch.setattr(Launch, "__call__", run)
    coef = cuda.first_pass(Problem(jnp.asarray(huge[-1]), y[:, None]), False, False).coef
    assert_near(coef[:, 0], np.linalg.lstsq(huge[-1].astype(float), y)[0], 1e-12)
