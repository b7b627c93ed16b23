"""Each statistic of a fit, by R's conventions. `docs/statistics.md` gives the definitions.

Results have the targets on their last axis. What is undefined becomes NaN as the last step.
"""

import jax.numpy as jnp
from jax import Array

from .._core.linalg import matmul, short_sum
from .._core.masking import divide, finite, masked, root
from .._core.problem import rank_tolerance
from .._jax.float64 import to_float64
from .._solver.square import log_determinant
from . import student, wald
from .estimates import WorkingEstimates

# The meat has 48 bits or more, so below this share of its terms a variance has under three digits.
LEAST_VARIANCE_SHARE = 1e3 * 2.0**-48


def _defined(mask: Array, values: Array) -> Array:
    return jnp.where(mask, values, jnp.nan)


def _has_covariance(fit: WorkingEstimates) -> Array:
    """(..., 1, k)"""
    if fit.stored.robust is None:
        return (fit.df_resid > 0)[..., None, :]
    return jnp.isfinite(fit.stored.robust.meat.high).all((-2, -1))[..., None, :]


def _variance(fit: WorkingEstimates, Z: Array) -> Array:
    """The variance of x'β̂ for each row x'F of Z. It is negative where it is not known."""
    meat = fit.meat
    if meat is None:
        return short_sum(Z**2)[..., None] * fit.dispersion[..., None, :]
    Z = Z[..., None, :, :]
    variance, terms = (short_sum(matmul(a, b) * a).mT for a, b in ((Z, meat), (abs(Z), abs(meat))))
    return jnp.where(variance < LEAST_VARIANCE_SHARE * terms, -1, variance)


def _identified(fit: WorkingEstimates) -> Array:
    return (short_sum(abs(fit.null_basis)) == 0)[..., None] & _has_covariance(fit)


def _stderr(fit: WorkingEstimates) -> tuple[Array, Array]:
    """And where it is defined. Two-way clusters can give a negative variance."""
    variance = _variance(fit, fit.range_factor)
    return root(variance), _identified(fit) & (variance >= 0)


def _positive(df: Array) -> Array:
    return jnp.where(df > 0, df, 1)


def cov(fit: WorkingEstimates) -> Array:
    F, meat = fit.range_factor, fit.meat
    if meat is None:
        values = matmul(F, F.mT)[..., None] * fit.dispersion[..., None, None, :]
    else:
        F = F[..., None, :, :]
        values = jnp.moveaxis(matmul(matmul(F, meat), F.mT), -3, -1)
    known = _identified(fit)
    return _defined(known[..., None, :] & known[..., None, :, :], values)


def stderr(fit: WorkingEstimates) -> Array:
    values, is_defined = _stderr(fit)
    return _defined(is_defined, values)


def _is_rounding(fit: WorkingEstimates) -> Array:
    """Whether a coefficient of an exact fit is zero up to rounding. It then tests nothing."""
    reach = root(short_sum(fit.range_factor**2))[..., None] * fit.root_rounding[..., None, :]
    is_flat = ~fit.stored.varies & (fit.centred > 0)
    return (abs(fit.coef) < reach) | (is_flat[..., None, :] & ~fit.stored.constant[..., None])


def tvalues(fit: WorkingEstimates) -> Array:
    exact = jnp.where(fit.coef == 0, jnp.nan, jnp.where(fit.coef > 0, jnp.inf, -jnp.inf))
    errors, is_defined = _stderr(fit)
    return _defined(is_defined & ~_is_rounding(fit), divide(fit.coef, errors, exact))


def pvalues(fit: WorkingEstimates) -> Array:
    t = abs(tvalues(fit))
    tail = student.two_sided(finite(t), _positive(fit.df_test)[..., None, :])
    return _defined(~jnp.isnan(t), jnp.where(jnp.isinf(t), 0, tail))


def _interval(
    fit: WorkingEstimates, centre: Array, error: Array, defined: Array, level: Array
) -> Array:
    """Lower and upper bounds on a new first axis. A bad level makes them NaN."""
    level = to_float64(level)
    possible = (level > 0) & (level < 1)
    alpha = 1 - jnp.where(possible, level, 0.5)
    t = student.critical_value(alpha, _positive(fit.df_test))[..., None, :]
    half = jnp.where(jnp.isfinite(t) & jnp.isfinite(error), finite(t) * finite(error), jnp.inf)
    return _defined(defined & possible, jnp.stack([centre - half, centre + half]))


def conf_int(fit: WorkingEstimates, level: Array) -> Array:
    return _interval(fit, fit.coef, *_stderr(fit), level)


