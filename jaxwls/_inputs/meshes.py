"""Arrays on a mesh with explicit axes, the default of `jax.make_mesh`."""

import functools
from collections.abc import Callable

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .._jax.records import PyTree


def automatic(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Leave the layout inside `fun` to XLA. A result is sharded like the leading axes it keeps."""

    @functools.wraps(fun)
    def call(*args: PyTree, **static: object) -> PyTree:
        types = [t for t in map(jax.typeof, jax.tree.leaves(args)) if t.sharding.mesh.explicit_axes]
        if not types:
            return fun(*args, **static)
        source = max(types, key=lambda t: (any(t.sharding.spec), t.ndim))
        mesh, bound = source.sharding.mesh, functools.partial(fun, **static)

        def sharding(result: jax.ShapeDtypeStruct) -> NamedSharding:
            kept = next(
                i for i in range(result.ndim, -1, -1) if result.shape[:i] == source.shape[:i]
            )
            return NamedSharding(mesh, PartitionSpec(*source.sharding.spec[:kept]))

        inner = functools.partial(jax.sharding.auto_axes, bound, axes=mesh.explicit_axes)
        with jax.sharding.use_abstract_mesh(mesh):
            shapes = jax.eval_shape(inner(out_sharding=PartitionSpec()), *args)
            return inner(out_sharding=jax.tree.map(sharding, shapes))(*args)

    return call
