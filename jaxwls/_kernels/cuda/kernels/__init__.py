"""The Triton kernels. Nothing imports them until a program is lowered for a GPU."""
