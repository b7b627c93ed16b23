"""Run a function in float64, derivatives included, whatever the caller's `jax_enable_x64`.

`with jax.enable_x64(True)` is not enough: transformations replay a program after the context has
closed. A region is a primitive that holds a function and reopens the context in each of its
rules. It is traced for good only when it is lowered, so it also learns the platform.

With x64 off, no float64 array may cross a region's boundary; see `bits.py` and
`double_float.py`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from . import backends, partitioning
from .autodiff import Result, replaced, sparse_jvp
from .records import PyTree


def to_float64(array: Array) -> Array:
    return array.astype(jnp.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    fun: Callable[..., list]  # of flat arrays
    portable: bool
    # Every input and output has the same leading axes, which `fun` broadcasts. `vmap` then adds
    # one more, so `fun` sees the whole batch and can branch on it.
    broadcasts: bool = False
    # For a function that is linear in all but its first `fixed` inputs: its transpose, from those
    # inputs and the cotangents, with None for each that is zero.
    transposed: Callable[[Sequence, Sequence], list] | None = None
    fixed: int = 0
    tangents: int = 0  # for the tangent of a region: how many of its last inputs are tangents
    partition_rule: partitioning.Rule | None = None

    def __repr__(self) -> str:
        return "float64"

    @functools.cached_property
    def traced(self) -> Any:
        return jax.jit(self.fun, inline=True)

    def derive(self, fun: Callable[..., list], **changes: Any) -> "Region":
        return Region(fun, self.portable, **changes)

    @contextlib.contextmanager
    def opened(self, name: str | None = None, partitioned: bool = False) -> Iterator[None]:
        with (
            jax.enable_x64(True),
            jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
            jax.default_matmul_precision("highest"),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            backends.portable_only(self.portable),
            backends.target("portable" if self.portable else name or backends.for_default_device()),
            backends.partitioned(partitioned),
        ):
            yield

    def __call__(self, *args: Array) -> list:
        avals = [jax.typeof(a) for a in args]
        with self.opened():
            shapes = self.traced.eval_shape(*map(_shape_of, avals))
        # Under shard_map, all operands must vary over the same mesh axes.
        varying = [a.manual_axis_type.varying for a in avals]
        missing = [tuple(frozenset().union(*varying) - v) for v in varying]
        cast = (
            jax.lax.pcast(a, axes, to="varying") if axes else a
            for a, axes in zip(args, missing, strict=True)
        )
        outputs = tuple((s.shape, s.dtype) for s in shapes)
        devices = (
            None if self.portable else partitioning.request_devices()
        )  # for nested regions too
        return _region_p.bind(*cast, region=self, outputs=outputs, devices=devices)


def _shape_of(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def in_float64(fun: Callable[..., Result], *args: PyTree, **properties: Any) -> Result:
    """`fun(*args)` as a region, for pytrees. `fun` must not close over traced values."""
    leaves, tree = jax.tree.flatten(args)
    result_tree = None

    def flat(*leaves: Array) -> list:
        nonlocal result_tree
        results, result_tree = jax.tree.flatten(fun(*jax.tree.unflatten(tree, leaves)))
        return results

    results = Region(flat, backends.portable_only.value, **properties)(*leaves)
    return jax.tree.unflatten(result_tree, results)  # type: ignore[arg-type]


def linear_map(
    forward: Callable[..., Result],
    backward: Callable[..., PyTree],
    fixed: PyTree,
    value: PyTree,
    symbolic_zeros: bool = False,
) -> Result:
    """`forward(fixed, value)`, linear in `value`, with `backward(fixed, ·)` as its transpose.

    Unlike `custom_vjp`, this keeps forward mode, and the custom rules inside both functions. With
    `symbolic_zeros`, a cotangent that is known to be zero arrives as None.
    """
    fixed_leaves, fixed_tree = jax.tree.flatten(fixed)

    def transposed(fixed: Sequence, cotangents: Sequence) -> list:
        if not symbolic_zeros:
            pairs = zip(cotangents, types, strict=True)
            cotangents = [jnp.zeros_like(like) if c is None else c for c, like in pairs]
        cotangent = jax.tree.unflatten(tree, cotangents)
        return jax.tree.leaves(backward(jax.tree.unflatten(fixed_tree, fixed), cotangent))

    result = in_float64(forward, fixed, value, transposed=transposed, fixed=len(fixed_leaves))
    types, tree = jax.tree.flatten(jax.tree.map(lambda a: _shape_of(jax.typeof(a)), result))
    return result


_region_p = Primitive("in_float64")
_region_p.multiple_results = True


@_region_p.def_impl
def _run(*args: Array, **params: object) -> list:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_region_p.bind, **params))(*args)


@_region_p.def_abstract_eval
def _result_types(*avals: ShapedArray, outputs: tuple, **_: object) -> list:
    mesh = max((a.sharding.mesh for a in avals), key=lambda mesh: mesh.size)
    sharding, varying = NamedSharding(mesh, PartitionSpec()), avals[0].manual_axis_type
    return [
        ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=varying)
        for shape, dtype in outputs
    ]


def _lower(
    platform: str | None,
    ctx: Any,
    *args: mlir.ir.Value,
    region: Region,
    **_: object,
) -> Sequence:
    name, fun = backends.for_platform(platform), region.traced
    axis_context = ctx.module_context.axis_context
    partitioned = partitioning.is_automatic(axis_context)
    if partitioned and not region.portable:
        # XLA would gather the operands of an opaque call, but it can partition plain operations.
        name = "portable"
        if region.partition_rule and partitioning.has_mesh(axis_context):
            rule = region.partition_rule
            fun = partitioning.partitioned(fun, region.derive, rule, ctx.avals_in, ctx.avals_out)
    with region.opened(name, partitioned):
        plain = [ShapedArray(a.shape, a.dtype) for a in ctx.avals_in]
        # `jax.export` passes its platform index and sizes to every call, as default integers.
        index = mlir.ir.RankedTensorType.get((), mlir.ir.IntegerType.get_signless(64))
        sizes = [stablehlo.convert(index, value) for value in ctx.dim_var_values]
        inner = ctx.replace(avals_in=plain, dim_var_values=sizes)
        return mlir.lower_fun(fun, multiple_results=True)(inner, *args)


mlir.register_lowering(_region_p, functools.partial(_lower, None))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_region_p, functools.partial(_lower, _platform), platform=_platform)


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, region: Region, **_: object
) -> tuple:
    args = [
        a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(args, axes, strict=True)
    ]
    if region.broadcasts:
        results = region(
            *(a[None] if axis is None else a for a, axis in zip(args, axes, strict=True))
        )
        shared = [len(r) == 1 for r in results]
        results = [r[0] if same else r for r, same in zip(results, shared, strict=True)]
        return results, [None if same else 0 for same in shared]

    in_axes = [None if axis is None else 0 for axis in axes]
    transposed = None
    if (original := region.transposed) and None not in in_axes[region.fixed :]:
        transposed = jax.vmap(original, (tuple(in_axes[: region.fixed]), 0))

    fun = jax.vmap(region.traced, in_axes)
    kept = {"fixed": region.fixed, "tangents": region.tangents}
    results = region.derive(fun, transposed=transposed, **kept)(*args)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence, *, region: Region, **_: object) -> tuple:
    results = region(*primals)
    result_tangents = [ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results]
    places = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero]
    real = [j for j, r in enumerate(results) if jnp.issubdtype(r.dtype, jnp.floating)]
    if not places or not real:
        return results, result_tangents
    count = len(primals)

    def tangent(*flat: Array) -> list:
        given = replaced([None] * count, places, flat[count:])
        everything = sparse_jvp(region.traced, flat[:count], tuple(given))[1]
        return [everything[j] for j in real]

    found = region.derive(tangent, tangents=len(places))(*primals, *(tangents[i] for i in places))
    return results, replaced(result_tangents, real, found)


def _transpose(cotangents: Sequence, *args: PyTree, region: Region, **_: object) -> list:
    places = [i for i, a in enumerate(args) if ad.is_undefined_primal(a)]
    known = [i for i in range(len(args)) if i not in places]
    live = [j for j, c in enumerate(cotangents) if type(c) is not ad.Zero]
    nothing = [None] * len(args)
    if not live:
        return nothing
    if (own := region.transposed) is not None:

        def by_own(*flat: Array) -> list:
            given = replaced([None] * len(cotangents), live, flat[region.fixed :])
            return own(flat[: region.fixed], given)

        found = region.derive(by_own)(*args[: region.fixed], *(cotangents[j] for j in live))
        return replaced(nothing, places, [found[i - region.fixed] for i in places])
    shapes = [_shape_of(args[i].aval) for i in places]

    def transposed(*flat: Array) -> list:
        def linear(*unknown: Array) -> list:
            values = replaced(nothing, known + places, flat[: len(known)] + unknown)
            results = region.traced(*values)
            return [results[j] for j in live]

        return list(jax.linear_transpose(linear, *shapes)(list(flat[len(known) :])))

    found = region.derive(transposed)(*(args[i] for i in known), *(cotangents[j] for j in live))
    return replaced(nothing, places, found)


def _prune(is_used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drop the tangents that no used result depends on, so that no backward pass runs for them.

    All other inputs stay, as the trace for another platform may read them.
    """
    equation = rest[-1]  # later versions of JAX pass more before it
    region, inputs = equation.params["region"], equation.invars
    if not (any(is_used) and region.tangents):
        return [any(is_used)] * len(inputs), equation if any(is_used) else None
    shapes, primals = [_shape_of(v.aval) for v in inputs], len(inputs) - region.tangents
    with region.opened():
        is_read = partial_eval.dce_jaxpr(region.traced.trace(*shapes).jaxpr.jaxpr, is_used)[1]
    is_kept = [i < primals or read for i, read in enumerate(is_read)]
    if all(is_kept):
        return is_kept, equation

    def pruned(*flat: Array) -> list:
        given = iter(flat)
        args = (
            next(given) if on else jnp.zeros_like(s) for on, s in zip(is_kept, shapes, strict=True)
        )
        return list(compress(region.traced(*args), is_used))

    changes = {
        "region": region.derive(pruned, tangents=sum(is_kept) - primals),
        "outputs": tuple(compress(equation.params["outputs"], is_used)),
    }
    return is_kept, equation.replace(
        invars=list(compress(inputs, is_kept)),
        outvars=list(compress(equation.outvars, is_used)),
        params=equation.params | changes,
    )


partial_eval.dce_rules[_region_p] = _prune
batching.primitive_batchers[_region_p] = _batch
ad.primitive_jvps[_region_p] = _jvp
ad.primitive_transposes[_region_p] = _transpose
