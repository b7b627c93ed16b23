"""Large calls that tests compile but never run, and what XLA's program for one may cost."""

import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxwls

MILLION = 1 << 20


class Workload(NamedTuple):
    fun: Callable
    args: tuple
    memory: float = 1  # the most working memory, over the bytes of the inputs
    launches: int = 1  # of Triton kernels, on an NVIDIA GPU


def stack(*shape, dtype=jnp.float32):
    return tuple(jax.ShapeDtypeStruct(s, dtype) for s in (shape, shape[:-1], shape[:-1]))


def ids(n):
    return jax.ShapeDtypeStruct((n,), jnp.int32)


def stderr(**options):
    return lambda *data: jaxwls.fit(*data, **options).stderr


def clustered(X, y, w, clusters):
    return jaxwls.fit(X, y, w, cov=jaxwls.Cluster(clusters)).stderr


def grouped(X, y, w, groups):
    return jaxwls.grouped(X, y, w, groups=groups, num_groups=1000, cov="HC1").stderr


def rolling(**options):
    return lambda X, y: jaxwls.rolling(X, y, **options).coef


def many_targets(X, y):
    return jaxwls.solve(X, y, multi_target=True)


gradient = jax.grad(lambda *data: (jaxwls.solve(*data) ** 2).sum(), (0, 1, 2))

WORKLOADS = {
    "solve": Workload(jaxwls.solve, stack(MILLION, 16, 3)),
    "gradient": Workload(gradient, stack(4096, 1024, 16), launches=2),
    "targets": Workload(many_targets, (stack(512, 512, 64)[0], stack(512, 512, 16)[0])),
    "HC3 under vmap": Workload(jax.vmap(stderr(cov="HC3")), stack(4096, 1024, 16)),
    "clustered": Workload(clustered, (*stack(4 * MILLION, 16), ids(4 * MILLION))),
    "grouped": Workload(grouped, (*stack(MILLION, 32), ids(MILLION)), launches=0),
    "rolling": Workload(rolling(window=250), stack(MILLION, 8)[:2], memory=8, launches=2),
}


def working_memory(program):
    sizes = program.memory_analysis()
    return sizes.temp_size_in_bytes / sizes.argument_size_in_bytes


def host_waits(program):
    """How often a GPU waits for the host if no branch is taken and no open-ended loop turns."""
    text = program.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) \(.*?\{\n(.*?)^\}", text, re.S | re.M))

    def waits(line):
        if " while(" in line and (turns := re.search(r'known_trip_count":\{"n":"(\d+)', line)):
            return int(turns[1]) * total(re.search(r"body=%?([\w.-]+)", line)[1])
        if " call(" in line:
            return total(re.search(r"to_apply=%?([\w.-]+)", line)[1])
        return " while(" in line or " conditional(" in line

    def total(name):
        return sum(map(waits, bodies[name].splitlines()))

    return total(re.search(r"ENTRY %?([\w.-]+)", text)[1])
