"""The patches of the modules for which transformers has no interface.

A module is patched by making it an instance of a subclass that has the same name, and a `forward` of its own. So its
weights, hooks and copies are unaffected, as are other models of its class.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from rutile import ops
from rutile.ops import precision
from rutile.patching import interfaces, training  # noqa: F401  A model that is unpickled needs the interfaces too.
from rutile.patching.changes import is_plain_silu, is_watched

Forward = Callable[..., Any]


def is_patch(cls: type) -> bool:
    return "_rutile_kind" in vars(cls)


def _is_plain_head(module: Any) -> bool:
    """Says whether a head may give the loss in place of the logits. FSDP's hook before and after it do not mind."""
    is_sharded = hasattr(module, "_get_fsdp_state")
    is_patched = getattr(type(module), "_rutile_kind", None) == "Head"
    return is_patched and module.bias is None and not is_watched(module, int(is_sharded))


def _is_plain_norm(module: Any, x: Any) -> bool:
    is_patched = getattr(type(module), "_rutile_kind", None) == "RMSNorm"
    return is_patched and not is_watched(module) and module.weight.dtype == x.dtype


def _trains_plainly(*linears: Any) -> bool:
    """Says whether some layers are in training, and are no more than products with their weights."""
    return all(
        training.suits(each)
        and type(each) is torch.nn.Linear
        and each.bias is None
        and type(each.weight) is torch.nn.Parameter
        and not is_watched(each)
        for each in linears
    )


def _project(x: Any, *linears: Any) -> Any:
    return training.Projections.apply(*precision.narrowed(x, *(each.weight for each in linears)))


