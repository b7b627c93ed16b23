import jax
import numpy as np
import pytest
from scipy import stats
from truth import assert_near, in_float64, sample, single

import jaxwls

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("X", "y", "w", "coef", "rss"),
    [
        ([[1], [1], [1]], [2, 4, 10], [1, 2, 1], [5], 36),
        ([[1, 0], [1, 1], [1, 2]], [1, 2, 2], [1, 2, 1], [1.25, 0.5], 0.25),
        ([[1], [2], [3]], [2, 3, 5], [1, 3, 2], [50 / 31], 341 / 961),
    ],
)
def test_worked_examples(X, y, w, coef, rss):
    fit = jaxwls.fit(X, y, w)
    assert_near((fit.coef, fit.rss), (coef, rss), 1e-14)


X, y, w = sample(0, 50, 12, 3)
BEST = np.array(
    [np.linalg.solve((a.T * c) @ a, a.T @ (c * b)) for a, b, c in zip(X, y, w, strict=True)]
)
SHIFT = np.random.default_rng(1).normal(size=BEST.shape)
PHI = np.geomspace(1e-3, 1e3, 50)


def test_log_likelihood_is_that_of_independent_normals():
    density = stats.norm.logpdf(y, np.einsum("bnp,bp->bn", X, SHIFT), np.sqrt(PHI[:, None] / w))
    np.testing.assert_allclose(
        jaxwls.log_likelihood(SHIFT, X, y, w, dispersion=PHI), density.sum(1)
    )


def test_score_vanishes_at_the_solution_for_any_dispersion():
    score = jaxwls.score(jaxwls.solve(X, y, w), X, y, w, dispersion=PHI)
    assert abs(score * PHI[:, None]).max() < 1e-12


def test_moving_from_the_solution_costs_a_quadratic_form():
    coef = jaxwls.solve(X, y, w)
    loss = 2 * (jaxwls.log_likelihood(coef, X, y, w) - jaxwls.log_likelihood(coef + SHIFT, X, y, w))
    assert_near(loss, (w * np.einsum("bnp,bp->bn", X, SHIFT) ** 2).sum(1), 1e-13)


def test_only_relative_weights_matter_and_they_are_precisions():
    assert_near(jaxwls.solve(X, y, w * PHI[:, None]), BEST, 1e-14)
    assert np.linalg.norm(jaxwls.solve(X, y, 1 / w) - BEST, axis=1).min() > 1e-2


def test_autodiff_matches_the_closed_forms():
    args, options = (SHIFT, X, y, w), {"dispersion": PHI}
    assert_near(jaxwls.score(*args, **options), jaxwls.closed_form.score(*args, **options), 1e-14)
    hessian = -np.einsum("bni,bn,bnj,b->bij", X, w, X, 1 / PHI)
    for module in (jaxwls, jaxwls.closed_form):
        assert_near(module.hessian(*args, **options), hessian, 1e-14)
    assert jaxwls.check_derivatives(BEST, X, y, w).ok.all()


def test_padding_has_no_value_and_no_gradient():
    rows, targets, weights = X[0].copy(), y[0].copy(), w[0].copy()
    rows[-1], targets[-2], weights[-2:] = np.nan, np.inf, 0
    both = jax.jit(jax.value_and_grad(jaxwls.log_likelihood, (0, 1, 2, 3)))
    value, gradients = both(*single(SHIFT[0], rows, targets, weights))
    assert_near(value, jaxwls.log_likelihood(SHIFT[0], X[0, :-2], y[0, :-2], w[0, :-2]), 1e-6)
    assert np.isfinite(gradients[0]).all()
    assert not any(np.asarray(g)[-2:].any() for g in gradients[1:])


def test_bad_dispersion_is_named():
    with pytest.raises(ValueError, match=r"dispersion\[0\] is -0.001"):
        jaxwls.log_likelihood(SHIFT, X, y, w, dispersion=-PHI)


@pytest.mark.parametrize("name", ["log_likelihood", "score", "hessian"])
def test_gradients_of_a_batch_in_which_one_problem_failed(name):
    def density(coef, X, y, w, phi):
        return jax.scipy.stats.norm.logpdf(y, X @ coef, (phi / w) ** 0.5).sum()

    def gradients(fun):
        return jax.grad(lambda *args: (fun(*args)[1:] ** 2).sum(), range(5))

    def ours(coef, X, y, w, phi):
        return getattr(jaxwls, name)(coef, X, y, w, dispersion=phi)

    plain = {"score": jax.grad(density), "hessian": jax.hessian(density)}.get(name, density)
    want = in_float64(gradients(jax.vmap(plain, (None, 0, 0, 0, None))), SHIFT[0], X, y, w, 2)
    spoilt = np.where(np.arange(50)[:, None] == 0, np.nan, y)
    assert_near(jax.jit(gradients(ours))(*single(SHIFT[0], X, spoilt, w, 2)), want, 1e-5)


def test_an_overflow_is_not_a_bad_value():
    assert jaxwls.log_likelihood([0.0], [[1.0]], [1e200]) == -np.inf
    assert jaxwls.score([0.0], [[1.0]], [1e200]) == 1e200
