"""Names the kind of parameter that makes a write safe when its index comes from data, or is shared on purpose."""

from __future__ import annotations

from collections.abc import Iterator

from rutile.bundle.signature import Parameter
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.llvm.values import Kind, Op, Value
from rutile.compiler.safety.syntactic.arrays import Array


def for_data_dependent_writes(facts: KernelFacts, array: Array) -> Iterator[str]:
    """Yields the advice that fits how a slice is written, if any does."""
    if not (parameter := array.parameter) or parameter.kind not in ("slice", "view"):
        return
    writes = [access for access in array.accesses if access.writes]
    sources = _sources([access.address for access in writes])
    name, element, is_read = parameter.name, parameter.layout.name, len(writes) < len(array.accesses)
    scatter = _scatter(parameter)
    if any(value.op == Op.ATOMICRMW for value in sources) and not is_read:
        yield f"help: to add to the end of a list, take `{name}: Appender<{element}>`, and call `{name}.push(value)`"
        yield f"help: for any other index from an atomic, {scatter}"
        return
    walks = any(value.op == Op.PHI and value.block in facts.flow.bodies for value in sources)
    offsets = [memory.roots(value.operand(0)) for value in sources if value.op == Op.LOAD]
    is_run = any(access.size is None for access in writes) or any(
        value.op == Op.PHI and value.block in facts.flow.bodies and _is_loaded(value) for value in sources
    )
    if parameter.kind == "slice" and (is_run or (walks and any(offsets.count(each) > 1 for each in offsets))):
        yield (
            f"help: if each thread has a run between two offsets, take `mut {name}: SegmentsMut<{element}>`, "
            f"and call `{name}.get_mut(thread::index_1d())`"
        )
    if not is_read:
        yield f"help: to write anywhere in an array that the kernel does not read, {scatter}"


def for_flags(array: Array) -> Iterator[str]:
    """Yields the advice for a slice that no thread reads, and to which all write one constant."""
    if (parameter := array.parameter) and parameter.kind == "slice":
        stored = {each.instruction.operand(0) if each.instruction.op == Op.STORE else None for each in array.accesses}
        if len(stored) == 1 and (value := stored.pop()) and value.kind in (Kind.INTEGER, Kind.FLOAT):
            yield f"help: if several threads are meant to store the same value, {_scatter(parameter)}"


def _scatter(parameter: Parameter) -> str:
    name, index = parameter.name, "row * columns + column" if parameter.kind == "view" else "index"
    return f"take `{name}: ScatterSlice<{parameter.layout.name}>`, and call `{name}.store({index}, value)`"


def _is_loaded(value: Value) -> bool:
    return any(source.op == Op.LOAD for source in _sources([value]))


def _sources(values: list[Value]) -> set[Value]:
    """Gives the instructions that some values are computed from, as far back as the nearest reads of memory."""
    found, pending = set[Value](), list(values)
    while pending:
        value = pending.pop()
        if value.kind == Kind.INSTRUCTION and value not in found:
            found.add(value)
            if value.op not in (Op.LOAD, Op.ATOMICRMW):
                pending += value.operands
    return found
