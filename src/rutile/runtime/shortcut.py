"""The short way for a GPU launch that is like an earlier one.

The general path takes tens of microseconds. After it has accepted a launch, this writes a function for arguments of
the same types. That function makes every check itself, and declines whatever is unusual, so that the general path can
deal with it or explain it.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rutile.bundle import rules
from rutile.bundle.signature import Parameter, end_of
from rutile.bundle.targets import ALIGNMENT
from rutile.runtime import cuda, shapes, values
from rutile.runtime.arguments import Bound, buffer_size, must_not_overlap
from rutile.runtime.loaded import Loaded

Shortcut = Callable[[shapes.Request | None, Sequence[Any]], bool]
"""Says whether it launched."""

_MAX_PLANS = 1024
_CODES = {
    "f32": "f",
    "f64": "d",
    "i8": "b",
    "u8": "B",
    "i16": "h",
    "u16": "H",
    "i32": "i",
    "u32": "I",
    "i64": "q",
    "u64": "Q",
    "isize": "q",
    "usize": "Q",
}


class _Library(NamedTuple):
    """Python source about an array `{a}` whose dtype was `{d}`."""

    usable: str
    address: str
    size: str
    stream: str


_LIBRARIES = {
    "torch": _Library(
        "{a}.dtype is {d} and {a}.get_device() == device and {a}.is_contiguous() and not {a}.is_neg()",
        "{a}.data_ptr()",
        "{a}.numel()",
        "torch_stream(device)",
    ),
    "cupy": _Library(
        "{a}.dtype is {d} and {a}.data.device_id == device and {a}._c_contiguous",
        "{a}.data.ptr",
        "{a}.size",
        "cupy_stream().ptr",
    ),
    "rutile": _Library(
        "{a}.dtype is {d} and {a}._device == device and {a}._is_contiguous", "{a}._address", "{a}.size", "0"
    ),
}


def build(gpu: cuda.Gpu, loaded: Loaded, arguments: Sequence[Any], bound: Bound) -> Shortcut | None:
    """`loaded` is the aligned variant."""
    kernel = loaded.kernel
    libraries = {array.library for _, array in bound.arrays}
    if len(libraries) != 1 or not libraries <= _LIBRARIES.keys() or not all(map(_is_simple, kernel.parameters)):
        return None
    if len(bound.arrays) != sum(parameter.kind != "value" for parameter in kernel.parameters):
        return None
    library = libraries.pop()
    scope = _scope(gpu, loaded)
    for index, argument in enumerate(arguments):
        scope |= {
            f"t{index}": type(argument),
            f"d{index}": getattr(argument, "dtype", None),
            f"l{index}": kernel.parameters[index].layout,
        }
    scope["pack"] = struct.Struct(_format(kernel.parameters, arguments)).pack_into
    exec(compile(_source(loaded, arguments, library), f"<launch of {kernel.name}>", "exec"), scope)
    return scope["launch"]  # type: ignore[no-any-return]


def _is_simple(parameter: Parameter) -> bool:
    layout = parameter.layout
    return parameter.kind == "value" or (
        parameter.kind in ("slice", "pointer")
        and layout.kind == "scalar"
        and layout.size <= 8
        and not parameter.row_width
    )


def _packs_directly(parameter: Parameter, argument: Any) -> bool:
    return type(argument) in (int, float) and parameter.layout.scalar in _CODES and not parameter.layout.nonzero


def _format(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> str:
    text, end = "<", 0
    for parameter, argument in zip(parameters, arguments, strict=True):
        code = _CODES[parameter.layout.scalar] if _packs_directly(parameter, argument) else f"{parameter.size}s"
        text += f"{parameter.offset - end}x" + (code if parameter.kind == "value" else "Q" * len(parameter.slots()))
        end = parameter.offset + parameter.size
    return text


def _source(loaded: Loaded, arguments: Sequence[Any], library: str) -> str:
    kernel, snippets = loaded.kernel, _LIBRARIES[library]
    numbered = list(enumerate(kernel.parameters))
    arrays = [(i, p) for i, p in numbered if p.kind != "value"]
    written = [f"a{i}" for i, p in arrays if p.writes] if library == "torch" else []

    usable = [f"type(a{i}) is t{i}" for i, _ in numbered] + [
        snippets.usable.format(a=f"a{i}", d=f"d{i}") for i, _ in arrays
    ]
    usable += [f"not {name}.requires_grad" for name in written]
    unusual = [f"not p{i} or not n{i}" for i, _ in arrays] + [
        f"({' | '.join(f'p{i}' for i, _ in arrays)}) & {ALIGNMENT - 1}"
    ]
    for (i, first), (j, second) in itertools.combinations(arrays, 2):
        if must_not_overlap(first, second):
            unusual.append(f"p{i} < p{j} + n{j} * {second.layout.size} and p{j} < p{i} + n{i} * {first.layout.size}")
    words = {
        i: f"p{i}, n{i}" if p.kind == "slice" else f"p{i}" if p.kind == "pointer" else f"a{i}" for i, p in numbered
    }
    repacked = [i for i, p in numbered if p.kind == "value" and not _packs_directly(p, arguments[i])]

    # A plan depends on the parameters that the launch rules read.
    launch = kernel.launch
    conditions = [*launch.conditions, *(launch.inference.conditions if launch.inference else ())]
    expressions = [
        *(condition.test for condition in conditions),
        *loaded.code.conditions,
        *(launch.inference.extents if launch.inference else ()),
    ]
    read = {offset for expression in expressions for offset in rules.reads(expression)}
    read |= {offset for offset, _ in loaded.code.groups.bounds} if loaded.code.groups else set()
    key = [
        f"{'a' if p.kind == 'value' else 'n'}{i}"
        for i, p in numbered
        if any(p.offset <= at < p.offset + p.size for at in read)
    ]

    lines = [
        f"if len(arguments) != {len(numbered)} or gpu.needs_attention or panicked.value: return False",
        f"{''.join(f'a{i}, ' for i, _ in numbered)}= arguments",
        "buffer = buffers.pop() if buffers else new_buffer()",
        "try:",
        f"    if not ({' and '.join(usable)}): return False",
        *(
            f"    p{i} = {snippets.address.format(a=f'a{i}')}; n{i} = {snippets.size.format(a=f'a{i}')}"
            for i, _ in arrays
        ),
        f"    if {' or '.join(unusual)}: return False",
        *(f"    a{i} = pack_value(l{i}, a{i})" for i in repacked),
        f"    data, pointers = buffer; pack(data, 0, {', '.join(words.values())})",
        f"    key = ({snippets.stream}, request, {', '.join(key)})",
        "    plan = plans.get(key) or make_plan(key, data)",
        "    if not plan: return False",
        *[f"    data[{end_of(kernel.parameters)}:{buffer_size(kernel)}] = plan[1]"] * bool(kernel.limit_slots()),
        # It fails, and so declines, if another context than the function's is current.
        "    if launch_kernel(plan[0], function, pointers, None): return False",
        "except declined:",
        "    return False",
        "finally:",
        "    buffers.append(buffer)",
        *[f"bump_versions(({', '.join(written)},))"] * bool(written),
        "return True",
    ]
    return "def launch(request, arguments):\n" + "".join(f"    {line}\n" for line in lines)


def _scope(gpu: cuda.Gpu, loaded: Loaded) -> dict[str, Any]:
    kernel = loaded.kernel
    plans: dict[Any, tuple[bytes, bytes]] = {}

    def make_plan(key: Any, data: Any) -> tuple[bytes, bytes] | None:
        stream, request, *_ = key
        arguments = bytes(data[: buffer_size(kernel)])
        plan = shapes.plan(kernel, arguments, request)
        if plan.is_empty or (kernel.launch.flat and not plan.is_flat) or not plan.meets(loaded.code, arguments):
            return None
        plan = plan.in_groups(loaded.code, arguments)
        gpu.prepare(loaded, plan.shape)
        if stream:  # Only the default stream is never captured.
            loaded.may_be_in_graph = True
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        return plans.setdefault(key, (cuda.configuration(plan.shape, stream), plan.limits))

    def new_buffer() -> tuple[Any, ...]:
        """A thread takes one for the time of a launch, since the driver reads it with the GIL released."""
        buffer = cuda.ArgumentBuffer(kernel, buffer_size(kernel))
        return memoryview(buffer.data).cast("B"), ctypes.byref(buffer.pointers)

    scope = {
        "gpu": gpu,
        "device": gpu.number,
        "panicked": gpu.mailbox.ready,
        "launch_kernel": gpu.launch_kernel,
        "function": ctypes.c_void_p.from_param(loaded.function),
        "buffers": [],
        "new_buffer": new_buffer,
        "plans": plans,
        "make_plan": make_plan,
        "pack_value": values.pack,
        "declined": (struct.error, OverflowError, RuntimeError, values.BadValue),
    }
    if torch := sys.modules.get("torch"):
        scope["torch_stream"] = cuda.torch_stream()
        scope["bump_versions"] = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)
    if cupy := sys.modules.get("cupy"):
        scope["cupy_stream"] = cupy.cuda.get_current_stream
    return scope
