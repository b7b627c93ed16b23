"""Short and singular problems: exact results, and from the rung that is meant to give them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import along, assert_near, exact_coef, exact_slope, rational, sample, solve_exactly

import jaxwls
from jaxwls._solver import rank_revealing_qr

N, P = 24, 6
TOLERANCE = {np.float32: 3e-7, np.float64: 1e-12}


def on_a_grid(seed):
    """So that sums of columns are exact."""
    X, y, w = sample(seed, N, P)
    return np.round(X * 256) / 256, y, w


def routine_problems():
    for live in range(P + 3):
        X, y, w = on_a_grid(live)
        X[live:], w[live:] = np.nan, 0
        yield X, y, w
    for seed in range(8):
        X, y, w = on_a_grid(seed)
        X[:, :3], X[:, 5] = np.eye(3)[np.arange(N) % 3], 1e4 * X[:, 5]
        if seed & 1:
            X[:, 3] = 1
        if seed & 2:
            X[:, 4] = X[:, 0] - X[:, 1] / 2
        if seed & 4:
            X[:, 5], y = 0, X[:, 0] + X[:, 4]
        yield X, y, w


def doubtful_problems():
    """Their moments look like those of a singular problem, or hide its least norm."""
    X, y, w = on_a_grid(0)
    X[:, 1] = X[:, 0]
    near, seen_by_one_row, uneven = X.copy(), X.copy(), X.copy()
    near[:, 1] += 2.0**-18 * on_a_grid(1)[0][:, 0]
    yield near, y, w
    seen_by_one_row[0, 1] += 1
    yield seen_by_one_row, y, np.where(np.arange(N) == 0, 1e-13, w)
    yield on_a_grid(2)[0], y, np.where(np.arange(N) < 2, 1e20, w)
    uneven[:, 0] = np.round(X[:, 0]) * 2**14
    uneven[:, 1] = uneven[:, 0] + X[:, 2]
    yield uneven, y, w


def batch(problems, dtype):
    return tuple(np.stack(arrays).astype(dtype) for arrays in zip(*problems, strict=True))


def exact_rank(X, w, intercept):
    X = rational(np.insert(X, 0, 1, 1)[w > 0, 1 - intercept :])
    return X.shape[1] - solve_exactly(X.T @ X, X.sum(0))[1].shape[1]


@pytest.fixture
def without_qr(monkeypatch):
    """A problem that reaches the last rung gets NaN."""

    def spoilt(*args):
        solution, is_rough = solve(*args)
        return solution._replace(coef=solution.coef * jnp.nan), is_rough

    solve = rank_revealing_qr.solve
    monkeypatch.setattr(rank_revealing_qr, "solve", spoilt)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(("dtype", "intercept"), [(np.float32, True), (np.float64, False)])
def test_routine_problems_need_no_qr(dtype, intercept, each_backend, without_qr):
    X, y, w = batch(routine_problems(), dtype)
    fit = jaxwls.fit(X, y, w, intercept=intercept)
    for i, problem in enumerate(zip(X, y, w, strict=True)):
        if w[i].any():
            coef = exact_coef(*problem, intercept=intercept)
            assert_near(fit.coef[i], coef, TOLERANCE[dtype])
            residuals = y[i] - X[i] @ coef[intercept:] - intercept * coef[0]
            assert fit.rss[i] == pytest.approx(np.nansum(w[i] * residuals**2), 1e-6, 1e-20)
            assert fit.rank[i] == exact_rank(X[i], w[i], intercept)
    # The dummies and the constant are not identified, but the column beside them is.
    assert np.isnan(fit.stderr[P + 4, intercept:]).tolist() == [True] * 4 + [False] * 2


def test_gradients_need_no_qr(each_backend, without_qr):
    X, y, w = batch(routine_problems(), np.float32)
    X, (dX, dy, dw) = np.nan_to_num(X), sample(1, *X.shape)
    dX[P:], dw = 0, dw * w  # these keep the rank
    step = jax.jit(jax.grad(lambda data: jaxwls.solve(*data, intercept=True).sum()))
    gradients, direction = step((X, y, w)), (dX, dy, dw)
    for i in range(1, len(X)):
        own = [[np.asarray(a[i]) for a in each] for each in ((X, y, w), direction, gradients)]
        want = exact_slope(along(*own[:2]), intercept=True).sum()
        terms = np.concatenate([(g * d).ravel() for d, g in zip(*own[1:], strict=True)])
        assert abs(terms.sum() - want) < 1e-6 * abs(terms).sum()


def test_a_dependence_up_to_rounding_needs_no_qr(each_backend, without_qr):
    X, y, w = sample(0, 17, N, P)
    X[..., 2] = X[..., 0] + X[..., 1] / 3
    fit = jaxwls.fit(*(a.astype(np.float32) for a in (X, y, w)), intercept=True)
    assert (fit.rank == P).all()
    assert (np.isnan(fit.stderr) == [0, 1, 1, 1, 0, 0, 0]).all()
    for i, root in enumerate(np.sqrt(w)):
        centred = X[i] - np.average(X[i], 0, w[i])
        assert_near(
            fit.coef[i, 1:], np.linalg.pinv(root[:, None] * centred, 1e-9) @ (root * y[i]), 1e-6
        )


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_doubtful_problems_are_not_taken_for_routine(dtype, each_backend):
    X, y, w = batch(doubtful_problems(), dtype)
    coef, status = jaxwls.solve(X, y, w, return_status=True)
    assert status.tolist() == [0, 0, 0, 1]
    for i, problem in enumerate(zip(X, y, w, strict=True)):
        assert_near(coef[i], exact_coef(*problem), 1e-6)
