import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import assert_near, sample, single

import jaxwls

X, y, w = sample(0, 6, 2)
GROUPS = np.arange(6) % 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxwls.solve(X[:, 0], y), r"X\[:, None\]"),
        (lambda: jaxwls.solve(X, y[:, None]), "multi_target=True"),
        (lambda: jaxwls.solve(X, y, multi_target=True), r"\(\.\.\., 6, k\)"),
        (lambda: jaxwls.solve(X, y, 2.0), r"w must have shape \(\.\.\., 6\)"),
        (lambda: jaxwls.solve([X] * 2, [y] * 3), r"X \(2,\), y \(3,\)"),
        (lambda: jaxwls.solve(X, y, ridge=[0, 1, 1], intercept=True), "intercept has no entry"),
        (lambda: jaxwls.solve(X, y + 1j), "y is complex"),
        (lambda: jaxwls.solve(X, ["a"] * 6), "y must be a dense array of numbers"),
        (lambda: jaxwls.solve([[1, 2], [3]], y), "X is not rectangular"),
        (lambda: jaxwls.solve(X, y, intercept="yes"), "intercept must be True or False"),
        (lambda: jaxwls.solve(X, y, ridge=-1), "ridge is negative"),
        (lambda: jaxwls.solve(X, np.ma.masked_array(y, GROUPS)), "y is not finite.*row 1"),
        (lambda: jaxwls.fit(X, y, cov="HC4"), "cov must be"),
        (lambda: jaxwls.fit(X, y, cov=jaxwls.NeweyWest(-1)), "lags must be"),
        (lambda: jaxwls.fit(X, y, cov=jaxwls.Cluster([1, 2])), "cluster ids must have shape"),
        (lambda: jaxwls.fit(X, y, cov=None).stderr, "cov=None"),
        (lambda: jaxwls.fit(X, y).conf_int(95), "level must be between 0 and 1"),
        (lambda: jaxwls.fit(X, y).predict(X[:, :1]), "must have 2 columns"),
        (lambda: jaxwls.fit(X, y).predict_interval(X, -w), r"w\[0\] is -"),
        (lambda: jaxwls.grouped(X, y, groups=w), "groups must be integers"),
        (lambda: jaxwls.grouped(X, y, groups=GROUPS - 1, num_groups=2), r"outside 0\.\.1 in row 0"),
        (lambda: jaxwls.grouped(X, y, groups=GROUPS << 32, num_groups=2), "outside.*row 1"),
        (lambda: jax.jit(lambda g: jaxwls.grouped(X, y, groups=g))(GROUPS), "pass num_groups"),
        (lambda: jaxwls.rolling(X, y, window=0), "window must be"),
        (lambda: jaxwls.rolling(X, y, decay=1.5), "decay must be"),
        (lambda: jaxwls.rolling(X, y, cov="HC0"), "keeps no residuals"),
        (lambda: jaxwls.Stream.empty(3).update(X, y), "stream is for 3 columns"),
        (lambda: jaxwls.Stream.empty(3).merge(jaxwls.Stream.empty(2)), "cannot merge"),
        (lambda: jaxwls.fit_variance(X, y, w), r"Z\[:, None\]"),
        (lambda: jaxwls.backend("tpu"), "backend must be"),
    ],
)
@pytest.mark.quick
def test_error_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_error_names_the_problem_and_the_row_even_under_grad():
    X, y, w = sample(1, 2, 3, 6, 2)
    w[1, 2, 4] = -1
    with pytest.raises(ValueError, match=r"w is negative in problem \(1, 2\), row 4"):
        jax.grad(lambda *a: jaxwls.solve(*a).sum())(*single(X, y, w))


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize(("p", "shared"), [(2, ""), (2, "X"), (2, "Xw"), (70, "")])
def test_failed_problems_touch_no_other(p, shared):
    clean = dict(zip("Xyw", sample(2, 5, 6, p), strict=True))
    dirty = {name: a.copy() for name, a in clean.items()}
    dirty["X"][1, 2, 0], dirty["y"][2, 3], dirty["w"][3, 1] = np.nan, -np.inf, -1
    failing = [b for b, name in enumerate("Xyw", 1) if name not in shared]

    @jax.jit
    def run(*args):
        def loss(shifts):
            moved = (
                a + s.reshape(a.shape[a.ndim - s.ndim :]) for a, s in zip(args, shifts, strict=True)
            )
            fit = jaxwls.fit(*moved, ridge=0.5, cov=None)
            return jnp.sum(fit.coef[::4]) + jnp.sum(fit.log_likelihood[::4]), fit

        with jax.numpy_rank_promotion("allow"):
            return jax.grad(loss, has_aux=True)((jnp.zeros((6, p)), jnp.zeros(6), jnp.zeros(6)))

    (want, healthy), (got, fit) = (
        run(*single(*(a[0] if name in shared else a for name, a in data.items())))
        for data in (clean, dirty)
    )
    assert np.flatnonzero(np.asarray(fit.status) == jaxwls.Status.INVALID_INPUT).tolist() == failing
    assert np.isnan(np.asarray(fit.coef)[failing]).all()
    assert_near((*got, fit.coef[::4]), (*want, healthy.coef[::4]), 1e-6)


def test_ids_far_beyond_the_rows_are_refused():
    X, y, days = np.ones((4, 1)), np.arange(4.0), 20240101 + np.arange(4) // 2
    with pytest.raises(ValueError, match=r"20,240,102 but has 4 rows.*numpy\.unique"):
        jaxwls.grouped(X, y, groups=days)
    numbered = np.unique(days, return_inverse=True)[1]
    np.testing.assert_allclose(jaxwls.grouped(X, y, groups=numbered).coef, [[0.5], [2.5]])
