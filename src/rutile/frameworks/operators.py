"""A kernel seen as an operator: what the caller passes, what is made for the kernel, and what comes back.

Everything is matched by name. A *rule* is a value, or a function whose parameters name the arguments that it needs:

    Operator(kernels.row_sums, outputs={"sums": lambda x: x.new_empty(len(x))}, launch=lambda x: (len(x), 256))
"""

from __future__ import annotations

import contextlib
import inspect
import marshal
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rutile.bundle import cache
from rutile.bundle.signature import Layout, Parameter
from rutile.errors import LaunchError
from rutile.runtime.launch.generics import GenericLauncher
from rutile.runtime.launch.launcher import Launcher
from rutile.runtime.tuning.autotuner import Tuned

Number = Literal["float", "int", "bool", "any"]


class Slot(NamedTuple):
    """A kernel's parameter, as far as a framework cares."""

    spelling: str
    is_array: bool = False
    is_dense: bool = False
    """Whether the array must be C-contiguous."""
    writes: bool = False
    number: Number | None = None
    """None for an array, and for a value that is neither a number nor a list of them."""
    is_list: bool = False
    is_optional: bool = False
    keeps: bool = False
    """Whether the kernel writes only where it chooses, so that a new array for it must start as zeros."""


class Rule:
    """A value, or a function that computes one from the arguments that its parameters name."""

    def __init__(self, title: str, value: Any, known: Collection[str]) -> None:
        self._value = value
        self.needs = needs_of(value, known) if callable(value) else []
        for name in self.needs:
            if name not in known:
                raise LaunchError(f"{title} asks for `{name}`, and can ask only for: {', '.join(known) or 'nothing'}")

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self._value(**{name: values[name] for name in self.needs}) if callable(self._value) else self._value

    def __repr__(self) -> str:
        return fingerprint(self._value)


def needs_of(function: Callable[..., Any], known: Collection[str]) -> list[str]:
    """Lists the arguments to pass to a function. A parameter with a default is passed only if its name is known."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise LaunchError(f"{function!r} does not name its parameters, so wrap it in a `lambda` that does") from None
    if any(each.kind == each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
        raise LaunchError(f"{function!r} takes no arguments by name, so wrap it in a `lambda` that does")
    if any(each.kind == each.VAR_KEYWORD for each in parameters):
        return list(known)
    return [each.name for each in parameters if each.default is each.empty or each.name in known]


def fingerprint(value: Any) -> str:
    """Returns text that identifies a value.

    A function is identified by its code, its defaults and what it closes over.
    """
    if not inspect.isfunction(value):
        return repr(value)
    closed = []
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not set yet.
            closed.append(cell.cell_contents)
    return cache.digest(marshal.dumps(value.__code__, 2).hex(), repr(value.__defaults__), repr(closed))


class Operator:
    """A kernel with the rules that make its outputs and its other arguments. PyTorch and JAX both build on it."""

    instantiate: Callable[..., Any] | None = None
    """Replaces `kernel.specialize`, to choose among kernels that have the same parameters."""

    def __init__(
        self,
        kernel: Any,
        like: Callable[[Any], Any],
        outputs: Mapping[str, Any] | None = None,
        given: Mapping[str, Any] | None = None,
        launch: Any = None,
        specialize: Any = None,
        zeros_like: Callable[[Any], Any] | None = None,
    ) -> None:
        """Checks the rules against the kernel's parameters.

        `like` makes an output that is like a given input, and `zeros_like` one whose slot `keeps`.
        """
        plain = kernel._kernel if isinstance(kernel, Tuned) else kernel
        if not isinstance(plain, Launcher | GenericLauncher):
            raise LaunchError(
                f"an operator is made of a kernel, not a {type(kernel).__name__}; a grid and a block go in `launch`"
            )
        _refuse_structs(plain)
        self.kernel, self.name, self._plain = kernel, str(kernel.name), plain
        self.home, self.slots = plain._state, slots_of(plain)
        self._like, self._zeros_like, self._verified = like, zeros_like or like, set[Launcher]()
        outputs, given = self._checked("outputs", outputs), self._checked("given", given)
        self.inputs = [name for name in self.slots if name not in outputs and name not in given]
        self.changed = [name for name in self.inputs if self.slots[name].writes]
        self.outputs = {name: self._output(name, rule) for name, rule in outputs.items()}
        known = [*self.inputs, *outputs]
        self._given = {name: Rule(f"the rule for `{name}`", rule, known) for name, rule in given.items()}
        self._launch = None if launch is None else Rule("`launch`", launch, self.slots)
        self._specialize = None if specialize is None else Rule("`specialize`", specialize, self.slots)
        if self._specialize and isinstance(kernel, Tuned):
            raise LaunchError(f"kernel `{self.name}` is tuned, so its candidates specialize it")
        if in_both := outputs.keys() & given.keys():
            raise LaunchError(f"kernel `{self.name}`: `{min(in_both)}` is in both `outputs` and `given`")

    def _checked(self, title: str, rules: Any) -> Mapping[str, Any]:
        if not isinstance(rules, Mapping | None):
            raise LaunchError(f"`{title}` is a dict with a rule for each of some parameters, not {rules!r}")
        for name in rules or ():
            if name not in self.slots:
                raise LaunchError(f"kernel `{self.name}` has no parameter `{name}`, only {', '.join(self.slots)}")
        return rules or {}

    def _output(self, name: str, rule: Any) -> Callable[[Mapping[str, Any]], Any]:
        """Returns the function that makes an output from the inputs."""
        if not self.slots[name].writes:
            raise LaunchError(f"kernel `{self.name}` does not write `{name}: {self.slots[name].spelling}`")
        if callable(rule):
            return Rule(f"the rule for `{name}`", rule, self.inputs)
        arrays = [each for each in self.inputs if self.slots[each].is_array and not self.slots[each].is_optional]
        if not isinstance(rule, str) or rule not in arrays:
            raise LaunchError(
                f"the rule for `{name}` is a function, or the input that it is like ({', '.join(arrays)}), not {rule!r}"
            )
        return _Like(self._zeros_like if self.slots[name].keeps else self._like, rule)

    def identity(self) -> str:
        """Returns a digest that is the same in every process that makes the same operator."""
        rules = repr((self.outputs, self._given, self._launch, self._specialize))
        return cache.digest(self.home.provider.identity, self.name, rules)

    def bind(self, values: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """Applies the rules to the inputs and outputs of one call.

        It returns the specialised kernel, what goes in its brackets or None, and its arguments.
        """
        values = {name: self._given[name](values) if name in self._given else values[name] for name in self.slots}
        kernel = self.kernel
        if self._specialize:
            generics = self._specialize(values)
            if not isinstance(generics, Mapping) or not all(isinstance(name, str) for name in generics):
                raise LaunchError(f"kernel `{self.name}`: `specialize` must give a dict by name, not {generics!r}")
            kernel = (self.instantiate or kernel.specialize)(**generics)
        return kernel, self._launch and self._launch(values), values

    def verify(self) -> None:
        """Checks that each new instance of a generic kernel writes only what the operator declares.

        The declaration came from how the types are spelt, and an alias or a generic parameter can hide a write.
        """
        if not isinstance(self._plain, GenericLauncher) or len(self._plain._instances) == len(self._verified):
            return
        for instance in set(self._plain._instances.values()) - self._verified:
            _refuse_structs(instance)
            for each in instance._kernel.parameters:
                if each.writes and not self.slots[each.name].writes:
                    raise LaunchError(
                        f"kernel `{instance.name}` writes `{each.name}`, which its type `{each.spelling}` does not "
                        "show; make the operator of the kernel once it is specialized"
                    )
            self._verified.add(instance)


@dataclass
class _Like:
    """The rule for an output that is like the input named `source`."""

    make: Callable[[Any], Any]
    source: str

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self.make(values[self.source])

    def __repr__(self) -> str:
        return self.source


def _refuse_structs(kernel: Launcher | GenericLauncher) -> None:
    """Refuses a kernel that takes several arrays as one argument, since a framework would not see them."""
    parameters = kernel._kernel.parameters if isinstance(kernel, Launcher) else ()
    if part := next((each.part for each in parameters if each.part), None):
        raise LaunchError(
            f"kernel `{kernel.name}` takes `{part.path[0]}: {part.spelling}`, which holds several arrays, "
            "and an operator needs a parameter for each"
        )


def slots_of(kernel: Launcher | GenericLauncher) -> dict[str, Slot]:
    """Describes each of a kernel's parameters, by name."""
    if isinstance(kernel, Launcher):
        plain = {each.name: _slot_of(each) for each in kernel._kernel.parameters if not each.part}
        return {name: plain.get(name, Slot(spelling)) for name, spelling in kernel._spellings.items()}
    return {name: _spelt_slot(spelling, kernel._generic.generics) for name, spelling in kernel._spellings.items()}


