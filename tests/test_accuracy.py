"""Hard problems against exact arithmetic. Each test is one batch, so it compiles once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import (
    along,
    assert_near,
    exact_coef,
    exact_slope,
    rational,
    relative_error,
    sample,
    single,
    stacked,
    with_condition,
)

import jaxwls

pytestmark = pytest.mark.usefixtures("each_backend")
N, P = 20, 4


def hard_problems():
    for seed, kappa in enumerate([1e1, 1e3, 8e3, 3e4, 9e4]):
        for noise in (0, 1e-4, 1):
            yield with_condition(seed, N, P, kappa, noise)
    X, y, w = sample(0, N, P)
    yield X * [1e-12, 1, 1e4, 1e12], y, w
    yield np.column_stack([np.ones(N), 1.7e9 + 86400 * np.arange(N), X[:, 2:]]), y, w
    yield X, y, np.where(np.arange(N) % 9 == 4, 1e8, w)


def test_float32_values_and_derivatives():
    args = single(*stacked(hard_problems()))
    direction = single(*(a * np.random.default_rng(1).normal(size=a.shape) for a in args))
    coef, slope = jax.jvp(jaxwls.solve, args, direction)
    gradients = jax.vjp(jaxwls.solve, *args)[1](slope)
    args, direction, gradients = jax.tree.map(np.array, (args, direction, gradients))
    for b, light in enumerate(np.array(jaxwls.solve(*single(*args)))):
        problem, step = [a[b] for a in args], [d[b] for d in direction]
        want, want_slope = exact_coef(*problem), exact_slope(along(problem, step))
        assert_near((light, coef[b]), (want, want), 2e-7)
        assert_near(slope[b], want_slope, 1e-6)
        backward = sum(np.sum(g[b].astype(float) * d) for g, d in zip(gradients, step, strict=True))
        assert_near(backward, want_slope @ want_slope, 1e-5)


def test_float64_is_as_good_as_householder():
    kappas = np.repeat([2, 5, 1e2, 1e4, 1e6, 1e9, 1e12], 4)
    problems = [with_condition(seed, N, P, k, 0.1 / k) for seed, k in enumerate(kappas)]
    errors = []
    for coef, (X, y, w) in zip(jaxwls.solve(*stacked(problems)), problems, strict=True):
        Q, R = np.linalg.qr(X * np.sqrt(w)[:, None])
        peer, want = np.linalg.solve(R, Q.T @ (y * np.sqrt(w))), exact_coef(X, y, w)
        errors.append([relative_error(coef, want), relative_error(peer, want)])
    ours, peers = np.reshape(errors, (-1, 4, 2)).max(1).T
    assert (ours < 5 * peers).all()


def test_float64_at_the_edges_of_its_range():
    X, y, w = sample(2, N, P)
    heavy = np.arange(N) % 7 == 3
    problems = [
        (X * [1e-170, 1, 1, 1], y, w),
        (X * [1, 1e170, 1, 1], y, w),
        (X, y * 1e200, w),
        (X, y, w * 1e-300),
        (X, y, np.where(heavy, 1e16, w)),
        (X, y, np.where(heavy, 1e60, w)),
        (X * np.where(heavy, 1e20, 1)[:, None], y, w),
    ]
    coef, status = jaxwls.solve(*stacked(problems), return_status=True)
    assert not status.any()
    np.testing.assert_allclose(coef, [exact_coef(*problem) for problem in problems], rtol=1e-12)


@pytest.mark.quick
def test_heavy_rows_that_repeat_in_x_and_disagree_in_y():
    X, y, w = sample(7, 6, N, P)
    X[:, 3], w[:, [3, 9]] = X[:, 9], w[:, [3, 9]] * 1e16
    for coef, *problem in zip(jaxwls.solve(X, y, w), X, y, w, strict=True):
        assert_near(coef, exact_coef(*problem), 1e-6)


def dependent_problems():
    rng = np.random.default_rng(3)
    _, y, w = sample(3, N, P)
    for rank in (1, 2, 3):
        for units in (1, 2.0 ** np.array([-20, 0, 10, 20])):
            yield rng.integers(-9, 10, (N, rank)) @ rng.integers(-9, 10, (rank, P)) * units, y, w
    a, b = rng.integers(-9, 10, (2, N))
    yield np.column_stack([a, 4096 * a + b, 4097 * a + b, a * b]), y, w
    yield np.column_stack([a, 0 * a, 0 * a + 7, b]), y, w
    yield np.column_stack([a, b, a + b, a * b]), y, np.where(np.arange(N) == 5, 1e12, w)
    for rows in (0, 1, 3):
        yield sample(rows, N, P)[0], y, w * (np.arange(N) < rows)


@pytest.mark.parametrize("intercept", [False, True])
def test_minimum_norm(intercept):
    args = single(*stacked(dependent_problems()))
    coef, status = jaxwls.solve(*args, intercept=intercept, return_status=True)
    assert (np.asarray(status) == jaxwls.Status.RANK_DEFICIENT).all()
    for got, *problem in zip(*map(np.array, (coef, *args)), strict=True):
        assert_near(got, exact_coef(*problem, intercept=intercept), 1e-6)


def test_rank_allows_for_the_rounding_of_float32():
    rng = np.random.default_rng(4)
    ranks = rng.integers(1, 7, 300)
    X = rng.normal(size=(300, 40, 6)) * (np.arange(6) < ranks[:, None, None])
    X = X @ np.linalg.qr(rng.normal(size=(300, 6, 6)))[0] * 10 ** rng.uniform(-6, 6, (300, 1, 6))
    w = 10 ** rng.uniform(-4, 4, (300, 40))
    np.testing.assert_array_equal(jaxwls.fit(*single(X, w, w), cov=None).rank, ranks)


@pytest.mark.parametrize("shape", [(12, 5), (4, 70)], ids=["tall", "wide"])
def test_first_and_second_derivatives_at_constant_rank(shape):
    rng, (n, p) = np.random.default_rng(5), shape
    (A, dA), (B, dB) = rng.integers(-3, 4, (2, n, 2)), rng.integers(-3, 4, (2, 2, p))
    y, w, dy, dw = rng.integers(1, 9, (4, n))

    def path(t):
        return (A + t * dA) @ (B + t * dB), y + t * dy, w + t * dw

    def coef(t):
        # On a GPU, the product in `path` would otherwise round its cotangent to TF32.
        with jax.numpy_dtype_promotion("standard"), jax.default_matmul_precision("highest"):
            return jaxwls.solve(*path(t), intercept=True)

    def exact(start):
        return exact_slope(lambda t: path(t + rational([start])[0]), intercept=True)

    first, second = jax.jit(lambda t: jax.jvp(jax.jacrev(coef), (t,), (1.0,)))(jnp.float32(0))
    if p < 10:  # exact arithmetic would take minutes for the wide one
        want = exact(0), (exact(2.0**-20) - exact(-(2.0**-20))) * 2.0**19
    else:
        low, middle, high = (centred_pinv(*path(t)) for t in (-1e-4, 0, 1e-4))
        want = (high - low) / 2e-4, (high - 2 * middle + low) / 1e-8
    assert_near((first, second), want, 1e-5)


def centred_pinv(X, y, w):
    mean, root = w @ X / w.sum(), np.sqrt(w)
    slopes = np.linalg.pinv((X - mean) * root[:, None], 1e-10) @ (y * root)
    return np.append(w @ y / w.sum() - mean @ slopes, slopes)


def test_many_rows_keep_the_accuracy():
    X, y, w = single(*with_condition(6, 16, 3, 5e4, 1e-3))
    tiled = jnp.tile(X, (20_000, 1)), jnp.tile(y, 20_000), jnp.tile(w, 20_000)
    assert_near(jaxwls.solve(*tiled), exact_coef(X, y, w), 2e-7)
