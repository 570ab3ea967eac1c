"""Proves kernels free of data races."""
