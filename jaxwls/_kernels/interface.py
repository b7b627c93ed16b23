"""The one interface between the solver and the back ends.

A `Pass` has a reference in plain JAX, whose signature is the pass's: arrays and records by
position, and static options by keyword. A back end registers a `Kernel` with the same signature,
and says which inputs it takes. For all others, the reference runs.
"""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from .._core.rows import Rows
from .._jax import backends
from .._jax.autodiff import with_tangent_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Kernel(NamedTuple):
    run: Callable
    understands: frozenset[str]  # of `Rows.features`
    applies: Callable[..., bool]  # to these arguments; for limits on sizes


class Pass(Generic[Arguments, Result]):
    def __init__(
        self,
        reference: Callable[Arguments, Result],
        *,
        in_tiles: Callable[..., Result] | None = None,
        differentiable: bool = False,
    ) -> None:
        """Without a kernel, `in_tiles(reference, *args)` runs the reference in bounded memory.

        If the pass is `differentiable`, its derivatives are those of the whole reference.
        """
        self.reference, self.in_tiles, self.differentiable = reference, in_tiles, differentiable
        self.kernels: dict[str, Kernel] = {}

    def kernel(
        self,
        backend: str,
        *,
        understands: Iterable[str] = (),
        applies: Callable[..., bool] = lambda *args, **options: True,
    ) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
        """A decorator that registers a back end's kernel for this pass."""

        def register(run: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
            self.kernels[backend] = Kernel(run, frozenset(understands), applies)
            return run

        return register

    def has_kernel(self, *args: Arguments.args, **options: Arguments.kwargs) -> bool:
        """Whether the back end that is being traced for takes these arguments."""
        backend = backends.target.value
        if backend == "portable" or any(a.size == 0 for a in jax.tree.leaves(args)):
            return False
        importlib.import_module(f"{__package__}.{backend}")  # which registers its kernels
        if (kernel := self.kernels.get(backend)) is None:
            return False
        understood = all(a.features <= kernel.understands for a in args if isinstance(a, Rows))
        return understood and kernel.applies(*args, **options)

    def __call__(self, *args: Arguments.args, **options: Arguments.kwargs) -> Result:
        if self.in_tiles is None or self.has_kernel(*args, **options):
            return self.on_tile(*args, **options)
        reference = functools.partial(self.reference, **options)
        return self._run(functools.partial(self.in_tiles, reference), args, options)

    def on_tile(self, *args: Arguments.args, **options: Arguments.kwargs) -> Result:
        """For rows that are few enough already. Each further loop would take time to compile."""
        if not self.has_kernel(*args, **options):
            return self.reference(*args, **options)
        kernel = self.kernels[backends.target.value]
        return self._run(functools.partial(kernel.run, **options), args, options)

    def _run(self, quick: Callable[..., Result], args: tuple, options: dict) -> Result:
        reference = functools.partial(self.reference, **options)
        return with_tangent_of(reference, quick, *args) if self.differentiable else quick(*args)


def readable(array: Array) -> Array:
    """Kernels read the four common float types as they are; the rest is widened exactly."""
    if array.dtype in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
        return array
    return array.astype(jnp.float32 if array.dtype.itemsize < 4 else jnp.float64)
