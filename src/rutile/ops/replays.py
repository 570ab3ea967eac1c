"""Makes a function cheap to call again on PyTorch tensors that are laid out as before.

A call that has come several times is traced, and from then on replayed: `frameworks/torch_replays.py` says how. Any
other call, and any function that does more than check, view, allocate and launch, runs as it is written.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from rutile.runtime.arguments import torch_modes
from rutile.runtime.launch.fast_paths.common import Memo
from rutile.runtime.launch.recording import recorders

if TYPE_CHECKING:
    from rutile.frameworks.torch_replays import Replay

Function = TypeVar("Function", bound=Callable[..., Any])

CALLS_BEFORE_A_TRACE = 8
"""A trace costs as much as many calls, so it is not spent on shapes that do not come back."""
_MOST_TRACES, _MOST_SHAPES = 8, 1024
_CONSTANTS = frozenset((int, float, bool, str, type(None)))
_MISS = object()


def with_replays(function: Function) -> Function:
    replays = _Replays(function)

    def call(*arguments: Any, **named: Any) -> Any:
        if (torch := sys.modules.get("torch")) is None or torch.compiler.is_dynamo_compiling():
            return function(*arguments, **named)
        expected = replays.last.following
        if (result := expected.replay(arguments, named)) is _MISS:
            return replays.find(torch, arguments, named)
        replays.last = expected
        return result

    # `torch.compile` counts its graphs by code object, so each function needs one of its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


class _Call:
    """A replay, and the one that came next the last time. A model makes its calls in the same order in each layer."""

    def __init__(self, replay: Replay) -> None:
        self.replay, self.following = replay, self


class _Calls(list[_Call]):
    """The replays for arguments of some shapes, which differ in such things as dtypes and strides."""

    misses = 0


class _Replays:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._by_shapes = function, Memo[_Calls](_MOST_SHAPES)
        self.last = _Call(lambda arguments, named: _MISS)

    def find(self, torch: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Makes a call that is unlike the expected one."""
        if (key := _key(torch, (*arguments, *named.values()) if named else arguments)) is None:
            return self._function(*arguments, **named)
        if (calls := self._by_shapes.get(key)) is None:
            calls = self._by_shapes.remember(key, _Calls())
        for call in calls:
            if (result := call.replay(arguments, named)) is not _MISS:
                self.last.following = self.last = call
                return result
        if calls.misses < _MOST_TRACES * CALLS_BEFORE_A_TRACE and _may_trace(torch):
            calls.misses += 1
            if calls.misses % CALLS_BEFORE_A_TRACE == 0:
                from rutile.frameworks import torch_replays

                with contextlib.suppress(Exception):  # If the call itself is at fault, it will say so.
                    calls.append(_Call(torch_replays.learn(self._function, arguments, named, _MISS)))
        return self._function(*arguments, **named)


def _key(torch: Any, values: tuple[Any, ...]) -> Hashable:
    """Gives the shapes and the constants of a call, or None if it has arguments of other kinds."""
    key, tensor, parameter = [], torch.Tensor, torch.nn.Parameter
    for value in values:
        kind = type(value)
        if (kind is tensor or kind is parameter) and not value.is_nested:
            key.append(value.shape)
        elif kind in _CONSTANTS or kind is torch.dtype:
            key.append(value)
        else:
            return None
    return tuple(key)


def _may_trace(torch: Any) -> bool:
    is_intercepted = torch.compiler.is_compiling() or torch_modes.interception_test()()
    return not (recorders or is_intercepted or torch_modes.has_function_mode())
