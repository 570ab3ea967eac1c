"""Filters for signals of float32 or float64, on a GPU or the CPU."""

from fir_filters import kernels


def apply(signal, taps, out):
    """Sets `out[i]` to the sum of `taps[k] * signal[i - k]`, and returns `out`. It runs where the arrays are."""
    kernels.convolve(signal, taps, out)
    return out
