"""Has the accesses to neighbouring elements of a slice share one address.

    x[i] + x[i - 1]        becomes        *p + *(p - 1)

A load adds a constant to its address at no cost. LLVM finds few of these once an index has 32 bits, since `i - 1` might
wrap. But an index that is used lies inside a slice of fewer than 2^31 elements, so its low half decides it.

A long walk down a column, `x[k * n + i]` unrolled, steps one address by `n`. Otherwise each index that a later walk
uses again would wait in a register.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rutile.bundle import expressions as expr
from rutile.bundle.model import Kernel
from rutile.bundle.rules import Expression
from rutile.compiler import intrinsics
from rutile.compiler.analysis import addresses
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.graphs import reached
from rutile.compiler.analysis.symbols import Polynomial, WrappingPolynomials
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Kind, Op, Value

_MOST_BYTES, _MOST_ELEMENTS = 1 << 21, 1 << 31
"""The limits for the constant in an address, and for the length of a slice."""
_LONG_WALK = 16


class _Access(NamedTuple):
    """A load or a store, which is `offset` bytes from what it has in common with its neighbours."""

    instruction: Value
    offset: int
    terms: addresses.Terms


def share_addresses(module: Module, kernel: Kernel) -> list[Expression]:
    """Rewrites the aligned variant's addresses, and gives the conditions for that."""
    function = module.get(intrinsics.KERNEL)
    flow, words = ControlFlow(function), dict(zip(kernel.slots(), function.parameters, strict=True))
    slices = {words[p.offset]: p for p in kernel.parameters if p.kind == "slice"}
    whole, low = WrappingPolynomials(), WrappingPolynomials(bits=32)
    groups = collections.defaultdict[tuple[Value, int, object], list[_Access]](list)
    columns = collections.defaultdict[tuple[Value, int, int, Op | None], list[_Access]](list)
    for access in (each for block in flow.order for each in block.instructions() if each.op in (Op.LOAD, Op.STORE)):
        base, terms, offset = addresses.split(module, access.operands[-1])
        if base not in slices or not terms or any(index.type.bits != 64 for index, _ in terms):
            continue
        if len(terms) == 1 and slices[base].layout.size <= terms[0][1] < _MOST_BYTES:
            place, stride = low.of(terms[0][0]).wrapped(32), terms[0][1]
            columns[base, stride, offset, access.op].append(_Access(access, offset, terms))
        else:
            scaled = (whole.of(index) * Polynomial.of(times=step) for index, step in terms)
            place, stride = sum(scaled, Polynomial()).wrapped(64), 0
        if abs(offset) < _MOST_BYTES and abs(total := offset + (stride or 1) * place.pop((), 0)) < _MOST_BYTES:
            groups[base, stride, frozenset(place.items())].append(_Access(access, total, terms))
    limits: dict[Value, int] = {}
    for (base, *_), column in columns.items():
        for walk in _walks(flow, column, low):
            _step(walk, low)
            limits[base] = _MOST_ELEMENTS
    for (base, stride, _), group in groups.items():
        leaders = _leaders(flow, group)
        firsts = [each for each in group if each not in leaders]
        is_shared = bool(stride) and len(firsts) > 1 and _share_start(flow, firsts, base, low)
        for later, first in leaders.items():
            _move(later, first.instruction.operands[-1], later.offset - first.offset)
        if is_shared or (stride and leaders):
            most = _MOST_ELEMENTS - 4 * _MOST_BYTES * is_shared
            limits[base] = min(limits.get(base, most), most)
    module.run("function(adce)")
    return [expr.at_most(expr.read(slices[base].offset + 8, 8), most) for base, most in limits.items()]


def _walks(flow: ControlFlow, accesses: list[_Access], low: WrappingPolynomials) -> Iterator[list[_Access]]:
    """Finds the long runs of accesses in which each surely follows the one before, at one variable distance."""

    def distance(pair: tuple[_Access, _Access]) -> Polynomial:
        before, after = (low.of(each.terms[0][0]) for each in pair)
        follows = flow.dominates(*(each.instruction.block for each in pair))
        return (after - before).wrapped(32) if follows else Polynomial()

    for step, run in itertools.groupby(itertools.pairwise(accesses), distance):
        if step.atoms and len(pairs := list(run)) + 1 >= _LONG_WALK:
            yield [pairs[0][0], *(after for _, after in pairs)]


def _step(walk: list[_Access], low: WrappingPolynomials) -> None:
    ((first, stride),), ((second, _),), builder = walk[0].terms, walk[1].terms, Builder(walk[1].instruction)
    step = builder.binary(Op.SUB, *(_low_half(builder, each, low) for each in (second, first)))
    step = builder.cast(Op.SEXT, step, first.type)
    for before, access in itertools.pairwise(walk):
        address = Builder(access.instruction).gep(types.byte_array(stride), before.instruction.operands[-1], [step])
        _move(access, address, 0)


def _leaders(flow: ControlFlow, group: list[_Access]) -> dict[_Access, _Access]:
    """Gives for each access the first that has surely been made before it, if there is one."""
    firsts, found = list[_Access](), dict[_Access, _Access]()
    for access in group:
        if first := next((e for e in firsts if flow.dominates(e.instruction.block, access.instruction.block)), None):
            found[access] = first
        else:
            firsts.append(access)
    return found


def _share_start(flow: ControlFlow, firsts: list[_Access], base: Value, low: WrappingPolynomials) -> bool:
    """Computes one address before the `if`s that guard some accesses. It may be a little outside the slice."""
    top = firsts[0].instruction.block
    while not all(flow.dominates(top, each.instruction.block) for each in firsts):
        top = flow.dominator[top]
    ((index, stride),), builder = firsts[0].terms, Builder(top.terminator)
    if not _is_known_in(flow, top, index, low):
        return False
    step = builder.cast(Op.SEXT, _low_half(builder, index, low), index.type)
    start = builder.gep(types.byte_array(stride), base, [step])
    for access in firsts:
        _move(access, start, access.offset - stride * low.of(index).wrapped(32).get((), 0))
    return True


def _low_half(builder: Builder, index: Value, low: WrappingPolynomials) -> Value:
    """Computes an index again, in 32 bits that may wrap."""

    @functools.cache
    def word(value: Value) -> Value:
        if not (parts := low.parts(value)):
            return builder.resize(value, 32)
        return (
            word(*parts)
            if len(parts) == 1
            else builder.binary(Op.ADD if value.op == Op.OR else value.op, *map(word, parts))
        )

    return word(index)


def _is_known_in(flow: ControlFlow, block: Block, value: Value, low: WrappingPolynomials) -> bool:
    """Tells whether all that an index is computed from is known at the end of a block."""
    atoms = (each for each in reached([value], low.parts) if not low.parts(each))
    return all(each.kind != Kind.INSTRUCTION or flow.dominates(each.block, block) for each in atoms)


def _move(access: _Access, start: Value, offset: int) -> None:
    instruction = access.instruction
    instruction.set_operand(int(instruction.op == Op.STORE), Builder(instruction).offset(start, offset))
