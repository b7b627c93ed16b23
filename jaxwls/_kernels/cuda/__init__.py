"""The kernels for NVIDIA GPUs. Importing registers them, and does not import Triton."""

from . import backward, first_pass  # noqa: F401
