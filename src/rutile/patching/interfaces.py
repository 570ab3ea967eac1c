"""Importing this registers Rutile's attention, its masks and its experts with the interfaces of transformers."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils.import_utils import is_tracing

from rutile import ops
from rutile.ops import precision
from rutile.patching import changes, training

NAME = "rutile"


def make_mask(*, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: Any = 0, **options: Any) -> Any:
    """Gives only the padding, as `[batch, keys]` or None, if all else is causal. Otherwise it gives the whole mask."""
    padding = options.get("attention_mask")
    is_causal = (
        options.get("allow_is_causal_skip", True)
        and not isinstance(q_offset, torch.Tensor)  # That is a static cache, whose last keys are not yet written.
        and (kv_offset, kv_length) == (0, q_offset + q_length)
        and (padding is None or padding.shape[1] == kv_length)
    )
    if is_causal:
        # For one query, applying the mask costs less than waiting to learn that it hides nothing.
        return padding if padding is None or q_length == 1 or is_tracing(padding) or not padding.all() else None
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset, **options)


def attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Any, None]:
    if dropout:
        raise ValueError('Rutile\'s attention has no dropout: call `model.set_attn_implementation("sdpa")`')
    if options.get("output_attentions"):
        warnings.warn(
            'Rutile\'s attention gives no weights: call `model.set_attn_implementation("eager")`', stacklevel=2
        )
    if attention_mask is not None and attention_mask.requires_grad:  # `ops.attention` would give it no gradient.
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling)[0], None
    mask, causal = attention_mask, False
    if mask is None or mask.dim() == 2:
        mask, causal = (
            None if mask is None else mask[:, None, None],
            module.is_causal if is_causal is None else is_causal,
        )
    is_windowed = causal and sliding_window is not None and key.shape[2] > sliding_window
    scoring: dict[str, Any] = {"causal": causal, "scale": scaling, "window": sliding_window if is_windowed else None}
    if training.suits(module):
        return training.Attention.apply(*precision.narrowed(query, key, value), mask, scoring)[0], None
    return ops.attention(query, key, value, mask=mask, **scoring).transpose(1, 2).contiguous(), None


def experts(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    gate, up = ops.expert_matmul(hidden_states, module.gate_up_proj.mT, top_k_index).chunk(2, -1)
    gated = ops.swiglu(gate, up) if changes.is_plain_silu(module.act_fn) else module.act_fn(gate) * up
    results = ops.expert_matmul(gated, module.down_proj.mT, top_k_index)
    return (results * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
ExpertsInterface.register(NAME, experts)
