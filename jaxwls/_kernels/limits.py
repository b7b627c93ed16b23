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
    cancellation: float  # rss / scale below which the residuals are computed row by row
    drift: float  # so they are if inflation · trace((X'WX + Λ)⁻¹) · scale · drift > ‖β‖²
    overflow: float  # 1 if moments can overflow on valid data


def limits(problem: Problem, full: bool) -> Limits:
    growth = math.sqrt(1 + problem.n / 64)  # of the rounding error in a blocked sum of n terms
    whiten = 1e8 / growth
    if full and not problem.single:
        whiten = min(whiten, 32.0 * problem.P)  # keep the covariance within a digit of QR's
    return Limits(
        trust=min(1e11, 1e14 / growth),
        whiten=whiten,
        cancellation=2.0 if not problem.single else 1e-9 * growth if full else -1.0,
        drift=1e-16 * growth**2,
        overflow=float(any(a is not None and a.dtype.itemsize == 8 for a in _data(problem))),
    )


def _data(problem: Problem) -> tuple:
    return problem.X, problem.y, problem.w
