"""LOESS for the flow of the Nile, with a bandwidth learned by leave-one-out error, and a bootstrap.

The data are the yearly volumes at Aswan, 1871 to 1970: public domain, from G. W. Cobb (1978),
Biometrika 65, 243-251, as distributed with statsmodels. Usage: python loess.py [steps]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
import statsmodels.api as sm
from tqdm import trange

import jaxwls

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 300
year, flow = jnp.asarray(sm.datasets.nile.load().data.to_numpy().T, float)
X = year[:, None]  # raw float32 years, shared by all the local lines


def kernel(log_bandwidth):
    """One row of weights for each year. Far from that year, they underflow to zero."""
    return jnp.exp(-0.5 * ((X - year) / jnp.exp(log_bandwidth)) ** 2)


@jax.jit
def loo_error(log_bandwidth):
    rows = jaxwls.diagnostics(X, flow, kernel(log_bandwidth), intercept=True)
    return jnp.mean(jnp.diagonal(rows.loo_residuals) ** 2)


optimizer, log_bandwidth, slope = optax.adam(0.05), jnp.log(20.0), jax.jit(jax.grad(loo_error))
state = optimizer.init(log_bandwidth)
for _ in trange(STEPS):
    update, state = optimizer.update(slope(log_bandwidth), state)
    log_bandwidth = optax.apply_updates(log_bandwidth, update)

best = loo_error(log_bandwidth)
print(f"Bandwidth {jnp.exp(log_bandwidth):.1f} years, leave-one-out error {best**0.5:.1f}")
assert all(best < loo_error(log_bandwidth + shift) for shift in (-0.3, 0.3))


def smooth(w):
    return jaxwls.fit(X, flow, w, intercept=True, cov=None).predict(X[:, None])[..., 0]


# 500 resamples of 100 local lines, in one call.
resamples = jax.random.exponential(jax.random.key(0), (500, 1, len(year)))
curve, curves = smooth(kernel(log_bandwidth)), smooth(resamples * kernel(log_bandwidth))
lower, upper = jnp.percentile(curves, jnp.array([2.5, 97.5]), axis=0)
assert ((lower < curve) & (curve < upper)).all()

plt.fill_between(year, lower, upper, alpha=0.3, label="95% bootstrap band")
plt.plot(year, curve, label="LOESS")
plt.plot(year, flow, "k.")
plt.ylabel("volume (10⁸ m³)")
plt.legend()
plt.savefig("loess.png")
