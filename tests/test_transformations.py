"""`solve` under JAX's transformations. The design has calendar years, so float32 would show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import along, assert_near, exact_slope, in_float64, sample, single, textbook

import jaxwls

X, y, w = sample(0, 15, 3)
X[:, 0], X[:, 1] = 1, np.arange(2005, 2020)
ARGS = single(X, y, w, [0, 1e-3, 0.5])
ALL = (0, 1, 2, 3)


def solve(X, y, w, ridge):
    return jaxwls.solve(X, y, w, ridge=ridge)


def loss(f):
    return lambda *args: jnp.sin(f(*args)[1])


def over_weights(f):
    return lambda X, y, w, r: jax.vmap(f, (None, None, 1, None))(X, y, jnp.stack([w, w**2], 1), r)


def over_targets(f):
    return lambda X, y, w, r: jax.vmap(f, (None, 0, None, None))(X, jnp.stack([y, y**2]), w, r)


def in_scan(f):
    def run(X, y, w, ridge):
        def step(w, _):
            coef = f(X, y, w, ridge)
            return w + coef[2] ** 2, coef[1]

        return jax.lax.scan(jax.checkpoint(step), w, length=3)[1].sum()

    return run


def along_scale(f):
    return lambda X, y, w, r: jax.grad(jax.grad(jax.grad(lambda t: f(X, y, w**t, r)[2])))(w[0])


CASES = {
    "grad": lambda f: jax.grad(loss(f), ALL),
    "nested vmap": lambda f: over_targets(over_weights(jax.jit(f))),
    "vmap of grad": lambda f: over_weights(jax.jit(jax.grad(loss(f), ALL))),
    "grad of vmap": lambda f: jax.grad(
        lambda *a: over_targets(over_weights(f))(*a)[..., 1].sum(), ALL
    ),
    "grad of scan": lambda f: jax.grad(in_scan(f), ALL),
    "hessian": lambda f: jax.jit(jax.hessian(loss(f), (0, 2))),
    "reverse twice": lambda f: jax.jit(jax.jacrev(jax.jacrev(loss(f), 2), 3)),
    "linearize": lambda f: lambda *a: jax.linearize(f, *a)[1](*(x[::-1] for x in a)),
    "third order": lambda f: jax.jit(along_scale(f)),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_float64_normal_equations(name):
    got, want = CASES[name](solve)(*ARGS), in_float64(CASES[name](textbook), *ARGS)
    assert_near(tuple(jax.tree.leaves(got)), jax.tree.leaves(want), 1e-5)


@pytest.mark.quick
def test_x64_on_keeps_each_dtype():
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(loss(solve), ALL))
        assert {g.dtype for g in gradient(*ARGS)} == {np.dtype("float32")}
        args = [jnp.asarray(a) for a in (*sample(1, 15, 3), np.ones(3))]
        assert_near(gradient(*args), in_float64(jax.grad(loss(textbook), ALL), *args), 1e-13)


@pytest.mark.usefixtures("each_backend")
@pytest.mark.quick
def test_slope_at_zero_weight_and_zero_ridge_is_one_sided():
    X, y, w, ridge = (np.array(a) for a in ARGS)
    w[[2, 5]] = 0
    want = exact_slope(along((X, y, w, ridge), (0 * X, 0 * y, np.arange(15) == 2, [1e-6, 0, 0])))
    X[5, 2] = np.nan
    dX, dy, dw, dridge = jax.jit(jax.jacrev(solve, ALL))(*single(X, y, w, ridge))
    assert_near(dw[:, 2] + 1e-6 * dridge[:, 0], want, 1e-6)
    assert not any(np.asarray(g)[:, 5].any() for g in (dX, dy, dw))


def test_a_gradient_step_runs_the_fast_pass_once(monkeypatch):
    from jaxwls._solver import ladder

    runs, original = [], ladder._first_rung

    def counted(problem, request):
        first, refine = original(problem, request)
        jax.debug.callback(lambda _: runs.append(request.complete), first.verdict)
        return first, refine

    monkeypatch.setattr(ladder, "_first_rung", counted)
    jax.block_until_ready(jax.value_and_grad(lambda X: jaxwls.solve(X, X[:, 0]).sum())(ARGS[0][:7]))
    jax.effects_barrier()
    assert runs == [True]


def test_options_that_change_arithmetic_change_nothing():
    want = solve(*ARGS)
    with jax.default_matmul_precision("BF16_BF16_F32"), jaxwls.backend("portable"):
        assert_near(solve(*ARGS), want, 1e-7)
    with jax.disable_jit():
        assert_near(solve(*ARGS), want, 0)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", ["stderr", "HC0", "leverage", "rolling"])
def test_a_gradient_through_a_map_over_y_alone(name, size):
    statistic = {
        "stderr": lambda *data: jaxwls.fit(*data).stderr,
        "HC0": lambda *data: jaxwls.fit(*data, cov="HC0").stderr,
        "leverage": lambda *data: jaxwls.diagnostics(*data).leverage,
        "rolling": lambda *data: jaxwls.rolling(*data, window=5).coef[..., -1, :],
    }[name]
    X, y, w = single(*sample(0, size, 9, 2))

    def gradient(fun):
        return jax.jit(jax.grad(lambda w: (fun(X[0], y, w) ** 2).sum()))(w[0])

    assert_near(gradient(jax.jit(jax.vmap(statistic, (None, 0, None)))), gradient(statistic), 1e-5)


def test_a_statistic_of_fits_that_a_scan_returned():
    """Most of such a fit has no cotangent, which `scan` must learn before it is transposed."""
    X, y, w = sample(0, 3, 9, 2)

    def scanned(w):
        return jax.lax.map(lambda data: jaxwls.fit(*data), (X, y, w)).r_squared.sum()

    def by_hand(w):
        residuals = y - (X @ jax.vmap(textbook)(X, y, w)[..., None])[..., 0]
        return (1 - (w * residuals**2).sum(-1) / (w * y**2).sum(-1)).sum()

    assert_near(*(in_float64(jax.grad(f), w) for f in (scanned, by_hand)), 1e-10)
