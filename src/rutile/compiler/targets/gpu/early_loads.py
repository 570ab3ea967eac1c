"""Starts loads before the divisions and square roots that precede them.

Each of those has a slow path that a GPU's assembler reaches by a branch, and it moves no load across one. So the load's
latency would come after the division's, and after that of the loads that the division waits for.
"""

from __future__ import annotations

from rutile.compiler.analysis import memory
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Kind, Op, Value

_MOST_BYTES = 32
"""What may be loaded early before each division. Each word takes a register until it is used."""
_ADDRESSING = (Op.GEP, Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.LSHR, Op.AND, Op.OR, Op.ZEXT, Op.SEXT, Op.TRUNC)
_ROOTS = ("llvm.sqrt.", "llvm.nvvm.sqrt.", "llvm.nvvm.rcp.rn.", "llvm.nvvm.div.rn.")
_MAY_HAVE_EFFECTS = (Op.STORE, Op.ATOMICRMW, Op.CMPXCHG, Op.FENCE, Op.CALL)


def hoist(module: Module) -> None:
    for function in module.definitions():
        for block in function.blocks:
            _hoist_in(module, block)


def _hoist_in(module: Module, block: Block) -> None:
    division, later, room = None, dict[Value, None](), 0
    for each in list(block.instructions()):
        if each.op == Op.FDIV or each.callee_name.startswith(_ROOTS):
            if division is None:
                division, later, room = each, {}, _MOST_BYTES
        elif memory.synchronises(each) or (each.op in _MAY_HAVE_EFFECTS and not _is_arithmetic(each)):
            division = None
        elif division and each.op == Op.LOAD and _is_of_parameter(each):
            size = module.stored_size(each.type)
            if size <= room and (needed := _address_parts(each, later)) is not None:
                builder, room = Builder(division), room - size
                for part in [*needed, each]:
                    builder.move_here(part)
                    later.pop(part, None)
                continue
        later[each] = None


def _is_arithmetic(instruction: Value) -> bool:
    return instruction.callee_name.startswith("llvm.") and instruction.callee.has_attribute("speculatable")


def _is_of_parameter(load: Value) -> bool:
    return all(root.kind == Kind.ARGUMENT for root in memory.roots(load.operand(0)))


def _address_parts(load: Value, later: dict[Value, None]) -> list[Value] | None:
    """Lists in order those of the `later` instructions that a load's address needs, if they are all arithmetic."""
    needed, pending = set(), [load.operand(0)]
    while pending:
        if (each := pending.pop()) in later and each not in needed:
            if each.op not in _ADDRESSING:
                return None
            needed.add(each)
            pending += each.operands
    return [each for each in later if each in needed]
