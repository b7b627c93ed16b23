"""When the normal equations can be trusted. Every back end judges its first pass by these numbers.

They refer to three quantities, for A = X'WX + Λ:

- the *inflation*, trace(A⁻¹) once A is scaled to a unit diagonal. It lies between κ²/P and Pκ², and
  is P for orthogonal columns. The Cholesky factor has a relative error of about u · inflation.
- the *scale*, y'Wy + Σ A_jj β_j²: the size of the terms that cancel in the residual sum.
- u = 1e-16 · growth, the rounding error of a moment.
"""

import math
from typing import NamedTuple

from .._core.rows import Rows

ROUNDING = 1e-16

# The inverse of a moment is multiplied by inflations of up to 1e11 and by other moments. This keeps
# such products, and the terms of the moment itself, 100 orders of magnitude inside float64's range.
SMALLEST_MOMENT = 1e-200

# Leverage has an error of some hundred eps. A row with less than this between it and 1 determines
# its own fit: nothing is left to predict it from.
LEAST_ONE_MINUS_LEVERAGE = 1e-13

# float32 data lose a direction at an inflation of 1/(2 eps)² = 2e13. Staying 100 times below that
# leaves every decision on rank to QR.
MOST_INFLATION = 1e11

# Heavy rows that hide a direction cost u · inflation, which no refinement of a factor recovers.
MOST_MERGED_INFLATION = 1e10

# A weight that has decayed below this is gone: the covariance that it leaves would soon overflow.
LEAST_WEIGHT_IN_FLOAT32, LEAST_WEIGHT_IN_FLOAT64 = 1e-60, 1e-280
# QR must see such a weight, also in a column whose values are 1e5.
SMALLEST_MERGED_MOMENT_IN_FLOAT32 = 1e10 * LEAST_WEIGHT_IN_FLOAT32

# A column of which less than this share is outside the basic ones is taken to depend on them, until
# the rows have been checked. It is far above the rounding of a share, and far below any that an
# accepted basis can hold.
LEAST_PIVOT = 1e-10
# Null vectors are not refined, so their error is u · inflation. With this much for each column, it
# stays within a digit of QR's in float64, and a dependence that holds only up to the rounding of
# float32 data still has one answer.
MOST_MEAN_INFLATION = 100.0

NEVER = -1.0  # a `least_rss_share` that no problem falls below


class Tolerances(NamedTuple):
    inflation_for_qr: float  # from here on, the factor is no use
    inflation_for_cholesky_qr2: float  # above this, the factor is computed again, from X·F
    # The solution is refined from its residuals if any of these three applies:
    inflation_for_refinement: float  # the inflation is above this
    least_rss_share: float  # rss / scale is below this
    drift: float  # drift · inflation · trace(A⁻¹) · scale is above ‖β‖²
    smallest_moment: float  # a smaller sum of squares, other than zero, needs QR
    may_overflow: bool  # whether valid data can have moments that are not finite
    # The most for the basic columns of a singular problem, after it is multiplied by the ratio of
    # the largest to the smallest A_jj in the dependence. That is how a least norm magnifies errors.
    inflation_for_null_space: float
    null_space_rounding: float  # times the inflation, bounds the error of a unit null vector


def growth(rows: Rows) -> float:
    """Sums run in blocks of about 64 rows, whose errors then add like a random walk."""
    return math.sqrt(1 + rows.n / 64)


def tolerances(rows: Rows, *, is_single: bool, complete: bool, merged: bool = False) -> Tolerances:
    """For results in float32 or float64. A `complete` solution needs a good factor and rss too.

    Rows that are `merged` over time may have decayed, and cannot be read again.
    """
    walk = growth(rows)
    # Cholesky QR twice needs X·F to be nearly orthonormal: u · inflation ≤ 0.01.
    for_qr = min(MOST_MERGED_INFLATION if merged else MOST_INFLATION, 1e14 / walk)
    # Below u · inflation = 1e-8, the factor's error vanishes in float32's rounding of 6e-8.
    for_cholesky_qr2 = 1e8 / walk
    # The squares of float32 values, times a float32 weight, stay below 1e116.
    may_overflow = any(a is not None and a.dtype.itemsize > 4 for a in (rows.X, rows.y, rows.w))

    if is_single:
        return Tolerances(
            inflation_for_qr=for_qr,
            inflation_for_cholesky_qr2=for_cholesky_qr2,
            inflation_for_refinement=for_cholesky_qr2,
            # The rss has an error of u · scale, which must stay below 1e-7 of it.
            least_rss_share=1e-9 * walk if complete else NEVER,
            # In the user's units, ‖δβ‖² ≈ u² · inflation · trace(A⁻¹) · scale. Allow (1e-8)² ‖β‖².
            drift=ROUNDING * walk**2,
            smallest_moment=SMALLEST_MERGED_MOMENT_IN_FLOAT32 if merged else SMALLEST_MOMENT,
            may_overflow=may_overflow,
            inflation_for_null_space=for_cholesky_qr2,
            null_space_rounding=10 * ROUNDING * walk,
        )

    # float64 results must be within a digit of QR's, which loses κ where these equations lose κ².
    if complete:  # a mean inflation of 32 is about κ = 6
        for_cholesky_qr2 = min(for_cholesky_qr2, 32.0 * rows.P)
    return Tolerances(
        inflation_for_qr=for_qr,
        inflation_for_cholesky_qr2=for_cholesky_qr2,
        # An excess of 6 over orthogonal columns keeps the inverse's eigenvalues below 8.
        inflation_for_refinement=min(for_cholesky_qr2, rows.P + 6.0),
        # The rss then loses a factor of 50, where QR's loses √50.
        least_rss_share=0.02 if complete else NEVER,
        drift=1e-8,  # as above, for (1e-12)² ‖β‖²
        smallest_moment=SMALLEST_MOMENT,
        may_overflow=may_overflow,
        inflation_for_null_space=MOST_MEAN_INFLATION * rows.P,
        null_space_rounding=10 * ROUNDING * walk,
    )
