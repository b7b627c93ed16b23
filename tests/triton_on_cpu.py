"""Stand-ins for jax-triton that need no GPU: Triton's interpreter, and its compiler alone."""

import functools

import jax
import numpy as np
import triton
from triton.backends.compiler import GPUTarget

TYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
TYPES |= {"int32": "i32", "int8": "i8"}


class Tensor:
    """As much of a torch tensor as the interpreter uses."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def data_ptr(self):
        return self.array.ctypes.data


def on_host(launch, results, *arrays):
    """Run a launch. Needs TRITON_INTERPRET=1 before Triton is imported."""
    from triton.runtime.interpreter import GridExecutor

    # The arrays are on the host already, so there is nothing to copy there and back.
    GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *args: None
    # Outputs start as garbage, so that an entry which a kernel forgets is noticed.
    outputs = [np.full(r.shape, 77, r.dtype) for r in results]
    tensors = [Tensor(np.ascontiguousarray(a)) for a in (*arrays, *outputs)]
    with np.errstate(all="ignore"):
        launch.kernel[(launch.programs,)](*tensors, **launch.constants)
    return outputs


def interpret(launch, operands, results):
    return jax.pure_callback(functools.partial(on_host, launch, results), results, *operands)


def compile_for(capability, launch, operands, results):
    names = launch.kernel.arg_names
    arrays = [*operands, *results]
    signature = {name: "*" + TYPES[a.dtype.name] for name, a in zip(names, arrays, strict=False)}
    source = triton.compiler.ASTSource(
        launch.kernel,
        signature | dict.fromkeys(launch.constants, "constexpr"),
        launch.constants,
        {(i,): [["tt.divisibility", 16]] for i in range(len(arrays))},
    )
    options = {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": True}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)