class _StandIn:
    """Takes a module's place in its own `forward`, and passes on every attribute that it does not have itself."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Projected(_StandIn):
    """Stands in for attention, and computes its three projections together."""

    def q_proj(self, x: Any) -> Any:
        q, self._k, self._v = _project(x, self._module.q_proj, self._module.k_proj, self._module.v_proj)
        return q

    def k_proj(self, x: Any) -> Any:
        return self._k

    def v_proj(self, x: Any) -> Any:
        return self._v


def _rms_norm(self: Any, hidden_states: Any) -> Any:
    x = hidden_states.to(torch.promote_types(hidden_states.dtype, self.weight.dtype))
    return ops.rms_norm(x, self.weight, self.variance_epsilon)


def _mlp(self: Any, x: Any) -> Any:
    if not is_plain_silu(self.act_fn):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
    if not _trains_plainly(self.gate_proj, self.up_proj, self.down_proj):
        return self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x)))
    gate, up = _project(x, self.gate_proj, self.up_proj)
    return training.SwigluProjection.apply(*precision.narrowed(gate, up, self.down_proj.weight))


def _rotate(q: Any, k: Any, cos: Any, sin: Any) -> tuple[Any, ...]:
    """Turns `[batch, heads, tokens, size]` in the order in which it is stored, so that its gradient is stored alike."""
    cos, sin = (table[:, :, None, : table.shape[-1] // 2] for table in (cos, sin))
    return tuple(ops.rotary(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))


def _attention(original: Any) -> Forward:
    """Gives the class's own `forward`, in which the name of the rotary embedding means Rutile's."""
    function = inspect.unwrap(original)
    names = {**function.__globals__, "apply_rotary_pos_emb": _rotate}
    del names["__name__"]  # By that, `torch.compile` would find the module's own names instead.
    rebound = types.FunctionType(function.__code__, names, "forward", function.__defaults__, function.__closure__)
    renames_cache = "past_key_values" not in inspect.signature(function).parameters  # A decorator does that.

    def forward(self: Any, *positional: Any, **named: Any) -> Any:
        if renames_cache and "past_key_values" in named:
            return original(self, *positional, **named)
        is_plain = _trains_plainly(self.q_proj, self.k_proj, self.v_proj)
        return rebound(_Projected(self) if is_plain else self, *positional, **named)

    return forward


def _decoder_layer(original: Forward) -> Forward:
    def forward(self: Any, hidden_states: Any, *positional: Any, **named: Any) -> Any:
        first, second = self.input_layernorm, self.post_attention_layernorm
        if positional or not (_is_plain_norm(first, hidden_states) and _is_plain_norm(second, hidden_states)):
            return original(self, hidden_states, *positional, **named)
        if training.suits(self):
            normal, residual = training.NormAndResidual.apply(hidden_states, first.weight, first.variance_epsilon)
        else:
            normal, residual = first(hidden_states), hidden_states
        attended, _ = self.self_attn(hidden_states=normal, **named)
        normal, residual = ops.add_rms_norm(attended, residual, second.weight, second.variance_epsilon)
        return residual + self.mlp(normal)

    return forward


class Head:
    """Holds the `forward` of an `lm_head`. The loss is computed inside its call, where FSDP has gathered its weight."""

    def forward(self: Any, input: Any, labels: Any = None, reduction: str = "mean") -> Any:
        if labels is None:
            return torch.nn.functional.linear(input, self.weight, self.bias)
        return ops.linear_cross_entropy(input, self.weight, labels.to(input.device), reduction)


class _WithoutLogits(_StandIn):
    """Stands in for a causal language model, and puts off the head until the loss is asked for."""

    def lm_head(self, hidden_states: Any) -> None:
        self._hidden_states = hidden_states

    def loss_function(
        self,
        logits: None,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Any = None,
        **_: Any,
    ) -> Any:
        if shift_labels is None:
            shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        # Any other negative label is an error, as one that is too large is.
        labels = shift_labels.masked_fill(shift_labels < 0, vocab_size).masked_fill(shift_labels == ignore_index, -1)
        labels = labels.reshape(self._hidden_states.shape[:-1])
        if num_items_in_batch is None:
            # A mixture of experts adds to the loss in place, which FSDP's hook on the head's output would not survive.
            return self._module.lm_head(self._hidden_states, labels, "mean").clone()
        loss = self._module.lm_head(self._hidden_states, labels, "sum")
        return loss / (
            num_items_in_batch.to(loss.device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch
        )


def _causal_lm(original: Forward) -> Forward:
    @functools.wraps(original)  # `generate` and `Trainer` read the signature.
    def forward(self: Any, *positional: Any, **named: Any) -> Any:
        is_fused = (
            self.training
            and named.get("labels") is not None
            and _is_plain_head(self.lm_head)
            and not hasattr(self, "_loss_function")
        )
        return original(_WithoutLogits(self) if is_fused else self, *positional, **named)

    return forward


PATCHES: dict[str, Callable[[Forward], Forward]] = {
    "RMSNorm": lambda _: _rms_norm,
    "MLP": lambda _: _mlp,
    "Attention": _attention,
    "DecoderLayer": _decoder_layer,
    "ForCausalLM": _causal_lm,
}
"""For each ending of a class's name, the function that makes its new `forward` from the old."""


@functools.cache
def _subclass(original: Any, kind: str) -> Any:
    members = {
        "forward": Head.forward if kind == "Head" else PATCHES[kind](original.forward),
        "__module__": original.__module__,
        "__reduce_ex__": lambda self, protocol: (_new, (original, kind), self.__getstate__()),
        "_rutile_kind": kind,
    }
    return type(original.__name__, (original,), members)


def _new(original: type, kind: str) -> Any:
    """Makes a module for pickle to fill in. Its class could not be found by name."""
    return object.__new__(_subclass(original, kind))


def convert(module: Any, kind: str) -> None:
    if kind != "Experts" and not hasattr(module, "_rutile_kind"):
        module.__class__ = _subclass(module.__class__, kind)
    if kind == "ForCausalLM":
        convert(module.lm_head, "Head")


def restore(module: Any) -> None:
    """Undoes an earlier patch, if there was one."""
    if is_patch(type(module)):
        module.__class__ = type(module).__base__
