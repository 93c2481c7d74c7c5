"""Tuning files, and the kernels that they choose."""
