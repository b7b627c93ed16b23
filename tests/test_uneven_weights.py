"""Values and derivatives under weights that span up to 60 orders, against exact arithmetic."""

from fractions import Fraction

import hard_problems
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from truth import STEP, along, assert_near, exact_slope, rational, sample, solve_exactly

import jaxwls

N, P = 12, 3
CLUSTERS = np.arange(N) % 4


@pytest.mark.parametrize(
    ("name", "dtype", "backend"),
    [
        ("fit", np.float32, "auto"),
        ("grouped", np.float64, "portable"),
        ("stream", np.float32, "auto"),
        ("rolling", np.float64, "auto"),
    ],
)
def test_hard_problems(name, dtype, backend):
    with jaxwls.backend(backend):
        assert not list(hard_problems.faults(name, dtype, *hard_problems.batch(26, dtype, 32)))


def with_direction(n, p, heavy):
    X, y, w = sample(0, n, p)
    w[[1, n - 1]] *= heavy
    dX, dy, dw = sample(1, n, p)
    return (X, y, w), (dX, dy, dw * w)


def in_both_modes(fun, args, direction):
    """The value, and the derivative of its sum along the direction, forward and backward."""

    def run(args, direction):
        value, tangent = jax.jvp(fun, args, direction)
        gradients = jax.grad(lambda args: fun(*args).sum())(args)
        return value, tangent, sum(map(jnp.vdot, gradients, direction))

    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(run)(args, direction))


def test_second_derivatives_under_vmap():
    args, direction = with_direction(N, P, [1e30, 1e14])
    path = along(args, direction)

    def coef(t):
        moved = (a + t * d for a, d in zip(args, direction, strict=True))
        return jaxwls.solve(*moved, ridge=0.5)

    with jax.enable_x64(True):
        both = jax.vmap(lambda t: jax.jvp(jax.jacrev(coef), (t,), (1.0,)))
        (first,), (second,) = map(np.asarray, jax.jit(both)(jnp.zeros(1)))
    h = Fraction(1, 10**8)
    low, middle, high = (exact_slope(lambda t, at=at: path(t + at), ridge=0.5) for at in (-h, 0, h))
    assert_near(first, middle, 1e-12)
    assert_near(second, (high - low) / float(2 * h), 1e-6)


def test_the_dual():
    args, direction = with_direction(3, 66, [1e30, 1e14])
    _, tangent, backward = in_both_modes(lambda *a: jaxwls.solve(*a, ridge=0.5), args, direction)

    def exact(X, y, w):
        return X.T @ solve_exactly(X @ X.T + np.diag(Fraction(1, 2) / w), y)[0]

    path = along(args, direction)
    want = ((exact(*path(STEP)) - exact(*path(0))) / STEP).astype(float)
    assert_near((tangent, backward), (want, want.sum()), 1e-10)


def test_a_short_float32_problem_under_a_ridge_that_qr_must_solve():
    X, y, _ = (a.astype(np.float32) for a in sample(0, 5, 12))
    ridge = 2.0**-38
    gradient = jax.grad(lambda y: jaxwls.solve(jnp.asarray(X), y, ridge=ridge).sum())(
        jnp.asarray(y)
    )
    K = rational(X) @ rational(X).T + np.diag([Fraction(ridge)] * 5)
    assert_near(gradient, solve_exactly(K, rational(X).sum(1))[0].astype(float), 1e-6)


def test_sharded_rows():
    args, direction = with_direction(N, P, [1e30, 1e14])
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.enable_x64(True):
        sharded = jax.device_put(args, NamedSharding(mesh, PartitionSpec("rows")))
    _, tangent, backward = in_both_modes(jaxwls.solve, sharded, direction)
    want = exact_slope(along(args, direction))
    assert_near((tangent, backward), (want, want.sum()), 1e-10)


def exact_statistic(name, X, y, w):
    A = (X.T * w) @ X
    G = np.array([solve_exactly(A, unit)[0] for unit in rational(np.eye(P))])
    e, h = y - X @ G @ X.T @ (w * y), w * (X @ G * X).sum(1)
    scores = (w * e)[:, None] * X @ G
    sums = np.array([scores[cluster == CLUSTERS].sum(0) for cluster in range(4)])
    return {
        "leverage": h,
        "loo_residuals": e / (1 - h),
        "classical": G * (w @ e**2) / (N - P),
        "HC3": scores.T / (1 - h) ** 2 @ scores,
        "clustered": sums.T @ sums * Fraction(4 * (N - 1), 3 * (N - P)),
    }[name].ravel()


@pytest.mark.parametrize(
    ("names", "heavy"),
    [
        (("leverage", "classical", "clustered"), [1e40, 1e14]),
        (("loo_residuals", "HC3"), [1e12, 1e7]),
    ],
    ids=["any weights", "those that need 1 - h"],
)
def test_statistics(names, heavy):
    def statistic(name, *data):
        if name in jaxwls.Diagnostics._fields:
            return getattr(jaxwls.diagnostics(*data), name)
        return jaxwls.fit(*data, cov=jaxwls.Cluster(CLUSTERS) if name == "clustered" else name).cov

    args, direction = with_direction(N, P, heavy)
    path, step = along(args, direction), STEP**3
    for name in names:
        with jax.enable_x64(True):
            got = jax.jit(lambda a, d, name=name: jax.jvp(lambda *a: statistic(name, *a), a, d))
            value, tangent = (np.ravel(a) for a in got(args, direction))
        start, end = (exact_statistic(name, *path(t)) for t in (0, step))
        assert_near(
            (value, tangent), (start.astype(float), ((end - start) / step).astype(float)), 1e-9
        )


@pytest.mark.parametrize("way", ["stream", "rolling"])
def test_gradients_in_w_with_timestamps(way):
    _, y, w = sample(0, 60, 1)
    times, w[[0, 7, 31]] = 1.7e9 + np.arange(60.0)[:, None], 0

    def slope(w):
        if way == "rolling":
            return jaxwls.rolling(times, y, w, intercept=True).coef[-1, 1]
        stream = jaxwls.Stream.empty(1, intercept=True).update(times[:2], y[:2], w[:2])
        return stream.update(times[2:], y[2:], w[2:]).fit().coef[1]

    with jax.enable_x64(True):
        got = jax.jit(jax.grad(slope))(w)
    X, y, w = rational(np.column_stack([np.ones(60), times])), rational(y), rational(w)
    coef, u = (solve_exactly((X.T * w) @ X, b)[0] for b in (X.T @ (w * y), rational([0, 1])))
    assert_near(got, ((y - X @ coef) * (X @ u)).astype(float), 1e-6)


def test_all_rows_are_heavy_beside_a_tiny_ridge():
    (X, y, _), (dX, dy, _) = sample(0, 4, 7), sample(1, 4, 7)
    _, tangent, backward = in_both_modes(
        lambda *data: jaxwls.solve(*data, ridge=2.0**-45), (X, y), (dX, dy)
    )
    want = exact_slope(along((X, y), (dX, dy)), ridge=2.0**-45)
    assert_near((tangent, backward), (want, want.sum()), 1e-10)


def test_heavy_rows_of_problems_that_differ_only_in_y():
    (X, y, w), (_, dy, _) = with_direction(N, P, [1e30, 1e14])
    ys = np.stack([y, 2 * y + 1])
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(lambda ys: jaxwls.solve(X, ys, w).sum()))(ys)
    want = exact_slope(along((X, y, w), (0 * X, dy, 0 * w))).sum()
    assert_near(np.asarray(gradient) @ dy, [want, want], 1e-10)
