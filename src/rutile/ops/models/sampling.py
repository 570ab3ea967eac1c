"""Chooses the next word of a language model, on the device."""

from __future__ import annotations

import math
from typing import Any

from rutile.errors import LaunchError
from rutile.ops import checks, vulkan
from rutile.ops.arrays import element, empty, merged, reshaped
from rutile.ops.operation import Operation

_DISTINCT_BITS = {"bf16": 16, "f16": 19, "f32": 32}
"""How many leading bits of an `f32` it takes to tell any two numbers of a type apart."""
_COLDEST = 1e-30
"""A lower temperature counts as 0, since its reciprocal might overflow."""
_WORD = {"word": lambda logits: empty(logits, (logits.shape[0],), "int32")}


def _for_likeliest(logits: Any) -> dict[str, Any]:
    is_long = logits.shape[1] > 8192
    if is_long and vulkan.holds(logits):
        return {"E": element(logits), **vulkan.LONG_SEARCH}
    return {"E": element(logits), "N": 8192 if is_long else 1024, "SPLIT": 8 if is_long else 1}


def _for_sample(logits: Any) -> dict[str, Any]:
    kind = element(logits)
    return {
        "E": kind,
        "BITS": _DISTINCT_BITS[kind],
        **({"N": 16384, "warps": 32} if logits.shape[1] > 8192 else {"N": 1024}),
    }


_likeliest = Operation("likeliest", _WORD, _for_likeliest)
_sample = Operation("sample", _WORD, _for_sample)


def sample(
    logits: Any, uniform: Any = None, *, temperature: float = 1.0, top_k: int | None = None, top_p: float = 1.0
) -> Any:
    """Draws a word from each row of `logits[..., words]`, and gives its index as `int32`.

    `uniform[...]` has a random `float32` from 0 to 1 for each row. Without it, or at a `temperature` of 0, the
    likeliest word is chosen. `top_k` keeps that many of the likeliest words, and `top_p` the fewest of those that have
    that share of their probability. Both also keep any word that ties with the last.
    """
    checks.operands("sample", logits, *(() if uniform is None else (uniform,)))
    element(logits)
    checks.require(len(logits.shape) > 0 and logits.shape[-1] > 0, "sample", "at least one word", logits)
    *shape, words = logits.shape
    temperature, top_p = checks.number("sample", "temperature", temperature), checks.number("sample", "top_p", top_p)
    top_k = words if top_k is None else min(checks.count("sample", "top_k", top_k), words)
    if temperature < 0 or not 0 < top_p <= 1:
        raise LaunchError(f"sample needs temperature >= 0 and 0 < top_p <= 1, but got {temperature} and {top_p}")
    if uniform is not None:
        checks.shaped("sample", "uniform", uniform, shape, "f32")
    if uniform is None or temperature < _COLDEST:
        return reshaped(_likeliest(merged(logits, 1)), *shape)
    draws = reshaped(uniform, math.prod(shape))
    return reshaped(_sample(merged(logits, 1), draws, temperature, top_k, max(top_p, _COLDEST)), *shape)