def _slot_of(parameter: Parameter) -> Slot:
    if parameter.kind != "value":
        slot = Slot(parameter.spelling, True, parameter.kind not in ("view", "tensor"), parameter.writes)
        keeps = parameter.kind == "tensor" and parameter.role == "input" and parameter.writes
        return slot._replace(is_optional=parameter.optional, keeps=keeps or parameter.access == "scattered")
    is_list = parameter.layout.kind == "array"
    element: Layout = parameter.layout.fields[0].layout if is_list else parameter.layout
    return Slot(parameter.spelling, number=_number(element.scalar), is_list=is_list)


def _spelt_slot(spelling: str, generics: Collection[str]) -> Slot:
    """Describes a parameter from the spelling of its type, which is all that is known before a generic is compiled."""
    text = re.sub(r"'\w+|\s", "", spelling)
    if tensor := re.match(r"([\w:]*Option<)?&(?!mut)(?:[\w:]*::)?(Scatter|Atomic)?Tensor<", text):
        return Slot(spelling, True, writes=bool(tensor[2]), is_optional=bool(tensor[1]), keeps=bool(tensor[2]))
    if re.match(r"[\w:]*ScatterSlice<", text):
        return Slot(spelling, True, True, True, keeps=True)
    if re.match(r"[&*]|[\w:]*(DisjointSlice|View2D|ViewMut2D|MappedPartitionMut)<", text):
        is_strided = re.search(r"\b(mut)?(Tensor|View2D|ViewMut2D|MappedPartitionMut)<", text)
        writes = re.match(r"[&*]mut|[\w:]*(DisjointSlice|Mut2D|PartitionMut)<", text) or "Atomic" in text
        return Slot(spelling, True, not is_strided, bool(writes))
    element = re.sub(r"^\[([\w:]+);.*\]$", r"\1", text)
    number = "any" if element in generics else _number(element.rpartition("::")[2])
    return Slot(spelling, number=number, is_list=element != text)


def _number(scalar: str) -> Number | None:
    if re.fullmatch(r"[iu](\d+|size)", scalar):
        return "int"
    if re.fullmatch(r"[bt]?f\d+\w*", scalar):
        return "float"
    return "bool" if scalar == "bool" else None
