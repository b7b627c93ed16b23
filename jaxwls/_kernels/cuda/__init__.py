"""The hot passes on NVIDIA GPUs: the first pass, and the backward pass over the rows."""

from .backward import can_pull_back, pull_back
from .first_pass import applies, first_pass

__all__ = ["applies", "can_pull_back", "first_pass", "pull_back"]
