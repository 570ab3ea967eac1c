"""The list of what each operation consists of, from which `ops.pytorch` makes its custom operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Definition(NamedTuple):
    """Holds a kernel and its rules, in the form that `rutile.torch_op` takes."""

    load_kernel: Callable[[], Any]
    instantiate: Callable[..., Any]
    """Gives the kernel to launch for some generics, or a function of the same arguments that launches several."""
    outputs: Mapping[str, Callable[..., Any]]
    generics: Callable[..., Mapping[str, Any]]
    backward: Callable[..., Mapping[str, Any]] | None
    prelude: Callable[[Mapping[str, Any]], None] | None
    """Launches other kernels before this one. It gets the inputs and the outputs by name."""


DEFINITIONS: list[Definition] = []
