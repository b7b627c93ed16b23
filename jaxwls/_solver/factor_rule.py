"""A tangent of the stacked factor [F N] that gives FF' and NN' those of `inverse.py`."""

import jax.numpy as jnp
from jax import Array, lax

from .._core.linalg import matmul
from .._core.masking import divide
from .._core.problem import Problem
from .._core.solution import HeavyRows, Solution
from .inverse import solved_for
from .stacked import changes_beyond_light_rows, slopes, stack, tangent_of, times_the_rest, top_of


def factor_tangent(
    problem: Problem, solution: Solution, change: Problem, stacked: Array, of_light_rows: Array
) -> Array:
    """From the tangent of the light rows' X'WX, times the factor."""
    rows, B, dA_B = problem.rows, top_of(problem, stacked), stack(solution, of_light_rows)
    if changes_beyond_light_rows(solution, change):
        dA_B += tangent_of(lambda moved: times_the_rest(moved, solution, stacked), problem, change)

    # F'·dA·F = S asks only that turn + turn' = −S, so any `shares` of an entry will do.
    heavy, (top, low) = solution.heavy, jnp.split(dA_B, [rows.P], -2)
    in_F_row, in_F_column = solution.rank_mask[..., :, None], solution.rank_mask[..., None, :]
    shares = jnp.full((1, 1), 0.5) if heavy is None else _shares(heavy)
    own, rest = jnp.where(in_F_column, shares, 1), jnp.where(in_F_column, shares.mT, 0)
    weighted = stacked[..., rows.P :, :]
    of_top, of_low = matmul(B.mT, top), 0 if heavy is None else matmul(weighted.mT, low)
    S = of_top + of_low
    overlap = jnp.where(in_F_row & in_F_column, matmul(B.mT, slopes(problem, B)), 0)
    tangent = matmul(B, jnp.where(in_F_row, -own * S, matmul(S, overlap)))
    if heavy is None:
        return tangent
    # W·X·F changes by W·X·dF + W·low. With W = stiffness + WXF·(WXF)', their large parts cancel.
    minus_stiff = solved_for(problem, solution, stack(solution, jnp.zeros_like(B), low))
    below = matmul(weighted, rest * of_low - own * of_top) - minus_stiff[..., rows.P :, :]
    return stack(solution, tangent, below)


def _shares(heavy: HeavyRows) -> Array:
    """A light direction turns towards a heavy one. The reverse would give F a huge tangent."""
    weights = (lax.stop_gradient(heavy.weighted_factor) ** 2).sum(-2)
    return divide(weights[..., :, None], weights[..., :, None] + weights[..., None, :], 0.5)
