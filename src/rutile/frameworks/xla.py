"""`rutile.jax_op`: a kernel as a function that JAX can trace.

It becomes a custom call, which hands XLA's buffers and its stream to the launcher. All that can be checked is checked
while tracing, on stand-ins for the buffers.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rutile.errors import LaunchError
from rutile.frameworks.gradients import PREFIX, Backward
from rutile.frameworks.operators import Operator
from rutile.runtime.arguments import binding, devices, dtypes, tensors
from rutile.runtime.device import grids
from rutile.runtime.device.bound import LEGACY_STREAM, Array
from rutile.runtime.device.naming import ANY_GPU, CPU, is_vulkan
from rutile.runtime.launch.launcher import Launchable

_DLPACK_CPU = 1
_STAND_IN_BYTES = 1 << 48
"""How far apart the stand-ins are, so that none overlap."""
_MAX_CALLBACKS = 1024


def jax_op(
    kernel: Any,
    *,
    outputs: Mapping[str, Any] | None = None,
    given: Mapping[str, Any] | None = None,
    launch: Any = None,
    specialize: Any = None,
    backward: Any = None,
) -> Callable[..., Any]:
    """Makes a function of a kernel, for use inside `jax.jit` or outside it. The options are as for `torch_op`.

    It returns the `outputs`, and then the new value of each input that the kernel writes. A rule for an output gives a
    `jax.ShapeDtypeStruct`, or the array that the output starts as. What is not an array must be known when tracing.
    """
    operator = Operator(kernel, _outline, outputs, given, launch, specialize)
    if not _returned(operator):
        raise LaunchError(f"kernel `{operator.name}` writes no array of its caller's, so JAX would never run it")
    return JaxOp(operator, None if backward is None else Backward(operator, backward, jax_op))


class JaxOp:
    """The function that `jax_op` returns."""

    def __init__(self, operator: Operator, gradients: Backward | None) -> None:
        self._rutile_operator, self._gradients = operator, gradients
        self.__name__ = operator.name
        self._spellings = {name: operator.slots[name].spelling for name in operator.inputs}
        self._callbacks: dict[Any, _Callback] = {}
        """Kept for reuse, since JAX compiles anew for each callback that it has not seen."""

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        values = binding.in_order(self.__name__, self._spellings, positional, named)
        inputs = dict(zip(self._spellings, values, strict=True))
        results = self._differentiably(inputs, self._gradients) if self._gradients else self._apply(inputs)
        ordered = tuple(results.get(name) for name in _returned(self._rutile_operator))
        return ordered[0] if len(ordered) == 1 else ordered

    def __reduce__(self) -> tuple[Any, ...]:
        return JaxOp, (self._rutile_operator, self._gradients)

    def __repr__(self) -> str:
        return f"<JAX function {self.__name__}({', '.join(self._spellings)})>"

    def _apply(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the launch, emits its custom call, and returns the written arrays by name."""
        import jax
        from jax.experimental.buffer_callback import buffer_callback

        operator = self._rutile_operator
        inputs = {name: self._converted(name, value) for name, value in inputs.items()}
        kernel, launch, values = operator.bind(inputs | {name: make(inputs) for name, make in operator.outputs.items()})
        for name, value in values.items():
            if operator.slots[name].keeps and isinstance(value, jax.ShapeDtypeStruct):
                values[name] = _zeros(value)
        arrays = {
            name: tensors.unwrap(value).array
            for name, value in values.items()
            if operator.slots[name].is_array and value is not None
        }
        written = [name for name in arrays if operator.slots[name].writes]
        operands = [name for name in arrays if not isinstance(arrays[name], jax.ShapeDtypeStruct)]
        for number, (name, array) in enumerate(arrays.items(), 1):
            values[name] = _in_place_of(values[name], self._stand_in(name, array, number * _STAND_IN_BYTES))

        request = None if launch is None else kernel._parse(kernel.name, launch)
        packed = bytes(kernel._bind(request, list(values.values()))[0].buffer)
        operator.verify()
        if not written:  # All that it could write is absent.
            return {}
        if len(self._callbacks) >= _MAX_CALLBACKS:
            self._callbacks.clear()
        callback = self._callbacks.setdefault(
            (kernel, request, packed, *operands, *((array.shape, array.dtype) for array in arrays.values())),
            _Callback(kernel, request, copy.deepcopy(values), operands, written),
        )
        results = buffer_callback(
            callback,
            [_outline(arrays[name]) for name in written],
            input_output_aliases={operands.index(n): written.index(n) for n in written if n in operands},
            vmap_method="sequential",
        )(*(arrays[name] for name in operands))
        return _varying(dict(zip(written, results, strict=True)), [arrays[name] for name in operands])

    def _converted(self, name: str, value: Any) -> Any:
        """Converts an argument to a JAX array, or to a value on the host, as its parameter needs."""
        import jax

        slot = self._rutile_operator.slots[name]
        if slot.is_optional and value is None:
            return None
        if isinstance(value, np.ma.MaskedArray):
            problem = "got a masked array, whose mask a kernel would ignore: pass its `.data` or `.filled()`"
            raise binding.bad_argument(self.__name__, name, problem)
        if slot.is_array and not isinstance(value, jax.Array | np.ndarray | np.generic):
            raise binding.bad_argument(self.__name__, name, f"takes a JAX array, not a {type(value).__name__}")
        if slot.is_array:
            try:
                return jax.numpy.asarray(value)
            except TypeError:
                problem = f"got an array of {value.dtype}, which JAX does not have"
                raise binding.bad_argument(self.__name__, name, problem) from None
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            raise binding.bad_argument(
                self.__name__,
                name,
                f"is `{slot.spelling}`, so the host must know it, but it is traced: "
                "make it a static argument, or have the kernel read it from an array",
            )
        return np.asarray(value)[()] if isinstance(value, jax.Array) else value

    def _stand_in(self, name: str, array: Any, address: int) -> Array:
        """Describes the buffer that XLA will pass for an array, at a made-up address. Such buffers are C-contiguous."""
        if not hasattr(array, "shape") or not hasattr(array, "dtype"):
            raise binding.bad_argument(self.__name__, name, f"has a rule that must give an array, not {array!r}")
        shape, dtype, pinned = tuple(array.shape), np.dtype(array.dtype), self._rutile_operator.home.pinned
        if dtype.name in ("int4", "float4_e2m1fn"):
            problem = f"got an array of {dtype}, which XLA packs: pass its bytes as uint8, and `unpack` them"
            raise binding.bad_argument(self.__name__, name, problem)
        strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        device = CPU if pinned is None else 0 if pinned == ANY_GPU else pinned
        if is_vulkan(device):
            raise binding.bad_argument(self.__name__, name, "is JAX's, whose arrays cannot be on a Vulkan device")
        return Array(None, "xla", address, shape, strides, dtype.itemsize, dtypes.describe(dtype), device)

    def _differentiably(self, inputs: dict[str, Any], gradients: Backward) -> dict[str, Any]:
        """Applies the operator through `jax.custom_vjp`, so that its gradients come from the backward pass."""
        import jax

        operator = self._rutile_operator
        inputs = {name: self._converted(name, value) for name, value in inputs.items()}
        arrays = {name: value for name, value in inputs.items() if operator.slots[name].is_array and value is not None}
        numbers = {name: value for name, value in inputs.items() if name not in arrays}
        outlines = {name: _outline(array) for name, array in arrays.items()}

        function = jax.custom_vjp(lambda arrays: self._apply(numbers | arrays))

        def forward(primals: dict[str, Any]) -> tuple[Any, Any]:
            values = {name: primal.value for name, primal in primals.items()}
            results = function(values)
            saved = {name: array for name, array in (values | results).items() if name in gradients.saved}
            return results, (saved, dict.fromkeys(name for name, primal in primals.items() if primal.perturbed))

        def backward(kept: Any, incoming: dict[str, Any]) -> tuple[Any]:
            saved, needed = kept
            values = numbers | saved
            for name in gradients.differentiable:
                is_zero = isinstance(incoming[name], jax.custom_derivatives.SymbolicZero)
                values[PREFIX + name] = _zeros(incoming[name]) if is_zero else incoming[name]
            for name in incoming.keys() - gradients.differentiable:
                if not isinstance(incoming[name], jax.custom_derivatives.SymbolicZero):
                    devices.warn(
                        f"the backward pass of `{operator.name}` does not take `{PREFIX}{name}`, so no gradient flows "
                        f"through `{name}`: if that is meant, pass it through `jax.lax.stop_gradient`"
                    )
            found = gradients.run(values, lambda name: _zeros(outlines[name]) if name in outlines else None, _returned)
            for name in needed:
                if name not in found:
                    raise gradients.lacks(name)
                if found[name] is not None and getattr(found[name], "shape", None) != outlines[name].shape:
                    raise gradients.misshapen(name, found[name], outlines[name].shape)
            return ({name: found[name] if name in needed else None for name in outlines},)

        function.defvjp(forward, backward, symbolic_zeros=True)
        # The gradient of what the devices have in common must be summed over them, which this cast brings about.
        return dict(function(_varying(arrays, arrays.values())))


