"""Decides which modules of a model can be patched, and patches those. Importing this imports transformers."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from rutile.ops.attentions.functions import LARGEST_HEAD_SIZE
from rutile.patching import changes, interfaces, modules

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
_SOURCES = {f"transformers.models.{family}.modeling_{family}" for family in FAMILIES}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _kind(module: Any) -> str | None:
    """Gives the end of the class's name for a module that has a patch, unless a subclass has its own `forward`."""
    owner = next(each for each in type(module).__mro__ if "forward" in vars(each) and not modules.is_patch(each))
    kinds = (*modules.PATCHES, "Experts") if owner.__module__ in _SOURCES else ()
    return next((kind for kind in kinds if owner.__name__.endswith(kind)), None)


def _obstacle(module: Any, kind: str, keep_logits: bool) -> str | None:
    """Says why a patch would not give a module's own results."""
    if "forward" in vars(module):
        return "its `forward` has been replaced"
    dtypes = {each.dtype for each in module.parameters(recurse=kind != "Experts")}
    if torch.float64 in dtypes or (kind in ("RMSNorm", "Experts") and not dtypes.issubset(_DTYPES)):
        return "its dtype is not float32, float16 or bfloat16"
    if kind in ("MLP", "Experts") and not changes.is_silu(module.act_fn):
        return "its activation is not SiLU"
    if kind == "Attention" and module.attention_dropout:
        return "it has dropout"
    if kind == "Attention" and module.head_dim > LARGEST_HEAD_SIZE:
        return f"its heads are larger than {LARGEST_HEAD_SIZE}"
    if kind == "Experts" and getattr(module, "_is_expert_parallel", False):
        return "it is divided among devices"
    if kind == "ForCausalLM":
        head = module.lm_head
        if keep_logits:
            return "`keep_logits` is set"
        if "forward" in vars(head) or type(head).forward not in (torch.nn.Linear.forward, modules.Head.forward):
            return "its `lm_head` is not a plain Linear"
        if head.bias is not None or (module.tp_size or 1) > 1:
            return "its `lm_head` has a bias, or is divided among devices"
    return None


def patch(model: Any, keep_logits: bool) -> tuple[list[str], list[str]]:
    """Patches a model. Describes each module that it patched, and each with work of its own that it left alone."""
    kinds = {module: _kind(module) for module in model.modules()}
    obstacles = {module: _obstacle(module, kind, keep_logits) for module, kind in kinds.items() if kind}
    for owner in kinds:
        if isinstance(owner, transformers.PreTrainedModel):
            _switch_implementations(owner, kinds, obstacles)

    patched, left_alone, absorbed = [], [], set()
    for module, kind in kinds.items():
        name = type(module).__name__
        if kind is None:
            if module not in absorbed and not any(module.children()):
                left_alone.append(name)
        elif obstacles[module]:
            modules.restore(module)
            left_alone.append(f"{name} ({obstacles[module]})")
        else:
            modules.convert(module, kind)
            patched.append(name)
            absorbed.add(module.lm_head if kind == "ForCausalLM" else getattr(module, "act_fn", None))
    if not obstacles:
        left_alone.insert(0, f"{type(model).__name__} (it is not of the families {', '.join(FAMILIES)})")
    return patched, left_alone


def _switch_implementations(owner: Any, kinds: dict[Any, str | None], obstacles: dict[Any, str | None]) -> None:
    """Selects Rutile's attention and experts. All the modules that share a configuration switch together, or none."""
    for kind, select in (("Attention", owner.set_attn_implementation), ("Experts", owner.set_experts_implementation)):
        group = [each for each in kinds if kinds[each] == kind and each.config is owner.config]
        if obstacle := next(filter(None, map(obstacles.get, group)), None):
            obstacles.update(dict.fromkeys(group, obstacle))
        elif group:
            select(interfaces.NAME)
