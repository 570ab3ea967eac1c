"""GPT-2 with a key-value cache, for one sequence. It needs only Rutile and NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rutile
from rutile import ops

kernels = rutile.load(Path(__file__).with_name("kernels.rs"))


class Affine(NamedTuple):
    weight: Any
    bias: Any


class Block(NamedTuple):
    attention_norm: Affine
    qkv: Affine
    merge: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


_NAMES = Block("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def _for_row(kernel: Any, layer: Affine) -> Any:
    """A block takes 8,192 weights, in whole rows."""
    width = 1 << (layer.weight.shape[1] - 1).bit_length()
    return kernel.specialize(R=max(8192 // width, 1), K=width)


class GPT2:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Any], dtype: Any = np.float32) -> None:
        """Takes a checkpoint's `config.json`, and its weights as NumPy arrays."""
        weights = {name.removeprefix("transformer."): array for name, array in weights.items()}

        def affine(name: str) -> Affine:
            """A checkpoint's matrices have a column for each output, and ours a row."""
            return Affine(*(rutile.to_device(weights[f"{name}.{part}"].T.astype(dtype)) for part in Affine._fields))

        self.tokens, self.places = (rutile.to_device(weights[f"{n}.weight"].astype(dtype)) for n in ("wte", "wpe"))
        (vocabulary, self.width), self.context = self.tokens.shape, len(self.places)
        self.heads, self.epsilon, self.dtype = config["n_head"], config["layer_norm_epsilon"], dtype
        self.size = self.width // self.heads
        self.blocks = [Block(*(affine(f"h.{n}.{name}") for name in _NAMES)) for n in range(config["n_layer"])]
        self.last_norm, self.unembed = affine("ln_f"), Affine(self.tokens, self._zeros(vocabulary))

        self.cache = self._zeros(len(self.blocks), 2, self.heads, self.context, self.size)
        self.text, self.position = rutile.zeros(self.context + 1, np.int32), rutile.zeros(1, np.int32)
        self.logits = self._zeros(vocabulary)
        """Those that chose the newest token."""
        self.step = rutile.record(self._decode)
        """Adds one token to the text, without waiting for the GPU."""

    def generate(self, prompt: Sequence[int], count: int) -> list[int]:
        """The next tokens, each the likeliest."""
        if not 0 <= count <= self.context + 1 - len(prompt):
            raise ValueError(f"the context of {self.context} has no room for {count} tokens after {len(prompt)}")
        self.read(prompt)
        for _ in range(count - 1):
            self.step()
        return self.text[len(prompt) : len(prompt) + count].numpy().tolist()

    def read(self, prompt: Sequence[int]) -> None:
        """Starts a text: fills the cache from all of the prompt at once, and adds one token."""
        if not 0 < (count := len(prompt)) <= self.context:
            raise ValueError(f"a prompt has from 1 to {self.context} tokens, not {count}")
        if not 0 <= min(prompt) <= max(prompt) < len(self.tokens):
            raise ValueError(f"tokens are numbers from 0 to {len(self.tokens) - 1}")
        self.text[:count], self.position[0] = prompt, 0
        x, mixed, qkv = (self._zeros(count, self.width * parts) for parts in (1, 1, 3))
        hidden = self._zeros(count, len(self.blocks[0].up.bias))
        q, k, v = (qkv.reshape((1, count, 3, self.heads, self.size))[:, :, n].swapaxes(1, 2) for n in range(3))
        linear, copy = kernels.linear.specialize(BK=128 // x.dtype.itemsize), kernels.copy.specialize(D=self.size)

        kernels.embed(x, self.text, self.position, self.tokens, self.places)
        for block, (keys, values) in zip(self.blocks, self.cache, strict=True):
            linear(qkv, ops.layer_norm(x, *block.attention_norm, self.epsilon), *block.qkv, "Store")
            copy(keys[:, :count], k[0])
            copy(values[:, :count], v[0])
            copy(mixed.reshape((count, self.heads, -1)).swapaxes(0, 1), ops.attention(q, k, v, causal=True)[0])
            linear(x, mixed, *block.merge, "Add")
            linear(hidden, ops.layer_norm(x, *block.mlp_norm, self.epsilon), *block.up, "Gelu")
            linear(x, hidden, *block.down, "Add")
        self.position[0] = count - 1
        self._choose(x[-1])

    def _decode(self) -> None:
        x, mixed = self._zeros(self.width), self._zeros(self.heads, self.size)
        qkv, hidden = self._zeros(3, self.heads, self.size), self._zeros(len(self.blocks[0].up.bias))
        attend = kernels.attend.specialize(N=256, D=self.size)

        kernels.embed(x[None], self.text, self.position, self.tokens, self.places)
        for block, (keys, values) in zip(self.blocks, self.cache, strict=True):
            self._norm_and_linear(qkv.reshape(-1), x, block.attention_norm, block.qkv, "Store")
            attend(mixed, keys, values, qkv, self.position)
            _for_row(kernels.linear_row, block.merge)(x, mixed.reshape(-1), *block.merge, "Add")
            self._norm_and_linear(hidden, x, block.mlp_norm, block.up, "Gelu")
            _for_row(kernels.linear_row, block.down)(x, hidden, *block.down, "Add")
        self._choose(x)

    def _choose(self, x: Any) -> None:
        self._norm_and_linear(self.logits, x, self.last_norm, self.unembed, "Store")
        kernels.choose(self.text, self.position, self.logits)

    def _norm_and_linear(self, out: Any, x: Any, norm: Affine, layer: Affine, finish: str) -> None:
        _for_row(kernels.norm_and_linear_row, layer)(out, x, *norm, self.epsilon, *layer, finish)

    def _zeros(self, *shape: int) -> Any:
        return rutile.zeros(shape, self.dtype)
