"""Names the kind of parameter that makes a write safe when its index comes from data."""

from __future__ import annotations

from collections.abc import Iterator

from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.llvm.values import Kind, Op, Value
from rutile.compiler.safety.syntactic.arrays import Array


def for_data_dependent_writes(facts: KernelFacts, array: Array) -> Iterator[str]:
    """Yields the advice that fits how a slice is written, if any does."""
    if not (parameter := array.parameter) or parameter.kind != "slice":
        return
    writes = [access for access in array.accesses if access.writes]
    sources = _sources([access.address for access in writes])
    name, element, is_read = parameter.name, parameter.layout.name, len(writes) < len(array.accesses)
    scatter = f"take `{name}: ScatterSlice<{element}>`, and call `{name}.store(index, value)`"
    if any(value.op == Op.ATOMICRMW for value in sources) and not is_read:
        yield f"help: to add to the end of a list, take `{name}: Appender<{element}>`, and call `{name}.push(value)`"
        yield f"help: for any other index from an atomic, {scatter}"
        return
    is_run = any(access.size is None for access in writes) or any(
        value.op == Op.PHI and value.block in facts.flow.bodies and _is_loaded(value) for value in sources
    )
    if is_run:
        yield (
            f"help: if each thread has a run between two offsets, take `mut {name}: SegmentsMut<{element}>`, "
            f"and call `{name}.get_mut(thread::index_1d())`"
        )
    if not is_read:
        yield f"help: to write anywhere in an array that the kernel does not read, {scatter}"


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
