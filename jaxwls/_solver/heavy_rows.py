"""Find the few rows that are far heavier than all others, and solve for their multipliers.

A fit passes so close to such a row that y − x'β and x'F are only rounding there, and its weight
then makes that the largest term of a gradient. So up to P of them leave the sums over the rows, and
enter `derivatives.py` as soft constraints instead.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import tiling
from .._core.batches import broadcast_batch, concatenate, gather, scatter
from .._core.groups import regrouped, ungrouped
from .._core.layouts import dense
from .._core.linalg import matmul
from .._core.masking import finite, masked, masked_columns
from .._core.problem import Problem
from .._core.rows import Rows
from .._core.solution import HeavyRows, Solution
from .._jax import backends, tiles
from .._jax.float64 import to_float64
from .._jax.records import PyTree, Tree
from .._kernels import passes
from .multipliers import balance

MeshAxes: TypeAlias = tuple[str, ...]  # over which the rows are spread

NO_ROW = 2**31 - 1
# How many P × P matrices, and how many values for each row, are alive at once in a tile.
SMALL_MATRICES, ROW_VALUES = 12, 8
# The plain formulas lose eps times the ratio of the weights, and more in ill-conditioned problems.
LEAST_RATIO_IN_FLOAT32, LEAST_RATIO_IN_FLOAT64 = 1e5, 1e4
# They lose no more than eps times `Solution.cancellation`, which float32 does not show below this.
LEAST_CANCELLATION_IN_FLOAT32 = 1e8
# Under a ridge, an rss that is rounding hides the rest, so the inflation alone must be enough.
MOST_CANCELLATION = 1e10


def are_possible(problem: Problem) -> bool:
    rows = problem.rows
    has_weights = rows.w is not None or problem.condensed is not None
    outweighs_ridge = problem.ridge is not None and rows.n <= rows.P
    return (has_weights or outweighs_ridge) and 0 not in (
        problem.rows.n,
        problem.rows.P,
        *problem.batch,
    )


def least_ratio(problem: Problem) -> float:
    return LEAST_RATIO_IN_FLOAT32 if problem.is_single else LEAST_RATIO_IN_FLOAT64


def _true_weights(problem: Problem) -> Array:
    """A row of a factor has the weight of the rows that it stands for."""
    w = problem.rows.stored_weights()
    if problem.condensed is None:
        return w
    known = problem.condensed.origin.root_weights**2
    others = jnp.ones((*known.shape[:-1], problem.rows.n - known.shape[-1]))
    return to_float64(w) * jnp.concatenate([known, others], -1)


def _in_tiles(fun: Callable[..., Tree], problem: Problem, *states: PyTree) -> Tree:
    problem, rows = problem.replace(rows=problem.rows.dense()), problem.rows
    per_problem = (
        SMALL_MATRICES * rows.P * (rows.P + rows.k) + ROW_VALUES * rows.n // rows.num_groups
    )
    batch = problem.batch if rows.groups is None else problem.batch[:-1]
    elements, allowed = math.prod(problem.batch) * per_problem, tiling.budget(rows)
    return tiles.map_batch(fun, problem, *states, batch=batch, elements=elements, allowed=allowed)


def _numbered_weights(problem: Problem, axes: MeshAxes) -> Rows:
    """Rows whose X is their number, and whose w is their true weight."""
    rows, w = problem.rows, _true_weights(problem)
    numbers = _first_row(rows, axes) + jnp.arange(rows.n, dtype=jnp.int32)
    numbers = numbers.reshape(*(1,) * rows.row_axis, rows.n, 1)
    return Rows(numbers, numbers, w, rows.groups)


def _spare_weight(problem: Problem) -> Array:
    """The largest of the rows that a factor has left behind, which still count in the rss."""
    if problem.condensed is None:
        return jnp.zeros(())
    # The condensed rows come first, and share one weight.
    return problem.condensed.origin.spare_root_weight**2 * finite(problem.rows.weights()[..., 0])


def _first_row(rows: Rows, axes: MeshAxes) -> Array | int:
    return lax.axis_index(axes) * rows.n if axes else 0


def _largest(
    values: Callable[..., Array], least: float, rows: Rows, axes: MeshAxes, *states: Array
) -> Array:
    """The largest of `least` and each problem's `values(w, row number, *states)`."""
    apart, *own = ungrouped(rows, *states)
    each = values(
        finite(apart.weights()), apart.X[..., 0], *(state[..., None] for state in own)
    ).max(-1)
    largest = jnp.maximum(regrouped(rows, each, jax.ops.segment_max), least)
    return lax.pmax(largest, axes) if axes else largest


def present(problem: Problem, solution: Solution, ratio: float, axes: MeshAxes = ()) -> Array:
    """For each problem, whether P rows at most are `ratio` times as heavy as some others.

    A ridge counts among the others. It leaves residuals as small as itself, so the cancellation is
    then the square of that ratio.
    """
    least = max(ratio, LEAST_CANCELLATION_IN_FLOAT32) if problem.is_single else ratio
    is_suspect = solution.cancellation > least

    def by_weights() -> Array:
        return is_suspect & _in_tiles(have_gap, problem, solution.cancellation)

    def have_gap(problem: Problem, cancellation: Array) -> Array:
        rows = _numbered_weights(problem, axes)
        bar, spare = _largest(lambda w, _: w, 0, rows, axes) / ratio, _spare_weight(problem)
        apart, own_bar = ungrouped(rows, bar)
        w = finite(apart.weights())
        counts = regrouped(
            rows, [(w > least).sum(-1, jnp.int32) for least in (own_bar[..., None], 0)]
        )
        heavy, live = lax.psum(counts, axes) if axes else counts
        has_light = (heavy < live) | ((spare > 0) & (spare < bar))
        if problem.ridge is not None:
            has_light |= problem.ridge.any(-1) & (cancellation > min(least**2, MOST_CANCELLATION))
        return (heavy <= problem.rows.P) & has_light

    if not backends.branches_are_free():
        return by_weights()
    return lax.cond(is_suspect.any(), by_weights, lambda: is_suspect)


