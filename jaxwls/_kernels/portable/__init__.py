"""What each pass computes, in plain JAX for any device. Kernels are tested against these."""
