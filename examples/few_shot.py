"""A ridge head for 5-way, 5-shot digit recognition, whose features and penalty are learned.

It trains on the digits 0 to 4 and is tested on 5 to 9. With 25 rows and 256 features, each head is
solved in its dual. The data are scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and
C. Kaynak, 1998). Usage: python few_shot.py [steps]
"""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import trange

import jaxwls

STEPS, WAYS, SHOTS = int(sys.argv[1]) if len(sys.argv) > 1 else 500, 5, 5
images, digits = load_digits(return_X_y=True)
by_digit = jnp.asarray(np.stack([images[digits == d][:170] for d in range(10)]) / 16, float)
labels = jax.nn.one_hot(jnp.repeat(jnp.arange(WAYS), SHOTS), WAYS)


def episodes(key, pool, count):
    """Images to fit on and images to be judged on, each (count, WAYS·SHOTS, 64)."""
    picks = jax.vmap(lambda k: jax.random.permutation(k, 170))(jax.random.split(key, count))
    halves = jnp.split(pool[:, picks[:, : 2 * SHOTS]].swapaxes(0, 1), 2, axis=2)
    return [half.reshape(count, WAYS * SHOTS, 64) for half in halves]


class Learner(eqx.Module):
    embed: eqx.nn.Linear
    log_ridge: jax.Array

    def __call__(self, support, query):
        known, new = (jax.nn.relu(jax.vmap(jax.vmap(self.embed))(a)) for a in (support, query))
        ridge = jnp.exp(self.log_ridge)
        head = jaxwls.solve(known, labels, ridge=ridge, intercept=True, multi_target=True)
        return head[:, :1] + new @ head[:, 1:]


@eqx.filter_jit
def judge(model, episode):
    scores = model(*episode)
    accuracy = (scores.argmax(-1) == labels.argmax(-1)).mean()
    return optax.softmax_cross_entropy(8 * scores, labels).mean(), accuracy


model = Learner(eqx.nn.Linear(64, 256, key=jax.random.key(0)), jnp.log(300.0))
rates = {"embed": optax.adam(1e-4), "ridge": optax.adam(0.1)}
optimizer = optax.partition(
    rates, lambda m: jax.tree.map(lambda a: "embed" if a.ndim else "ridge", m)
)
state, test = optimizer.init(model), episodes(jax.random.key(1), by_digit[5:], 200)
before = judge(model, test)


@eqx.filter_jit
def train(model, state, key):
    gradient, _ = jax.grad(judge, has_aux=True)(model, episodes(key, by_digit[:5], 16))
    update, state = optimizer.update(gradient, state)
    return eqx.apply_updates(model, update), state


for step in trange(STEPS):
    model, state = jax.block_until_ready(train(model, state, jax.random.key(2 + step)))

after = judge(model, test)
print(f"Unseen digits, before: loss {before[0]:.3f}, accuracy {before[1]:.1%}, ridge 300")
print(f"After: loss {after[0]:.3f}, accuracy {after[1]:.1%}, ridge {jnp.exp(model.log_ridge):.3g}")
assert after[0] < before[0] / 2
assert after[1] > 0.85
