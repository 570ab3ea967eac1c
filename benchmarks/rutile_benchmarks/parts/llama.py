"""The Llama example decodes one sequence, with seeded bf16 weights of the real models' shapes."""

from __future__ import annotations

import functools
import importlib
import math
import runpy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rutile import ops
from rutile.tools.timing import device_time
from rutile_benchmarks.contest import COPY, copy_bandwidth, random_bf16
from rutile_benchmarks.machine import Unavailable, require_torch
from rutile_benchmarks.measure import Row, check, interleaved

_SOURCE = Path(__file__).parents[3] / "examples/llama/llama.py"
_COMMON = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
SMALL = {
    **_COMMON,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
LARGE = {
    **_COMMON,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
PROMPT, STEPS = list(range(1000, 1128)), 128
ROOM = STEPS + 16
TOLERANCE = 0.05
"""Both sides round to bf16 after each operation, in different places."""


@functools.cache
def example() -> dict[str, Any]:
    if not _SOURCE.exists():
        raise Unavailable("the Llama example is not beside the benchmark")
    return runpy.run_path(str(_SOURCE))


def seeded(config: Mapping[str, Any]) -> Callable[..., Any]:
    """Gives a `load` that makes each stack of weights once, so that the contenders share it."""
    require_torch().manual_seed(0)
    width, hidden, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    shared = width * config["num_key_value_heads"] // config["num_attention_heads"]
    rows = {"k_proj": shared, "v_proj": shared, "gate_proj": hidden, "up_proj": hidden}
    rows |= {"embed_tokens": words, "lm_head": words}

    @functools.cache
    def load(*names: str) -> Any:
        kinds = [name.split(".")[-2] for name in names]
        if kinds[0].endswith("norm"):
            return 1 + random_bf16(width) / 8
        columns = hidden if kinds == ["down_proj"] else width
        matrix = random_bf16(sum(rows.get(kind, width) for kind in kinds), columns)
        return matrix if kinds == ["embed_tokens"] else matrix.mul_(0.5 * columns**-0.5)

    return load


def _through_int4(x: Any, weights: Any) -> Any:
    """Multiplies, in PyTorch, by the numbers that a matrix has after it is quantised."""
    torch, (packed, scales) = require_torch(), ops.quantize_int4(weights)
    numbers = torch.stack([packed << 4, packed], -1).view(torch.int8) >> 4
    return x @ (numbers.view(*scales.shape, -1) * scales[..., None]).flatten(1).T


def _host(tensor: Any) -> Any:
    return tensor.double().cpu().numpy()


class Contest:
    """Holds the example and PyTorch after the same prompt. It has checked the logits of one step."""

    def __init__(self, config: Mapping[str, Any], load: Callable[..., Any], int4: bool = False) -> None:
        torch = require_torch()
        self.model = example()["Llama"](config, load, int4)
        self.batch = example()["Batch"](self.model, [PROMPT], ROOM)
        tables = map(torch.from_dlpack, (self.batch.cos, self.batch.sin))
        self.peer = importlib.import_module("rutile_benchmarks.peers.torch_llama").Llama(config, load, *tables)

        self.batch.read_prompts()
        self.text = torch.tensor(PROMPT + self.batch.tokens.numpy().tolist(), device=self.model.embedding.device)
        linear = _through_int4 if int4 else torch.nn.functional.linear
        self.expected = _host(self.peer.run(self.text, torch.arange(len(self.text)).to(self.text), linear))
        check("The Llama example", _host(self.batch.step()), self.expected, TOLERANCE)

    def traffic(self) -> int:
        """Counts the bytes of weights and cache that the average step reads."""
        linears = [
            self.model.unembed,
            *(each for layer in self.model.layers for each in layer if isinstance(each, tuple)),
        ]
        layers, halves, _, _, *token = self.batch.caches.shape
        cache = 2 * math.prod([layers, halves, *token]) * (len(PROMPT) + STEPS // 2)
        return int(cache + sum(array.nbytes for linear in linears for array in linear if array is not None))

    def ours(self) -> float:
        """Gives the seconds of the average step after the prompt."""
        self.batch.positions[0], self.batch.lengths[0] = len(PROMPT), len(PROMPT) + 1
        return device_time(self.batch.step, STEPS)

    def compiled(self) -> Callable[[], float]:
        """Compiles and checks PyTorch's step, and gives its counterpart of `ours`."""
        step = self.peer.compiled_step()

        def rewind() -> None:
            self.peer.token.copy_(self.text[-1:])
            self.peer.position.fill_(len(PROMPT))

        def time() -> float:
            rewind()
            return device_time(step, STEPS)

        rewind()
        check("The compiled Llama", _host(step()), self.expected, TOLERANCE)
        return time


def small() -> Iterator[Row]:
    contest, work = Contest(SMALL, seeded(SMALL)), "A token of Llama 3.2 1B"
    ours, compiled = interleaved(3, contest.ours, contest.compiled())
    yield Row(work, ours, COPY, contest.traffic() / copy_bandwidth())
    yield Row(work, ours, "torch.compile", compiled)


def large() -> Iterator[Row]:
    load = seeded(LARGE)
    contest, quantised = Contest(LARGE, load), Contest(LARGE, load, int4=True)
    ours, int4 = interleaved(2, contest.ours, quantised.ours)
    yield Row("A token of Llama 3.1 8B", ours, COPY, contest.traffic() / copy_bandwidth())
    yield Row("A token of Llama 3.1 8B, int4", int4, "Rutile, bf16", ours)


def decoding() -> Iterator[Row]:
    yield from small()
    yield from large()
