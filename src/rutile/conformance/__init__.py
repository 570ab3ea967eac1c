"""`rutile conformance`: checks that a device computes what Rust and NumPy do, and prints a report."""
