"""Llama in plain PyTorch, written for `torch.compile`: fused matrices, a static cache, and no wait for the GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._inductor import config as inductor
from torch.nn import functional


class Llama:
    """Continues one sequence greedily. `load` gives the stacked weights that it is named."""

    def __init__(self, config: Mapping[str, Any], load: Callable[..., Any], cos: Any, sin: Any) -> None:
        parts = [
            ["input_layernorm"],
            ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            ["self_attn.o_proj"],
            ["post_attention_layernorm"],
            ["mlp.gate_proj", "mlp.up_proj"],
            ["mlp.down_proj"],
        ]
        self.layers = [
            [load(*(f"model.layers.{number}.{name}.weight" for name in names)) for names in parts]
            for number in range(config["num_hidden_layers"])
        ]
        self.embedding, self.last_gain = load("model.embed_tokens.weight"), load("model.norm.weight")
        self.unembed = self.embedding if config["tie_word_embeddings"] else load("lm_head.weight")
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.epsilon, self.cos, self.sin = config["rms_norm_eps"], cos, sin
        shape = 1, self.kv_heads, len(cos), 2 * cos.shape[1]
        self.caches = [[self.embedding.new_zeros(shape) for _ in range(2)] for _ in self.layers]
        self.token, self.position = (self.embedding.new_zeros(1, dtype=torch.int64) for _ in range(2))

    def run(self, tokens: Any, positions: Any, linear: Callable[..., Any] = functional.linear) -> Any:
        """Adds tokens to the cache, chooses the next, and gives its logits."""
        x, cos, sin = self.embedding[tokens], self.cos[positions], self.sin[positions]
        is_seen = torch.arange(len(self.cos), device=x.device) <= positions[:, None]
        for (first_gain, qkv, merge, second_gain, gate_and_up, down), (keys, values) in zip(
            self.layers, self.caches, strict=True
        ):
            heads = linear(self._norm(x, first_gain), qkv).view(1, len(x), -1, keys.shape[3]).transpose(1, 2)
            a, b = heads[:, : -self.kv_heads].float().chunk(2, -1)
            turned = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
            keys[:, :, positions], values[:, :, positions] = turned[:, self.heads :], heads[:, -self.kv_heads :]
            q = turned[:, : self.heads]
            mixed = functional.scaled_dot_product_attention(q, keys, values, is_seen, enable_gqa=True)
            x = x + linear(mixed[0].transpose(0, 1).flatten(1), merge)
            gate, up = linear(self._norm(x, second_gain), gate_and_up).chunk(2, -1)
            x = x + linear(functional.silu(gate) * up, down)
        logits = linear(self._norm(x[-1:], self.last_gain), self.unembed)
        self.token.copy_(logits.argmax(-1))
        self.position.copy_(positions[-1:] + 1)
        return logits

    def _norm(self, x: Any, gain: Any) -> Any:
        return functional.rms_norm(x, gain.shape, gain, self.epsilon)

    def compiled_step(self) -> Callable[[], Any]:
        """Gives a whole step as one CUDA graph. Tuning by coordinate descent makes each product a fused reduction."""

        def step() -> Any:
            return self.run(self.token.clone(), self.position.clone())

        compiled, graph = torch.compile(step, mode="max-autotune-no-cudagraphs", fullgraph=True), torch.cuda.CUDAGraph()
        with inductor.patch(coordinate_descent_tuning=True):
            compiled(), compiled()
            with torch.cuda.graph(graph):
                logits = compiled()

        def replay() -> Any:
            graph.replay()
            return logits

        return replay
