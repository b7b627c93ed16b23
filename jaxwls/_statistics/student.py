"""Student's t distribution: accurate far into the tail, and differentiable in both arguments.

With a = df/2 and x = df/(df + t²), the two tails hold I_x(a, ½), the incomplete beta function.
JAX's `betainc` loops until it converges, which makes a GPU wait for the host on every turn, and
its `gammaln` needs a 64-bit bitcast, which TPUs lack. For b = ½ there is a closed form instead.

Put x = exp(−u) and T = a − ¼. The integral for B(a, ½)·I_x(a, ½) then becomes

    ∫ exp(−T·v) v^(−½) (sinh(v/2) / (v/2))^(−½) dv    from u to ∞,

and each term c_k·v^(2k) of the last factor's series gives c_k·Γ(2k + ½, T·u) / T^(2k + ½). That
converges quickly for large a, so a is first raised by the recurrence

    B(a, ½)·I_x(a, ½) = x^a √(1 − x) / a + (a + ½) / a · B(a + 1, ½)·I_x(a + 1, ½).
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from .._core.masking import root

# With these many steps and terms, the first term left out is below 1e-16 for every a and x.
STEPS = 12
SERIES = (
    1,
    -1 / 48,
    1 / 2560,
    -61 / 7741440,
    1261 / 7431782400,
    -79 / 20761804800,
    66643 / 761775532277760,
)
LARGEST = 1e150  # a t whose square is still finite
NEWTON_STEPS = 7  # enough for 1e-12, from 0.001 to 1e9 degrees of freedom


@jax.custom_jvp
def _gaussian_tail(x: Array) -> Array:
    """Γ(½, x²). It has its own rule, as JAX's for `erfc` needs a 64-bit bitcast."""
    return math.sqrt(math.pi) * special.erfc(x)


_gaussian_tail.defjvps(lambda dx, _, x: -2 * jnp.exp(-x * x) * dx)


def _incomplete_beta(t: Array, df: Array) -> Array:
    """B(a, ½)·I_x(a, ½). At t = 0 that is B(a, ½)."""
    a, u = df / 2, jnp.log1p(t * t / df)
    T = a + STEPS - 0.25
    z = jnp.minimum(T * u, 800)  # from there on, exp(−z) is zero
    gamma, power, total = _gaussian_tail(root(z)), root(z) * jnp.exp(-z), jnp.zeros(())
    for k, c in enumerate(SERIES):
        total += c * gamma * (1 / T) ** (2 * k)
        for s in (2 * k + 0.5, 2 * k + 1.5):  # Γ(s + 1, z) = s·Γ(s, z) + z^s·exp(−z)
            gamma, power = s * gamma + power, power * z
    total, sine = total / jnp.sqrt(T), t / jnp.sqrt(df + t * t)
    for step in reversed(range(STEPS)):
        total = (jnp.exp(-(a + step) * u) * sine + (a + step + 0.5) * total) / (a + step)
    return total


def _beta(df: Array) -> Array:
    return _incomplete_beta(jnp.zeros_like(df), df)


def _density(t: Array, df: Array) -> Array:
    return jnp.exp(-(df + 1) / 2 * jnp.log1p(t * t / df)) / (jnp.sqrt(df) * _beta(df))


def _tails(t: Array, df: Array) -> Array:
    return _incomplete_beta(jnp.minimum(t, LARGEST), df) / _beta(df)


@jax.custom_jvp
def two_sided(t: Array, df: Array) -> Array:
    """P(|T| > t) for t ≥ 0 and df > 0."""
    return jnp.minimum(_tails(t, df), 1)


@two_sided.defjvp
def _two_sided_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (t, df), (dt, ddf) = primals, tangents
    # In t, the series would lose the derivative at 0, where it takes the root of t².
    through_df = jax.jvp(lambda df: _tails(t, df), (df,), (ddf,))[1]
    return two_sided(t, df), through_df - 2 * _density(t, df) * dt


@jax.custom_jvp
def critical_value(alpha: Array, df: Array) -> Array:
    """The t for which `two_sided(t, df)` is alpha."""

    def step(_: Array, t: Array) -> Array:
        # Newton on log P against log t. That curve is concave, so after one step the iterates fall.
        tail = jnp.maximum(_tails(t, df), 1e-300)
        change = jnp.log(tail / alpha) * tail / (2 * t * _density(t, df))
        return jnp.minimum(t * jnp.exp(change), LARGEST)

    # Pólya's approximation to the normal quantile, and the quantile of a density that stays flat.
    normal = root(-math.pi / 2 * (jnp.log(alpha) + jnp.log1p(1 - alpha)))
    flat = (1 - alpha) * jnp.sqrt(df) * _beta(df) / 2
    t = lax.fori_loop(0, NEWTON_STEPS, step, jnp.maximum(normal, flat))
    return jnp.where(alpha == 1, 0, jnp.where(t < LARGEST, t, jnp.inf))


@critical_value.defjvp
def _critical_value_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (alpha, df), (dalpha, ddf) = primals, tangents
    t = critical_value(alpha, df)
    at = jnp.where(jnp.isfinite(t), t, 1)
    moved = jax.jvp(lambda df: _tails(at, df), (df,), (ddf,))[1]
    return t, (moved - dalpha) / (2 * _density(at, df))
