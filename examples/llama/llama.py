"""Llama, for several sequences that share a paged cache. It needs only Rutile and NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rutile
from rutile import ops

kernels = rutile.load(Path(__file__).with_name("kernels.rs"))

PAGE = 16
"""The positions in one page of the cache."""
BLOCK_WEIGHTS = 16384
"""How many weights of 16 or 32 bits one block reads, when one sequence is decoded."""


class Linear(NamedTuple):
    """A matrix with a row for each output. If it has scales, it is packed as `ops.quantize_int4` does."""

    weights: Any
    scales: Any = None

    def __call__(self, x: Any) -> Any:
        return ops.matmul(x, self.weights.swapaxes(0, 1)) if self.scales is None else ops.int4_matmul(x, *self)

    def halves(self, heads: int = 1) -> list[Any]:
        """Views the weights and the scales as the example's kernels take them."""
        return [x if x is None else x.reshape((heads, 2, -1, x.shape[1])) for x in self]

    def tiling(self, may_split: bool = False) -> dict[str, int]:
        """Gives the generics and the schedule of the example's kernels."""
        is_int4 = self.scales is not None
        columns = self.weights.shape[1] * (1 + is_int4)
        width = 1 << (columns - 1).bit_length()
        if is_split := may_split and is_int4 and width > 4096:
            width = max(width // 8, 2048)
        tiling = {"K": width, **({"PARTS": math.ceil(columns / width)} if may_split else {})}
        if not is_int4:
            rows = max(BLOCK_WEIGHTS // (2 * width), 2 if may_split and width <= 8192 else 1)
            return {"R": min(rows, 16), "G": width, "warps": 8, **tiling}
        tiling |= {"G": columns // self.scales.shape[1], "tma": 0}
        if is_split:
            return {"R": 16, "warps": width // 512, **tiling}
        if may_split:  # A small matrix needs more threads to fill the GPU.
            return {"R": 8, "warps": max(width // 512, 4), "resident": 3, **tiling}
        return {"R": 8, "warps": max(width // 1024, 4), **tiling}


class Layer(NamedTuple):
    attention_gain: Any
    qkv: Linear
    merge: Linear
    mlp_gain: Any
    gate_and_up: Linear
    down: Linear


def frequencies(config: Mapping[str, Any], size: int) -> Any:
    """Gives the angle by which each pair of a head's elements turns from one position to the next."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    plain = rope.get("rope_theta", config.get("rope_theta", 10000.0)) ** -(np.arange(0, size, 2) / size)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return plain
    if kind != "llama3":
        raise ValueError(f"this example has no rotary embedding of the type {kind!r}")
    turns = plain * rope["original_max_position_embeddings"] / (2 * np.pi)
    return plain * np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1))


class Llama:
    def __init__(self, config: Mapping[str, Any], load: Callable[..., Any], int4: bool = False) -> None:
        """Takes a checkpoint's `config.json`. `load` stacks the weights that it is named, in an array on the device."""
        if config.get("model_type") != "llama" or config.get("attention_bias") or config.get("mlp_bias"):
            raise ValueError("this example runs models of the type `llama` that have no biases")
        self.heads, self.epsilon = config["num_attention_heads"], config["rms_norm_eps"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.size = config.get("head_dim") or config["hidden_size"] // self.heads
        self.frequencies = frequencies(config, self.size)

        def linear(weights: Any) -> Linear:
            return Linear(*ops.quantize_int4(weights, math.gcd(weights.shape[1], 128))) if int4 else Linear(weights)

        def layer(number: int) -> Layer:
            def part(*names: str) -> Any:
                return load(*(f"model.layers.{number}.{name}.weight" for name in names))

            return Layer(
                part("input_layernorm"),
                linear(part("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
                linear(part("self_attn.o_proj")),
                part("post_attention_layernorm"),
                linear(part("mlp.gate_proj", "mlp.up_proj")),
                linear(part("mlp.down_proj")),
            )

        self.embedding, self.last_gain = load("model.embed_tokens.weight"), load("model.norm.weight")
        self.layers = [layer(number) for number in range(config["num_hidden_layers"])]
        self.unembed = linear(self.embedding if config.get("tie_word_embeddings") else load("lm_head.weight"))
        self.dtype = str(self.embedding.dtype).removeprefix("torch.")

    def generate(self, prompts: Sequence[Sequence[int]], count: int, temperature: float = 0.0) -> Iterator[list[int]]:
        """Yields the next token of every prompt, `count` times."""
        batch, random = Batch(self, prompts, count, temperature), np.random.default_rng()
        for step in range(count):
            if temperature:
                batch.uniform[:] = random.random(len(prompts), np.float32)
            batch.step() if step else batch.read_prompts()
            yield batch.tokens.numpy().tolist()


def integers(values: Any) -> Any:
    return rutile.to_device(np.asarray(values, np.int32))


class Batch:
    """Holds the sequences that are being continued: their cache, and the newest token of each."""

    def __init__(self, model: Llama, prompts: Sequence[Sequence[int]], count: int, temperature: float = 0.0) -> None:
        """Gives each prompt the pages for `count` more tokens."""
        if not prompts or not all(map(len, prompts)):
            raise ValueError("there must be a prompt, and each must have a token")
        self.model, self.prompts, self.temperature = model, prompts, temperature
        lengths = [len(prompt) for prompt in prompts]
        pages = np.array([math.ceil((length + count) / PAGE) for length in lengths])[:, None]
        index = np.arange(pages.max())
        self.page_table = integers(np.where(index < pages, pages.cumsum(0) - pages + index, -1))
        self.caches = rutile.zeros((len(model.layers), 2, pages.sum(), PAGE, model.kv_heads, model.size), model.dtype)
        angles = np.outer(np.arange(max(lengths) + count), model.frequencies)
        self.cos, self.sin = (rutile.to_device(each(angles).astype(np.float32)) for each in (np.cos, np.sin))

        # All that changes between steps is in device memory, so that every step makes the very same launches.
        self.tokens, self.positions, self.lengths = integers(lengths), integers(lengths), integers(lengths)
        self.uniform = rutile.zeros(len(prompts))
        decode = self._decode_one if len(prompts) == 1 else self._decode_many
        with ops.precompile():  # It compiles their kernels side by side, and launches none.
            self.read_prompts(), decode()
        self.step = rutile.record(decode)
        """Adds a token to each sequence without waiting for the GPU, and gives the logits that chose those."""

    def read_prompts(self) -> Any:
        """Fills the cache from all the prompts at once, packed together. It then does what `step` does."""
        lengths = [len(prompt) for prompt in self.prompts]
        starts, positions = np.cumsum([0, *lengths]), np.concatenate([np.arange(length) for length in lengths])
        # To the cache, each token is the last one of a sequence that ends with it.
        places = integers(self.page_table.numpy().repeat(lengths, 0)), integers(positions + 1)
        bounds = integers(starts)

        def attend(cache: Any, q: Any, k: Any, v: Any) -> Any:
            ops.append_to_cache(*cache, k[:, :, None], v[:, :, None], *places)
            return ops.packed_attention(q, k, v, bounds, causal=True)

        x = self._layers(integers(np.concatenate(self.prompts)), integers(positions), attend)
        return self._choose(ops.embedding(x, integers(starts[1:] - 1)))

    def _decode_many(self) -> Any:
        def attend(cache: Any, q: Any, k: Any, v: Any) -> Any:
            ops.append_to_cache(*cache, k[:, :, None], v[:, :, None], self.page_table, self.lengths)
            return ops.paged_attention(q[:, :, None], *cache, self.page_table, self.lengths)

        return self._choose(self._layers(self.tokens, self.positions, attend))

    def _layers(self, tokens: Any, positions: Any, attend: Callable[..., Any]) -> Any:
        """Runs the model on any number of tokens, with `rutile.ops` alone, and gives the last norm of each."""
        model, count = self.model, len(tokens)
        heads, turned = model.heads, model.heads + model.kv_heads
        next_gains = [*(layer.attention_gain for layer in model.layers[1:]), model.last_gain]

        residual = ops.embedding(model.embedding, tokens)
        x = ops.rms_norm(residual, model.layers[0].attention_gain, model.epsilon)
        for layer, cache, next_gain in zip(model.layers, self.caches, next_gains, strict=True):
            qkv = layer.qkv(x).reshape((count, -1, model.size))
            qk = ops.rotary(qkv[:, :turned], self.cos, self.sin, positions[:, None])
            mixed = attend(cache, qk[:, :heads], qk[:, heads:], qkv[:, turned:]).reshape((count, -1))
            x, residual = ops.add_rms_norm(layer.merge(mixed), residual, layer.mlp_gain, model.epsilon)
            both = layer.gate_and_up(x).reshape((count, 2, -1))
            x, residual = ops.add_rms_norm(
                layer.down(ops.swiglu(both[:, 0], both[:, 1])), residual, next_gain, model.epsilon
            )
        return x

    def _decode_one(self) -> Any:
        """Does the work of `_decode_many` for one sequence, in half as many launches."""
        model, half = self.model, self.model.size // 2
        all_heads, rotation = model.heads + 2 * model.kv_heads, (self.cos, self.sin, self.positions)
        q = rutile.zeros((1, model.heads, 1, model.size), model.dtype)
        hidden = rutile.zeros((1, len(model.layers[0].gate_and_up.weights) // 2), model.dtype)
        x = ops.embedding(model.embedding, self.tokens)[0]
        y = rutile.zeros(x.shape, model.dtype)

        def add_projection(out: Any, residual: Any, linear: Linear, vector: Any) -> None:
            kernel = kernels.add_projection.specialize(**linear.tiling(may_split=True))
            kernel(out.reshape((2, -1)), residual.reshape((2, -1)), vector.reshape(-1), *linear.halves())

        for layer, cache in zip(model.layers, self.caches, strict=True):
            tiling = layer.qkv.tiling()
            kernel = kernels.attention_inputs.specialize(PAGE=PAGE, **tiling)[all_heads, math.ceil(half / tiling["R"])]
            outputs = q.reshape((-1, 2, half)), cache.reshape((2, -1, model.kv_heads, 2, half))
            norm = x, layer.attention_gain, model.epsilon
            kernel(*outputs, *norm, *layer.qkv.halves(all_heads), *rotation, self.page_table[0])
            add_projection(y, x, layer.merge, ops.paged_attention(q, *cache, self.page_table, self.lengths))
            kernel = kernels.gated.specialize(**layer.gate_and_up.tiling())
            kernel(hidden, y, layer.mlp_gain, model.epsilon, *layer.gate_and_up.halves())
            add_projection(x, y, layer.down, hidden)
        return self._choose(ops.rms_norm(x[None], model.last_gain, model.epsilon))

    def _choose(self, x: Any) -> Any:
        logits = self.model.unembed(x)
        chosen = ops.sample(logits, self.uniform, temperature=self.temperature)
        kernels.advance(self.tokens, self.positions, self.lengths, chosen)
        return logits
