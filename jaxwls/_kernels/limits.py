"""When the normal equations can be trusted. Every fast pass is judged by these numbers.

They refer to the inflation, trace(G⁻¹) for G = X'WX + Λ scaled to a unit diagonal, which lies
between κ²/P and Pκ²; and to the scale, y'Wy + Σ G_jj β_j², the size of the terms that cancel in
the residual sum.
"""

import math
from typing import NamedTuple

from .._problem import Problem

# Below this a sum of squares has lost bits to underflow, or its inverse may overflow.
SMALLEST_MOMENT = 1e-200

# A row with 1 − leverage below this determines its own fit: nothing is left to predict it from.
LEAST_SLACK = 1e-13


class Limits(NamedTuple):
    trust: float  # inflation above which the careful solver takes over
    whiten: float  # inflation above which the factor is computed again, from X·basis
    # The solution is refined from its residuals if any of these three applies:
    refine: float  # the inflation is above this
    cancellation: float  # rss / scale is below this
    drift: float  # inflation · trace((X'WX + Λ)⁻¹) · scale · this > ‖β‖²
    overflow: float  # 1 if moments can overflow on valid data


def limits(problem: Problem, full: bool) -> Limits:
    growth = math.sqrt(1 + problem.n / 64)  # of the rounding error in a blocked sum of n terms
    trust, whiten, drift = min(1e11, 1e14 / growth), 1e8 / growth, 1e-16 * growth**2
    data = problem.X, problem.y, problem.w
    overflow = float(any(a is not None and a.dtype.itemsize > 4 for a in data))
    if problem.single:
        return Limits(trust, whiten, whiten, 1e-9 * growth if full else -1.0, drift, overflow)
    # To stay within a digit of QR, only nearly orthogonal columns can do without a second pass.
    whiten = min(whiten, 32.0 * problem.P) if full else whiten
    refine = min(whiten, problem.P + 6.0)
    return Limits(trust, whiten, refine, 0.02 if full else -1.0, 1e-8, overflow)
