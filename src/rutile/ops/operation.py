"""A kernel with rules for its outputs and its generics, as `rutile.torch_op` takes them.

It is launched directly, unless PyTorch must know of it: to find gradients, or to trace it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rutile.frameworks.operators import Operator, Rule
from rutile.loading import load

SOURCE = Path(__file__).with_name("kernels.rs")
OPERATIONS: list[Operation] = []


@functools.cache
def kernels() -> Any:
    return load(SOURCE)


@functools.cache
def _instance(name: str, **generics: Any) -> Any:
    return kernels()[name].specialize(**generics)


def needs_gradient(*arrays: Any) -> bool:
    return any(getattr(array, "requires_grad", False) for array in arrays) and sys.modules["torch"].is_grad_enabled()


def _needs_operator(values: tuple[Any, ...]) -> bool:
    """Tracers use subclasses, which may have no memory."""
    if (torch := sys.modules.get("torch")) is None or not isinstance(values[0], torch.Tensor):
        return False
    if torch.compiler.is_compiling():
        return True
    plain, has_gradients = (torch.Tensor, torch.nn.Parameter), torch.is_grad_enabled()
    for value in values:
        if (has_gradients and value.requires_grad) if type(value) in plain else isinstance(value, torch.Tensor):
            return True
    return False


class Operation:
    def __init__(
        self,
        kernel: str,
        outputs: Mapping[str, Callable[..., Any]],
        generics: Callable[..., Mapping[str, Any]],
        backward: Callable[..., Mapping[str, Any]] | None = None,
    ) -> None:
        self.kernel, self.outputs, self.generics, self.backward = kernel, outputs, generics, backward
        self.number = len(OPERATIONS)
        OPERATIONS.append(self)

    @functools.cached_property
    def _rules(self) -> tuple[Operator, Rule]:
        operator = Operator(kernels()[self.kernel], lambda array: array, self.outputs)
        return operator, Rule("the generics", self.generics, operator.slots)

    def __call__(self, *inputs: Any) -> Any:
        """Takes the kernel's arguments without its outputs, which come first, and returns those."""
        if _needs_operator(inputs):
            from rutile.ops import pytorch

            return pytorch.OPERATORS[self.number](*inputs)
        operator, generics = self._rules
        values = dict(zip(operator.inputs, inputs, strict=True))
        outputs = {name: make(values) for name, make in operator.outputs.items()}
        _instance(self.kernel, **generics(values | outputs))(*outputs.values(), *inputs)
        first, *others = outputs.values()
        return (first, *others) if others else first
