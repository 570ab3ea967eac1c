"""Turns a kernel into a function, given rules for its outputs and its generics.

The kernel is launched directly, unless PyTorch must know of it: for gradients, a tracer, a mode or a transform.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rutile.frameworks.operators import Operator, Rule
from rutile.loading import load
from rutile.ops.definitions import DEFINITIONS, Definition
from rutile.ops.fitting import launch_fitted
from rutile.ops.replays import with_replays
from rutile.runtime.arguments import torch_modes

SOURCE = Path(__file__).with_name("kernels.rs")
_kernels: Any = None


def kernels() -> Any:
    if _kernels is None:
        use_kernels(load(SOURCE))
    return _kernels


def use_kernels(module: Any) -> None:
    """Has the operations take from a module each kernel that they have not used yet."""
    global _kernels
    _kernels = module


@functools.cache
def instance(name: str, **generics: Any) -> Any:
    """Specialises a kernel. Generics with `PARTS` select its twin that splits the reduction across blocks."""
    return kernels()[f"split_{name}" if "PARTS" in generics else name].specialize(**generics)


def needs_operator(*values: Any) -> bool:
    """Says whether an operation on these arguments must go through PyTorch's dispatcher."""
    if (torch := sys.modules.get("torch")) is None or not isinstance(values[0], torch.Tensor):
        return False
    if torch.compiler.is_compiling() or torch_modes.interception_test()() or torch_modes.has_function_mode():
        return True
    plain, has_gradients = (torch.Tensor, torch.nn.Parameter), torch.is_grad_enabled()
    for value in values:
        if type(value) in plain:
            if has_gradients and value.requires_grad:
                return True
            if value.is_meta or value.is_neg() or not torch._C._has_storage(value):
                return True
        elif isinstance(value, torch.Tensor):
            return True
    return False


def _are_all_pytorch(inputs: tuple[Any, ...]) -> bool:
    """Says whether an operator could take these inputs, which rules out the arrays of other libraries."""
    torch = sys.modules["torch"]
    return torch.compiler.is_compiling() or all(
        isinstance(value, torch.Tensor) or not hasattr(value, "shape") for value in inputs
    )


class Operation:
    """Calls a kernel as a function from its inputs to its outputs. See `Definition` for the arguments."""

    def __init__(
        self,
        kernel: str,
        outputs: Mapping[str, Callable[..., Any]],
        generics: Callable[..., Mapping[str, Any]],
        backward: Callable[..., Mapping[str, Any]] | None = None,
        prelude: Callable[[Mapping[str, Any]], None] | None = None,
        instantiate: Callable[..., Any] | None = None,
    ) -> None:
        self._number = len(DEFINITIONS)
        instantiate = instantiate or functools.partial(instance, kernel)
        self._definition = Definition(lambda: kernels()[kernel], instantiate, outputs, generics, backward, prelude)
        DEFINITIONS.append(self._definition)
        self._call_or_replay = with_replays(self._call)

    @functools.cached_property
    def _rules(self) -> tuple[Operator, Rule]:
        operator = Operator(self._definition.load_kernel(), lambda array: array, self._definition.outputs)
        return operator, Rule("the generics", self._definition.generics, operator.slots)

    def __call__(self, *inputs: Any) -> Any:
        """Takes the kernel's arguments without its outputs, which come first, and returns those."""
        return self._call_or_replay(*inputs)

    def _call(self, *inputs: Any) -> Any:
        if not needs_operator(*inputs) or not _are_all_pytorch(inputs):
            return self.call_directly(*inputs)
        from rutile.ops import pytorch

        return pytorch.call(self._number, self.call_directly, inputs)

    def call_directly(self, *inputs: Any) -> Any:
        """Makes the outputs and launches the kernel, for inputs that need no operator."""
        operator, generics = self._rules
        values = dict(zip(operator.inputs, inputs, strict=True))
        outputs = {name: make(values) for name, make in operator.outputs.items()}
        values.update(outputs)
        if self._definition.prelude:
            self._definition.prelude(values)
        self._launch(generics(values), [*outputs.values(), *inputs])
        first, *others = outputs.values()
        return (first, *others) if others else first

    def launch(self, values: Mapping[str, Any]) -> None:
        """Launches the kernel directly, on inputs and outputs that are given by name."""
        operator, generics = self._rules
        self._launch(generics(values), [values[name] for name in operator.slots])

    def _launch(self, generics: Mapping[str, Any], arguments: list[Any]) -> None:
        instantiate = self._definition.instantiate
        launch_fitted(self, arguments[0], lambda chosen: instantiate(**chosen)(*arguments), generics)
