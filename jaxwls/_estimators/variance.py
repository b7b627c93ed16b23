"""Estimate the weights too: log w = Zγ, by maximum likelihood or REML.

The coefficients and the dispersion are profiled out by the solver. The optimiser works on u, where
γ = T·u and T makes the centred columns of Z orthonormal, so their units and offsets do not matter.
"""

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from .._core import verdicts
from .._core.batches import each_problem
from .._core.masking import divide, finite, masked
from .._core.problem import Problem, uniform_tolerance
from .._core.rows import Rows
from .._core.solution import Solution
from .._jax.autodiff import perturbed, sparse_jvp
from .._jax.batching import mapped_like_arguments
from .._jax.bits import from_bits, to_bits
from .._jax.float64 import in_float64, to_float64
from .._jax.records import PyTree
from .._solver import derivatives
from .._solver.entry import with_solution
from .._solver.square import invert
from .._statistics import inference
from .._statistics.estimates import Estimates, WorkingEstimates, estimate
from .._statistics.output import Output

if TYPE_CHECKING:
    import optax

# On the gradient of the log-likelihood per row, in u, where the Hessian is of order 1. The search
# aims beyond float32's rounding of γ, but a line search sees the loss fall only down to √eps.
GOAL, STALLED, CONVERGED = 1e-10, 1e-8, 1e-6
# exp(150)² times the square of any float32 is still a float64.
LARGEST_LOG_WEIGHT = 150.0


class Search(NamedTuple):
    method: str
    optimizer: "optax.GradientTransformation | None"
    max_steps: int


class Optimum(NamedTuple):
    T: Array
    centre: Array  # of Z
    u: Array
    converged: Array


class Found(NamedTuple):
    gamma: Array
    weights: Array
    dispersion: Array
    log_likelihood: Array
    estimates: Estimates
    converged: Array


def fit_variance(problem: Problem, Z: Array, search: Search) -> Found:
    batch_axes = problem.rows.row_axis

    def searched(problem: Problem, Z: Array) -> PyTree:
        return to_bits(
            each_problem(functools.partial(_search, search=search), batch_axes, problem, Z)
        )

    def concluded(problem: Problem, Z: Array, bits: PyTree) -> Found:
        conclude = functools.partial(_conclude, method=search.method)
        return each_problem(conclude, batch_axes, problem, Z, from_bits(bits))

    return in_float64(concluded, problem, Z, in_float64(searched, *lax.stop_gradient((problem, Z))))


# From here on, there is one problem.


def _log_likelihood(fit: WorkingEstimates, method: str) -> Array:
    return inference.log_likelihood(fit) if method == "ml" else inference.reml_log_likelihood(fit)


def _reweighted(problem: Problem, log_factors: Array, largest: float) -> Problem:
    w, factors = problem.rows.weights(), jnp.exp(jnp.clip(log_factors, -largest, largest))
    return problem.with_rows(w=jnp.where(jnp.isfinite(w), finite(w) * factors, jnp.nan))


def _loss(u: Array, problem: Problem, Z: Array, method: str) -> Array:
    def finish(problem: Problem, solution: Solution) -> Array:
        fit = WorkingEstimates(estimate(problem, solution, "classical", False))
        return -divide(finite(_log_likelihood(fit, method)), lax.stop_gradient(fit.nobs))[0]

    weighted = _reweighted(problem, Z @ u, LARGEST_LOG_WEIGHT)
    return with_solution(finish, weighted.replace(dtype=np.float64))


def _checked(problem: Problem, Z: Array) -> tuple[Problem, Array]:
    """Z in float64 and finite. A bad row of it makes its weight bad, unless that is zero."""
    is_good, w = jnp.isfinite(Z).all(-1), problem.rows.weights()
    w = jnp.where(is_good | (w == 0), masked(is_good, w), jnp.nan)
    return problem.with_rows(w=w), masked(is_good, to_float64(Z))


