"""Makes kernels a part of a Cargo build, by standing between Cargo and rustc."""
