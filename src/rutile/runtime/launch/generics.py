"""Generic kernels: `specialize`, and generic arguments that follow from a launch's arguments."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rutile.bundle.model import GenericKernel, normalise_arguments
from rutile.bundle.schedule import NAMES, Schedule, resolve_aliases
from rutile.errors import LaunchError
from rutile.runtime.arguments import arrays, binding, dtypes, tensors
from rutile.runtime.arguments.segments import Segments
from rutile.runtime.arguments.values import BadValue
from rutile.runtime.device import grids
from rutile.runtime.device.bound import Bound
from rutile.runtime.launch.launcher import Launchable, Launcher
from rutile.runtime.launch.recording import deferrer
from rutile.runtime.launch.state import ModuleState

_ARRAY = re.compile(
    r"(?:&(?:mut)?\[|\*const|\*mut|[\w:]*(?:DisjointSlice|View2D|ViewMut2D|ScatterSlice|Appender|SegmentsMut)<)(.*)"
)
_SCALED = re.compile(
    r"(?P<before>[1-9]\d*)\*(?P<second>\w+)|(?P<name>\w+)(?:\*(?P<after>[1-9]\d*)|/(?P<divisor>[1-9]\d*))"
)
_ELEMENT = re.compile(r"(\[*)([\w:]+)((?:;[^;\]]+\])*)(?:$|[],>])")


class GenericLauncher(Launchable):
    """A generic kernel, with the generic arguments and the choices of schedule that have been given so far."""

    def __init__(
        self,
        state: ModuleState,
        generic: GenericKernel,
        instances: dict[str, Launcher],
        given: Mapping[str, str] | None = None,
        choices: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(generic.name, generic.spellings, generic.tiled)
        self._state, self._generic, self._instances = state, generic, instances
        self._given, self._choices = dict(given or {}), dict(choices or {})
        self._specialized: dict[str, Launcher | GenericLauncher] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return GenericLauncher, (self._state, self._generic, {}, self._given, self._choices)

    def specialize(self, /, **generics: Any) -> Launcher | GenericLauncher:
        """Fixes generic parameters, and for a Tile kernel also the choices of its schedule.

        A type is Rust source, such as "f32", or a dtype. What is left out comes from the arguments of a launch.
        """
        key = repr(generics)
        if key not in self._specialized:
            names = NAMES - self._generic.generics.keys() if self._generic.tiled else set()
            chosen = {name: generics.pop(name) for name in names & generics.keys()}
            Schedule().changed(**chosen)
            choices = self._choices | resolve_aliases(chosen)
            given = self._given | {name: self._spell(name, value) for name, value in self._flattened(generics)}
            further = GenericLauncher(self._state, self._generic, self._instances, given, choices)
            if deferrer():  # Its first launch will compile it, in another thread.
                return further
            self._specialized[key] = further._instance(given) if further._is_complete else further
        return self._specialized[key]

    @property
    def _is_complete(self) -> bool:
        return self._given.keys() == self._generic.generics.keys()

    def _check_choice(self, name: str, value: Any) -> None:
        """Raises what `specialize` would for a wrong name or value, and compiles nothing."""
        if name in NAMES and self._generic.tiled and name not in self._generic.generics:
            Schedule().changed(**{name: value})
        else:
            for each in self._flattened({name: value}):
                self._spell(*each)

    def _flattened(self, generics: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Splits each array of constants into its axes, as `#[cutile::module]` makes `S__0` and `S__1` of `S`."""
        for name, value in generics.items():
            axes = self._axes(name)
            if axes and (not isinstance(value, tuple | list) or len(value) != len(axes)):
                raise LaunchError(f"kernel `{self.name}`: `{name}` takes {len(axes)} integers, not {value!r}")
            if axes:
                yield from zip(axes, value, strict=True)
            else:
                yield name, value

    def _axes(self, name: str) -> list[str]:
        return [generic for generic in self._generic.generics if re.fullmatch(rf"{re.escape(name)}__\d", generic)]

    def _infer_tensor(self, spelling: str, value: Any) -> Iterator[tuple[str, str]]:
        """Infers generic arguments from a tensor.

        An input's type has the array's shape, and an output's has that of its partition.
        """
        if is_list := tensors.is_list(value):
            value = next((item for item in value if item is not None), None)
        if value is None:
            return
        given, text = tensors.unwrap(value), spelling.replace(" ", "")
        array, element = arrays.read(given.array), re.findall(r"<([\w:]+)", text)[0]
        if isinstance(array.dtype, str) and array.dtype in dtypes.RUST_NAMES:
            yield element, dtypes.RUST_NAMES[array.dtype]
        known = [given.shape, given.map] if text.startswith("&mut") or "Mapped" in text else [array.shape]
        for names, sizes in zip(re.findall(r"(?:Dims\d<|\{\[)([^]>]*)", text), known, strict=False):
            axes = [name.strip("{}") for name in names.split(",") if name]
            if is_list and sizes is array.shape and len(axes) == 1:
                sizes = (math.prod(array.shape),)
            if sizes is not None and len(sizes) != len(axes):
                what = "an array of shape" if sizes is array.shape else "a partition with"
                raise BadValue(f"has {len(axes)} axes, so it cannot take {what} {list(sizes)}")
            yield from zip(axes, map(str, sizes or ()), strict=False)

    def ptx(self, arch: str = "sm_90") -> str:
        return self._instance(self._given).ptx(arch)

    def dtype(self, parameter: str) -> np.dtype[Any]:
        return self._instance(self._given).dtype(parameter)

    def _resolve(self, values: Sequence[Any]) -> Launcher:
        """Finds the instance that some arguments call for."""
        if self._is_complete:
            return self._instance(self._given)
        found = dict(self._given)
        for (name, spelling), value in zip(self._spellings.items(), values, strict=True):
            try:
                for generic, argument in self._infer(spelling, value):
                    found.setdefault(generic, argument)
            except BadValue as problem:
                raise binding.bad_argument(self.name, name, problem) from None
        return self._instance(_solved(found) | found)

    def _bind(self, request: grids.Request | None, values: Sequence[Any]) -> tuple[Bound, int, grids.Plan]:
        return self._resolve(values)._bind(request, values)

    def _launch(self, request: grids.Request | None, values: Sequence[Any]) -> None:
        instance = self._resolve(values)
        instance._launch(request, values)
        # Its checks of types and dtypes pass only for arguments that lead to the same instance.
        self._fast_path = instance._fast_path

    def _infer(self, spelling: str, value: Any) -> Iterator[tuple[str, str]]:
        """Infers generic arguments from a `&[T]`, a `&[[T; N]]`, a `[_; N]`, or a `T` given as a NumPy scalar."""
        if self._generic.tiled and re.search(r"\b((Scatter|Atomic)?Tensor|MappedPartitionMut) ?<", spelling):
            yield from self._infer_tensor(spelling, value)
            return
        text = re.sub(r"'\w+\s*,?|\s", "", spelling)
        is_array = _ARRAY.match(text)
        if not (element := _ELEMENT.match(is_array[1] if is_array else text)):
            return
        kind, lengths = element[2], re.findall(r";([^\]]+)\]", element[3])
        generics = self._generic.generics
        if generics.keys().isdisjoint([kind, *lengths]) or (
            is_array and (value is None or isinstance(value, numbers.Integral))
        ):
            return
        if is_array:
            if isinstance(value, Segments):
                value = value.array
            elif "Appender<" in text and isinstance(value, tuple | list) and value:
                value = value[0]
            array = arrays.read(value)
            dtype, shape = array.dtype, array.shape
        else:
            dtype = dtypes.describe(value.dtype) if isinstance(value, np.generic) else ""
            shape = _shape(value, len(lengths))
        if kind in generics and isinstance(dtype, str) and dtype in dtypes.RUST_NAMES:
            yield kind, dtypes.RUST_NAMES[dtype]
        yield from ((name, str(size)) for name, size in zip(lengths, shape[::-1], strict=False) if name in generics)

    def _instance(self, given: Mapping[str, str]) -> Launcher:
        """Gives the instance for a full set of generic arguments, and compiles it if need be."""
        missing = dict.fromkeys(re.sub(r"__\d$", "", name) for name in self._generic.generics if name not in given)
        if missing:
            example = ", ".join(
                f"{name}={'...' if self._generic.generics.get(name, 'an array') else repr('f32')}" for name in missing
            )
            raise LaunchError(
                f"kernel `{self.name}` is generic, and nothing settles {' or '.join(f'`{m}`' for m in missing)}: "
                f"use .specialize({example})"
            )
        text = normalise_arguments(", ".join(given[name] for name in self._generic.generics))
        if text not in self._instances:
            kernel = self._state.provider.instance(self._generic, text)
            self._instances.setdefault(text, Launcher(self._state, kernel))  # Another thread may have come first.
        return self._instances[text].specialize(**self._choices)

    def _spell(self, name: str, value: Any) -> str:
        """Checks a generic argument, and spells it as Rust source."""
        generics = self._generic.generics
        if name not in generics:
            raise LaunchError(f"kernel `{self.name}` has no generic parameter `{name}`, only {', '.join(generics)}")
        if generics[name] == "char" and isinstance(value, str) and len(value) == 1:
            return f"'\\u{{{ord(value):x}}}'"
        if isinstance(value, str) and value.strip():
            return dtypes.RUST_NAMES.get(value, value)
        if generics[name] and isinstance(value, numbers.Integral | np.bool_):
            return str(value).lower() if isinstance(value, bool | np.bool_) else str(int(value))
        if not generics[name] and value is not None:
            with contextlib.suppress(TypeError, ValueError, KeyError):
                torch_name = str(value).removeprefix("torch.")  # NumPy has no dtype for pairs of FP4.
                return dtypes.RUST_NAMES.get(torch_name) or dtypes.RUST_NAMES[dtypes.as_numpy(value).name]
        wanted = f"a value of type `{generics[name]}`" if generics[name] else 'a Rust type, such as "f32", or a dtype'
        raise LaunchError(f"kernel `{self.name}`: `{name}` takes {wanted}, not {value!r}")


def _solved(extents: Mapping[str, str]) -> dict[str, str]:
    """Infers generic arguments from the extents of axes that are spelled as `2*N`, `N*2` or `N/2` are."""
    found: dict[str, str] = {}
    for spelling, extent in extents.items():
        if match := _SCALED.fullmatch(spelling):
            factor, divisor = int(match["before"] or match["after"] or 1), int(match["divisor"] or 1)
            if int(extent) % factor == 0:
                found.setdefault(match["name"] or match["second"], str(int(extent) // factor * divisor))
    return found


def _shape(value: Any, depth: int) -> tuple[int, ...]:
    """Gives the lengths of nested sequences, down to some depth."""
    if (
        not depth
        or not isinstance(value, tuple | list | np.ndarray)
        or (isinstance(value, np.ndarray) and not value.ndim)
    ):
        return ()
    return (len(value), *(_shape(value[0], depth - 1) if len(value) else ()))
