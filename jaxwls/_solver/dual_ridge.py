"""The dual's first attempt under one positive ridge: a single Cholesky factor, of K = XX' + λW⁻¹.

Then β = X'K⁻¹y and (X'WX + λ)⁻¹ = (I − X'K⁻¹X)/λ. With FF' = K⁻¹, that is the form in which
`dual.py` lifts and inverts, for a reduced factor of zero. An intercept adds one column to that.
"""

import jax
import jax.numpy as jnp
from jax import Array

from .._core import verdicts
from .._core.batches import concatenate
from .._core.layouts import Transposed, dense
from .._core.masking import divide
from .._core.problem import Problem
from .._core.rows import Rows, design_only
from .._core.solution import Block, DualSolution, HeavyRows, Subspace
from .._jax.float64 import to_float64
from .._kernels import passes
from .._kernels.tolerances import SMALLEST_MOMENT
from . import heavy_rows
from .ladder import Request

# On K's mean inflation, and on that times w‖x‖²/λ. Nothing is refined, so β loses the first, which
# must not show in float32, and in float64 stay within a digit of QR. Residuals and the inverse lose
# the second, which leaves them 1e-8 and 1e-11.
LIMITS_IN_FLOAT32, LIMITS_IN_FLOAT64 = (1e4, 1e8), (32.0, 1e5)
NOISE_OF_AN_ABSENT_ROW = 1e300  # leaves nothing of it in F


def applies(problem: Problem) -> bool:
    """Not if problems share X and differ in their weights, and so in the rows that count."""
    rows = problem.rows
    has_one_ridge = problem.ridge is not None and problem.ridge.shape[-1] == 1
    return has_one_ridge and rows.replace(y=rows.X).batch == rows.X.shape[:-2]


def _no_heavy_rows(problem: Problem) -> HeavyRows:
    """In the shapes of the reduced problem."""
    rows = problem.rows
    X = jnp.zeros((*(1,) * rows.row_axis, rows.n, 2 * rows.n))
    return jax.tree.map(
        lambda a: a[(slice(1),) * rows.row_axis], heavy_rows.none(problem.with_rows(X=X))
    )


def solve(problem: Problem, live: Array, request: Request) -> tuple[DualSolution, Array]:
    """The solution in reduced coordinates, and whether it is in doubt."""
    assert problem.ridge is not None
    rows, batch, ridge = problem.rows, problem.batch, to_float64(problem.ridge)
    n, w, y = rows.n, rows.weights(), dense(rows.y)
    gram = passes.moments(design_only(Transposed(dense(rows.X), live)), None, None).gram
    noise = divide(ridge, w)
    F = passes.inverse_factor(gram, jnp.where(live, noise, NOISE_OF_AN_ABSENT_ROW))
    diagonal = jnp.diagonal(gram, axis1=-2, axis2=-1) + noise
    z, precisions = passes.transpose_times(Rows(F, y, live), None), (F**2).sum(-1)
    leverages = (F * passes.times(design_only(gram), F)).sum(-1)

    constant, column = z[..., :0, :], jnp.zeros((*F.shape[:-1], 1))
    if rows.ones:
        f = F.sum(-2)[..., None]
        size, pull = (f**2).sum(-2, keepdims=True), passes.times(design_only(F), f)
        constant = (f * z).sum(-2, keepdims=True) / size
        z -= f * constant
        leverages += (pull / size * (1 - passes.times(design_only(gram), pull)))[..., 0]
        column = jnp.concatenate([jnp.ones_like(size), -f], -2) / jnp.sqrt(ridge[..., None] * size)
    residuals = noise[..., None] * passes.times(design_only(F), z)
    rss, nobs = (w[..., None] * residuals**2).sum(-2), to_float64(live.sum(-1))

    inflation = divide((precisions * diagonal).sum(-1), nobs)
    loss = inflation * divide(diagonal, noise).max(-1)
    most_inflation, most_loss = LIMITS_IN_FLOAT32 if problem.is_single else LIMITS_IN_FLOAT64
    is_in_range = (noise > SMALLEST_MOMENT) & (noise < 1 / SMALLEST_MOMENT)
    is_sound = (ridge[..., 0] > 0) & (is_in_range | ~live).all(-1) & ((nobs > 0) | (not rows.ones))
    is_sound &= jnp.isfinite(ridge[..., 0] + rss.sum(-1) + column.sum((-2, -1)))
    is_sound &= (inflation < most_inflation) & ((loss < most_loss) | (not request.complete))

    width, own = rows.ones + 2 * n, F.shape[:-2]
    no_picks = jnp.zeros((*own, n), jnp.int32), jnp.zeros((*own, n))
    block = Block(ridge, jnp.ones((*own, rows.X.shape[-1])), F, *no_picks)
    reduced_factor, everything = jnp.zeros((*own, width, width)), jnp.ones((*own, width), bool)
    if rows.ones:
        reduced_factor = reduced_factor.at[..., : 1 + n, :1].set(column)
    solution = DualSolution(
        coef=concatenate([constant, z, jnp.zeros_like(z)], len(batch), -2),
        verdict=verdicts.by_rank(jnp.ones(batch, bool)),
        subspace=Subspace(live, [block], reduced_factor, everything, divide(leverages, w)),
        rank_mask=jnp.ones((*own, rows.P), bool),
        rss=rss,
        nobs=nobs,
        cancellation=loss,
        heavy=_no_heavy_rows(problem) if request.with_heavy_rows else None,
    )
    return solution, ~is_sound.all()
