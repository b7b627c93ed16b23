"""The fast pass on NVIDIA GPUs: which Triton kernel a problem gets, and how it is launched.

A kernel makes the first pass and judges it. The rare second pass is the portable one.
"""

import inspect
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._problem import Moments, Problem, Solution, readable
from .. import normal
from ..limits import limits
from .common import ABSENT, FULL, INDEXED, LIGHT, MOMENTS, OWN, SHARED
from .narrow import narrow
from .tiled import tiled

MOST_COLUMNS, MOST_TARGETS = 64, 16
MOST_REGISTER_SUMS = 55  # 8 columns, an intercept and one target
BUSY_WARPS = 4096  # enough to fill an H100's 132 multiprocessors
LEAST_SPAN, MOST_SPAN = 256, 1 << 24  # rows in a split; offsets inside one are 32-bit


class Launch(NamedTuple):
    kernel: Any
    programs: int
    warps: int
    stages: int
    constants: dict[str, Any]


def applies(problem: Problem) -> bool:
    sizes = problem.X.size, problem.y.size, math.prod(problem.batch)
    fits = problem.X.shape[-1] <= MOST_COLUMNS and problem.k <= MOST_TARGETS
    return fits and 0 not in sizes and problem.groups is None and not problem.separate


def _plan(problem: Problem, modes: tuple, basis: bool, full: bool) -> Launch:
    (n, p), P, k, problems = problem.X.shape[-2:], problem.P, problem.k, math.prod(problem.batch)
    if p <= 8 and P * (P + 1) // 2 + k * (P + 1) <= MOST_REGISTER_SUMS:
        kernel, rows, block, warps, stages, per_program = narrow, 4, 8, 1, 3, 8
    else:
        kernel, rows, stages, per_program = tiled, 16, 3, 1
        block, warps = (16, 1) if p <= 32 else (32, 4)
    wanted = BUSY_WARPS * per_program // warps // problems
    splits = max(
        min(wanted, n // max(LEAST_SPAN, 8 * P)) if wanted >= 4 else 1, -(-n // MOST_SPAN), 1
    )
    output = MOMENTS if splits > 1 else FULL if basis else LIGHT
    constants = {
        "PROBLEMS": problems,
        "N": n,
        "COLUMNS": p,
        "K": k,
        "ONES": int(problem.ones),
        "SPLITS": splits,
        "MODES": modes,
        "OUTPUT": output.value,
        "LIMITS": tuple(limits(problem, full)),
        "ROWS": rows,
        "BLOCK": block,
    }
    return Launch(kernel, -(-problems * splits // per_program), warps, stages, constants)


def run(launch: Launch, operands: list[Array], results: list[jax.ShapeDtypeStruct]) -> list[Array]:
    import jax_triton

    options: dict[str, Any] = {"out_shape": results}
    if "out_type" in inspect.signature(jax_triton.triton_call).parameters:  # from jax-triton 0.4
        options = {"out_type": results, "backend_options": {"enable_fp_fusion": True}}
    return jax_triton.triton_call(
        *operands,
        kernel=launch.kernel,
        grid=(launch.programs,),
        num_warps=launch.warps,
        num_stages=launch.stages,
        **options,
        **launch.constants,
    )


def _broadcasting(arrays: list[Array | None], batch: tuple[int, ...]) -> tuple[tuple, Array]:
    """Each operand's mode, and the table of positions for those that are partly shared."""
    shapes = [None if a is None else a.shape[: len(batch)] for a in arrays]
    modes = [
        ABSENT if s is None else OWN if s == batch else SHARED if math.prod(s) == 1 else INDEXED
        for s in shapes
    ]
    table = jnp.zeros(1, jnp.int32)
    if INDEXED in modes:
        own = [jnp.arange(math.prod(s or ()), dtype=jnp.int32).reshape(s or ()) for s in shapes]
        table = jnp.stack([jnp.broadcast_to(positions, batch) for positions in own])
    return tuple(mode.value for mode in modes), table


def first_pass(problem: Problem, basis: bool, full: bool) -> Solution:
    P, k, batch = problem.P, problem.k, problem.batch
    ridge = None if problem.ridge is None else problem.penalty()
    arrays = [*map(readable, (problem.X, problem.y, problem.w)), ridge]
    modes, table = _broadcasting(arrays, batch)
    launch = _plan(problem, modes, basis, full)
    splits = launch.constants["SPLITS"]
    leading = (*batch, splits) if splits > 1 else batch
    specs = [((P, k), np.float64), ((), np.int8), ((P, P), np.float64), ((P,), np.int8)]
    specs += [((k,), np.float64), ((), np.float64)]
    stored = len(specs) if basis or splits > 1 else 2
    results = [
        jax.ShapeDtypeStruct((*leading, *tail) if i < stored else (1,), dtype)
        for i, (tail, dtype) in enumerate(specs)
    ]
    operands = [jnp.zeros(1) if a is None else a for a in arrays]
    coef, status, factor, kept, rss, nobs = run(launch, [*operands, table], results)
    if splits > 1:
        moments = Moments(*(a.sum(len(batch)) for a in (factor, coef, rss, nobs)))
        return normal.first_pass(problem, moments, full)
    return Solution(coef, status, factor, kept != 0, rss, nobs) if basis else Solution(coef, status)
