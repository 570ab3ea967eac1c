"""What C and C++ programs get from a bundle: a header that launches its kernels."""
