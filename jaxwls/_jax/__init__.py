"""Helpers for JAX itself, which know nothing of least squares."""
