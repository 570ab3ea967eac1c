"""Writes a function that repeats a trace on other tensors of the same layouts. Importing this imports PyTorch.

For `softmax(x)` it is in essence:

    def replay(arguments, named):
        (a0,) = arguments
        if not is_like(a0) or is_intercepting(): return MISS
        p0 = a0.data_ptr()
        if p0 % 128 != 0: return MISS
        t0 = empty((4, 8, 100), (800, 100, 1), float32)
        launch0([t0.data_ptr(), p0], current_stream(0))
        return t0

The checks, the choice of a kernel and the views are gone, since the trace has settled what they come to. Where a
gradient is needed, each operation is one `torch.autograd.Function` around such a body.
"""

from __future__ import annotations

import functools
import itertools
import struct
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rutile import settings
from rutile.bundle.signature import Parameter
from rutile.bundle.targets import ALIGNMENT
from rutile.frameworks import torch_traces
from rutile.frameworks.torch_traces import Allocation, Argument, Call, NotReplayable, Trace, View
from rutile.runtime import cuda
from rutile.runtime.arguments import devices, torch_modes
from rutile.runtime.device.bound import Bound
from rutile.runtime.launch import recording
from rutile.runtime.launch.fast_paths import common, tile, torch_guards

_CACHE_LINE = 128
"""On a GPU, a function may choose its kernel by where in a line of the cache a tensor starts."""

Replay = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Takes a call's arguments, and gives its result, or the value that stands for a miss if they are not like its own."""


def learn(function: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any], miss: object) -> Replay:
    """Makes the replay of a call without making the call. It raises if there can be none."""
    count, names = len(arguments), list(named)
    made = torch_traces.trace(
        lambda *given: function(*given[:count], **dict(zip(names, given[count:], strict=True))),
        [*arguments, *named.values()],
    )
    writer = _Writer(made, MISS=miss)
    writer.add_guards(count, names)
    writer.add_body()
    return writer.function("arguments, named")


def _environment() -> tuple[object, ...]:
    """Gives the settings that choose the CPU device's code. They may change at any time."""
    return settings.device(), settings.check(), settings.emulate(), settings.prebuild()


def _has_saving_hooks() -> bool:
    """Says whether hooks may see the tensors that are saved for a backward pass.

    Checkpointing has some, and expects the same shapes when it computes them again, whether or not in a replay.
    """
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top is None or top(True) is not None


_compile = functools.lru_cache(512)(functools.partial(compile, filename="<replay>", mode="exec"))


