"""Ready-made operations and their gradients: safe Tile kernels behind plain functions.

They take NumPy, PyTorch, CuPy or Rutile arrays of `float32`, `float16` or `bfloat16`, and give an array of the same
kind. On PyTorch tensors they are differentiable. Each kernel is compiled for a dtype and a tile size when it is first
needed. Those of `primitives` are SIMT kernels, which also take integers and have no gradients.
"""

from rutile.ops import replays as _replays
from rutile.ops.ahead import load_bundle, precompile
from rutile.ops.attentions.functions import (
    append_to_cache,
    attention,
    attention_backward,
    packed_attention,
    packed_attention_backward,
    paged_attention,
)
from rutile.ops.functions import add, cross_entropy, layer_norm, matmul, rms_norm, softmax, transpose
from rutile.ops.gradients import (
    cross_entropy_backward,
    layer_norm_backward,
    matmul_backward,
    rms_norm_backward,
    softmax_backward,
)
from rutile.ops.models.experts import expert_matmul, route
from rutile.ops.models.layers import add_rms_norm, embedding, rotary, swiglu
from rutile.ops.models.losses import linear_cross_entropy
from rutile.ops.models.optimizers import adamw
from rutile.ops.models.quantized import fp8_matmul, int4_matmul, quantize_fp8, quantize_int4
from rutile.ops.models.sampling import sample
from rutile.ops.primitives.functions import argsort, compress, cumsum, histogram, sort, sum, unique

__all__ = [
    "adamw",
    "add",
    "add_rms_norm",
    "append_to_cache",
    "argsort",
    "attention",
    "attention_backward",
    "compress",
    "cross_entropy",
    "cross_entropy_backward",
    "cumsum",
    "embedding",
    "expert_matmul",
    "fp8_matmul",
    "histogram",
    "int4_matmul",
    "layer_norm",
    "layer_norm_backward",
    "linear_cross_entropy",
    "load_bundle",
    "matmul",
    "matmul_backward",
    "packed_attention",
    "packed_attention_backward",
    "paged_attention",
    "precompile",
    "quantize_fp8",
    "quantize_int4",
    "rms_norm",
    "rms_norm_backward",
    "rotary",
    "route",
    "sample",
    "softmax",
    "softmax_backward",
    "sort",
    "sum",
    "swiglu",
    "transpose",
    "unique",
]

for _name in set(__all__) - {"load_bundle", "precompile"}:
    if _name not in ("compress", "histogram", "unique"):  # These wait for the device, and replay only their parts.
        globals()[_name] = _replays.with_replays(globals()[_name])
    globals()[_name].__module__ = __name__  # It is pickled by this name.
