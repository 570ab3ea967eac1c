"""Runs bundles. Nothing here needs Rust or LLVM, and nothing here imports the compiler."""