def _new_rows(fit: WorkingEstimates, X: Array) -> tuple[Array, Array]:
    X = to_float64(X)
    if fit.intercept:
        X = jnp.concatenate([jnp.ones((*X.shape[:-1], 1)), X], -1)
    good = jnp.isfinite(X).all(-1)
    return masked(good, X), good[..., None]


def predict(fit: WorkingEstimates, X: Array) -> Array:
    X, good = _new_rows(fit, X)
    return _defined(good, matmul(X, fit.coef))


def mean_interval(fit: WorkingEstimates, level: Array, X: Array) -> Array:
    return _prediction_interval(fit, X, jnp.zeros(()), jnp.array(True), level)


def observation_interval(
    fit: WorkingEstimates, level: Array, X: Array, w: Array | None = None
) -> Array:
    w = jnp.ones(1) if w is None else to_float64(w)[..., None]
    noise = divide(fit.dispersion[..., None, :], finite(w), jnp.inf)
    return _prediction_interval(fit, X, noise, (w >= 0) & jnp.isfinite(w), level)


def _prediction_interval(
    fit: WorkingEstimates, X: Array, noise: Array, valid: Array, level: Array
) -> Array:
    # Halfway, in digits, between the rounding of the null basis and a row that is truly outside.
    rounding = jnp.maximum(fit.stored.rank_tolerance, rank_tolerance(X.dtype))
    tolerance = jnp.sqrt(rounding)[..., None, None]
    X, good = _new_rows(fit, X)
    # A row is estimable if it is orthogonal to the null space, up to the rounding of its terms.
    null = fit.null_basis
    outside, terms = (abs(a).sum(-1, keepdims=True) for a in (X @ null, abs(X) @ abs(null)))
    variance = _variance(fit, matmul(X, fit.range_factor))
    error = jnp.where(jnp.isinf(noise), jnp.inf, root(variance + finite(noise)))
    defined = good & valid & (outside <= tolerance * terms) & (variance >= 0) & _has_covariance(fit)
    return _interval(fit, matmul(X, fit.coef), error, defined, level)


def r_squared(fit: WorkingEstimates) -> Array:
    return _defined(fit.stored.varies, divide(fit.explained, fit.explained + fit.rss, jnp.nan))


def adj_r_squared(fit: WorkingEstimates) -> Array:
    baseline = fit.explained + fit.rss
    excess = fit.explained - (fit.parameters - fit.centred) * fit.dispersion
    return _defined(fit.stored.varies & (fit.df_resid > 0), divide(excess, baseline, jnp.nan))


def f_statistic(fit: WorkingEstimates) -> Array:
    if fit.stored.robust is not None:
        return _defined(fit.stored.varies & _has_covariance(fit)[..., 0, :], wald.f_statistic(fit))
    terms = fit.parameters - fit.centred
    exact = jnp.where(fit.explained > 0, jnp.inf, jnp.nan)
    value = divide(divide(fit.explained, terms), fit.dispersion, exact)
    return _defined((terms > 0) & (fit.df_resid > 0) & fit.stored.varies, value)


def _profiled(fit: WorkingEstimates, squares: Array, count: Array) -> Array:
    """The log-likelihood at dispersion = squares / count. An exact fit makes it infinite."""
    exact = (squares == 0) | (fit.df_resid <= 0)
    variance = jnp.where(exact, 1, divide(squares, count, 1))
    value = (fit.log_weight - count * (jnp.log(2 * jnp.pi * variance) + 1)) / 2
    return _defined(count > 0, jnp.where(exact, jnp.inf, value))


def log_likelihood(fit: WorkingEstimates) -> Array:
    return _profiled(fit, fit.rss, fit.nobs)


def reml_log_likelihood(fit: WorkingEstimates) -> Array:
    # The null basis is orthonormal, so det([F N])² is the inverse of the pseudo-determinant.
    factor = masked(fit.output.valid, fit.inverse_factor, jnp.eye(fit.coef.shape[-2]))
    volumes = log_determinant(factor)[..., None] + fit.log_determinant_of_ridge / 2
    return _profiled(fit, fit.penalised_rss, fit.marginal_count) + volumes


def aic(fit: WorkingEstimates) -> Array:
    return 2 * (fit.parameters + 1) - 2 * log_likelihood(fit)


def bic(fit: WorkingEstimates) -> Array:
    return jnp.log(_positive(fit.nobs)) * (fit.parameters + 1) - 2 * log_likelihood(fit)
