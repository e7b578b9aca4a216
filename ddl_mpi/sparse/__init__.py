"""Numerical kernels that know nothing of nodes."""
