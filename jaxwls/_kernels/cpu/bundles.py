"""Small matrices whose entries are `Lanes`: one problem in each lane."""

from .simd import Lanes, Pointer, inlined, jitable, splat, where


@inlined
def dot(left: Pointer, left_step: int, right: Pointer, right_step: int, count: int) -> Lanes:
    value = splat(0.0)
    while count > 0:
        value += left[0] * right[0]
        left, right, count = left + left_step, right + right_step, count - 1
    return value


@inlined
def four_dots(
    left: Pointer, apart: int, left_step: int, right: Pointer, right_step: int, count: int
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Of four vectors `apart` with one. A single sum would wait for each of its additions."""
    a = b = c = d = splat(0.0)
    while count > 0:
        common = right[0]
        a, b = a + left[0] * common, b + left[apart] * common
        c, d = c + left[2 * apart] * common, d + left[3 * apart] * common
        left, right, count = left + left_step, right + right_step, count - 1
    return a, b, c, d


@jitable
def apply_factor(out: Pointer, F: Pointer, transpose: bool, v: Pointer, P: int, k: int) -> None:
    """out = Fv or F'v for upper triangular F, in an order that lets `out` be `v`."""
    for turn in range(P):
        i = P - 1 - turn if transpose else turn
        row, step, first, count = (
            (F + i, P, 0, i + 1) if transpose else (F + i * (P + 1), 1, i, P - i)
        )
        to, source = out + i * k, v + first * k
        for j in range(0, k - 3, 4):
            to[j], to[j + 1], to[j + 2], to[j + 3] = four_dots(source + j, 1, k, row, step, count)
        for j in range(k & -4, k):
            to[j] = dot(source + j, k, row, step, count)


@jitable
def inflations(F: Pointer, diagonal: Pointer, P: int) -> tuple[Lanes, Lanes]:
    """The inflation of `tolerances.py`, and trace(FF'), for upper triangular F."""
    inflation = variance = splat(0.0)
    for i in range(P):
        row = F + (i * P + i)
        squares = where(diagonal[i] == 0.0, 0.0, dot(row, 1, row, 1, P - i))
        inflation, variance = inflation + squares * diagonal[i], variance + squares
    return inflation, variance


@jitable
def scale_and_norm(
    squares: Lanes, coef: Pointer, step: int, diagonal: Pointer, P: int
) -> tuple[Lanes, Lanes]:
    """The scale of `tolerances.py` and ‖β‖², for one target."""
    scale, norm = squares, splat(0.0)
    for i in range(P):
        square = coef[i * step] * coef[i * step]
        scale, norm = scale + square * diagonal[i], norm + square
    return scale, norm


@inlined
def larger_ratio(so_far: Lanes, scale: Lanes, rss: Lanes) -> Lanes:
    """Of that and scale / rss. A target that is zero or NaN does not count."""
    ratio = scale / where(rss > 0.0, rss, 0.0)
    return where(ratio > so_far, ratio, so_far)
