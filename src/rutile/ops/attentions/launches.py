"""Defines the operations of attention, with their gradients. Arrays are checked already, and have the kernel's axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from rutile.ops import cards, tilings, vulkan
from rutile.ops.arrays import element, empty, merged, reshaped
from rutile.ops.fitting import launch_fitted
from rutile.ops.grids import on_grid, tile_count
from rutile.ops.operation import Operation, instance, needs_operator

NO_WINDOW = 1 << 30
"""A window that hides no key."""
_GRADIENTS = ("grad_q", "grad_k", "grad_v")
_KEPT_ALIGNMENT = 128
_Launch = Callable[[Mapping[str, Any]], None]
"""Launches a kernel on arguments that are given by name."""


def _by_head(like: Any, size: int | None = None) -> Any:
    """Allocates an array like another, with its batch and its heads as one axis."""
    return empty(like, (like.shape[0] * like.shape[1], like.shape[2], size or like.shape[3]))


_GRAD_Q = {"grad_q": lambda q: _by_head(q)}
_GRAD_KV = {"grad_k": lambda k: _by_head(k), "grad_v": lambda v: _by_head(v)}


def _by_query(q: Any, *more: int) -> Any:
    """Allocates some numbers for each query."""
    return empty(q, (q.shape[0] * q.shape[1], q.shape[2], *more), "float32")


def _aligned_by_query(q: Any) -> Any:
    """Allocates one number for each query, in rows of a multiple of 16 bytes, as TMA requires."""
    return empty(q, (q.shape[0] * q.shape[1], (q.shape[2] + 3) // 4 * 4), "float32")


def _statistics(q: Any) -> Any:
    """Allocates the workspace of the careful backward pass."""
    return empty(q, (q.shape[0] * q.shape[1], 3, q.shape[2]), "float32")


def _width(array: Any) -> int:
    """Gives the width of the tiles that hold an array's rows."""
    return tilings.power_of_two(array.shape[-1], 16)


def _sizes(q: Any, v: Any, cap: float) -> dict[str, Any]:
    return {"E": element(q), "D": _width(q), "DV": _width(v), "CAPPED": cap != 0}


def _tiling(kernel: str, q: Any, v: Any, causal: bool) -> dict[str, int]:
    size, is_hopper = max(_width(q), _width(v)), bool(tilings.hopper_multiprocessors(q))
    tiling = tilings.ATTENTION[kernel](element(q), q.shape[2], size, causal, is_hopper)
    return _for_card(tiling, q)


def _for_card(tiling: dict[str, int], q: Any) -> dict[str, int]:
    return tiling | cards.for_large_attention(q) if tiling["BM"] == 128 else tiling


