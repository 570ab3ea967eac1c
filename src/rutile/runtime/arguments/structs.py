"""Takes apart the argument of a struct that holds arrays, since a bundle has a parameter for each of its fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rutile.bundle.model import Kernel
from rutile.bundle.signature import Parameter
from rutile.runtime.arguments.binding import bad_argument
from rutile.runtime.arguments.segments import Segments

Splitter = Callable[[Sequence[Any]], Sequence[Any]]
"""Turns the arguments of a launch into one value for each parameter."""


class _Split(list[Any]):
    """Arguments that have been taken apart already."""


def splitter(kernel: Kernel) -> Splitter | None:
    """Makes the function that takes a kernel's arguments apart, or gives None if none is a struct of arrays."""
    if not any(parameter.part for parameter in kernel.parameters):
        return None
    readers = list(_readers(kernel, kernel.parameters, 0).values())

    def split(values: Sequence[Any]) -> Sequence[Any]:
        if isinstance(values, _Split):
            return values
        return _Split(part for read, value in zip(readers, values, strict=True) for part in read(value))

    return split


def _readers(kernel: Kernel, parameters: Sequence[Parameter], depth: int) -> dict[str, Callable[[Any], Sequence[Any]]]:
    """Groups parameters by one step of their paths, and gives for each group a function from a value to its parts."""
    groups: dict[str, list[Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(parameter.part.path[depth] if parameter.part else parameter.name, []).append(parameter)
    return {name: _reader(kernel, group, depth + 1) for name, group in groups.items()}


def _reader(kernel: Kernel, parameters: Sequence[Parameter], depth: int) -> Callable[[Any], Sequence[Any]]:
    first = parameters[0]
    if not first.part or len(first.part.path) == depth:
        return lambda value: (value,)
    name, fields = ".".join(first.part.path[:depth]), _readers(kernel, parameters, depth)
    role = first.access if len(first.part.path) == depth + 1 else ""

    def read(value: Any) -> Sequence[Any]:
        if role == "segments":
            if isinstance(value, Segments):
                return value.array, value._offsets
            wanted = f"is `{first.spelling}`, so it takes `rutile.segments(array, offsets)`"
        elif (given := _fields_of(value, list(fields))) is not None:
            return [part for field, each in zip(fields.values(), given, strict=True) for part in field(each)]
        elif role == "appended":
            wanted = f"is `{first.spelling}`, so it takes `(array, count)`"
        else:
            wanted = f"has the fields {', '.join(fields)}, so it takes a tuple, a dict or an object with just those"
        raise bad_argument(kernel.name, name, f"{wanted}, not this {type(value).__name__}")

    return read


def _fields_of(value: Any, names: list[str]) -> Sequence[Any] | None:
    """Gives a value's fields in the order of `names`, or None if it has other ones."""
    if isinstance(value, Mapping):
        return [value[name] for name in names] if value.keys() == set(names) else None
    is_named = hasattr(value, "_fields") and names[0].isidentifier()
    if isinstance(value, tuple | list) and not is_named:
        return value if len(value) == len(names) else None
    return [getattr(value, name) for name in names] if all(hasattr(value, name) for name in names) else None
