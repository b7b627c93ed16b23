"""Estimate the weights too: log w = Zγ, by maximum likelihood or REML.

The coefficients and the dispersion are profiled out by the solver. The optimiser works on u, where
γ = T·u and T makes the centred columns of Z orthonormal, so their units and offsets do not matter.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._algebra import divide, each_problem, finite, only
from .._autodiff import moving, sparse_jvp
from .._float64 import in_float64
from .._pairs import from_bits, to_bits
from .._problem import INVALID_INPUT, Problem, Solution, rank_tolerance, wide
from .._solver.frozen import with_solution
from .._solver.square import invert
from . import inference
from .estimates import Estimates, Opened, Output, estimate
from .influence import factor

# On the gradient of the log-likelihood per row, in u.
GOAL, CONVERGED = 1e-10, 1e-6
LARGEST_LOG_WEIGHT = 150.0


class Search(NamedTuple):
    method: str
    optimizer: Any
    max_steps: int


def log_likelihood(fit: Opened, method: str) -> Array:
    return (inference.log_likelihood if method == "ml" else inference.reml_log_likelihood)(fit)


def _weights(problem: Problem, Z: Array, u: Array) -> Array:
    w, logs = problem.weights(), jnp.clip(Z @ u, -LARGEST_LOG_WEIGHT, LARGEST_LOG_WEIGHT)
    return jnp.where(jnp.isfinite(w), finite(w) * jnp.exp(logs), jnp.nan)


def _loss(u: Array, problem: Problem, Z: Array, method: str) -> Array:
    def finish(problem: Problem, solution: Solution) -> Array:
        fit = Opened(estimate(problem, solution, "classical", False))
        return -divide(finite(log_likelihood(fit, method)), lax.stop_gradient(fit.nobs))[0]

    weighted = problem.replace(w=_weights(problem, Z, u), single=False)
    return with_solution(finish, weighted, full=True, basis=True)


def _standardiser(problem: Problem, Z: Array, tolerance: float) -> tuple[Array, Array]:
    """T and the centre of Z. A combination of Z that is constant gets a zero column in T."""
    present = problem.weights() > 0
    highest, lowest = (only(present, s * Z, -jnp.inf).max(0, initial=-jnp.inf) for s in (1, -1))
    centre = jnp.where(highest == -lowest, highest, divide(only(present, Z).sum(0), present.sum()))
    design = Problem(Z - centre, jnp.zeros((len(Z), 1)), wide(present), tolerance=tolerance)

    def finish(design: Problem, solution: Solution) -> Array:
        return factor(design, solution) * jnp.sqrt(solution.nobs)

    return with_solution(finish, design, full=True, basis=True), centre


def _minimise(problem: Problem, Z: Array, search: Search) -> tuple[Array, Array]:
    """The optimum in u for one problem with standardised Z, and whether it was reached."""
    import optax

    loss = functools.partial(_loss, problem=problem, Z=Z, method=search.method)
    optimizer = optax.with_extra_args_support(search.optimizer or optax.lbfgs())

    def unfinished(state: tuple) -> Array:
        steps, _, _, _, slope, moved = state
        return (steps < search.max_steps) & (abs(slope).max(initial=0) > GOAL) & moved

    def step(state: tuple) -> tuple:
        steps, u, memory, value, slope, _ = state
        update, memory = optimizer.update(slope, memory, u, value=value, grad=slope, value_fn=loss)
        new = optax.apply_updates(u, update)
        new_value, new_slope = jax.value_and_grad(loss)(new)
        # Close to the optimum, a line search can no longer see the loss fall.
        stalled = (abs(new_slope).max() < CONVERGED / 100) & (new_value >= value)
        return steps + 1, new, memory, new_value, new_slope, ~stalled

    u = jnp.zeros(Z.shape[-1])
    start = 0, u, optimizer.init(u), *jax.value_and_grad(loss)(u), True
    _, u, _, _, slope, _ = lax.while_loop(unfinished, step, start)
    bounded = abs(only(problem.weights() > 0, Z @ u)).max(initial=0) < LARGEST_LOG_WEIGHT / 2
    return u, (abs(slope).max(initial=0) < CONVERGED) & bounded


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(method: str, problem: Problem, Z: Array, u: Array) -> Array:
    return u


@functools.partial(_optimum.defjvp, symbolic_zeros=True)
def _optimum_jvp(method: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The gradient g(u) vanishes at the optimum, so Hessian·du = −dg."""
    (problem, Z, _), u = primals, _optimum(method, *primals)
    gradient = jax.grad(functools.partial(_loss, method=method))
    hessian = jax.jacfwd(gradient)(u, problem, Z)
    moved = sparse_jvp(functools.partial(gradient, u), (problem, Z), moving(tangents)[:2])[1]
    return u, -invert(finite(hessian)) @ moved


