"""Takes SIMT kernels from rustc's IR to the per-thread IR that all targets share."""
