import jax
import numpy as np
import optax
import pytest
from scipy import optimize
from truth import assert_near, sample, single

import jaxwls

rng = np.random.default_rng(0)
X, Z = sample(0, 3, 60, 2)[0], rng.normal(size=(3, 60, 2))
y = X.sum(-1) + rng.normal(size=(3, 60)) * np.exp(-Z @ [0.5, -0.25])


def by_scipy(X, y, Z, method):
    def loss(gamma):
        w = np.exp(Z @ gamma)
        A, n = (X.T * w) @ X, len(y) - (method == "reml") * X.shape[1]
        rss = w @ (y - X @ np.linalg.solve(A, X.T @ (w * y))) ** 2
        penalty = (method == "reml") * np.linalg.slogdet(A)[1]
        return (n * (np.log(2 * np.pi * rss / n) + 1) + penalty - np.log(w).sum()) / 2

    return optimize.minimize(
        loss, [0, 0], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-14}
    )


def test_batch_with_padding_offsets_and_a_failure():
    w, rows, covariates = np.ones((3, 60)), X.copy(), Z * [1, 1e3] + [0, 1e6]
    w[1, 50:], rows[1, 50:], covariates[1, 50:], covariates[2, 7] = 0, np.nan, np.nan, np.nan
    found = jaxwls.fit_variance(rows, y, covariates, w=w, check=False)
    assert found.converged.tolist() == [True, True, False]
    for b, n in ((0, 60), (1, 50)):
        want = by_scipy(X[b, :n], y[b, :n], Z[b, :n], "reml")
        assert_near((found.gamma[b] * [1, 1e3], found.log_likelihood[b]), (want.x, -want.fun), 1e-6)
    assert np.isnan(found.gamma[2]).all()
    assert np.isfinite(found.fit.stderr[:2]).all()
    with pytest.raises(ValueError, match=r"Z is not finite.*problem 2, row 7"):
        jaxwls.fit_variance(rows, y, covariates, w=w)


def test_gradient_at_the_optimum_with_the_users_optimiser():
    def first(y):
        found = jaxwls.fit_variance(
            *single(X[0]), y, *single(Z[0]), method="ml", optimizer=optax.adam(0.05)
        )
        return found.gamma[0], found.converged

    gradient, converged = jax.jit(jax.grad(first, has_aux=True))(*single(y[0]))
    low, high = (by_scipy(X[0], y[0] + t * y[1], Z[0], "ml").x[0] for t in (-1e-3, 1e-3))
    assert converged
    assert_near(np.asarray(gradient) @ y[1], (high - low) / 2e-3, 1e-3)
