"""Tells whether a module is still what a patch took it for. Hooks and replacements can come after the patch."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules import module as all_modules
from transformers.activations import ACT2FN

_SILUS = (torch.nn.SiLU, type(ACT2FN["silu"]))


def is_watched(module: Any, known_hooks: int = 0) -> bool:
    """Says whether anything depends on seeing a module's calls. Otherwise its parent may do its work for it."""
    return bool(
        len(module._forward_hooks) > known_hooks
        or len(module._forward_pre_hooks) > known_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def is_silu(activation: Any) -> bool:
    return type(activation) in _SILUS


def is_plain_silu(activation: Any) -> bool:
    return is_silu(activation) and not is_watched(activation)
