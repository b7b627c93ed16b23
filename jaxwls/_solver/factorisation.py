"""Find a problem's R factor at the speed of Cholesky, and solve from such factors."""

import jax.numpy as jnp
from jax import Array, lax

from .._core import verdicts
from .._core.linalg import matmul
from .._core.masking import masked
from .._core.problem import Condensed, Origin, Problem
from .._core.rows import Rows
from .._core.solution import Coefficients, Solution, Solved
from .._kernels import passes
from . import heavy_rows, primal
from .chunks import Chunk
from .ladder import Request, climb
from .square import invert
from .tsqr import RFactor, equilibrate, plain_origin


def r_factor(problem: Problem) -> RFactor:
    """Of the rows alone, without the ridge."""

    heaviest = passes.totals(problem.rows, with_levels=False, with_targets=False).largest_weight

    def from_cholesky(solution: Solution) -> RFactor:
        R = masked(solution.rank_mask, invert(solution.inverse_factor))
        return RFactor(
            R=jnp.concatenate([R, matmul(R, solution.coef)], -1),
            # A factor that is trusted has no row that is only noise, or that drowns in it.
            origin=plain_origin(
                equilibrate(R),
                solution.rank_mask * jnp.sqrt(heaviest)[..., None],
                problem.intercept,
            ),
            rss=solution.rss,
            nobs=solution.nobs,
            is_invalid=solution.verdict == verdicts.INVALID,
        )

    # Only QR tells the weight behind each row of the factor.
    request = Request(complete=True, ratio_for_qr=heavy_rows.least_ratio(problem), is_final=False)
    return climb(problem.replace(ridge=None), request, from_cholesky, Chunk.r_factor)


def as_problem(factor: RFactor, like: Problem, moment_tangent: Array | None = None) -> Problem:
    """The problem `like`, with a factor's rows for its own. NaN marks one that held a bad value."""
    rows = Rows(factor.X, masked(~factor.is_invalid, factor.y, jnp.nan))
    return like.replace(rows=rows, condensed=Condensed(factor.origin, factor.rss, moment_tangent))


def gathered(problem: Problem, axes: tuple[str, ...]) -> RFactor:
    """The unmerged factors of rows that are spread over mesh `axes`. Only these are exchanged."""
    local = r_factor(problem)

    def joined(rows: Array) -> Array:
        return lax.all_gather(rows, axes, axis=local.nobs.ndim, tiled=True)

    own = local.origin
    sizes, root_weight = lax.pmax((own.spare_sizes, own.spare_root_weight), axes)
    origin = Origin(
        joined(own.equilibrated), joined(own.root_weights), sizes, root_weight, own.intercept
    )
    rss, nobs, invalid = lax.psum((local.rss, local.nobs, local.is_invalid.astype(jnp.int32)), axes)
    return RFactor(joined(local.R), origin, rss, nobs, invalid > 0)


def solve_gathered(problem: Problem, axes: tuple[str, ...], request: Request) -> Solved:
    whole = gathered(problem, axes)
    solved = primal.solve(as_problem(whole, problem), request._replace(with_heavy_rows=False))
    if isinstance(solved, Coefficients):
        return solved
    solved = solved._replace(rss=solved.rss + whole.rss, nobs=whole.nobs)
    assert isinstance(solved, Solution)
    return heavy_rows.attach(problem, solved, axes) if request.with_heavy_rows else solved
