"""Float64 and large integers in NumPy, beside JAX arrays and with x64 off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import assert_near, exact_coef, sample

import jaxwls
from jaxwls._inputs import host_data

_, y, w = (np.float32(a) for a in sample(0, 20, 1))
SECONDS = 1.7e9 + 10.0 * np.arange(20)[:, None]  # float32 has steps of 128 here
SLOPES = {
    "solve": lambda *a: jaxwls.solve(*a, intercept=True)[1],
    "fit": lambda *a: jaxwls.fit(*a, intercept=True).coef[1],
    "rolling": lambda *a: jaxwls.rolling(*a, intercept=True).coef[-1, 1],
    "stream": lambda *a: jaxwls.Stream.empty(1, intercept=True).update(*a).fit().coef[1],
}


@pytest.mark.parametrize("name", SLOPES)
def test_timestamps_are_not_rounded(name):
    slope = jax.jit(lambda y: SLOPES[name](SECONDS, y, w))(y)
    assert slope.dtype == np.float32
    assert_near(slope, exact_coef(SECONDS, y, w, intercept=True)[1], 2e-7)


def test_large_integers_are_not_rounded():
    milliseconds = np.int64(SECONDS * 1000)
    slope = SLOPES["solve"](milliseconds, jnp.asarray(y), w)
    assert_near(slope, exact_coef(SECONDS * 1000, y, w, intercept=True)[1], 2e-7)


def test_gradients_and_predictions_under_vmap():
    def loss(X, w):
        return jaxwls.fit(X, y, w, intercept=True).predict(X[:3]).sum()

    def step(X):
        return jax.jit(jax.vmap(jax.value_and_grad(lambda w: loss(X, w))))(np.stack([w, w[::-1]]))

    assert_near(step(SECONDS), step(np.float32(SECONDS - 1.7e9)), 1e-5)


def test_words_are_read_without_a_wide_bitcast_too():
    values = np.array([0, -0.1, 1.7e9 + 0.001, 3e-30, -np.inf])
    (packed,) = host_data.pack((values,))
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        np.testing.assert_array_equal(host_data._unpack_on_tpu(jnp.asarray(packed.words)), values)
