"""Plain stacks of problems: the main job."""

import jax
import numpy as np

import jaxwls

from .accuracy import error
from .peers import NORMAL, ORTHOGONAL, bound, fastest
from .tools import ON_GPU, milliseconds, problems, ratio, row, size, table

OURS = ("jax", jaxwls.solve)
SIZES = [(16, 3), (64, 4), (128, 8), (256, 16), (512, 32), (1024, 64)]
BATCHES = (
    [2**20, 2**18, 2**16, 2**14, 2**12, 2**10] if ON_GPU else [65536, 16384, 8192, 2048, 512, 128]
)
SHAPES = [(batch, *rest) for batch, rest in zip(BATCHES, SIZES, strict=True)]
BETWEEN = [
    (50_000, 21, 1),
    (30_011, 37, 2),
    (9000, 100, 6),
    (5003, 77, 11),
    (1000, 300, 23),
    (150, 701, 47),
]


def float32():
    ratios("float32", SHAPES, np.float32)


def peers():
    """Every peer's time and error."""
    everyone = {"jaxwls": OURS} | NORMAL | ORTHOGONAL
    table("Forward, float32: ms, relative error, time over jaxwls's", "solver", *map(size, SHAPES))
    data, ours = [problems(*shape) for shape in SHAPES], []
    for name, peer in everyone.items():
        cells = []
        for i, arrays in enumerate(data):
            fun, *args = bound(peer, arrays)
            time = milliseconds(fun, *args)
            ours.append(time)
            cells.append(f"{time:.3g}, {error(fun(*args), *arrays):.0e}, {ratio(time, ours[i])}")
        row(name, *cells)


def ratios(title, shapes, dtype):
    header = "jaxwls", "fastest peer", "ratio"
    table(f"{title}, ms: forward, then with gradients", "batch × n × p", *header, *header)
    gains = []
    for shape in shapes:
        arrays, cells = problems(*shape, dtype=dtype), []
        for gradient in (False, True):
            ours, peer = (fastest(some, arrays, gradient) for some in ([OURS], NORMAL.values()))
            cells += ours, peer, ratio(peer, ours)
            gains.append(peer / ours)
        row(size(shape), *cells)
    means = np.exp(np.log(gains).reshape(-1, 2).mean(0))
    row("geometric mean", "", "", ratio(means[0], 1), "", "", ratio(means[1], 1))


def between():
    ratios(
        "Sizes in between, float32",
        [(b * (8 if ON_GPU else 1), n, p) for b, n, p in BETWEEN],
        np.float32,
    )


def float64():
    with jax.enable_x64(True):
        ratios("float64", SHAPES, np.float64)