class Found(NamedTuple):
    gamma: Array
    weights: Array
    dispersion: Array
    log_likelihood: Array
    estimates: Estimates
    converged: Array


def _checked(problem: Problem, Z: Array) -> tuple[Problem, Array]:
    """Z in float64 and finite. A bad row of it makes its weight bad, unless that is zero."""
    good, w = jnp.isfinite(Z).all(-1), problem.weights()
    return problem.replace(w=jnp.where(good, w, jnp.where(w == 0, 0, jnp.nan))), only(good, wide(Z))


def _search(problem: Problem, Z: Array, search: Search) -> tuple:
    tolerance = rank_tolerance(Z.dtype)
    problem, Z = _checked(problem, Z)
    T, centre = _standardiser(problem, Z, tolerance)
    return T, centre, *_minimise(problem, (Z - centre) @ T, search)


def _conclude(problem: Problem, Z: Array, searched: tuple, method: str) -> Found:
    (problem, Z), (T, centre, u, converged) = _checked(problem, Z), searched
    u = _optimum(method, problem, (Z - centre) @ T, u)
    gamma = T @ u
    # Where exp(Zγ) is out of the dtype's range, the fit gets the same weights at another scale.
    offset = centre @ gamma
    shift = jnp.where(abs(offset) < math.log(jnp.finfo(problem.dtype).max) / 2, 0, offset)
    given = problem.weights()
    logs = jnp.clip(Z @ gamma - shift, -3 * LARGEST_LOG_WEIGHT, 3 * LARGEST_LOG_WEIGHT)
    w = jnp.where(jnp.isfinite(given), finite(given) * jnp.exp(logs), jnp.nan)

    def finish(problem: Problem, solution: Solution) -> tuple[Estimates, Estimates]:
        precise = problem.replace(single=False)
        return tuple(estimate(p, solution, "classical", False) for p in (problem, precise))  # type: ignore[return-value]

    estimates, precise = with_solution(finish, problem.replace(w=w), full=True, basis=True)
    fit = Opened(precise)
    output = Output(estimates.status != INVALID_INPUT, problem.dtype, False)
    dispersion = divide(fit.rss, fit.nobs if method == "ml" else fit.df_resid, jnp.nan)
    return Found(
        output(gamma, False),
        output(jnp.where(w > 0, finite(w) * jnp.exp(shift), w), False),
        output(dispersion * jnp.exp(shift)),
        output(log_likelihood(fit, method)),
        estimates,
        converged & output.valid & (fit.df_resid[0] > 0) & (fit.rss[0] > 0),
    )


def fit_variance(problem: Problem, Z: Array, search: Search) -> Found:
    rank = Z.ndim - 2

    def searched(problem: Problem, Z: Array) -> Any:
        return to_bits(each_problem(functools.partial(_search, search=search), rank, problem, Z))

    def concluded(problem: Problem, Z: Array, bits: Any) -> Found:
        conclude = functools.partial(_conclude, method=search.method)
        return each_problem(conclude, rank, problem, Z, from_bits(bits))

    return in_float64(concluded, problem, Z, in_float64(searched, *lax.stop_gradient((problem, Z))))
