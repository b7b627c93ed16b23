"""Small matrices whose entries are `Lanes`: one problem in each lane."""

from .simd import Lanes, Pointer, inlined, jitable, splat, where


@inlined
def dot(left: Pointer, left_step: int, right: Pointer, right_step: int, count: int) -> Lanes:
    value = splat(0.0)
    while count > 0:
        value += left[0] * right[0]
        left, right, count = left + left_step, right + right_step, count - 1
    return value


@jitable
def inflations(F: Pointer, diagonal: Pointer, P: int) -> tuple[Lanes, Lanes]:
    """The inflation of `tolerances.py`, and trace(FF'), for upper triangular F."""
    inflation = variance = splat(0.0)
    for i in range(P):
        row = F + (i * P + i)
        squares = where(diagonal[i] == 0.0, 0.0, dot(row, 1, row, 1, P - i))
        inflation, variance = inflation + squares * diagonal[i], variance + squares
    return inflation, variance
