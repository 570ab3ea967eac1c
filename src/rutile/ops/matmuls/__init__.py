"""Plans `ops.matmul`: lists the ways to compute a product, estimates the time of each, and launches the fastest."""
