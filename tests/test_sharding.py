"""Sharded arrays on two virtual devices: right answers, and only the communication promised."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from truth import assert_near, sample, single

import jaxwls

BATCH, N, P = 6, 512, 3
COLLECTIVE = (
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu"))


def problems():
    X, y, w = sample(0, BATCH, N, P)
    X[1, :, 2], X[4, :, 1] = X[1, :, 0], 2000 + X[4, :, 0]
    return single(X, y, w)


def with_gradient(f):
    def run(*args):
        value, pull = jax.vjp(f, *args)
        return value, *pull(jnp.cos(value))

    return run


def exchanged(compiled):
    """The number of elements in each array that passes between devices."""
    shapes = " ".join(re.findall(COLLECTIVE, compiled.as_text()))
    return [np.prod([int(n) for n in s.split(",") if n]) for s in re.findall(r"\[(.*?)\]", shapes)]


FUNCTIONS = {
    "solve": with_gradient(jaxwls.solve),
    "fit": lambda *a: (jaxwls.fit(*a, ridge=1.0, cov="HC3").stderr,),
    "rolling": lambda *a: (jaxwls.rolling(*a, window=9).coef[:, 9:],),
    "stream": lambda *a: (jaxwls.Stream.empty(P).update(*a).fit().coef,),
}


@pytest.mark.parametrize(
    ("name", "axis", "kind"),
    [
        *(
            (name, axis, AxisType.Auto)
            for name in ("solve", "fit", "stream")
            for axis in ("batch", "rows")
        ),
        ("rolling", "batch", AxisType.Auto),
        ("solve", "batch", AxisType.Explicit),
        ("solve", "rows", AxisType.Explicit),
    ],
)
def test_sharded_jit(name, axis, kind):
    spec = PartitionSpec("d") if axis == "batch" else PartitionSpec(None, "d")
    args, devices = problems(), mesh(kind)
    want = jax.jit(FUNCTIONS[name])(*args)
    sharded = jax.device_put(args, NamedSharding(devices, spec))
    with jax.set_mesh(devices):
        compiled = jax.jit(FUNCTIONS[name]).lower(*sharded).compile()
    assert_near(compiled(*sharded), want, 1e-6)
    sizes = exchanged(compiled)
    assert not sizes if axis == "batch" else 0 < max(sizes) <= BATCH * 2 * P * (P + 1)


@pytest.mark.quick
def test_shard_map_with_a_replicated_argument():
    X, y, w = problems()
    specs = PartitionSpec(), PartitionSpec("d"), PartitionSpec("d")
    mapped = jax.shard_map(jaxwls.solve, mesh=mesh(), in_specs=specs, out_specs=specs[1])
    want = jax.jit(with_gradient(jaxwls.solve))(X[0], y, w)
    args = jax.device_put((X[0], y, w), tuple(NamedSharding(mesh(), spec) for spec in specs))
    assert_near(jax.jit(with_gradient(mapped))(*args), want, 1e-6)


def test_groups_with_sharded_rows():
    args = (*(a[1] for a in problems()), jnp.arange(N) % 3)
    run = jax.jit(lambda X, y, w, groups: jaxwls.grouped(X, y, w, groups=groups, num_groups=3).coef)
    sharded = jax.device_put(args, NamedSharding(mesh(), PartitionSpec("d")))
    compiled = run.lower(*sharded).compile()
    assert_near(compiled(*sharded), run(*args), 1e-6)
    assert max(exchanged(compiled)) < N / 2
