"""Student's t distribution: accurate far into the tail, and differentiable in both arguments."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

NEARLY_NORMAL = 1e4  # degrees of freedom from which the incomplete beta function loses digits


def _log_density(t: Array, df: Array) -> Array:
    return -special.betaln(df / 2, 0.5) - (jnp.log(df) + (df + 1) * jnp.log1p(t * t / df)) / 2


def _by_beta(t: Array, df: Array) -> Array:
    # Near t = 0 the complement keeps the digits that df / (df + t²) would round away.
    near, share = t < 1, 1 / (1 + df / (t * t))
    a, b = jnp.where(near, 0.5, df / 2), jnp.where(near, df / 2, 0.5)
    value = special.betainc(a, b, jnp.where(near, share, 1 / (1 + t * t / df)))
    return jnp.where(near, 1 - value, value)


def _by_normal(t: Array, df: Array) -> Array:
    """Hill's (1970) normalising transformation."""
    a = df - 0.5
    b, s = 48 * a * a, jnp.minimum(a * jnp.log1p(t * t / df), 1600)
    second = (((4 * s + 33) * s + 240) * s + 855) / (10 * (b + 0.8 * s * s + 100))
    return special.erfc(jnp.sqrt(s / 2) * (1 + (s + 3 - second) / b))


def _tail(t: Array, df: Array, large: Array) -> Array:
    return jnp.where(large, _by_normal(t, df), _by_beta(t, jnp.where(large, 1, df)))


@jax.custom_jvp
def two_sided(t: Array, df: Array) -> Array:
    """P(|T| > t) for t ≥ 0 and df > 0."""
    return _tail(t, df, df >= NEARLY_NORMAL)


@two_sided.defjvp
def _two_sided_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (t, df), (dt, ddf) = primals, tangents
    # The slope in df, which a ridge moves, has no closed form. This is good to about 1e-6.
    h = 1e-3 / jnp.sqrt(1 + lax.stop_gradient(jnp.minimum(t * t, df)))
    near, far = (two_sided(t, df * (1 + s)) - two_sided(t, df * (1 - s)) for s in (h, 2 * h))
    slope = (8 * near - far) / (12 * h * df)
    return two_sided(t, df), -2 * jnp.exp(_log_density(t, df)) * dt + slope * ddf


@jax.custom_jvp
def critical_value(alpha: Array, df: Array) -> Array:
    """The t for which `two_sided(t, df)` is alpha."""

    def step(state: tuple) -> tuple:
        # Newton on log P against log t. That curve is concave, so after one step the iterates fall.
        t, _, turns = state
        tail = jnp.maximum(two_sided(t, df), 1e-300)
        change = jnp.log(tail / alpha) * tail / (2 * t * jnp.exp(_log_density(t, df)))
        new = jnp.minimum(t * jnp.exp(change), 1e150)
        return new, abs(new / t - 1) > 1e-9, turns + 1

    start = -special.ndtri(alpha / 2) * jnp.ones_like(df)
    state = start, jnp.ones_like(start, bool), 0
    t = lax.while_loop(lambda s: s[1].any() & (s[2] < 50), step, state)[0]
    return jnp.where(t < 1e150, t, jnp.inf)


@critical_value.defjvp
def _critical_value_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (alpha, df), (dalpha, ddf) = primals, tangents
    t = critical_value(alpha, df)
    at = jnp.where(jnp.isfinite(t), t, 1)
    moved = jax.jvp(lambda df: two_sided(at, df), (df,), (ddf,))[1]
    return t, (moved - dalpha) / (2 * jnp.exp(_log_density(at, df)))
