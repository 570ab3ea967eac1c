"""Sums, scans, selections, sorts and histograms: their functions, their launches and their SIMT kernels."""