@dataclasses.dataclass(eq=False)
class _Callback:
    """What XLA calls each time that it runs the computation."""

    kernel: Launchable
    request: grids.Request | None
    values: dict[str, Any]
    operands: list[str]
    results: list[str]

    def __call__(self, context: Any, results: list[Any], *operands: Any) -> None:
        kind, number = results[0].__dlpack_device__()
        device, stream = (CPU, LEGACY_STREAM) if kind == _DLPACK_CPU else (number, context.stream)
        values = dict(self.values)
        for name, buffer in zip((*self.operands, *self.results), (*operands, *results), strict=True):
            address = np.asarray(buffer).ctypes.data if device == CPU else buffer.__cuda_array_interface__["data"][0]
            stand_in = tensors.unwrap(values[name]).array
            array = dataclasses.replace(stand_in, address=address, device=device, stream=stream)
            values[name] = _in_place_of(values[name], array)
        self.kernel._launch(self.request, list(values.values()))


def _returned(operator: Operator) -> list[str]:
    """Names the arrays that a call returns: the outputs, and then the inputs that it writes."""
    return [*operator.outputs, *operator.changed]


def _in_place_of(value: Any, array: Array) -> Any:
    """Replaces the array of an argument, and keeps any partition of it."""
    return value._replace(array=array) if isinstance(value, tensors.Partitioned) else array


def _varying(arrays: Mapping[str, Any], sources: Iterable[Any]) -> dict[str, Any]:
    """Inside `jax.shard_map`, marks arrays as differing between devices along each axis where a source does."""
    import jax

    def axes(array: Any) -> frozenset[str]:
        return frozenset(jax.typeof(array).manual_axis_type.varying)

    every = frozenset[str]().union(*map(axes, sources))
    return {
        name: jax.lax.pcast(array, tuple(more), to="varying") if (more := every - axes(array)) else array
        for name, array in arrays.items()
    }


def _outline(array: Any) -> Any:
    import jax

    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _zeros(outline: Any) -> Any:
    import jax

    return jax.numpy.zeros(outline.shape, outline.dtype)
