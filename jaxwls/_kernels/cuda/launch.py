"""A launch of a Triton kernel as a JAX primitive.

Triton and jax-triton are imported only when the primitive is lowered for a GPU, so work on a CPU
never depends on them.
"""

import contextlib
import dataclasses
import importlib
import inspect
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: str  # the name of a module in `kernels/`, and of its entry
    programs: int
    warps: int
    constants: tuple[tuple[str, Any], ...]
    results: tuple[jax.ShapeDtypeStruct, ...]

    def __call__(self, *operands: ArrayLike) -> list[Array]:
        return launch_p.bind(*operands, launch=self)

    def load(self) -> Any:
        return getattr(importlib.import_module(f"{__package__}.kernels.{self.kernel}"), self.kernel)


launch_p = Primitive("jaxwls_triton")
launch_p.multiple_results = True


@launch_p.def_abstract_eval
def _result_types(*_: Any, launch: Launch) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in launch.results]


def ptx_version(capability: int) -> int | None:
    """The oldest PTX that knows the card, or None to leave an unknown card to Triton.

    XLA assembles a kernel with the first `ptxas` that it finds, which may be older than Triton's
    and then refuses Triton's newer PTX. JAX supports CUDA from 12.1, which has PTX 8.1.
    """
    if capability < 100:
        return 81
    return {100: 86, 101: 86, 103: 88, 110: 90, 120: 87, 121: 88}.get(capability)


def _import_jax_triton() -> Any:
    try:
        import jax_triton
        import triton.backends.nvidia.compiler  # noqa: F401  jax-triton 0.3 imports without it
    except Exception as error:  # a mismatch of versions can raise anything
        raise RuntimeError(
            f"jaxwls's GPU kernels need jax-triton, which is installed but fails to import: "
            f"{type(error).__name__}: {error}. Reinstall the `cuda` extra of jaxwls, or run "
            'without the kernels, inside `with jaxwls.backend("portable"):`'
        ) from error
    return jax_triton


def _lower(ctx: Any, *operands: Any, launch: Launch) -> Sequence[Any]:
    from unittest import mock

    from jaxlib import gpu_triton

    jax_triton = _import_jax_triton()
    capability = gpu_triton.get_compute_capability(0)  # as jax-triton does, for every device
    version = ptx_version(capability)
    options: dict[str, Any]
    context: contextlib.AbstractContextManager = contextlib.nullcontext()
    if "backend_options" in inspect.signature(jax_triton.triton_call).parameters:
        compiler = {"enable_fp_fusion": True, "ptx_version": version}
        options = {"out_type": launch.results, "backend_options": compiler}
    else:  # jax-triton 0.3 has no way to pass a PTX version on
        options = {"out_shape": launch.results}
        if version is not None:
            choice = "triton.backends.nvidia.compiler.get_ptx_version_from_options"
            context = mock.patch(choice, return_value=version)

    def call(*operands: Array) -> Sequence[Array]:
        return jax_triton.triton_call(
            *operands,
            kernel=launch.load(),
            name=launch.kernel,
            grid=(launch.programs,),
            num_warps=launch.warps,
            num_stages=1,  # the kernels order their own loads
            compute_capability=capability,
            **options,
            **dict(launch.constants),
        )

    with context:
        return mlir.lower_fun(call, multiple_results=True)(ctx, *operands)


mlir.register_lowering(launch_p, _lower, platform="cuda")
