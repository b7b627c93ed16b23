"""A Flax network learns which points to trust, from the error of the curve that is fitted to them.

Each set has 12 to 48 points of a parabola, a quarter of them thrown off it. Sets are padded with
NaN. Usage: python learned_weights.py [steps]
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from tqdm import trange

import jaxwls

STEPS, POINTS = int(sys.argv[1]) if len(sys.argv) > 1 else 2000, 48


def point_sets(key, count):
    keys = jax.random.split(key, 6)
    x = jax.random.uniform(keys[0], (count, POINTS), minval=-1)
    X, coef = x[..., None] ** jnp.arange(3), jax.random.normal(keys[1], (count, 3))
    noise = jnp.where(jax.random.bernoulli(keys[2], 0.25, x.shape), 2, 0.05)
    y = (X @ coef[..., None])[..., 0] + noise * jax.random.normal(keys[3], x.shape)
    present = jnp.arange(POINTS) < jax.random.randint(keys[4], (count, 1), 12, POINTS + 1)
    return X, jnp.where(present, y, jnp.nan), present, coef


class Reweighter(nn.Module):
    """Three rounds of: fit, look at each point's residual, choose new weights."""

    @nn.compact
    def __call__(self, X, y, present):
        w = present.astype(float)
        for _ in range(3):
            fitted = (X @ jaxwls.solve(X, y, w)[..., None])[..., 0]
            residuals = jnp.where(present, y - fitted, 0)
            features = jnp.stack([X[..., 1] ** 2, jnp.log(residuals**2 + 1e-3) / 4], -1)
            w = present * jnp.exp(nn.Dense(1)(nn.tanh(nn.Dense(16)(features)))[..., 0])
        return jaxwls.solve(X, y, w), w


def error(coef, truth):
    return optax.safe_norm(coef - truth, 1e-6, axis=-1).mean()


model, optimizer = Reweighter(), optax.adam(optax.cosine_decay_schedule(0.02, STEPS))
X, y, present, truth = point_sets(jax.random.key(0), 1000)
params = jax.jit(model.init)(jax.random.key(1), X, y, present)
state = optimizer.init(params)


@jax.jit
def train(params, state, step):
    *points, truth = point_sets(jax.random.fold_in(jax.random.key(2), step), 256)
    gradient = jax.grad(lambda params: error(model.apply(params, *points)[0], truth))(params)
    update, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, update), state


for step in trange(STEPS):
    params, state = jax.block_until_ready(train(params, state, step))

(learned, w), plain = jax.jit(model.apply)(params, X, y, present), jaxwls.solve(X, y, present)
print(
    f"Error on new sets: unweighted {error(plain, truth):.3f}, learned {error(learned, truth):.3f}"
)
assert error(learned, truth) < error(plain, truth) / 2

grid = jnp.linspace(-1, 1)
plt.scatter(X[0, :, 1], y[0], c=jnp.log10(w[0] + 1e-9).clip(-3), label="points, by log weight")
for name, coef in {"true": truth, "unweighted": plain, "learned": learned}.items():
    plt.plot(grid, grid[:, None] ** jnp.arange(3) @ coef[0], label=name)
plt.legend()
plt.savefig("learned_weights.png")
