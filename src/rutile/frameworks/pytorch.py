"""`rutile.torch_op`: a kernel as a custom operator of PyTorch."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rutile.bundle import cache
from rutile.errors import LaunchError, SetupError
from rutile.frameworks.gradients import PREFIX, Backward
from rutile.frameworks.operators import Operator
from rutile.runtime import tensors
from rutile.runtime.recording import require_view

_SCHEMA_TYPES = {"float": "float", "int": "SymInt", "bool": "bool", "any": "Scalar"}
_registered: dict[str, Any] = {}


def torch_op(
    kernel: Any,
    name: str | None = None,
    *,
    outputs: Mapping[str, Any] | None = None,
    given: Mapping[str, Any] | None = None,
    launch: Any = None,
    specialize: Any = None,
    backward: Any = None,
) -> Any:
    """Registers a kernel as a custom operator, named like "library::name", and returns that.

    A rule is a value, or a function whose parameters name the arguments that it needs.

    `outputs` has the arrays that the operator makes and returns, each with the name of the input that it is like, or a
    function that makes it. Other arrays that the kernel writes are changed in place. `given` has a rule for each
    parameter that the caller does not pass. `launch` is a rule for what goes in `kernel[...]`, and `specialize` one
    for a dict of what `kernel.specialize` takes.

    `backward` is a kernel, an operator, a function that returns a dict, or a list of those to run in turn. Each takes,
    by name, inputs, outputs, `grad_<output>`, and the results of those before it. `grad_<input>` is either returned, or
    taken, and then it starts as zeros.
    """
    import torch

    like = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)
    operator = Operator(kernel, like, outputs, given, launch, specialize)
    schema = _schema(operator)
    gradients = None if backward is None else Backward(operator, backward, torch_op)
    if name is not None and not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name)):
        raise LaunchError(f'the name of an operator is like "library::name", not {name!r}')

    name = name or _name_for(operator, gradients)

    def run(*inputs: Any) -> Any:
        values = _with_outputs(operator, inputs)
        chosen, shape, arguments = operator.settle(values)
        (chosen if shape is None else chosen[shape])(*arguments.values())
        operator.verify()
        return _results(operator, values)

    op = torch.library.custom_op(name, run, mutates_args=operator.changed, schema=schema)
    op.register_fake(lambda *inputs: _results(operator, _with_outputs(operator, inputs)))
    op._rutile_operator, _registered[name] = operator, op
    op.__reduce_ex__ = lambda protocol: (_find, (name,))  # A model that holds it can then be copied and pickled.
    if gradients:
        _register_autograd(op, operator, gradients)
    return op


def _name_for(operator: Operator, gradients: Backward | None) -> str:
    """The caches of `torch.compile` know an operator by its name alone, so that stands for all that it does."""
    digest = cache.digest(operator.identity(), gradients and gradients.identity())
    name = "rutile::" + re.sub(r"\W+", "_", f"{operator.name} {digest[:10]}", flags=re.ASCII)
    return next(each for number in itertools.count() if (each := f"{name}_{number}") not in _registered)


def _find(name: str) -> Any:
    if name not in _registered:
        raise SetupError(
            f"the operator {name} is pickled by its name, as a function is, and this process has not made it; "
            "give `rutile.torch_op` a name, and import the module that calls it"
        )
    return _registered[name]


def _schema(operator: Operator) -> str:
    parameters = []
    for number, name in enumerate(operator.inputs):
        slot = operator.slots[name]
        if slot.is_array:
            parameters.append(f"Tensor(a{number}!) {name}" if slot.writes else f"Tensor {name}")
        elif slot.number:
            parameters.append(f"{_SCHEMA_TYPES[slot.number]}{'[]' * slot.is_list} {name}")
        else:
            raise LaunchError(
                f"kernel `{operator.name}`: an operator takes tensors, numbers and lists of numbers, "
                f"so `{name}: {slot.spelling}` needs a rule in `given`"
            )
    results = ", ".join(["Tensor"] * len(operator.outputs))
    return f"({', '.join(parameters)}) -> {results if len(operator.outputs) == 1 else f'({results})'}"


def _with_outputs(operator: Operator, inputs: Sequence[Any]) -> dict[str, Any]:
    """The caller cannot know what strides a graph will give an input, so one that a slice cannot take is copied."""
    values = {
        name: require_view(value.contiguous(), value)
        if (slot := operator.slots[name]).is_dense and not slot.writes
        else value
        for name, value in zip(operator.inputs, inputs, strict=True)
    }
    return values | {name: make(values) for name, make in operator.outputs.items()}


def _results(operator: Operator, values: Mapping[str, Any]) -> Any:
    results = tuple(tensors.unwrap(values[name]).array for name in operator.outputs)
    return results[0] if len(results) == 1 else results or None


def _register_autograd(op: Any, operator: Operator, gradients: Backward) -> None:
    import torch

    arrays = [name for name in gradients.saved if operator.slots[name].is_array]

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs = output if len(operator.outputs) > 1 else [output]
        values = dict(zip([*operator.inputs, *operator.outputs], [*inputs, *outputs], strict=True))
        ctx.mark_non_differentiable(
            *(values[name] for name in operator.outputs if name not in gradients.differentiable)
        )
        ctx.save_for_backward(*(values[name] for name in arrays))
        ctx.numbers = {name: values[name] for name in gradients.saved if name not in arrays}
        ctx.outlines = {n: (v.shape, v.dtype, v.device) for n, v in values.items() if operator.slots[n].is_array}

    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        if gradients.works_in_place and torch.is_grad_enabled():
            raise LaunchError(
                f"the backward pass of `{operator.name}` has no gradient of its own, which create_graph=True asks for; "
                "make it an operator with `outputs` and a `backward`"
            )

        def zeros(name: str) -> Any:
            shape, dtype, device = ctx.outlines[name]
            return torch.zeros(shape, dtype=dtype, device=device)

        values = ctx.numbers | dict(zip(arrays, ctx.saved_tensors, strict=True))
        for name, gradient in zip(operator.outputs, incoming, strict=True):
            if name in gradients.differentiable:  # That of a sum is one number broadcast, for which no code is quick.
                values[PREFIX + name] = gradient.contiguous() if 0 in gradient.stride() else gradient
        found = gradients.run(values, zeros, lambda step: list(step.outputs))
        for name, is_needed in zip(operator.inputs, ctx.needs_input_grad, strict=False):
            if is_needed is True and name not in found:
                raise gradients.lacks(name)
        return tuple(map(found.get, operator.inputs))

    op.register_autograd(backward, setup_context=save)
