"""The fast path of a SIMT kernel: a function that is written for one kernel and one set of argument types.

For `axpy(a: f32, x: &[f32], y: &mut [f32])` on Rutile's own arrays, it is in essence:

    def launch(request, arguments):
        a0, a1, a2 = arguments
        if not (type(a1) is t1 and a1.dtype is d1 and ...): return False
        n1, n2, p1, p2 = a1.size, a2.size, a1._use(), a2._use()
        key = (0, request, n1, n2)
        configuration, buffers, template, last, low0, high0 = plans.get(key) or make_plan(key, ...)
        if low0 < p2 - p1 < high0: return False
        data, addresses, pointers = buffers.pop()
        addresses[1], addresses[3] = p1, p2
        put0(data, 0, a0)
        launch_kernel(configuration, function, pointers, None)

The argument at position `i` is `a{i}`. Its expected type is `t{i}`, its dtype `d{i}`, its length `n{i}` and its address
`p{i}`. A plan is for one stream, one request, and one set of lengths and of the values that the launch rules read. Its
buffers hold those already, so a launch writes only the addresses and the other values.
"""

from __future__ import annotations

import ctypes
import math
import struct
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rutile.bundle import rules
from rutile.bundle.signature import Parameter
from rutile.bundle.targets import ALIGNMENT
from rutile.errors import LaunchError
from rutile.runtime.arguments import values
from rutile.runtime.arguments.binding import buffer_size, outer_shape
from rutile.runtime.device import grids
from rutile.runtime.device.bound import Bound
from rutile.runtime.device.interface import QueuedDevice
from rutile.runtime.device.loaded import Loaded
from rutile.runtime.launch.fast_paths import common, torch_guards

_Plan = tuple[Any, ...]
"""A launch's configuration; the argument buffers that are free; what a new one starts with; for PyTorch, a test that
tensors are like those that the plan was made for, and their lengths; and the ends of each overlap range."""

_MAX_PLANS = 1024
_STRUCT_CODES = {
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
    """Python expressions about a library's array `{a}`, whose dtype must be `{d}`."""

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
        "{a}.dtype is {d} and {a}._device == device and {a}._is_contiguous", "{a}._use()", "{a}.size", "0"
    ),
}


def build(gpu: QueuedDevice, loaded: Loaded, arguments: Sequence[Any], bound: Bound) -> common.FastPath | None:
    """Writes the fast path to a kernel's aligned code, or gives None if its arguments are not simple enough."""
    kernel = loaded.kernel
    libraries = {array.library for _, array in bound.arrays}
    if len(libraries) != 1 or not libraries <= _LIBRARIES.keys() or not all(map(_is_simple, kernel.parameters)):
        return None
    if len(bound.arrays) != sum(parameter.kind != "value" for parameter in kernel.parameters):
        return None
    library = libraries.pop()
    scope = _scope(gpu, loaded, library)
    for index, (parameter, argument) in enumerate(zip(kernel.parameters, arguments, strict=True)):
        scope[f"t{index}"] = type(argument)
        scope[f"d{index}"] = getattr(argument, "dtype", None)
        scope[f"l{index}"] = parameter.layout
        if _packs_directly(parameter, argument):
            scope[f"put{index}"] = struct.Struct("<" + _STRUCT_CODES[parameter.layout.scalar]).pack_into
    scope["pack"] = struct.Struct(_buffer_format(kernel.parameters, arguments)).pack
    inner = {p.name: array.shape[len(outer_shape(p, array)) :] for p, array in bound.arrays}
    exec(compile(_Writer(loaded, arguments, library, inner).source(), f"<launch of {kernel.name}>", "exec"), scope)
    return scope["launch"]  # type: ignore[no-any-return]


def _is_simple(parameter: Parameter) -> bool:
    """Tells whether a parameter is a value, a flat slice, or a pointer to plain numbers."""
    if parameter.kind == "value":
        return True
    if parameter.kind == "pointer":
        return parameter.layout.kind == "scalar" and parameter.layout.size <= 8
    is_flat = parameter.kind == "slice" and not parameter.row_width
    return is_flat and parameter.layout.size > 0 and parameter.layout.align <= ALIGNMENT


def _packs_directly(parameter: Parameter, argument: Any) -> bool:
    """Tells whether `struct` makes all the checks that a value needs."""
    return type(argument) in (int, float) and parameter.layout.scalar in _STRUCT_CODES and not parameter.layout.nonzero