class _Writer:
    """Writes the function. The argument at position `i` is `a{i}`, and every value that it needs is a global."""

    def __init__(self, trace: Trace, **scope: Any) -> None:
        self._trace, self._scope, self._lines = trace, scope, list[str]()
        self._tensors = {f"a{n}": x for n, x in enumerate(trace.arguments) if isinstance(x, torch.Tensor)}
        self._names = {id(tensor): name for name, tensor in self._tensors.items()}
        self._pointers: dict[int, str] = {}
        self._reshaped: dict[int, Any] = {}
        """For some results, a tensor with the shape in which the caller wants them."""
        self._skips_reshapes = bool(trace.calls) and not _has_saving_hooks()
        self._first = next(iter(self._tensors.values()))
        self._numbers = itertools.count()

    def function(self, parameters: str) -> Callable[..., Any]:
        exec(_compile("\n    ".join([f"def replay({parameters}):", *self._lines])), self._scope)
        return self._scope.pop("replay")  # type: ignore[no-any-return]

    def _value(self, value: Any) -> str:
        self._scope[name := f"g{next(self._numbers)}"] = value
        return name

    def _assign(self, expression: str) -> str:
        self._lines.append(f"{(name := f't{next(self._numbers)}')} = {expression}")
        return name

    def _miss_if(self, *conditions: str) -> None:
        if conditions:
            self._lines.append(f"if {' or '.join(conditions)}: return MISS")

    # Whether a call is like the traced one.

    def add_guards(self, count: int, names: Sequence[str]) -> None:
        arguments, value = self._trace.arguments, self._value
        self._miss_if(f"len(arguments) != {count}", f"len(named) != {len(names)}" if names else "named")
        self._lines.append(f"[{', '.join(f'a{n}' for n in range(count))}] = arguments")
        self._lines += [f"a{n} = named.get({name!r}, MISS)" for n, name in enumerate(names, count)]
        self._miss_if(
            f"not {value(torch_guards.like(*self._tensors.values()))}({', '.join(self._tensors)})",
            *(self._differs(f"a{n}", x) for n, x in enumerate(arguments) if not isinstance(x, torch.Tensor)),
            *self._changes_of_mode(),
        )
        if not all(tensor.data_ptr() and tensor.device == self._first.device for tensor in self._tensors.values()):
            raise NotReplayable("an argument is empty, or on another device")
        multiple = _CACHE_LINE if self._first.is_cuda else ALIGNMENT
        tests = [(self._pointer(tensor), tensor.data_ptr() % multiple) for tensor in self._tensors.values()]
        # A tensor without memory has a null address.
        self._miss_if(*(f"not {at} or {at} % {multiple} != {value(rest)}" for at, rest in tests))

    def _differs(self, name: str, constant: Any) -> str:
        if constant is None or type(constant) in (bool, torch.dtype):
            return f"{name} is not {self._value(constant)}"
        if type(constant) is float and not constant:  # The two zeros are equal.
            return f"type({name}) is not float or repr({name}) != '{constant!r}'"
        return f"type({name}) is not {self._value(type(constant))} or {name} != {self._value(constant)}"

    def _changes_of_mode(self) -> list[str]:
        value, place = self._value, self._first.device
        changes = [
            value(recording.recorders),
            f"{value(torch_modes.interception_test())}()",
            f"({value(torch._C._is_torch_function_mode_enabled)}() and {value(torch_modes.has_function_mode)}())",
            f"{value(torch._C._is_any_autocast_enabled)}() is not {torch._C._is_any_autocast_enabled()}",
        ]
        if torch._C._is_any_autocast_enabled():
            for ask in (torch.is_autocast_enabled, torch.get_autocast_dtype):
                changes.append(f"{value(ask)}({place.type!r}) is not {value(ask(place.type))}")
        if any(tensor.requires_grad for tensor in self._tensors.values()):
            changes.append(f"{value(torch.is_grad_enabled)}() is not {torch.is_grad_enabled()}")
        if self._skips_reshapes:
            changes.append(f"{value(_has_saving_hooks)}()")
        if place.type == "cpu":
            return [*changes, f"{value(_environment)}() != {value(_environment())}"]
        gpu = cuda.device(place.index)
        return [*changes, f"{value(gpu)}.needs_attention", f"{value(gpu.mailbox.ready)}.value"]

    # What it does.

    def add_body(self) -> None:
        for number, call in enumerate(self._trace.calls):
            self._add_call(call, number)
        self._add_launches()
        self._lines.append(f"return {self._result()}")

    def _result(self) -> str:
        results = ["None" if each is None else self._name(each) for each in self._trace.results]
        return f"({', '.join(results)},)" if isinstance(self._trace.result, tuple) else results[0]

    def _name(self, tensor: Any) -> str:
        """Gives the variable that holds a tensor, after any lines that make it."""
        if id(tensor) not in self._names:
            match self._trace.origin(tensor):
                case Allocation(is_zeroed):
                    self._allocate(tensor, is_zeroed)
                case View(base, function, arguments, named):
                    rest = f"*{self._value(arguments)}" + (f", **{self._value(named)}" if named else "")
                    self._names[id(tensor)] = self._assign(f"{self._value(function)}({self._name(base)}, {rest})")
        return self._names[id(tensor)]

    def _allocate(self, root: Any, is_zeroed: bool) -> None:
        """Allocates a tensor. If the function returns all of it in another shape, it has that shape from the start."""
        results = [each for each in self._trace.results if each is not None and self._trace.root(each) is root]
        made = results[0] if len(results) == 1 and not self._trace.calls and _is_all_of(results[0], root) else root
        if made.device != self._first.device:
            raise NotReplayable("it allocates on another device")
        like = self._reshaped.get(id(made), made)
        layout = (self._value(each) for each in (tuple(like.shape), like.stride(), like.dtype))
        name = self._assign(f"{self._value(_allocator(made.device))}({', '.join(layout)})")
        self._names[id(made)] = self._names[id(root)] = name
        if is_zeroed:
            self._lines.append(f"{name}.zero_()")

    def _pointer(self, root: Any) -> str:
        if id(root) not in self._pointers:
            self._pointers[id(root)] = self._assign(f"{self._name(root)}.data_ptr()")
        return self._pointers[id(root)]

    def _add_launches(self) -> None:
        launches = self._trace.launches
        if not launches:
            return
        if any(launch.device != self._first.get_device() for launch in launches):
            raise NotReplayable("it launches on another device")
        self._guard_writes()
        calls, device = common.torch_calls(), launches[0].device
        stream = self._assign(f"{self._value(calls.current_stream)}({device})") if self._first.is_cuda else "0"
        for launch in launches:
            addresses = ", ".join(self._address(launch, p, array.owner) for p, array in launch.bound.arrays)
            self._lines.append(f"{self._value(_repeater(launch))}([{addresses}], {stream})")

    def _address(self, launch: recording.Launch, parameter: Parameter, tensor: Any) -> str:
        root = self._trace.root(tensor)
        if not tensor.numel():
            return self._value(struct.unpack_from("<Q", launch.bound.buffer, parameter.offset)[0])  # A stand-in.
        offset = tensor.data_ptr() - root.data_ptr()
        return f"{self._pointer(root)} + {self._value(offset)}" if offset else self._pointer(root)

    def _guard_writes(self) -> None:
        """Tests that the arguments which are written overlap no others, and tells PyTorch of the writes."""
        pairs = (pair for launch in self._trace.launches for pair in launch.bound.arrays)
        roots = (self._trace.root(array.owner) for parameter, array in pairs if parameter.writes)
        written = {self._name(root): root for root in roots if isinstance(self._trace.origin(root), Argument)}
        if not written:
            return
        if "MISS" not in self._scope:
            raise NotReplayable("an operation changes an input, though gradients are needed")
        for (name, first), (other, second) in itertools.product(written.items(), self._tensors.items()):
            if name != other:
                low, high = map(self._value, common.overlap_range(_span(first), _span(second)))
                self._miss_if(f"{low} < {self._pointer(second)} - {self._pointer(first)} < {high}")
        self._lines.append(f"{self._value(common.torch_calls().bump_versions)}([{', '.join(written)}])")

    def _add_call(self, call: Call, number: int) -> None:
        """Adds an operation. It takes and gives tensors in the caller's shapes, since autograd's views are slow."""
        trace, inner = self._trace, _Writer(call.trace)
        inputs, outputs = list(call.inputs), list(call.outputs)
        if self._skips_reshapes:
            inputs = [trace.before_reshapes(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        for position, made in enumerate(call.trace.results if self._skips_reshapes else ()):
            users = [each for each in trace.results if each is not None and trace.root(each) is outputs[position]]
            is_reshaped = len(users) == 1 and trace.before_reshapes(users[0]) is outputs[position]
            if is_reshaped and call is trace.calls[-1] and _is_all_of(made, call.trace.root(made)):
                outputs[position] = inner._reshaped[id(made)] = users[0]
        inner._add_launches()
        saved, state = inner._add_saving(call.operator)
        step = _Step(
            inner.function(", ".join(["ctx", *(f"a{n}" for n in range(len(inputs))), "_"])),
            call.operator._backward_fn,
            state,
            *map(_shapes, (inputs, call.outputs, saved)),
        )
        arguments = [self._name(x) if isinstance(x, torch.Tensor) else self._value(x) for x in (*inputs, step)]
        names = [self._names.setdefault(id(each), f"c{number}_{position}") for position, each in enumerate(outputs)]
        target = f"[{', '.join(names)}]" if isinstance(call.trace.result, tuple) else names[0]
        self._lines.append(f"{target} = {self._value(_apply)}({', '.join(arguments)})")

    def _add_saving(self, operator: Any) -> tuple[list[Any], dict[str, Any]]:
        """Ends a forward pass as the operator's own would. Gives the tensors that it saves, and all else."""
        given: dict[str, tuple[Any, ...]] = {}

        def note(method: str, *tensors: Any) -> None:
            given[method] = tensors

        methods = {name: functools.partial(note, name) for name in ("mark_non_differentiable", "save_for_backward")}
        context = types.SimpleNamespace(**methods)
        operator._setup_context_fn(ctx=context, inputs=self._trace.arguments, output=self._trace.result)
        for method, tensors in given.items():
            if names := ["None" if each is None else self._name(each) for each in tensors]:
                self._lines.append(f"ctx.{method}({', '.join(names)})")
        self._lines.append(f"return {self._result()}")
        return list(given["save_for_backward"]), {k: v for k, v in vars(context).items() if k not in methods}


Shapes = list[tuple[int, ...] | None]


class _Step(NamedTuple):
    """An operation on tensors of some layouts, with its backward pass."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    state: dict[str, Any]
    """What the backward pass reads from its context, besides the saved tensors."""
    input_shapes: Shapes
    """The shapes as the caller has them. The other two lists have them as the operation does."""
    output_shapes: Shapes
    saved_shapes: Shapes


class Rutile(torch.autograd.Function):  # type: ignore[misc]
    """Runs the `_Step` that is its last input."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.step = step = inputs[-1]
        return step.forward(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        step = ctx.step
        saved = _in_shapes(ctx.saved_tensors, step.saved_shapes)
        given = types.SimpleNamespace(saved_tensors=saved, needs_input_grad=ctx.needs_input_grad, **step.state)
        gradients = step.backward(given, *_in_shapes(incoming, step.output_shapes))
        needed = [each if is_needed else None for each, is_needed in zip(gradients, ctx.needs_input_grad, strict=False)]
        return *_in_shapes(needed, step.input_shapes), None


_apply = super(torch.autograd.Function, Rutile).apply
"""`Rutile.apply` without its tests for the transforms of `torch.func`, which a replay has ruled out."""


def _shapes(values: Sequence[Any]) -> Shapes:
    return [tuple(each.shape) if isinstance(each, torch.Tensor) else None for each in values]


def _in_shapes(tensors: Sequence[Any], shapes: Shapes) -> list[Any]:
    return [x if x is None or x.shape == shape else x.reshape(shape) for x, shape in zip(tensors, shapes, strict=True)]


def _span(tensor: Any) -> tuple[int, int]:
    reach = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 0, (reach + 1) * tensor.element_size()


def _is_all_of(view: Any, root: Any) -> bool:
    return (view.data_ptr(), view.nbytes, _span(view)) == (root.data_ptr(), root.nbytes, _span(root))


def _allocator(device: Any) -> Callable[..., Any]:
    """Gives the quickest function from a shape, strides and a dtype to a new tensor.

    That of `torch.compile` allocates on the current GPU, so it serves only where there is no other.
    """
    quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if quick and (device.type == "cpu" or torch.cuda.device_count() == 1):
        return quick  # type: ignore[no-any-return]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _repeater(launch: recording.Launch) -> Callable[[list[int], int], None]:
    """Gives a function that repeats a launch, on other addresses and on some stream. It holds no array."""
    run, parameters = launch.run, launch.run.loaded.kernel.parameters
    if run.loaded.code.table or any(parameter.kind == "pointer" for parameter in parameters):
        raise NotReplayable("a kernel takes lists or raw pointers")
    if isinstance(run, cuda.GpuLaunch):
        return tile.Repeatable(run.gpu, run.loaded, run.shape, launch.bound).launch
    if settings.check():
        raise NotReplayable("the checker must know the arrays")
    device, loaded, shape = devices.get(launch.device), run.loaded, run.shape
    mode = device.mode(check=False)
    template, offsets = bytes(launch.bound.buffer), [parameter.offset for parameter, _ in launch.bound.arrays]

    def repeat(addresses: list[int], stream: int) -> None:
        buffer = bytearray(template)
        for offset, address in zip(offsets, addresses, strict=True):
            struct.pack_into("<Q", buffer, offset, address)
        device.bind_launch(loaded, shape, Bound(buffer, []), mode)()

    return repeat
