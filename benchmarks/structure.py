"""Shared, tall, wide, grouped, rolling and streamed problems, each beside its own best peer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import polars_ols  # noqa: F401  (adds `least_squares` to polars)
import torch

import jaxwls

from .peers import NORMAL, fastest, jax_cholesky, torch_cholesky, torch_lu
from .tools import milliseconds, problems, ratio, row, table, to_jax

SOLVERS = (
    ("jax", jax_cholesky),
    ("jax", jnp.linalg.solve),
    ("torch", torch_cholesky),
    ("torch", torch_lu),
)


def shared_design(solve, X, y, w):
    p = X.shape[1]
    gram = (w @ (X[:, :, None] * X[:, None]).reshape(-1, p * p)).reshape(-1, p, p)
    return solve(gram, ((w * y) @ X)[..., None])[..., 0]


def many_targets(solve, X, Y, w):
    weighted = (X * w[..., None]).mT
    return solve(weighted @ X, weighted @ Y)


def many_ys(solve, X, y, w):
    weighted = X * w[:, None]
    return solve(weighted.T @ X, (y @ weighted).T).T


def dual_ridge(solve, X, Y, w):
    diagonal = torch.diag_embed if isinstance(w, torch.Tensor) else jax.vmap(jnp.diag)
    return X.mT @ solve(X @ X.mT + diagonal(1 / w), Y)


def forms(fun):
    return [(library, functools.partial(fun, solve)) for library, solve in SOLVERS]


def random(*shapes):
    """X, y and w of these shapes."""
    rng = np.random.default_rng(0)
    X, y = (rng.standard_normal(shape, np.float32) for shape in shapes[:2])
    return X, y, 0.5 + rng.random(shapes[2], np.float32)


def cases():
    plain, targets = jaxwls.solve, functools.partial(jaxwls.solve, multi_target=True)
    for name, (batch, n, p) in {
        "370,000 × 160 × 7": (370_000, 160, 7),
        "1,000 × 2,048 × 32": (1000, 2048, 32),
    }.items():
        yield f"one X, {name}", plain, forms(shared_design), random((n, p), (batch, n), (batch, n))
    yield (
        "one X and w, 1,024 × 3, 1,000 targets",
        targets,
        forms(many_targets),
        random((1024, 3), (1024, 1000), (1024,)),
    )
    yield (
        "one X and w, 100,000 × 160 × 7",
        plain,
        forms(many_ys),
        random((160, 7), (100_000, 160), (160,)),
    )
    yield "tall, 32 × 131,072 × 3", plain, NORMAL.values(), problems(32, 131_072, 3)
    yield "tall, 100,000 × 11", plain, NORMAL.values(), problems(100_000, 11)
    for p in (2560, 16_000):
        head = functools.partial(targets, ridge=1.0)
        yield (
            f"wide, 8 × 75 × {p:,}, 5 targets",
            head,
            forms(dual_ridge),
            random((8, 75, p), (8, 75, 5), (8, 75)),
        )
    yield "large p, 32 × 1,024 × 128", plain, NORMAL.values(), problems(32, 1024, 128)
    yield "large p, 8,192 × 1,024", plain, NORMAL.values(), problems(8192, 1024)


def from_shapes():
    compare("Structure", cases())


def compare(title, cases):
    header = "jaxwls", "fastest peer", "ratio"
    table(f"{title}, float32, ms: forward, then with gradients", "problem", *header, *header)
    for name, ours, peers, arrays in cases:
        cells = []
        for gradient in (False, True):
            mine, peer = (fastest(some, arrays, gradient) for some in ([("jax", ours)], peers))
            cells += mine, peer, ratio(peer, mine)
        row(name, *cells)


def by_segments(groups, count, X, y, w):
    weighted = X * w[:, None]
    terms = weighted[:, :, None] * X[:, None], (weighted * y[:, None])[..., None]
    return jax_cholesky(*(jax.ops.segment_sum(a, groups, count) for a in terms))[..., 0]


def coef_of(fun, **options):
    """An eager call makes the whole `Fit`. Waiting on that would convert it for JAX as well."""
    return lambda *arrays: fun(*arrays, **options).coef


def series():
    X, y, w = arrays = problems(200_000, 8, dtype=np.float64)
    groups = np.random.default_rng(1).integers(0, 4000, len(y), np.int32)
    frame = pl.DataFrame(X).with_columns(y=y, w=w, group=groups)
    target, columns = pl.col("y").least_squares, [pl.col(name) for name in frame.columns[:8]]
    options = {"sample_weights": pl.col("w"), "mode": "coefficients"}

    def show(name, ours, peer_name, peer):
        row(name, ours, peer_name, peer, ratio(peer, ours))

    table("200,000 × 8 in float64, ms", "job", "jaxwls", "peer", "its time", "ratio")
    for window in (20, 250, 5000, None):
        ours = milliseconds(coef_of(jaxwls.rolling, window=window), *arrays)
        expression = target.rolling_ols(
            *columns, window_size=window or len(y), min_periods=8, **options
        )
        show(
            f"`rolling`, window {window}",
            ours,
            "polars-ols",
            milliseconds(frame.select, expression),
        )
    ours = milliseconds(coef_of(jaxwls.grouped, groups=groups), *arrays)
    by_polars = milliseconds(frame.group_by("group").agg, target.wls(*columns, **options))
    show("`grouped`, 4,000 groups", ours, "polars-ols", by_polars)
    with jax.enable_x64(True):
        mine = [("jax", lambda *a: jaxwls.grouped(*a, groups=groups, num_groups=4000).coef)]
        peer = [("jax", functools.partial(by_segments, groups, 4000))]
        show("the same", ours, "`segment_sum`", fastest(peer, arrays))
        show(
            "with gradients",
            fastest(mine, arrays, True),
            "`segment_sum`",
            fastest(peer, arrays, True),
        )

    chunk = to_jax(*problems(1_000_000, 16))

    def streamed():
        stream = jaxwls.Stream.empty(16)
        for _ in range(100):
            stream = stream.update(*chunk)
        return stream.fit().coef

    ours, peer = milliseconds(streamed), 100 * milliseconds(jaxwls.solve, *chunk)
    table(
        "100 chunks of 1,000,000 × 16 in float32, ms",
        "`Stream`",
        "`solve` on each",
        "share of its speed",
    )
    row(ours, peer, f"{peer / ours:.0%}")


def scaling():
    def grouped(X, y, w):
        count = len(y) // 50
        return jaxwls.grouped(X, y, w, groups=jnp.arange(len(y)) % count, num_groups=count).coef

    jobs = {
        "batch of 128 × 8, from 8,192": (jaxwls.solve, (8192, 128, 8)),
        "rows of 16 columns, from 1,000,000": (jaxwls.solve, (1_000_000, 16)),
        "`grouped`, from 200,000 × 8": (grouped, (200_000, 8)),
        "`rolling`, from 200,000 × 8": (
            lambda *a: jaxwls.rolling(*a, window=250).coef,
            (200_000, 8),
        ),
    }
    header = "time", "working memory", "working memory over X, at the larger size"
    table("Ten times the size, float32", "what grows", *header)
    for name, (fun, (first, *rest)) in jobs.items():
        times, memories = [], []
        for count in (first, 10 * first):
            args = to_jax(*problems(count, *rest))
            program = jax.jit(fun).lower(*args).compile()
            times.append(milliseconds(program, *args))
            memories.append(program.memory_analysis().temp_size_in_bytes)
        row(
            name, ratio(*times[::-1]), ratio(*memories[::-1]), f"{memories[1] / args[0].nbytes:.2g}"
        )