def _buffer_format(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> str:
    """Gives the `struct` format of the whole argument buffer."""
    text, end = "<", 0
    for parameter, argument in zip(parameters, arguments, strict=True):
        text += f"{parameter.offset - end}x"
        if parameter.kind != "value":
            text += f"{len(parameter.slots())}Q"
        elif _packs_directly(parameter, argument):
            text += _STRUCT_CODES[parameter.layout.scalar]
        else:
            text += f"{parameter.size}s"
        end = parameter.offset + parameter.size
    return text


def _offsets_read_by_rules(loaded: Loaded) -> set[int]:
    """Finds the places in the argument buffer that a launch's plan depends on."""
    launch, code = loaded.kernel.launch, loaded.code
    expressions = [*(condition.test for condition in launch.conditions), *code.conditions]
    if launch.inference:
        expressions += [condition.test for condition in launch.inference.conditions]
        expressions += launch.inference.extents
    offsets = {offset for expression in expressions for offset in rules.reads(expression)}
    if code.groups:
        offsets |= {offset for offset, _ in code.groups.bounds}
    return offsets


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Writer:
    """Writes the source of the function `launch`, a step at a time."""

    def __init__(
        self, loaded: Loaded, arguments: Sequence[Any], library: str, inner: Mapping[str, tuple[int, ...]]
    ) -> None:
        """Takes in `inner` the last axes of each array, which make up one element, as `(3,)` does for `[f32; 3]`."""
        self._parameters = parameters = loaded.kernel.parameters
        self._inner = {i: axes for i, parameter in enumerate(parameters) if (axes := inner.get(parameter.name))}
        self._library, self._expressions = library, _LIBRARIES[library]
        self._arrays = [i for i, parameter in enumerate(parameters) if parameter.kind != "value"]
        self._values = [i for i, parameter in enumerate(parameters) if parameter.kind == "value"]
        read = _offsets_read_by_rules(loaded)
        self._planned = [
            i for i in self._values if any(0 <= at - parameters[i].offset < parameters[i].size for at in read)
        ]
        self._repacked = [i for i in self._values if not _packs_directly(parameters[i], arguments[i])]
        self._written = common.written_tensors(parameters, library)

    def source(self) -> str:
        count = len(self._parameters)
        attempt = [
            *self._examine_arrays(),
            *self._read_addresses(),
            *(f"a{i} = pack_value(l{i}, a{i})" for i in self._repacked),
            *self._find_plan(),
            *self._fill_buffer(),
            # The launch fails, and so declines, if another context than the function's is current.
            "if launch_kernel(configuration, function, pointers, None): return False",
        ]
        body = [
            "global last",
            f"if len(arguments) != {count} or gpu.needs_attention or panicked.value: return False",
            f"{_each('a', range(count))}, = arguments",
            *(f"if type(a{i}) is not t{i}: return False" for i in self._values),
            "try:",
            *_indented(attempt),
            "except declined:",
            "    return False",
            "buffers.append(buffer)",
        ]
        if self._written:
            body.append(f"bump_versions(({_each('a', self._written)},))")
        return "\n".join(["def launch(request, arguments):", *_indented([*body, "return True"])])

    def _examine_arrays(self) -> list[str]:
        """Checks the arrays' types and layouts, and reads their lengths. Tensors like the last ones skip that."""
        tests = [
            f"type(a{i}) is t{i} and {self._expressions.usable.format(a=f'a{i}', d=f'd{i}')}" for i in self._arrays
        ]
        tests += [f"not a{i}.requires_grad" for i in self._written]
        tests += [f"a{i}.shape[{-len(axes)}:] == {tuple(axes)}" for i, axes in self._inner.items()]
        lines = [f"if not ({' and '.join(tests)}): return False"]
        lines += [f"n{i} = {self._expressions.size.format(a=f'a{i}')}" for i in self._arrays]
        lines += [f"n{i} //= {math.prod(axes)}" for i, axes in self._inner.items()]
        if self._library != "torch":
            return lines
        return [
            "if is_intercepting(): return False",
            f"are_like, {_each('n', self._arrays)} = last",
            f"if not are_like({_each('a', self._arrays)}):",
            *_indented(lines),
        ]

    def _read_addresses(self) -> list[str]:
        """Reads the addresses, and declines any that is null or not aligned."""
        lines = [f"p{i} = {self._expressions.address.format(a=f'a{i}')}" for i in self._arrays]
        is_null, all_bits = _each("not p", self._arrays, " or "), _each("p", self._arrays, " | ")
        return [*lines, f"if {is_null} or ({all_bits}) & {ALIGNMENT - 1}: return False"]

    def _find_plan(self) -> list[str]:
        """Finds or makes the plan, and declines arrays that are empty or that overlap."""
        words = {"slice": "p{0}, n{0}", "pointer": "p{0}", "value": "a{0}"}
        packed = ", ".join(words[parameter.kind].format(i) for i, parameter in enumerate(self._parameters))
        make = f"make_plan(key, pack({packed}), {_each('a', self._arrays)})"
        pairs = common.exclusive_pairs([self._parameters[i] for i in self._arrays])
        ranges = "".join(f", low{k}, high{k}" for k in range(len(pairs)))
        return [
            f"key = ({self._expressions.stream}, request, {_each('n', self._arrays)}, {_each('a', self._planned)})",
            f"plan = plans.get(key) or ({_each('n', self._arrays, ' and ')} and {make})",
            "if not plan: return False",
            f"configuration, buffers, template, last{ranges} = plan",
            *(
                f"if low{k} < p{self._arrays[second]} - p{self._arrays[first]} < high{k}: return False"
                for k, (first, second) in enumerate(pairs)
            ),
        ]

    def _fill_buffer(self) -> list[str]:
        """Takes one of the plan's buffers, and writes into it all that the plan leaves open."""
        lines = ["data, addresses, pointers = buffer = buffers.pop() if buffers else new_buffer(template)"]
        lines += [f"addresses[{self._parameters[i].offset // 8}] = p{i}" for i in self._arrays]
        for i in self._values:
            if i in self._planned:
                continue
            start, size = self._parameters[i].offset, self._parameters[i].size
            if i in self._repacked:
                lines.append(f"data[{start}:{start + size}] = a{i}")
            else:
                lines.append(f"put{i}(data, {start}, a{i})")
        return lines


def _each(prefix: str, positions: Iterable[int], separator: str = ", ") -> str:
    """Spells one variable for each position, as in `a1, a2`."""
    return separator.join(f"{prefix}{position}" for position in positions)


def _scope(gpu: QueuedDevice, loaded: Loaded, library: str) -> dict[str, Any]:
    """Makes the globals of the function `launch`, but for those of single arguments."""
    kernel, code = loaded.kernel, loaded.code
    parameters = [parameter for parameter in kernel.parameters if parameter.kind != "value"]
    pairs, plans = common.exclusive_pairs(parameters), common.Memo[_Plan](_MAX_PLANS)

    def make_plan(key: Any, packed: bytes, *arrays: Any) -> _Plan | None:
        stream, request, *rest = key
        lengths, arguments = rest[: len(arrays)], packed.ljust(buffer_size(kernel), b"\0")
        plan = grids.plan(kernel, arguments, request)
        if plan.is_empty or (kernel.launch.flat and not plan.is_flat) or not plan.meets(code, arguments):
            return None
        if not request:
            plan = gpu.with_best_block(loaded, plan, arguments)
        plan = plan.in_groups(code, arguments)
        template = arguments[: len(arguments) - len(plan.limits)] + plan.limits
        seen = (torch_guards.like(*arrays), *lengths) if library == "torch" else ()
        spans = [(0, length * parameter.layout.size) for parameter, length in zip(parameters, lengths, strict=True)]
        ranges = [end for first, second in pairs for end in common.overlap_range(spans[first], spans[second])]
        return plans.remember(key, (gpu.configuration(loaded, plan.shape, stream), [], template, seen, *ranges))

    def new_buffer(template: bytes) -> tuple[Any, ...]:
        """Makes a buffer. A thread has one to itself during a launch, since the driver reads it without the GIL."""
        buffer = gpu.argument_buffer(loaded, template)
        data = memoryview(buffer.data).cast("B")
        pointers = ctypes.byref(buffer.pointers) if isinstance(buffer.pointers, ctypes.Array) else buffer.pointers
        return data, data[: len(data) // 8 * 8].cast("Q"), pointers

    scope = {
        "gpu": gpu,
        "device": gpu.number,
        "panicked": gpu.mailbox.ready,
        "launch_kernel": gpu.launch_kernel,
        "function": ctypes.c_void_p.from_param(loaded.function),
        "new_buffer": new_buffer,
        "plans": plans,
        "make_plan": make_plan,
        "pack_value": values.pack,
        "last": (torch_guards.never, *[0] * len(parameters)),
        "declined": (struct.error, OverflowError, RuntimeError, IndexError, values.BadValue, LaunchError),
    }
    if library == "torch":
        scope["torch_stream"], scope["is_intercepting"], scope["bump_versions"] = common.torch_calls()
    elif library == "cupy":
        scope["cupy_stream"] = sys.modules["cupy"].cuda.get_current_stream
    return scope
