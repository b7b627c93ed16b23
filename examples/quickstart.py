"""Fit a small data set, check the derivatives, then fit and differentiate 100,000 problems."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxwls

# Stack loss: 21 days at a plant that oxidises ammonia. Public domain, from K. A. Brownlee (1965),
# "Statistical Theory and Methodology in Science and Engineering", as distributed with statsmodels.
air_flow = [80, 80, 75, 62, 62, 62, 62, 62, 58, 58, 58, 58, 58, 58, 50, 50, 50, 50, 50, 56, 70]
water_temp = [27, 27, 25, 24, 22, 23, 24, 24, 23, 18, 18, 17, 18, 19, 18, 18, 19, 19, 20, 20, 20]
loss = [42, 37, 37, 28, 18, 18, 19, 20, 15, 14, 14, 13, 11, 12, 8, 7, 8, 8, 9, 15, 15]

X, y = np.column_stack([np.ones(21), air_flow, water_temp]), np.array(loss, float)
w = 1 / X[:, 1] ** 2  # a precision: the noise is taken to grow with the air flow

fit = jaxwls.fit(X, y, w)
print("Stack loss over 21 days, on a constant (x0), air flow (x1) and water temperature (x2)")
print(fit.summary())

check = jaxwls.check_derivatives(fit.coef + 1, X, y, w)
print(f"\nAutodiff score against X'W(y - Xβ)/φ: relative error {check.score_error:.1e}")
assert check.ok

# A Bayesian bootstrap is 100,000 problems that share X and y, each with its own weights.
weights = jnp.asarray(w, jnp.float32) * jax.random.exponential(jax.random.key(0), (100_000, 21))


def spread(y):
    return jaxwls.solve(X, y, weights)[:, 1].std()


step = jax.jit(jax.value_and_grad(spread))
y = jnp.asarray(y, jnp.float32)
jax.block_until_ready(step(y))  # compiles
start = time.perf_counter()
value, gradient = jax.block_until_ready(step(y))
milliseconds = 1e3 * (time.perf_counter() - start)

print(f"Bootstrap standard error of the air flow coefficient: {value:.3f}")
print(f"It is most sensitive to day {abs(gradient).argmax() + 1}")
print(f"100,000 fits and their gradient: {milliseconds:.1f} ms, back end {jaxwls.backend_name()!r}")
# Scaling y scales the spread alike, so the gradient along y is the spread itself.
assert np.isclose(gradient @ y, value, rtol=1e-3)
