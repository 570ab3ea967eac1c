"""Finds out what a function does with PyTorch tensors, by a dry run in which no kernel is launched.

The function may ask about layouts, take views, allocate, and launch kernels. All of that depends only on the layouts of
its arguments, so `torch_replays.py` can repeat it on others. Anything else ends the trace before it has happened.
Importing this imports PyTorch.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from rutile.runtime.launch import recording

_QUESTIONS = frozenset(
    """
    __len__ data_ptr device dim dtype element_size get_device is_conj is_contiguous is_cpu is_cuda is_floating_point
    is_meta is_neg is_nested itemsize layout ndim numel requires_grad shape size storage_offset stride untyped_storage
    promote_types
    """.split()  # noqa: SIM905
)
_RESHAPES = frozenset(("flatten", "reshape", "squeeze", "unflatten", "unsqueeze"))
_VIEWS = _RESHAPES.union(
    """
    T __getitem__ broadcast_to contiguous expand mT movedim narrow permute resolve_neg select swapaxes t to transpose
    view
    """.split()  # noqa: SIM905
)
_ALLOCATIONS = {
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), False),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), True),
}
"""The functions that allocate, and whether each gives zeros."""

_threads = threading.local()


class NotReplayable(Exception):
    """A function did something that a replay would miss."""


class Argument(NamedTuple):
    position: int


class Allocation(NamedTuple):
    is_zeroed: bool


class View(NamedTuple):
    base: Any
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    named: Mapping[str, Any]


class Output(NamedTuple):
    """A result of one of the trace's calls."""


class Call(NamedTuple):
    """A call of an operation that autograd must see as a whole."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    trace: Trace
    operator: Any
    """The custom operator that has its backward pass."""


@dataclass
class Trace:
    """What a function did. Where gradients are needed it made calls, and otherwise launches."""

    arguments: list[Any]
    needs_gradients: bool
    result: Any = None
    launches: list[recording.Launch] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    _origins: dict[int, tuple[Any, Argument | Allocation | View | Output]] = field(default_factory=dict)

    def note(self, tensor: Any, origin: Argument | Allocation | View | Output) -> None:
        self._origins.setdefault(id(tensor), (tensor, origin))  # Holding the tensor keeps its id from being reused.

    def origin(self, tensor: Any) -> Argument | Allocation | View | Output:
        if id(tensor) not in self._origins:
            raise NotReplayable("it uses a tensor that is neither an argument nor made by it")
        return self._origins[id(tensor)][1]

    def root(self, tensor: Any) -> Any:
        """Gives the tensor that another is a view of, through any number of views."""
        while isinstance(origin := self.origin(tensor), View):
            tensor = origin.base
        return tensor

    def before_reshapes(self, tensor: Any) -> Any:
        """Gives the earliest tensor that another came from by changes of shape alone."""
        while isinstance(origin := self.origin(tensor), View) and origin.function.__name__ in _RESHAPES:
            tensor = origin.base
        return tensor

    def add_call(self, function: Callable[..., Any], inputs: Sequence[Any], operator: Any) -> Any:
        """Notes a call, and gives results that need gradients where the operator's would."""
        if not needs_gradients(inputs) or operator._backward_fn is None:
            raise NotReplayable("an operation has no backward pass")
        _threads.trace = None
        try:
            with torch.no_grad():
                inner = trace(function, inputs)
            outputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inner.results]
        finally:
            _threads.trace = self
        for output in outputs:
            self.note(output, Output())
        self.calls.append(Call(inputs, outputs, inner, operator))
        return tuple(outputs) if isinstance(inner.result, tuple) else outputs[0]

    @property
    def results(self) -> tuple[Any, ...]:
        return self.result if isinstance(self.result, tuple) else (self.result,)


def current() -> Trace | None:
    """Gives the trace that this thread is making, if any."""
    return getattr(_threads, "trace", None)


def needs_gradients(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments)


def trace(function: Callable[..., Any], arguments: Sequence[Any]) -> Trace:
    """Traces a function. A tensor that is given twice is told from itself by an alias."""
    given = [x[...] if _is_among(x, arguments[:position]) else x for position, x in enumerate(arguments)]
    made = Trace(given, needs_gradients(given))
    for position, argument in enumerate(given):
        if isinstance(argument, torch.Tensor):
            made.note(argument, Argument(position))
    _threads.trace = made
    try:
        with _Mode(made), recording.intercepted(made.launches):
            made.result = function(*given)
    finally:
        _threads.trace = None
    if made.needs_gradients and (made.launches or not made.calls):
        raise NotReplayable("it launches a kernel that autograd does not see")
    return made


def _is_among(value: Any, others: Sequence[Any]) -> bool:
    return isinstance(value, torch.Tensor) and any(value is other for other in others)


def _is_constant(value: Any) -> bool:
    """Tells whether an argument of a view is a plain value. A list or a tensor may be an index, which copies."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, slice):
        return _is_constant((value.start, value.stop, value.step))
    return value is None or value is ... or isinstance(value, int | torch.dtype)


class _Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees each function of PyTorch that is called."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _QUESTIONS or current() is not self._trace:
            return function(*arguments, **named)
        if name in _ALLOCATIONS:
            self._trace.note(made := function(*arguments, **named), Allocation(_ALLOCATIONS[name]))
            return made
        if name not in _VIEWS or not _is_constant((*arguments[1:], *named.values())):
            raise NotReplayable(f"it calls `{name}`")
        base, view = arguments[0], function(*arguments, **named)
        if view.untyped_storage().data_ptr() != base.untyped_storage().data_ptr():
            raise NotReplayable(f"its `{name}` makes a copy")
        self._trace.note(view, View(base, function, tuple(arguments[1:]), named))
        return view
