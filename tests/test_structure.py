"""Shared, wide, grouped, rolling and streamed problems each equal `fit` on the same rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import (
    assert_near,
    assert_same_statistics,
    exact_coef,
    in_float64,
    sample,
    single,
    textbook,
)

import jaxwls

OPTIONS = {"ridge": 0.25, "intercept": True, "multi_target": True}


def two_targets(y):
    return np.stack([y, np.cos(y)], -1)


@pytest.mark.parametrize("shared", ["X", "Xw", "Xy", "yw"])
def test_shared_arguments(shared):
    full = dict(zip("Xyw", sample(0, 2, 11, 13, 3), strict=True))
    args = single(*(a[:, :1] if name in shared else a for name, a in full.items()))

    def spelt_out(*args):
        return jax.vmap(jax.vmap(textbook))(*(a.repeat(11 // a.shape[1], 1) for a in args))

    def both(f):
        return lambda *a: (f(*a), *jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1, 2))(*a))

    assert_near(jax.jit(both(jaxwls.solve))(*args), in_float64(both(spelt_out), *args), 1e-6)


def test_the_gradient_along_a_path_of_ridges():
    ridges = np.geomspace(0.01, 100, 5)[:, None, None]

    def by_hand(X, y, w):
        X, y, weighted = X[None], y[None], (X.mT * w[..., None, :])[None]
        gram = weighted @ X + ridges[..., None] * np.eye(3)
        return (jnp.linalg.inv(gram) @ weighted @ y[..., None])[..., 0]

    def gradient(f):
        return in_float64(
            jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1, 2)), *sample(0, 2, 13, 3)
        )

    assert_near(gradient(functools.partial(jaxwls.solve, ridge=ridges)), gradient(by_hand), 1e-11)


@pytest.mark.parametrize(
    ("X", "y", "w", "limit"),
    [
        ((512, 32), (4000, 512), (4000, 512), 0.65),
        ((4000, 256, 8), (4000, 256), (4000, 256), 0.3),
        ((4, 20_000), (4,), (4,), 30),
    ],
    ids=["shared", "stacked", "wide"],
)
def test_working_memory(X, y, w, limit, each_backend):
    """In units of a float32 X for every problem. One p × p matrix of the wide one is 10,000."""
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (X, y, w)]
    step = jax.jit(jax.grad(lambda *a: jaxwls.solve(*a).sum(), (0, 1, 2))).lower(*shapes).compile()
    limit *= 1 if jaxwls.backend_name() == "cpu" else 4  # elsewhere, tiles of some MB dominate
    assert step.memory_analysis().temp_size_in_bytes < limit * 4 * np.prod(y) * X[-1]


@pytest.mark.parametrize("ridge", ["none", "scalar", "per column"])
def test_wide_equals_the_primal(ridge):
    X, y, w = sample(1, 3, 9, 80)
    X[0, 3], X[1, 2], X[2, :, 5] = X[0, 4], np.nan, 1e9 * X[2, :, 5]
    w[1, 1:3] = 0
    ridges = {
        "none": 0.0,
        "scalar": np.array([[0.5], [2], [0]]),
        "per column": np.arange(80.0) % 20,
    }
    options = OPTIONS | {"ridge": ridges[ridge]}

    def run(cov, X, y, w):
        fit = jaxwls.fit(X, y, w, cov=cov, **options)
        return jnp.sin(fit.coef).sum(), (fit.coef, fit.df_resid + 1, fit.rank, fit.status)

    dual, primal = (
        in_float64(
            jax.grad(functools.partial(run, cov), (1, 2), has_aux=True), X, two_targets(y), w
        )
        for cov in (None, "classical")
    )
    assert_near(dual[1], primal[1], 1e-8)
    assert_near(dual[0][0], primal[0][0], 1e-8)
    assert_near(dual[0][1] * w + 1, primal[0][1] * w + 1, 1e-8)


def series(seed, n):
    """Rows with padding, a stretch where two columns agree, and a very heavy one."""
    X, y, w = sample(seed, n, 3)
    X[n // 2 :, 2], X[5], w[[5, 11]], w[n // 4] = X[n // 2 :, 1], np.nan, 0, 1e9
    return X, y, w


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("intercept", [False, True])
def test_a_ridge_head_with_padding_and_a_light_row(intercept):
    (X, _, w), y = sample(0, 3, 9, 50), sample(1, 3, 9, 2)[0]
    w[0, :2], w[1, 0], direction = 0, 1e-20, np.linspace(-1, 1, 50 + intercept)
    design, ridge = np.insert(X, 0, 1, -1) if intercept else X, np.full(50 + intercept, 2.0)
    ridge[: int(intercept)] = 0
    inverse = np.linalg.inv(design.mT * w[:, None] @ design + np.diag(ridge))
    coef, Xu = inverse @ design.mT @ (w[..., None] * y), design @ inverse @ direction
    options = {"ridge": 2.0, "intercept": intercept, "multi_target": True}

    rows = jaxwls.diagnostics(X, y, w, **options)
    np.testing.assert_allclose(rows.leverage, w * (design @ inverse * design).sum(-1), 1e-10)
    padded = np.where(w[..., None] > 0, X, np.nan)
    found = jaxwls.fit(padded, y, w, cov=None, **options)
    assert_near(found.coef, coef, 1e-11)
    assert_near(found.rss, (w[..., None] * (y - design @ coef) ** 2).sum(-2), 1e-10)
    with jax.enable_x64(True):
        dw = jax.grad(lambda w: (jaxwls.solve(X, y, w, **options).sum(-1) @ direction).sum())(w)
    assert_near(dw, (y - design @ coef).sum(-1) * Xu, 1e-10)


def test_groups():
    X, y, w = series(2, 400)
    groups = np.random.default_rng(2).choice(6, 400, p=[0.8, 0.1, 0, 0.09, 0.005, 0.005])
    groups[300:] = 6
    masks = groups == np.arange(8)[:, None]
    groups[5] = -1  # on padding, so not an error
    got = jaxwls.grouped(X, y, w, groups=groups, num_groups=8)
    assert_same_statistics(got, jaxwls.fit(X, y, w * masks), 1e-9)


@pytest.mark.parametrize("cov", ["HC3", jaxwls.Cluster(np.arange(60) % 7), jaxwls.NeweyWest(2)])
def test_groups_with_batches_options_and_robust_errors(cov):
    X, y, w = sample(3, 2, 60, 2)
    groups = np.arange(60) % 3
    got = jaxwls.grouped(X, two_targets(y), w, groups=groups, cov=cov, **OPTIONS)
    own = jaxwls.Cluster(cov.ids[1::3]) if isinstance(cov, jaxwls.Cluster) else cov
    want = jaxwls.fit(X[:, 1::3], two_targets(y)[:, 1::3], w[:, 1::3], cov=own, **OPTIONS)
    assert_near((got.coef[:, 1], got.stderr[:, 1]), (want.coef, want.stderr), 1e-12)


def test_a_stray_id_spoils_every_group():
    fit = jaxwls.grouped(*sample(4, 6, 2)[:2], groups=[0, 0, 0, 1, 1, 2], num_groups=2, check=False)
    assert (fit.status == jaxwls.Status.INVALID_INPUT).all()


def window_weights(w, window, decay):
    age = np.subtract.outer(np.arange(len(w)), np.arange(len(w)))
    return w * decay ** abs(age) * (age >= 0) * (age < (window or len(w)))


@pytest.mark.parametrize(
    ("n", "window", "decay"),
    [(60, 7, 1.0), (300, 75, 0.97), (1200, None, 0.999), (1100, 1000, 1.0)],
)
def test_rolling(n, window, decay):
    X, y, w = series(5, n)
    got, want = (
        jaxwls.rolling(X, y, w, window=window, decay=decay),
        jaxwls.fit(X, y, window_weights(w, window, decay)),
    )
    assert_same_statistics(got[3:], want[3:], 1e-8)
    np.testing.assert_array_equal(got.status, want.status)


@pytest.mark.parametrize(
    ("window", "decay", "options"), [(9, 0.9, {}), (300, 0.99, OPTIONS), (None, 1.0, {})]
)
def test_rolling_by_the_cpu_kernel(window, decay, options):
    X, y, w = sample(11, 2, 701, 3)
    X[0, :, 0], X[1, :400, 1], X[:, 50], w[:, 50] = 2, 0, np.nan, 0
    y = two_targets(y) if options else y
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        lowered = jax.jit(lambda *a: jaxwls.rolling(*a, window=window, decay=decay, **options))
        lowered = lowered.lower(X, y, w)
        got = jax.tree.map(np.asarray, lowered.compile()(X, y, w))
    assert "@jaxwls_solve_stretches" in lowered.as_text()
    weights = np.stack([window_weights(row, window, decay) for row in w])
    assert_same_statistics(
        got[:, 5:], jaxwls.fit(X[:, None], y[:, None], weights, **options)[:, 5:], 1e-10
    )


def test_rolling_forgets_bad_rows_and_keeps_float32_years():
    rng = np.random.default_rng(6)
    X, y = single(2000 + np.arange(300)[:, None] / 52, rng.normal(size=300))
    fit = jaxwls.rolling(
        X, y.at[20].set(1e30).at[100].set(np.nan), window=40, intercept=True, check=False
    )
    assert np.flatnonzero(np.isnan(fit.coef[:, 0])).tolist() == list(range(100, 140))
    for t in (60, 99, 140, 299):
        assert_near(
            fit.coef[t], exact_coef(X[t - 39 : t + 1], y[t - 39 : t + 1], intercept=True), 2e-7
        )


def gradient_of(fit_of):
    def loss(*args):
        fit = fit_of(*args)
        return jnp.sin(fit.coef).sum() + fit.stderr.sum() + fit.r_squared.sum()

    return jax.jit(jax.grad(loss, (0, 1, 2, 3)))


def test_expanding_windows_under_a_ridge_have_right_derivatives():
    X, y, w = sample(3, 5, 12, 2)
    w[0, 4], ages = 0, np.arange(12.0)[None, :, None] - np.arange(12)

    def loss(fit):
        return sum(jnp.sin(a[:, 3:]).sum() for a in (fit.coef, fit.stderr, fit.r_squared, fit.aic))

    def ours(X, y, w, decay, ridge):
        return loss(jaxwls.rolling(X, y, w, decay=decay, ridge=ridge, intercept=True))

    def one_by_one(X, y, w, decay, ridge):
        weights = jnp.where(ages >= 0, w[:, None] * decay ** abs(ages), 0)
        return loss(jaxwls.fit(X[:, None], y[:, None], weights, ridge=ridge, intercept=True))

    both = [jax.jit(jax.value_and_grad(f, range(5))) for f in (ours, one_by_one)]
    for decay, ridge in [(1.0, 0.5), (0.9, 2.0), (0.9, 1e-9)]:  # the last is too small for a scan
        with jax.enable_x64(True):
            found = (tuple(jax.tree.leaves(step(X, y, w, decay, ridge))) for step in both)
            assert_near(*found, 1e-9)


def test_rolling_gradient_with_options():
    X, y, w = sample(7, 2, 70, 2)
    w[0, 25:58] = 0  # whole blocks without weight still have one-sided slopes
    args, age = single(X, two_targets(y), w, 0.95), 66 - np.arange(70)

    def plain(X, y, w, decay):
        return jaxwls.fit(
            X,
            y,
            w * jnp.where((age >= 0) & (age < 45), decay ** np.float32(age), 0)[None],
            **OPTIONS,
        )

    got = gradient_of(
        lambda X, y, w, d: jaxwls.rolling(X, y, w, window=45, decay=d, **OPTIONS)[:, 66]
    )
    assert_near(got(*args), gradient_of(plain)(*args), 1e-5)


@pytest.mark.quick
def test_stream_in_any_order_and_any_chunks():
    X, y, w = series(8, 48)
    empty = jaxwls.Stream.empty(3, intercept=True)
    parts = [empty.update(X[i : i + 2], y[i : i + 2], w[i : i + 2]) for i in range(0, 48, 2)]
    for rows in (slice(None), slice(12, None)):  # the later half alone is rank-deficient
        merged = functools.reduce(jaxwls.Stream.merge, parts[rows][::-1])
        mask = np.isin(np.arange(48) // 2, np.arange(24)[rows])
        assert_same_statistics(merged.fit(), jaxwls.fit(X, y, w * mask, intercept=True), 1e-9)
    assert merged.fit().status == jaxwls.Status.RANK_DEFICIENT
    assert merged.fit().coef.dtype == np.float64


def test_stream_as_a_carry_has_accurate_gradients_with_x64_off():
    X, y, w = sample(9, 5, 2, 8, 2)
    X[..., 0] += 2000
    args = single(X, two_targets(y), w, 0.5)

    def streamed(X, y, w, ridge):
        empty = jaxwls.Stream.empty(2, intercept=True, num_targets=2, batch_shape=(2,))
        return jax.lax.scan(lambda s, chunk: (s.update(*chunk), None), empty, (X, y, w))[0].fit(
            ridge=ridge
        )

    def plain(*args):
        rows = (a.swapaxes(0, 1).reshape(2, 40, *a.shape[3:]) for a in args[:3])
        return jaxwls.fit(*rows, **OPTIONS | {"ridge": args[3]})

    assert_near(gradient_of(streamed)(*args), gradient_of(plain)(*args), 1e-5)


def test_stream_remembers_a_bad_chunk():
    X, y, w = sample(10, 2, 3)
    empty = jaxwls.Stream.empty(3, intercept=True)
    with pytest.raises(ValueError, match="w is negative in row 0"):
        empty.update(X, y, -w)
    spoiled = empty.update(X, y, -w, check=False).update(X, y, w)
    assert spoiled.fit(check=False).status == jaxwls.Status.INVALID_INPUT
    with pytest.raises(ValueError, match="unchecked update"):
        spoiled.fit()
