"""Ready-made operations and their gradients: safe Tile kernels behind plain functions.

They take NumPy, PyTorch, CuPy or Rutile arrays of `float32`, `float16` or `bfloat16`, and give an array of the same
kind. On PyTorch tensors they are differentiable. Each kernel is compiled for a dtype and a tile size when it is first
needed.
"""

from rutile.ops.functions import add, attention, cross_entropy, layer_norm, matmul, rms_norm, rotary, softmax, transpose
from rutile.ops.gradients import (
    attention_backward,
    cross_entropy_backward,
    layer_norm_backward,
    matmul_backward,
    rms_norm_backward,
    softmax_backward,
)

__all__ = [
    "add",
    "attention",
    "attention_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "layer_norm",
    "layer_norm_backward",
    "matmul",
    "matmul_backward",
    "rms_norm",
    "rms_norm_backward",
    "rotary",
    "softmax",
    "softmax_backward",
    "transpose",
]
