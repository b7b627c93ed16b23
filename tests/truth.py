"""Answers in exact rational arithmetic, and the problems that the tests share."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

STEP = Fraction(1, 10**30)


def rational(values):
    values = np.asarray(values)
    if values.dtype == object:
        return values
    return np.vectorize(Fraction, otypes=[object])(values.astype(float))


def solve_exactly(A, b):
    """One solution of the consistent system Ax = b, and a basis of A's null space."""
    M, size, pivots = np.column_stack([A, b]), len(A), []
    for j in range(size):
        if M[j, j]:  # A is positive semidefinite, so a zero pivot means a zero row
            M[j] = M[j] / M[j, j]
            others = np.arange(size) != j
            M[others] -= np.outer(M[others, j], M[j])
            pivots.append(j)
    free = [j for j in range(size) if j not in pivots]
    return M[:, -1], (np.eye(size, dtype=int) - M[:, :-1])[:, free]


def rational_coef(X, y, w=None, ridge=0, intercept=False):
    w = np.ones(len(y)) if w is None else np.asarray(w)
    X, y, w = (rational(np.asarray(a)[w != 0]) for a in (X, y, w))
    ridge = np.broadcast_to(rational(np.atleast_1d(ridge)), X.shape[1])
    if intercept:
        X, ridge = np.insert(X, 0, Fraction(1), 1), np.insert(ridge, 0, Fraction(0))
    coef, null = solve_exactly((X.T * w) @ X + np.diag(ridge), X.T @ (w * y))
    if null.size:
        normed = null[intercept:]
        coef = coef - null @ solve_exactly(normed.T @ normed, normed.T @ coef[intercept:])[0]
    return coef


def exact_coef(*args, **options):
    """The minimum-norm solution for the inputs exactly as they are."""
    return rational_coef(*args, **options).astype(float)


def exact_slope(path, **options):
    """The derivative at t = 0+ of the solution of the problem `path(t)`."""
    start, end = (rational_coef(*path(t), **options) for t in (Fraction(0), STEP))
    return ((end - start) / STEP).astype(float)


def along(args, direction):
    return lambda t: [rational(a) + t * rational(d) for a, d in zip(args, direction, strict=True)]


def textbook(X, y, w, ridge=0.0):
    """The normal equations. In float64 they are a fine reference for tame problems."""
    A = jnp.einsum("ni,n,nj->ij", X, w, X) + jnp.diag(ridge * jnp.ones(X.shape[1], X.dtype))
    return jnp.linalg.solve(A, X.T @ (w * y))


def in_float64(fun, *args):
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        wide = (jnp.asarray(np.array(a, float)) for a in args)
        return jax.tree.map(np.asarray, jax.jit(fun)(*wide))


def relative_error(got, want):
    got, want = np.asarray(got, float), np.asarray(want, float)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / (np.linalg.norm(want) or 1)


def assert_near(got, want, tolerance):
    """Arrays, or tuples of them, agree in norm."""
    pairs = zip(got, want, strict=True) if isinstance(got, tuple) else [(got, want)]
    errors = [relative_error(a, b) for a, b in pairs]
    assert all(error <= tolerance for error in errors), errors


STATISTICS = ["coef", "rank", "nobs", "rss", "df_resid", "stderr", "r_squared", "log_likelihood"]


def assert_same_statistics(got, want, tolerance):
    np.testing.assert_array_equal(got.status, want.status)
    for name in STATISTICS:
        a, b = (np.asarray(getattr(fit, name), float) for fit in (got, want))
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, tolerance, tolerance * max(scale, 1e-3), err_msg=name)


def sample(seed, *shape):
    """Tame X of `shape`, y and w, in float64."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape)
    return X, X.sum(-1) + rng.normal(size=shape[:-1]), rng.uniform(0.25, 4, shape[:-1])


def with_condition(seed, n, p, kappa, noise):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(rows, p)))[0] for rows in (n, p))
    w = rng.uniform(0.25, 4, n)
    X = left @ np.diag(np.geomspace(kappa, 1, p)) @ right / np.sqrt(w)[:, None] / kappa
    return X, X @ rng.normal(size=p) + noise * rng.normal(size=n), w


def single(*arrays):
    return tuple(jnp.asarray(np.asarray(a, np.float32)) for a in arrays)


def stacked(problems):
    return tuple(map(np.stack, zip(*problems, strict=True)))
