"""A small typed binding to the C API of the libLLVM that comes with rustc."""
