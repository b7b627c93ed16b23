"""The matrix product that every kernel here is built on."""

from numba import types
from numba.core import cgutils

from .compiler import routine
from .simd import FUSED, INT, LANES, VECTOR, Builder, Pointer, Value, emit_splat, instruction

WIDTH = 3  # registers across a block: LANES x 3 sums and their operands just fit the register file
HEIGHTS = (1, LANES // 2, LANES)
DENSE = 1 << 40  # a band that limits nothing


def _emit_block(b: Builder, height: int, width: int, args: tuple[Value, ...]) -> None:
    C, c_row, A, a_row, a_step, B, b_row, depth, add = args

    def register(base: Value, row: Value, stride: Value, column: int) -> Value:
        at = b.gep(base, [b.add(b.mul(row, stride), INT(column * LANES))])
        return b.bitcast(at, VECTOR.as_pointer())

    cells = [(i, j) for i in range(height) for j in range(width)]
    # A small block has too few sums to hide the latency of an addition, so it keeps several sets.
    copies = max(1, min(4, 8 // len(cells)))
    sums = [
        {cell: cgutils.alloca_once_value(b, VECTOR(None)) for cell in cells} for _ in range(copies)
    ]

    def step(t: Value, into: dict[tuple[int, int], Value]) -> None:
        right = [b.load(register(B, t, b_row, j), align=8) for j in range(width)]
        for i in range(height):
            left = emit_splat(b, b.load(b.gep(A, [b.add(b.mul(INT(i), a_row), b.mul(t, a_step))])))
            for j in range(width):
                term = b.fmul(left, right[j], flags=FUSED)
                b.store(b.fadd(b.load(into[i, j]), term, flags=FUSED), into[i, j])

    def loop(begin: Value, end: Value, sets: list[dict[tuple[int, int], Value]]) -> None:
        with cgutils.for_range_slice(b, begin, end, INT(len(sets))) as (t, _):
            for offset, into in enumerate(sets):
                step(b.add(t, INT(offset)), into)

    whole = b.and_(depth, INT(-copies))
    loop(INT(0), whole, sums)
    if copies > 1:
        loop(whole, depth, sums[:1])
    values = {}
    for cell in cells:
        values[cell] = b.load(sums[0][cell])
        for other in sums[1:]:
            values[cell] = b.fadd(values[cell], b.load(other[cell]))
    with b.if_else(add) as branches:
        for branch, adds in zip(branches, (True, False), strict=True):
            with branch:
                for (i, j), value in values.items():
                    at = register(C, INT(i), c_row, j)
                    b.store(b.fadd(value, b.load(at, align=8)) if adds else value, at, align=8)


@instruction(types.void)
def _block(b: Builder, rows: Value, registers: Value, *args: Value) -> None:
    """The smallest block that covers `rows`, `registers` wide, summed in registers."""
    shape = INT(0)
    for height in HEIGHTS[:-1]:
        shape = b.add(shape, b.zext(b.icmp_signed(">", rows, INT(height)), INT))
    done = b.append_basic_block()
    switch = b.switch(b.add(b.mul(shape, INT(WIDTH)), registers), done)
    for index, height in enumerate(HEIGHTS):
        for width in range(1, WIDTH + 1):
            b.position_at_end(case := b.append_basic_block())
            switch.add_case(index * WIDTH + width, case)
            _emit_block(b, height, width, args)
            b.branch(done)
    b.position_at_end(done)


@routine
def multiply(
    C: tuple[Pointer, int],
    A: tuple[Pointer, int, int],
    B: tuple[Pointer, int],
    shape: tuple[int, int, int],
    add: bool,
    lower: int,
    band: int,
) -> int:
    """C = AB, or C += AB. Each matrix is a pointer and its strides.

    `shape` is (rows, columns, depth); rows and columns are rounded up to whole blocks. Only
    C[i, j] with j ≤ i + `lower` is needed, and B[t, j] is zero for t > j + `band`.
    """
    rows, columns, depth = shape
    j = 0
    while j < columns:
        end = min(j + WIDTH * LANES, columns)
        i = max(0, j - lower) // LANES * LANES
        while i < rows:
            registers = (min(end, min(i + LANES, rows) + lower) - j + LANES - 1) // LANES
            _block(
                rows - i,
                registers,
                C[0] + (i * C[1] + j),
                C[1],
                A[0] + i * A[1],
                A[1],
                A[2],
                B[0] + j,
                B[1],
                min(depth, end + band),
                add,
            )
            i += LANES
        j = end
    return 0
