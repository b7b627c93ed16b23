"""Huber's robust regression by reweighting, checked against statsmodels' RLM.

The data are Brownlee's (1965) stack loss: public domain, as distributed with statsmodels.
"""

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm

import jaxwls

HUBER, NORMAL_MAD = 1.345, 0.6744897501960817
data = sm.datasets.stackloss.load()
design = sm.add_constant(data.exog).to_numpy()
X, y = jnp.asarray(design, float), jnp.asarray(data.endog.to_numpy(), float)


@jax.jit
def huber(X, y):
    def reweight(w, _):
        sizes = abs(y - X @ jaxwls.solve(X, y, w))
        limit = HUBER * jnp.median(sizes) / NORMAL_MAD
        return limit / jnp.maximum(sizes, limit), None

    w, _ = jax.lax.scan(reweight, jnp.ones_like(y), length=50)
    return jaxwls.solve(X, y, w), w


coef, w = huber(X, y)
want = sm.RLM(data.endog.to_numpy(), design, sm.robust.norms.HuberT(HUBER)).fit().params
print(f"jaxwls      {coef}\nstatsmodels {want}\nDays with less weight: {np.flatnonzero(w < 1) + 1}")
np.testing.assert_allclose(coef, want, rtol=1e-4)

# The whole loop is differentiable. An outlier's own value no longer moves the fit.
influence = jax.grad(lambda y: huber(X, y)[0][1])(y)
print(f"Influence of day 21 on the air flow coefficient: {influence[20]:.1e}")
assert abs(influence[20]) < 1e-3 * abs(influence).max()
