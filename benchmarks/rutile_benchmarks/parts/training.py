"""A training step of a model of transformers: patched by Rutile, patched by Liger, compiled, and as it comes."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import rutile
from rutile.tools.timing import device_time
from rutile_benchmarks.machine import Unavailable, require_gpu, require_torch
from rutile_benchmarks.measure import Row, check, interleaved

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "use_cache": False,
}
BATCH = 8, 2048
Loss = Callable[[Any], Any]


def build(**changes: Any) -> Any:
    """Makes a model with seeded bf16 weights."""
    torch = require_torch()
    if not importlib.util.find_spec("transformers"):
        raise Unavailable("there is no transformers")
    import transformers

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_1B | changes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def twin(model: Any) -> Any:
    """Copies a model, but not its weights."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def unpatched(model: Any) -> Loss:
    return lambda ids: model(ids, labels=ids).loss


def patched(model: Any) -> Loss:
    return unpatched(rutile.patch_model(model, quiet=True))


def liger(model: Any) -> Loss:
    """Liger changes the module that defines Llama, so that is undone while the others run."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=model)
        rotary = modeling_llama.apply_rotary_pos_emb
    return mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rotary)(unpatched(model))


def compiled(model: Any) -> Loss:
    """Compiles each layer, the last norm and the loss, as torchtitan does. Attention keeps its fastest kernel so."""
    torch = require_torch()
    for module in (*model.model.layers, model.model.norm):
        module.compile()
    cross_entropy = torch.compile(lambda logits, labels: torch.nn.functional.cross_entropy(logits.float(), labels))

    def loss_function(logits: Any, labels: Any, **_: Any) -> Any:
        rows = logits.flatten(0, 1), torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        for each in rows:
            torch._dynamo.mark_dynamic(each, 0)
        return cross_entropy(*rows)

    model.loss_function = loss_function
    return unpatched(model)


def run(model: Any, loss: Loss, ids: Any) -> None:
    model.zero_grad()
    loss(ids).backward()


def compare(model: Any, ids: Any, losses: dict[str, Loss]) -> Iterator[Row]:
    """Compares the first contender's time and peak memory with each other's. Their gradients must agree."""
    torch, peaks, gradients = require_torch(), [], []
    for name, loss in losses.items():
        run(model, loss, ids)
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        run(model, loss, ids)
        peaks.append(torch.cuda.max_memory_allocated() / 2**20)
        gradients.append(model.model.layers[0].self_attn.v_proj.weight.grad.double().cpu().numpy())
        check(f"The gradient from {name}", gradients[-1], gradients[0], 0.1)
    works = [functools.partial(run, model, loss, ids) for loss in losses.values()]
    with require_gpu().current():
        times = interleaved(3, *(functools.partial(device_time, work, 1) for work in works))
    for name, time, peak in list(zip(losses, times, peaks, strict=True))[1:]:
        yield Row("Forward and backward pass, Llama 3.2 1B's shape", times[0], name, time)
        yield Row("Its peak memory", peaks[0], name, peak, "MiB")


def step() -> Iterator[Row]:
    model = build()
    contenders = {"Rutile": patched, "torch.compile": compiled, "transformers": unpatched}
    if importlib.util.find_spec("liger_kernel"):
        contenders["Liger"] = liger
    ids = require_torch().randint(model.config.vocab_size, BATCH, device="cuda")
    return compare(model, ids, {name: prepare(twin(model)) for name, prepare in contenders.items()})
