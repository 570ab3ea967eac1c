"""Importing this registers the operations with PyTorch. `torch.compile` runs an import, where it would trace a call."""

from __future__ import annotations

from rutile.frameworks.pytorch import torch_op
from rutile.ops.operation import OPERATIONS, kernels

OPERATORS = [
    torch_op(kernels()[each.kernel], outputs=each.outputs, specialize=each.generics, backward=each.backward)
    for each in OPERATIONS
]
