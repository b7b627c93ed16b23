"""Estimators beyond one plain fit. Each is a reduction to the one solver."""
