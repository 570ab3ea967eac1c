"""Ready-made operations, each a safe Tile kernel behind a plain function.

They take NumPy, PyTorch, CuPy or Rutile arrays of `float32`, `float16` or `bfloat16`, and give an array of the same
kind. Each kernel is compiled for a dtype and a tile size when it is first needed.
"""

from rutile.ops.functions import add, attention, cross_entropy, layer_norm, matmul, rms_norm, rotary, softmax, transpose

__all__ = ["add", "attention", "cross_entropy", "layer_norm", "matmul", "rms_norm", "rotary", "softmax", "transpose"]