def _careful_tiling(q: Any, v: Any) -> dict[str, int]:
    tiling = tilings.attention_grad_careful(element(q), max(_width(q), _width(v)))
    return {"GROUP": q.shape[1] // v.shape[1], **tiling, **(cards.for_large_attention(q) if tiling["B"] == 64 else {})}


def _prelude(*usual: _Launch) -> _Launch:
    """Makes what launches the usual kernels of a backward pass, whose results a careful one replaces where it must."""

    def prelude(values: Mapping[str, Any]) -> None:
        q, starts = values["q"], values.get("sequences")
        levels, means = (_aligned_by_query(q) if starts is None else _kept_by_token(starts, q) for _ in range(2))
        for launch in usual:
            launch({**values, "out": values["_out"], "levels": levels, "means": means})

    return prelude


def _split(q: Any, v: Any, keys: int, is_paged: bool = False) -> dict[str, int]:
    if vulkan.holds(q):
        return vulkan.split_keys(q, keys)
    size, multiprocessors = max(_width(q), _width(v)), tilings.hopper_multiprocessors(q)
    return tilings.split_keys(element(q), q.shape[0] * q.shape[1], q.shape[2], keys, size, multiprocessors, is_paged)


@functools.cache
def _spreading(name: str, spread: int = 1, **generics: Any) -> Callable[..., Any]:
    """Gives what launches a kernel with its keys in `spread` parts, and then merges the results."""
    if spread == 1:
        return instance(name, O=generics["E"], SPREAD=False, **generics)  # type: ignore[no-any-return]
    kernel, width = instance(name, O="f32", SPREAD=True, **generics), generics["DV"]
    merge = instance("merge_attention", E=generics["E"], P=tilings.power_of_two(spread, 16), DV=width)

    def launch(out: Any, lse: Any, q: Any, *others: Any) -> None:
        outs, lses, rows = _by_query(q, spread * width), _by_query(q, spread), out.shape[0] * out.shape[1]
        kernel(outs, lses, q, *others)
        merge(merged(out, 1), reshaped(lse, rows, 1), reshaped(outs, rows, spread, width), merged(lses, 1))

    return launch


# Whole sequences, with no option but the causal mask


@functools.cache
def _plain_forward(name: str, **generics: Any) -> Callable[..., Any]:
    """Gives what launches a plain kernel, or in its place the one that can split the keys."""
    if "spread" not in generics:
        return instance(name, **generics)  # type: ignore[no-any-return]
    causal = generics.pop("CAUSAL")
    kernel = _spreading("masked_attention", DV=generics["D"], CAPPED=False, **_options(None, None), **generics)

    def launch(out: Any, *others: Any) -> None:
        *lse, q, k, v, scale = others
        column = reshaped(lse[0], *lse[0].shape, 1) if lse else _by_query(q, 1)
        kernel(out, column, q, k, v, None, None, causal, NO_WINDOW, scale, 0.0)

    return launch


def _in_five_products(values: Mapping[str, Any]) -> None:
    """Launches the kernels of the backward pass that sum the queries' gradients atomically."""
    q = values["q"]
    sums = empty(q, (q.shape[0] * q.shape[1], tile_count(q.shape[2], 8), 8 * _width(q)), "float32")
    values, generics = {**values, "sums": sums}, {"E": element(q), "D": _width(q)}

    def launch(kernel: str, parameters: str, **tiling: Any) -> None:
        arguments = [values[name] for name in parameters.split()]
        launch_fitted(kernel, q, lambda chosen: instance(kernel, **chosen)(*arguments), generics | tiling)

    tiling = tilings.attention_grad_atomic(element(q), _width(q), bool(tilings.hopper_multiprocessors(q)))
    rows = 4096 // _width(q)
    is_ragged = values["k"].shape[2] % tiling["BN"] > 0
    launch("attention_grad_start", "sums levels means grad out lse", BM=rows)
    launch("attention_grad_atomic", "grad_k grad_v sums grad q k v levels means scale", RAGGED=is_ragged, **tiling)
    launch("attention_grad_finish", "grad_q sums scale", BM=rows)


class Plain:
    """Holds the operations of attention with or without the causal mask, and with or without atomic sums."""

    def __init__(self, causal: bool, deterministic: bool) -> None:
        def operation(kernel: str, outputs: Any, backward: Any = None) -> Operation:
            is_forward = "out" in outputs

            def generics(q: Any, k: Any) -> dict[str, Any]:
                chosen = (_split(q, k, k.shape[2]) or cards.attention(q)) if is_forward else {}
                return {"E": element(q), "D": _width(q), "CAUSAL": causal, **(chosen or _tiling(kernel, q, k, causal))}

            instantiate = functools.partial(_plain_forward if is_forward else instance, kernel)
            return Operation(kernel, outputs, generics, backward, instantiate=instantiate)

        def backward(grad_out: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float) -> dict[str, Any]:
            grad, out = (x.reshape(q.shape) for x in (grad_out, out))
            gradients = plain[causal, deterministic].gradients(grad, q, k, v, out, lse, scale)
            return dict(zip(_GRADIENTS, gradients, strict=True))

        def careful_generics(q: Any, k: Any) -> dict[str, Any]:
            return {"E": element(q), "D": _width(q), "CAUSAL": causal, **_careful_tiling(q, k)}

        like_q = {"out": lambda q: _by_head(q)}
        self.alone = operation("attention", like_q)
        self.with_lse = operation("attention_with_lse", {**like_q, "lse": lambda q: _by_query(q)}, backward)

        self._grad_q = operation("attention_grad_q", _GRAD_Q | dict.fromkeys(("levels", "means"), _aligned_by_query))
        self._grad_kv = operation("attention_grad_kv", _GRAD_KV)
        # PyTorch sees all the launches as one operator, since its transforms cannot follow a write in place.
        # With the causal mask, seven products are faster than five.
        usual = [self._grad_q.launch, self._grad_kv.launch] if deterministic or causal else [_in_five_products]
        outputs = _GRAD_Q | _GRAD_KV | {"statistics": _statistics}
        self._gradients = Operation("attention_grad_careful", outputs, careful_generics, prelude=_prelude(*usual))

    def gradients(self, grad: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float) -> tuple[Any, Any, Any]:
        """Computes the gradients of `q`, `k` and `v`."""
        if 0 in q.shape or 0 in k.shape:  # There are no scores, and the outputs would not agree on one grid.
            grad_q, levels, means = self._grad_q(grad, q, k, v, out, lse, scale)
            grad_k, grad_v = self._grad_kv(grad, q, k, v, levels, means, scale)
        else:
            grad_q, grad_k, grad_v, _ = self._gradients(grad, q, k, v, out, lse, scale)
        return reshaped(grad_q, *q.shape), reshaped(grad_k, *k.shape), reshaped(grad_v, *v.shape)


plain = {(causal, fixed): Plain(causal, fixed) for causal in (False, True) for fixed in (False, True)}


# Masks, lengths, windows and caps


def _options(mask: Any, lengths: Any) -> dict[str, Any]:
    return {
        "M": "bool" if mask is None else element(mask, floats_only=False),
        "MASK_ROWS": 0 if mask is None else min(mask.shape[2], 2),
        "L": "i32" if lengths is None else element(lengths, floats_only=False),
        "RAGGED": lengths is not None,
    }


def _masked(kernel: str, outputs: Any, backward: Any = None) -> Operation:
    is_forward, name = "out" in outputs, f"masked_{kernel}"

    def generics(q: Any, k: Any, v: Any, mask: Any, lengths: Any, window: int, cap: float) -> dict[str, Any]:
        options = _options(mask, lengths)
        tiling = _split(q, v, min(k.shape[2], window + q.shape[2])) if is_forward else {}
        tiling = tiling or _tiling(kernel, q, v, causal=True)
        size, mask_rows = max(_width(q), _width(v)), options["MASK_ROWS"]
        is_wide = mask_rows > 1 and options["M"] == "f32"
        return _sizes(q, v, cap) | options | tilings.with_options(kernel, tiling, size, mask_rows, cap != 0, is_wide)

    instantiate = functools.partial(_spreading if is_forward else instance, name)
    return Operation(name, outputs, generics, backward, instantiate=instantiate)


def _masked_backward(
    grad_out: Any,
    out: Any,
    lse: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    lengths: Any,
    causal: bool,
    window: int,
    scale: float,
    cap: float,
) -> dict[str, Any]:
    grad, out = (x.reshape(*q.shape[:3], v.shape[3]) for x in (grad_out, out))
    gradients = masked_gradients(grad, out, lse[:, :, 0], q, k, v, mask, lengths, causal, window, scale, cap)
    return dict(zip(_GRADIENTS, gradients, strict=True))


def masked_gradients(grad: Any, out: Any, lse: Any, *inputs: Any) -> tuple[Any, ...]:
    """Computes the gradients of `q`, `k` and `v`, given the inputs of `masked`."""
    if 0 in inputs[0].shape or 0 in inputs[1].shape:  # As for a plain kernel.
        grad_q, levels, means = _masked_grad_q(grad, out, lse, *inputs)
        gradients = grad_q, *_masked_grad_kv(grad, levels, means, *inputs)
    else:
        gradients = _masked_gradients(grad, out, lse, *inputs)[:3]
    return tuple(reshaped(gradient, *x.shape) for gradient, x in zip(gradients, inputs, strict=False))


masked = _masked(
    "attention", {"out": lambda q, v: _by_head(q, v.shape[3]), "lse": lambda q: _by_query(q, 1)}, _masked_backward
)
_masked_grad_q = _masked("attention_grad_q", _GRAD_Q | dict.fromkeys(("levels", "means"), _aligned_by_query))
_masked_grad_kv = _masked("attention_grad_kv", _GRAD_KV)
_masked_gradients = Operation(
    "masked_attention_grad_careful",
    _GRAD_Q | _GRAD_KV | {"statistics": _statistics},
    lambda q, v, mask, lengths, cap: _sizes(q, v, cap) | _options(mask, lengths) | _careful_tiling(q, v),
    prelude=_prelude(_masked_grad_q.launch, _masked_grad_kv.launch),
)


# Packed sequences


def _packed(kernel: str, outputs: Any, backward: Any = None) -> Operation:
    """Makes an operation that takes the sequences' starts as `sequences`, and gives its kernel their plan instead."""
    name, is_by_keys = f"packed_{kernel}", kernel == "attention_grad_kv"

    def generics(q: Any, v: Any, causal: bool, window: int, cap: float) -> dict[str, Any]:
        size, is_hopper = max(_width(q), _width(v)), bool(tilings.hopper_multiprocessors(q))
        tiling = tilings.with_options(kernel, tilings.packed(kernel, element(q), size, is_hopper), size, 0, cap != 0)
        mask = {"PLAIN_CAUSAL": is_hopper and causal and window == NO_WINDOW} if "out" in outputs else {}
        return _sizes(q, v, cap) | _for_card(tiling, q) | mask

    def launch(attend: Any, height: int, *arguments: Any) -> None:
        *before, starts, q, k, v, causal, window, scale, cap = arguments
        plan = empty(starts, (4, q.shape[2] // height + starts.shape[0] - 1), "int32")
        index = element(starts, floats_only=False)
        instance("plan_packed", L=index, B=height, **tilings.PLAN)(plan, starts, q.shape[2], causal)
        grid = tilings.packed_grid((k if is_by_keys else q).shape[1], plan.shape[1], tilings.hopper_multiprocessors(q))
        attend[grid](*before, plan, q, k, v, causal, window, scale, cap)

    def instantiate(**generics: Any) -> Callable[..., None]:
        return functools.partial(launch, instance(name, **generics), generics["BN" if is_by_keys else "BM"])

    return Operation(name, outputs, generics, backward, instantiate=instantiate)


def _by_token(heads: Any, size: int | None = None) -> Any:
    """Allocates `[tokens, heads, size]`, given `[1, heads, tokens, size]`."""
    return empty(heads, (heads.shape[2], heads.shape[1], size or heads.shape[3]))


def as_heads(packed: Any) -> Any:
    """Views `[tokens, heads, size]` as `[1, heads, tokens, size]`."""
    return packed[None].swapaxes(1, 2)


def packed_gradients(grad: Any, out: Any, lse: Any, *inputs: Any) -> tuple[Any, ...]:
    """Computes the gradients of `q`, `k` and `v`, as `[tokens, heads, size]`, given the inputs of `packed`."""
    return tuple(_packed_gradients(as_heads(grad), as_heads(out), lse, *inputs)[:3])


def _packed_backward(
    grad_out: Any,
    out: Any,
    lse: Any,
    sequences: Any,
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    window: int,
    scale: float,
    cap: float,
) -> dict[str, Any]:
    gradients = packed_gradients(grad_out, out, lse, sequences, q, k, v, causal, window, scale, cap)
    return dict(zip(_GRADIENTS, map(as_heads, gradients), strict=True))


def _kept_by_token(sequences: Any, q: Any) -> Any:
    """Allocates one number for each query, with room to start each sequence at a multiple of `_KEPT_ALIGNMENT`."""
    return empty(q, (q.shape[1], (q.shape[2] // _KEPT_ALIGNMENT + sequences.shape[0]) * _KEPT_ALIGNMENT), "float32")


packed = _packed(
    "attention",
    {"out": lambda q, v: _by_token(q, v.shape[3]), "lse": lambda q: _by_query(q)},
    _packed_backward,
)
_PACKED_Q = {"grad_q": lambda q: _by_token(q)}
_PACKED_KV = {"grad_k": lambda k: _by_token(k), "grad_v": lambda v: _by_token(v)}
_packed_grad_q = _packed("attention_grad_q", _PACKED_Q | dict.fromkeys(("levels", "means"), _kept_by_token))
_packed_grad_kv = _packed("attention_grad_kv", _PACKED_KV)
_packed_gradients = Operation(
    "packed_attention_grad_careful",
    _PACKED_Q | _PACKED_KV | {"statistics": _statistics},
    lambda sequences, q, v, cap: {"L": element(sequences, False), **_sizes(q, v, cap), **_careful_tiling(q, v)},
    prelude=_prelude(_packed_grad_q.launch, _packed_grad_kv.launch),
)


# A paged cache


def _indices(page_table: Any, lengths: Any) -> dict[str, str]:
    return {"I": element(page_table, floats_only=False), "L": element(lengths, floats_only=False)}


def _for_paged(
    q: Any, v_cache: Any, page_table: Any, lengths: Any, page_size: int, causal: bool, window: int, cap: float
) -> dict[str, Any]:
    keys, tiling = min(page_table.shape[1] * page_size, window + q.shape[2]), {}
    if not causal and window == NO_WINDOW:
        size, multiprocessors = max(_width(q), _width(v_cache)), tilings.hopper_multiprocessors(q)
        tiling = tilings.whole_pages(element(q), tuple(q.shape[:3]), keys, page_size, size, multiprocessors)
        multiprocessors = multiprocessors or vulkan.multiprocessors(q)
        tiling = tiling or tilings.few_keys(element(q), math.prod(q.shape[:3]), keys, size, multiprocessors)
    tiling = tiling or _split(q, v_cache, keys, is_paged=True) or _tiling("attention", q, v_cache, causal=True)
    return {"PAGE": page_size, **_sizes(q, v_cache, cap), **_indices(page_table, lengths), **tiling}


@functools.cache
def _paged_forward(**generics: Any) -> Callable[..., Any]:
    """Gives what launches the kernel that gathers each head's keys, or one that suits the tiling better."""
    if "BM" not in generics:
        return _few_keys(**generics)
    if "KV_HEADS" not in generics:
        return _spreading("paged_attention", **generics)
    return _whole_pages(**generics)


def _few_keys(**generics: Any) -> Callable[..., Any]:
    kernel = instance("short_paged_attention", **generics)

    def launch(out: Any, lse: Any, q: Any, k_cache: Any, *others: Any) -> None:
        batch, heads, kv_heads = q.shape[0], q.shape[1] * q.shape[2], q.shape[1]
        by_head = (reshaped(each, batch, heads, each.shape[-1]) for each in (out, lse, q))
        pages = k_cache.shape[0] // (generics["PAGE"] * kv_heads)
        kernel(*by_head, k_cache, *others[:3], pages, kv_heads, *others[-2:])

    return launch


def _whole_pages(blocks: int, parts: int, **generics: Any) -> Callable[..., Any]:
    kernel, width = instance("whole_page_attention", **generics)[blocks], generics["DV"]
    merge = instance("merge_spans", E=generics["E"], P=parts, DV=width)

    def launch(out: Any, lse: Any, q: Any, *others: Any) -> None:
        batch, heads = q.shape[0], q.shape[1] * q.shape[2]
        outs, lses = (empty(q, (blocks + batch, heads, size), "float32") for size in (width, 1))
        results = outs, lses, empty(q, (batch, 2), "int32")
        kernel(*results, reshaped(q, batch, 1, heads, q.shape[3]), *others[:4], *others[-2:])
        merge(*(reshaped(each, batch, heads, each.shape[2]) for each in (out, lse)), *results)

    return launch


paged = Operation(
    "paged_attention",
    {"out": lambda q, v_cache: _by_head(q, v_cache.shape[1]), "lse": lambda q: _by_query(q, 1)},
    _for_paged,
    instantiate=_paged_forward,
)


def _for_append(k: Any, v: Any, page_table: Any, lengths: Any) -> dict[str, Any]:
    width = max(_width(k), _width(v))
    heads = min(tilings.power_of_two(k.shape[1]), 2048 // width)
    grid = tile_count(k.shape[1], heads), k.shape[2], k.shape[0]
    return {"grid": grid, "E": element(k), "H": heads, "D": width, **_indices(page_table, lengths)}


_append = Operation("append_to_cache", {}, _for_append, instantiate=on_grid("append_to_cache"))


def append(**arrays: Any) -> None:
    """Launches `append_to_cache`, which has no outputs to return."""
    if needs_operator(*arrays.values()):
        _append(*arrays.values())
    else:
        _append.launch(arrays)