def _heaviest(problem: Problem, count: int, axes: MeshAxes) -> tuple[Array, Array]:
    """The places of the `count` heaviest rows, and the digits that they and the next one span."""
    rows = _numbered_weights(problem, axes)

    def follows(w: Array, row: Array, last_w: Array, last_row: Array) -> Array:
        return (w > 0) & ((w < last_w) | ((w == last_w) & (row > last_row)))

    def step(last: tuple[Array, Array], _: None) -> tuple[tuple, tuple]:
        def minus_row(w: Array, row: Array, top: Array, *last: Array) -> Array:
            return jnp.where(follows(w, row, *last) & (w == top), -row, -NO_ROW)

        top = _largest(lambda w, *rest: jnp.where(follows(w, *rest), w, 0), 0, rows, axes, *last)
        found = top, -_largest(minus_row, -NO_ROW, rows, axes, top, *last)
        return found, found

    start = jnp.full(rows.batch, jnp.inf), jnp.zeros(rows.batch, jnp.int32)
    weights, places = lax.scan(step, start, length=count + 1)[1]
    weights = weights.at[-1].max(_spare_weight(problem))
    logs = jnp.log10(jnp.where(weights > 0, weights, weights[0]))
    return jnp.moveaxis(places[:count], 0, -1), finite(logs[0] - logs.min(0))


def spread_over_groups(rows: Rows, values: Array) -> Array:
    """Values for the heavy rows of each problem, with those of all groups on one axis."""
    if rows.groups is None:
        return values
    axis = rows.row_axis
    return values.reshape(*values.shape[: axis - 1], 1, -1, *values.shape[axis + 1 :])


def are_light(rows: Rows, places: Array) -> Array:
    places = spread_over_groups(rows, places)
    return scatter(places, jnp.ones_like(places, jnp.int8), rows.n) == 0


def light_rows(rows: Rows, places: Array) -> Rows:
    return rows.replace(w=jnp.where(are_light(rows, places), rows.stored_weights(), 0))


def taken(rows: Rows, places: Array) -> tuple[Array, Array, Array]:
    """X, y and w of the rows at `places`, in float64. Where there is no row, they are zero."""
    data = dense(rows.X), dense(rows.y), rows.stored_weights()
    X, y, w = (finite(to_float64(gather(places, a))) for a in data)
    if rows.ones:
        X = concatenate([to_float64(places != NO_ROW)[..., None], X], rows.row_axis, -1)
    return X, y, w


def _count(problem: Problem, axes: MeshAxes) -> int:
    return min(problem.rows.P, problem.rows.n * (lax.axis_size(axes) if axes else 1))


def none(problem: Problem, axes: MeshAxes = ()) -> HeavyRows:
    count, rows = _count(problem, axes), problem.rows
    zeros = (jnp.zeros((*problem.batch, count, width)) for width in (rows.k, rows.P, count))
    return HeavyRows(jnp.full((*problem.batch, count), NO_ROW, jnp.int32), *zeros)


def find(problem: Problem, solution: Solution, wanted: Array, axes: MeshAxes = ()) -> HeavyRows:
    """For the `wanted` problems. The others get no rows."""
    return _in_tiles(functools.partial(_find, axes=axes), problem, solution, wanted)


def _find(problem: Problem, solution: Solution, wanted: Array, axes: MeshAxes) -> HeavyRows:
    rows, coef = problem.rows, solution.coef
    F = masked(wanted, masked_columns(solution.rank_mask, solution.inverse_factor))
    places, digits = _heaviest(problem, _count(problem, axes), axes)
    places = masked(wanted, places, NO_ROW)
    first = _first_row(rows, axes)
    own = jnp.where((places >= first) & (places - first < rows.n), places - first, NO_ROW)
    sums = taken(rows, own), passes.moments(light_rows(rows, own), coef, F)
    (X, y, w), light = lax.psum(sums, axes) if axes else sums

    true_weights = w if problem.condensed is None else gather(own, _true_weights(problem))
    ridge = finite(problem.ridge_diagonal())[..., None]
    gram = finite(light.gram) + matmul(F.mT, ridge * F)
    score = finite(light.cross) - matmul(F.mT, ridge * coef)
    heavy = balance(X, w, F, gram, masked(wanted, digits))
    # The stiffness is W·r for targets that are 1 on one heavy row and 0 on all other rows.
    unit = masked(w > 0, jnp.eye(w.shape[-1]) + jnp.zeros_like(w)[..., None])
    unit_coef = heavy.weighted.mT
    return HeavyRows(
        places=places,
        multipliers=-heavy.weighted_residuals(y - matmul(X, coef), score),
        weighted_factor=heavy.weighted_factor(finite(true_weights)),
        stiffness=heavy.weighted_residuals(
            unit - matmul(X, matmul(F, unit_coef)), -matmul(gram, unit_coef)
        ),
    )


def attach(problem: Problem, solution: Solution, axes: MeshAxes = ()) -> Solution:
    """The solution with its heavy rows, behind a branch."""
    wanted = present(problem, solution, least_ratio(problem), axes)

    def found() -> HeavyRows:
        return broadcast_batch(find(problem, solution, wanted, axes), problem.batch)

    return solution._replace(heavy=lax.cond(wanted.any(), found, lambda: none(problem, axes)))
