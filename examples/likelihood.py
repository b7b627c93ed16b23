"""From the likelihood to the normal equations: climbing ℓ arrives where `solve` goes at once."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jaxwls

WORKED = {
    "intercept only": ([[1], [1], [1]], [2, 4, 10], [1, 2, 1], [5]),
    "line": ([[1, 0], [1, 1], [1, 2]], [1, 2, 2], [1, 2, 1], [1.25, 0.5]),
    "through the origin": ([[1], [2], [3]], [2, 3, 5], [1, 3, 2], [50 / 31]),
}
optimizer = optax.sgd(0.02, momentum=0.8)


@jax.jit
def climb(coef, state, X, y, w):
    update, state = optimizer.update(-jax.grad(jaxwls.log_likelihood)(coef, X, y, w), state)
    return optax.apply_updates(coef, update), state


for name, (*data, by_hand) in WORKED.items():
    fit = jaxwls.fit(*data)
    print(f"{name}: coef {fit.coef}, Q {fit.rss:.4f}, score {jaxwls.score(fit.coef, *data)}")
    np.testing.assert_allclose(fit.coef, by_hand)

    coef, arrays = jnp.zeros(len(by_hand)), [jnp.array(a, float) for a in data]
    state = optimizer.init(coef)
    for _ in trange(300, desc="  gradient ascent"):
        coef, state = climb(coef, state, *arrays)
    np.testing.assert_allclose(coef, fit.coef, rtol=1e-5)
