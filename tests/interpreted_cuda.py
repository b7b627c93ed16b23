"""The public functions on the Triton kernels, in Triton's interpreter.

`test_cuda_kernels.py` runs this file in a process of its own, as the interpreter is a global mode.
"""

import dataclasses

import conformance
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton_on_cpu
from test_accuracy import hard_problems
from truth import assert_near, exact_coef, sample, single, stacked, with_condition

import jaxwls
from jaxwls._core.rows import Rows
from jaxwls._jax import backends
from jaxwls._kernels.cuda.first_pass import cholesky_solve
from jaxwls._kernels.cuda.launch import Launch
from jaxwls._kernels.cuda.protocol import Sharing
from jaxwls._kernels.tolerances import tolerances


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    jax.config.update("jax_enable_x64", True)
    triton_on_cpu.launched.clear()
    monkeypatch.setattr(backends, "for_platform", lambda platform: "cuda")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("case", conformance.CASES, ids=str)
def test_kernels_equal_their_references(case):
    conformance.check("cuda", case)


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


def test_the_hessian_of_a_scalar():
    X, y, w = sample(0, 9, 2)

    def hessian():
        return jax.hessian(lambda w: (jaxwls.solve(X, y, w) ** 2).sum())(w)

    got = hessian()
    with jaxwls.backend("portable"):
        assert_near(got, hessian(), 1e-12)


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
    rows = Rows(jnp.asarray(huge[-1]), jnp.asarray(y[:, None]))
    limits = tolerances(rows, is_single=True, complete=False)
    coef = cholesky_solve(rows, None, tolerances=limits, complete=False).coef
    assert_near(coef[:, 0], np.linalg.lstsq(huge[-1].astype(float), y)[0], 1e-12)
