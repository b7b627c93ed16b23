"""Statistics against statsmodels, mpmath, refitting and simulation."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import statsmodels.api as sm
from truth import assert_near, in_float64, rational, rational_coef, sample, single

import jaxwls
from jaxwls._statistics import student

X, y, w = sample(0, 30, 3)
IDS = np.arange(30) % 7
PADDED = [
    np.concatenate([a, np.full((2, *a.shape[1:]), pad)])
    for a, pad in ((X, np.nan), (y, np.inf), (w, 0))
]
MODEL = sm.WLS(y, sm.add_constant(X), w)


@pytest.mark.quick
def test_classical_statistics():
    got, want = jaxwls.fit(*PADDED, intercept=True), MODEL.fit()
    names = {
        "coef": "params",
        "stderr": "bse",
        "tvalues": "tvalues",
        "pvalues": "pvalues",
        "rss": "ssr",
    }
    names |= {"dispersion": "scale", "r_squared": "rsquared", "adj_r_squared": "rsquared_adj"}
    names |= {
        "f_statistic": "fvalue",
        "log_likelihood": "llf",
        "nobs": "nobs",
        "df_resid": "df_resid",
    }
    for ours, theirs in names.items():
        np.testing.assert_allclose(
            getattr(got, ours), getattr(want, theirs), rtol=1e-11, err_msg=ours
        )
    # statsmodels does not count the dispersion as a parameter.
    assert_near((got.aic, got.bic), (want.aic + 2, want.bic + np.log(30)), 1e-13)
    assert_near((got.cov, got.conf_int(0.9)), (want.cov_params(), want.conf_int(0.1)), 1e-12)
    new = want.get_prediction(MODEL.exog, weights=w)
    assert_near(got.predict_interval(X, w), new.conf_int(obs=True), 1e-12)
    assert_near(got.predict_interval(X, kind="mean"), new.conf_int(), 1e-12)
    gram = MODEL.wexog.T @ MODEL.wexog
    reml = np.log(w).sum() - 26 * (np.log(2 * np.pi * want.scale) + 1) - np.linalg.slogdet(gram)[1]
    assert_near(got.reml_log_likelihood, reml / 2, 1e-13)


def test_a_constant_column_centres_r_squared():
    designs = np.stack([np.column_stack([first, X]) for first in (np.full(30, 3.0), np.arange(30))])
    want = [sm.WLS(y, design, w).fit().rsquared for design in designs]
    assert_near(jaxwls.fit(designs, y, w).r_squared, want, 1e-13)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        *((name, name, None) for name in ("HC0", "HC1", "HC2", "HC3")),
        (jaxwls.Cluster([f"site {i}" for i in (*IDS, 8, 9)]), "cluster", {"groups": IDS}),
        (jaxwls.NeweyWest(3), "HAC", {"maxlags": 3}),
    ],
)
@pytest.mark.quick
def test_robust_covariance(ours, theirs, options):
    want = sm.OLS(MODEL.wendog, MODEL.wexog).fit(cov_type=theirs, cov_kwds=options, use_t=True)
    got = jaxwls.fit(*PADDED, intercept=True, cov=ours)
    assert_near((got.cov, got.conf_int()), (want.cov_params(), want.conf_int()), 1e-11)
    np.testing.assert_allclose(got.pvalues, want.pvalues, rtol=1e-9)
    assert_near(got.f_statistic, want.f_test(np.eye(4)[1:]).fvalue, 1e-10)


def test_two_way_clusters():
    years = np.arange(30) // 6
    options = {"cov_type": "cluster", "cov_kwds": {"groups": np.c_[IDS, years]}, "use_t": True}
    want = sm.OLS(MODEL.wendog, MODEL.wexog).fit(**options)
    got = jaxwls.fit(X, y, w, intercept=True, cov=jaxwls.Cluster(IDS, years))
    assert_near(got.cov, want.cov_params(), 1e-11)
    with np.errstate(invalid="ignore"):  # a variance may be negative
        errors = np.sqrt(np.diag(want.cov_params()))
    np.testing.assert_allclose(got.pvalues, 2 * scipy.stats.t.sf(abs(want.params / errors), 4))
    assert "on 4 degrees of freedom" in got.summary()


def test_the_robust_f_of_awkward_designs():
    def f(design, cov="HC1"):
        return jaxwls.fit(design, y, w, cov=cov).f_statistic

    ones, want = np.full((30, 1), 3.0), MODEL.fit(cov_type="HC1").fvalue
    assert_near(f(np.c_[X[:, :1] + 1e6, ones, X[:, 1:], X[:, 2]]), want, 1e-7)
    uncentred = sm.WLS(y, X, w).fit(cov_type="HC1").fvalue
    assert_near(f(X), uncentred, 1e-10)
    assert "uncentred" in jaxwls.fit(X, y, w).summary()
    # Three slopes need four clusters.
    few = f(np.c_[ones, X], jaxwls.Cluster(np.arange(30) % np.array([[3], [4]])))
    assert np.isnan(few).tolist() == [True, False]


@pytest.mark.quick
@pytest.mark.parametrize("ridge", [[0.01, 0.01, 0.01], [100, 1, 0]])
def test_reml_under_a_ridge_is_the_marginal_likelihood(ridge):
    """Integrate the penalised slopes out, and take the likelihood of the contrasts of the rest."""
    is_free = np.equal(ridge, 0)
    free, random = np.c_[np.ones(30), X[:, is_free]], X[:, ~is_free]
    covariance = np.diag(1 / w) + random / np.compress(~is_free, ridge) @ random.T
    contrasts = scipy.linalg.null_space(free.T)
    z, K = contrasts.T @ y, contrasts.T @ covariance @ contrasts
    density = scipy.stats.multivariate_normal(cov=z @ np.linalg.solve(K, z) / len(z) * K)
    want = density.logpdf(z) - np.linalg.slogdet(free.T @ free)[1] / 2
    assert_near(jaxwls.fit(*PADDED, ridge=ridge, intercept=True).reml_log_likelihood, want, 1e-11)


def test_diagnostics():
    got, want = (
        jaxwls.diagnostics(*PADDED, intercept=True),
        sm.OLS(MODEL.wendog, MODEL.wexog).fit().get_influence(),
    )
    assert_near(got.leverage[:30], want.hat_matrix_diag, 1e-13)
    assert_near(got.studentized[:30], want.resid_studentized_external, 1e-13)
    assert_near(got.cooks_distance[:30], want.cooks_distance[0], 1e-13)
    assert not np.any([a[30:] for a in got[2:]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_gross_outlier_is_right_or_infinite(dtype):
    sentinels = np.array([1e2, -1e3, 1e4, 1e5, 1e6, -1e8, 1e20])
    designs = np.stack([X, X + np.array([2000, 0, 0])]).astype(dtype)[:, None]
    targets, weights = (
        np.where(np.arange(30) == 0, sentinels[:, None], y).astype(dtype),
        w.astype(dtype),
    )
    found = jaxwls.diagnostics(designs, targets, weights, intercept=True).studentized[..., 0]
    for design, got in zip(designs[:, 0].astype(float), found, strict=True):
        design = sm.add_constant(design - design.mean(0))
        rest = sm.WLS(targets[0, 1:].astype(float), design[1:], weights[1:].astype(float)).fit()
        new = rest.get_prediction(design[:1], weights=weights[:1].astype(float))
        want = (sentinels - new.predicted_mean) / new.se_obs
        assert np.isfinite(got[0])
        np.testing.assert_allclose(got, np.where(np.isinf(got), np.inf * want, want), rtol=1e-4)


def test_an_exact_fit_has_no_outliers():
    for dtype in (np.float32, np.float64):
        targets = np.stack([X @ [1, 2, 3], np.full(30, 3.3)]).astype(dtype)
        found = jaxwls.diagnostics(X.astype(dtype), targets, intercept=True)
        assert np.isnan([found.studentized, found.cooks_distance]).all()


@pytest.mark.parametrize("p", [3, 70])
def test_leave_one_out_equals_refitting_in_value_and_gradient(p):
    args = single(*sample(1, 8, p), 0.7)

    def shortcut(X, y, w, ridge):
        return (jaxwls.diagnostics(X, y, w, ridge=ridge).loo_residuals ** 2).sum()

    def refitted(X, y, w, ridge):
        weights = w * (1 - jnp.eye(8))
        grams = jnp.einsum("ni,bn,nj->bij", X, weights, X) + ridge * jnp.eye(p)
        coefs = jnp.linalg.solve(grams, (weights * y @ X)[..., None])[..., 0]
        return ((y - (X * coefs).sum(1)) ** 2).sum()

    got = jax.jit(jax.value_and_grad(shortcut, (0, 1, 2, 3)))(*args)
    want = in_float64(jax.value_and_grad(refitted, (0, 1, 2, 3)), *args)
    assert_near(tuple(jax.tree.leaves(got)), jax.tree.leaves(want), 1e-5)


def test_gradients_of_every_statistic_match_differences():
    names = [
        "cov",
        "stderr",
        "pvalues",
        "adj_r_squared",
        "f_statistic",
        "reml_log_likelihood",
        "bic",
    ]
    direction = sample(2, 30, 3)

    def statistics(t):
        moved = (a + t * d for a, d in zip((X, y, w), direction, strict=True))
        fit = jaxwls.fit(*moved, ridge=2 + t, intercept=True, cov="HC3")
        values = [*(getattr(fit, name) for name in names), fit.predict_interval(X[:2])]
        return jnp.concatenate([value.ravel() for value in values])

    def both(t):
        low, high = jax.vmap(statistics)(t + jnp.array([-1e-5, 1e-5]))
        return jax.jacrev(statistics)(t), (high - low) / 2e-5

    np.testing.assert_allclose(*in_float64(both, 0.0), rtol=1e-5, atol=1e-12)


def test_what_is_undefined_is_nan_and_spoils_no_gradient():
    designs, targets, weights = sample(3, 4, 6, 3)
    designs[1, :, 2], weights[2, 3:], weights[3] = designs[1, :, 1], 0, 0

    def loss(*args):
        fit = jaxwls.fit(*args)
        values = [fit.stderr, fit.pvalues, fit.conf_int(), fit.f_statistic, fit.aic]
        return sum(jnp.where(jnp.isfinite(a), a, 0).sum() for a in values), fit

    gradients, fit = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(
        *single(designs, targets, weights)
    )
    assert np.isnan(fit.stderr).tolist() == [
        [False] * 3,
        [False, True, True],
        [True] * 3,
        [True] * 3,
    ]
    assert all(np.isfinite(g).all() for g in gradients)
    intervals = fit[1].predict_interval(np.array([[1, 2, 2], [1, 2, 3]]))
    assert np.isnan(intervals).any(1).tolist() == [False, True]


def test_rounded_dependence_and_a_constant_target():
    design = np.column_stack([X, X @ [0.3, 0.7, 0.1]]).astype(np.float32)
    fit = jaxwls.fit(design, np.stack([y, 0 * y + 3.3]), w, intercept=True)
    assert np.isfinite(fit.predict_interval(design)).all()
    assert np.isnan([fit.r_squared, fit.f_statistic]).tolist() == [[False, True]] * 2


UNEVEN = np.stack(
    [w, 0.5 ** np.arange(30.0), np.where(IDS == 3, 0, w), w * 1e30 ** (np.arange(30) == 4)]
)


def every_way(X, y, w):
    """The same fits by each function that makes a `Fit`."""
    stream = jaxwls.Stream.empty(X.shape[-1], intercept=True)
    for part in (slice(0, 13), slice(13, None)):
        stream = stream.update(X[..., part, :], y[..., part], w[..., part])
    yield stream.fit()
    yield jaxwls.fit(X, y, w, intercept=True)
    yield jaxwls.fit(X, y, w, intercept=True, cov="HC1")
    yield jaxwls.grouped(X, y, w, groups=0 * IDS, intercept=True)[..., 0]
    longer = [np.concatenate([a, a], axis) for a, axis in ((X, -2), (y, -1), (w, -1))]
    yield jaxwls.rolling(*longer, window=30, intercept=True)[..., -1]


@pytest.mark.parametrize(("dtype", "backend"), [(np.float32, "portable"), (np.float64, "auto")])
def test_rounding_noise_is_not_a_finding(dtype, backend):
    design = X.astype(dtype)
    levels = np.linspace(1, 100, 20, dtype=dtype)[:, None]
    flat = levels + 0 * design[:, 0]
    flat[0, ::2] = np.nextafter(flat[0, ::2], dtype(2))
    targets = np.stack([flat, levels + 2 * design[:, 0], levels + y.astype(dtype) / 100])
    with jaxwls.backend(backend):
        fits = list(every_way(design, targets[:, None], UNEVEN.astype(dtype)[:, None]))
    for fit in fits:
        (flat, line, noisy), r_squared = fit.pvalues, fit.r_squared
        assert np.isnan([r_squared[0], fit.f_statistic[0]]).all()
        assert np.isnan(flat[..., 1:]).all()
        assert (line[..., :2] < 1e-30).all()
        assert np.isnan(line[[0, 2], :, 2:]).all()
        np.testing.assert_allclose(r_squared[1], 1, 1e-6)
        assert np.isfinite(noisy).all()
        np.testing.assert_allclose(r_squared[2], r_squared[2, :, :1] * np.ones(20), 2e-3)


def test_student_far_into_the_tail():
    mpmath.mp.dps = 40
    t, df = (
        a.ravel() for a in np.meshgrid([1e-9, 0.5, 2, 9, 30], [0.7, 1, 5, 900, 9999, 1e4, 1e6])
    )
    want = [
        float(mpmath.betainc(n / 2, 0.5, 0, n / (n + mpmath.mpf(x) ** 2), True))
        for x, n in zip(t, df, strict=True)
    ]
    np.testing.assert_allclose(in_float64(student.two_sided, t, df), want, rtol=1e-9)
    np.testing.assert_allclose(
        in_float64(student.critical_value, want, df)[t > 0.1], t[t > 0.1], rtol=1e-9
    )


def test_student_changes_with_its_degrees_of_freedom():
    def tails(t, df):
        return mpmath.betainc(df / 2, 0.5, 0, df / (df + t**2), True)

    t, df = (a.ravel() for a in np.meshgrid([0.5, 2, 9], [0.7, 5, 900]))
    want = [float(mpmath.diff(lambda n, x=x: tails(x, n), n)) for x, n in zip(t, df, strict=True)]
    got = in_float64(jax.grad(lambda df, t: student.two_sided(t, df).sum()), df, t)
    np.testing.assert_allclose(got, want, rtol=1e-7)


def test_95_percent_intervals_cover_95_percent():
    rng = np.random.default_rng(4)
    X, _, w = sample(4, 9, 2)
    y = 1 + X @ [2, 3] + rng.normal(size=(20_000, 9)) * np.sqrt(5 / w)
    fit = jaxwls.fit(*single(X[:8], y[:, :8], w[:8]), intercept=True)
    for bounds, truth in (
        (fit.conf_int(), [1, 2, 3]),
        (fit.predict_interval(X[8:], w[8:]), y[:, 8:]),
    ):
        lower, upper = np.moveaxis(np.asarray(bounds), -1, 0)
        np.testing.assert_allclose(((lower < truth) & (truth < upper)).mean(0), 0.95, atol=0.005)


def test_predictions_on_float32_timestamps():
    times = (1.7e9 + 128 * np.arange(28))[:, None]
    X, y = single(times, np.arange(28) + np.random.default_rng(5).normal(0, 0.1, 28))
    fit, coef = jaxwls.fit(X, y, intercept=True), rational_coef(X, y, intercept=True)
    want = (coef[0] + rational(times[:, 0]) * coef[1]).astype(float)
    assert abs(np.asarray(X[:, 0] * fit.coef[1] + fit.coef[0]) - want).max() > 0.01
    assert_near(fit.predict(X), want, 2e-7)
    centred = jaxwls.fit(times - 1.7e9, np.array(y, float), intercept=True)
    assert_near(fit.predict_interval(X), centred.predict_interval(times - 1.7e9), 1e-6)
    gradient = jax.grad(lambda y: jaxwls.fit(X, y, intercept=True).predict(X).sum() / 7)(y)
    assert_near(gradient, np.full(28, 1 / 7), 1e-5)


def test_statistics_survive_sums_of_squares_beyond_float32():
    scales = np.array([[1e-30], [1], [1e30]])
    fit = jaxwls.fit(*single(X, scales * y, w))
    assert_near(np.asarray(fit.stderr) / scales, [fit.stderr[1]] * 3, 1e-6)


def test_summary_indexing_and_repr():
    fit = jaxwls.fit(X, y, np.stack([w, 0 * w]), intercept=True)
    assert "1 OK, 1 RANK_DEFICIENT" in fit.summary()
    row = next(line for line in fit[0].summary().splitlines() if line.startswith("x1"))
    want = MODEL.fit()
    numbers = [want.params[2], want.bse[2], want.tvalues[2], want.pvalues[2], *want.conf_int()[2]]
    np.testing.assert_allclose([float(cell) for cell in row.split()[1:]], numbers, rtol=1e-5)
    assert repr(fit[-1]) == "Fit(coef=[0., 0., 0., 0.], nobs=0, status=RANK_DEFICIENT)"
    assert len(list(fit)) == 2
    with pytest.raises(IndexError):
        fit[0, 0]


def test_a_noisy_group_leaves_the_robust_errors_of_the_others():
    group, noise = np.arange(120) % 4, sample(3, 120, 1)[0][:, 0]
    dummies = np.eye(4, dtype=np.float32)[group][:, 1:]
    ys = (group + noise * np.where(group == 3, [[1e5], [1e9]], 1)).astype(np.float32)
    fit = jaxwls.fit(dummies, ys, intercept=True, cov="HC3")
    want = sm.OLS(ys[0].astype(float), sm.add_constant(dummies.astype(float))).fit(cov_type="HC3")
    np.testing.assert_allclose(fit.stderr[0], want.bse, 1e-4)
    assert fit.f_statistic[0] == pytest.approx(want.fvalue, 1e-3)
    quiet = fit.stderr[1, :3]  # these may drown in the rounding of the noisy one
    assert (np.isnan(quiet) | np.isclose(quiet, want.bse[:3], 1e-3)).all()


def test_a_stale_price_never_has_a_negative_r_squared():
    x, noise, _ = sample(4, 1000, 2)
    prices = np.where(np.arange(1000) < 50, 100 + noise, 101.37)
    assert not (jaxwls.rolling(x, prices, decay=0.94, intercept=True).r_squared < 0).any()
