"""Run the Triton kernels in Triton's interpreter. Needs TRITON_INTERPRET=1 before its import."""

import functools

import jax
import numpy as np
from jax.interpreters import mlir
from triton.runtime.interpreter import GridExecutor

from jaxwls._kernels.cuda.launch import launch_p

# The arrays are on the host already, so there is nothing to copy there and back.
GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
GridExecutor._restore_args_dev = lambda *args: None

launched = []  # the name of each kernel that has run


class Tensor:
    """As much of a torch tensor as the interpreter uses."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def data_ptr(self):
        return self.array.ctypes.data


def on_host(launch, *arrays):
    launched.append(launch.kernel)
    # Outputs start as garbage, so that an entry which a kernel forgets is noticed.
    outputs = [np.full(r.shape, 77, r.dtype) for r in launch.results]
    tensors = [Tensor(np.ascontiguousarray(a)) for a in (*arrays, *outputs)]
    with np.errstate(all="ignore"):
        launch.load()[(launch.programs,)](*tensors, **dict(launch.constants))
    return outputs


def _interpret(*operands, launch):
    return jax.pure_callback(functools.partial(on_host, launch), launch.results, *operands)


mlir.register_lowering(launch_p, mlir.lower_fun(_interpret), platform="cpu")
