"""Kernels as parts of PyTorch, JAX and IPython. Each of those is imported only by the module that serves it."""