def _standardiser(problem: Problem, Z: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """T and the centre of Z. A combination of Z that is constant gets a zero column in T."""
    is_present = problem.rows.weights() > 0
    highest = masked(is_present, Z, -jnp.inf).max(0, initial=-jnp.inf)
    lowest = masked(is_present, Z, jnp.inf).min(0, initial=jnp.inf)
    mean = divide(masked(is_present, Z).sum(0), is_present.sum())
    centre = jnp.where(highest == lowest, highest, mean)  # so that a constant centres to zero
    rows = Rows(Z - centre, jnp.zeros((len(Z), 1)), to_float64(is_present))

    def finish(design: Problem, solution: Solution) -> Array:
        found = derivatives.results(design, solution, "factor")
        return derivatives.range_factor(design, solution, found) * jnp.sqrt(solution.nobs)

    return with_solution(finish, Problem(rows, uniform_tolerance(dtype, 0))), centre


class _Iterate(NamedTuple):
    steps: Array | int
    u: Array
    optimizer_state: PyTree
    value: Array
    gradient: Array
    has_stalled: Array | bool


def _minimise(problem: Problem, Z: Array, search: Search) -> tuple[Array, Array]:
    """The optimum in u for standardised Z, and whether it was reached."""
    import optax

    loss = functools.partial(_loss, problem=problem, Z=Z, method=search.method)
    optimizer = optax.with_extra_args_support(search.optimizer or optax.lbfgs())

    def is_unfinished(at: _Iterate) -> Array:
        is_far = abs(at.gradient).max(initial=0) > GOAL
        return is_far & (at.steps < search.max_steps) & jnp.logical_not(at.has_stalled)

    def step(at: _Iterate) -> _Iterate:
        update, state = optimizer.update(
            at.gradient, at.optimizer_state, at.u, value=at.value, grad=at.gradient, value_fn=loss
        )
        u = optax.apply_updates(at.u, update)
        value, gradient = jax.value_and_grad(loss)(u)
        has_stalled = (abs(gradient).max() < STALLED) & (value >= at.value)
        return _Iterate(at.steps + 1, u, state, value, gradient, has_stalled)

    u = jnp.zeros(Z.shape[-1])
    value, gradient = jax.value_and_grad(loss)(u)
    end = lax.while_loop(
        is_unfinished, step, _Iterate(0, u, optimizer.init(u), value, gradient, False)
    )
    largest = abs(masked(problem.rows.weights() > 0, Z @ end.u)).max(initial=0)
    has_run_off = largest >= LARGEST_LOG_WEIGHT / 2
    return end.u, (abs(end.gradient).max(initial=0) < CONVERGED) & ~has_run_off


def _search(problem: Problem, Z: Array, search: Search) -> Optimum:
    problem, clean = _checked(problem, Z)
    T, centre = _standardiser(problem, clean, Z.dtype)
    return Optimum(T, centre, *_minimise(problem, (clean - centre) @ T, search))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@mapped_like_arguments
def _optimum(method: str, problem: Problem, Z: Array, u: Array) -> Array:
    return u


@functools.partial(_optimum.defjvp, symbolic_zeros=True)
def _optimum_jvp(method: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The gradient g(u) vanishes at the optimum, so Hessian·du = −dg."""
    (problem, Z, _), u = primals, _optimum(method, *primals)
    gradient = jax.grad(functools.partial(_loss, method=method))
    hessian = jax.jacfwd(gradient)(u, problem, Z)
    dg = sparse_jvp(functools.partial(gradient, u), (problem, Z), perturbed(tangents)[:2])[1]
    return u, -invert(finite(hessian)) @ dg


def _conclude(problem: Problem, Z: Array, optimum: Optimum, method: str) -> Found:
    problem, Z = _checked(problem, Z)
    gamma = optimum.T @ _optimum(method, problem, (Z - optimum.centre) @ optimum.T, optimum.u)
    # Where exp(Zγ) is out of the dtype's range, the fit gets the same weights at another scale.
    offset = optimum.centre @ gamma
    shift = jnp.where(abs(offset) < math.log(jnp.finfo(problem.dtype).max) / 2, 0, offset)
    weighted = _reweighted(problem, Z @ gamma - shift, 3 * LARGEST_LOG_WEIGHT)

    def finish(problem: Problem, solution: Solution) -> tuple[Estimates, Estimates]:
        unrounded = estimate(problem.replace(dtype=np.float64), solution, "classical", False)
        return estimate(problem, solution, "classical", False), unrounded

    estimates, unrounded = with_solution(finish, weighted)
    fit, w = WorkingEstimates(unrounded), weighted.rows.weights()
    output = Output(~verdicts.has_failed(estimates.status), problem.dtype, False)
    if method == "ml":
        dispersion = divide(fit.rss, fit.nobs, jnp.nan)
    else:
        dispersion = divide(fit.penalised_rss, fit.marginal_count, jnp.nan)
    return Found(
        gamma=output.for_all_targets(gamma),
        weights=output.for_all_targets(jnp.where(w > 0, finite(w) * jnp.exp(shift), w)),
        dispersion=output.per_target(dispersion * jnp.exp(shift)),
        log_likelihood=output.per_target(_log_likelihood(fit, method)),
        estimates=estimates,
        converged=optimum.converged & output.valid & (fit.df_resid[0] > 0) & (fit.rss[0] > 0),
    )
