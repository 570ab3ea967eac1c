"""Undoes forms that LLVM prefers and ptxas does badly with. This follows the optimiser, which would bring them back."""

from __future__ import annotations

from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Block, Compare, Kind, Op, Value, constant
from rutile.compiler.targets.nvidia.short_integers import is_distance

_MOST_CASES, _MOST_INSTRUCTIONS = 4, 16


def split_shifted_sums(module: Module) -> None:
    """Makes `(i + 256) / 32` into `i / 32 + 8`, so that the addresses in a padded array differ by constants."""
    for shift in [each for each in module.instructions() if each.op == Op.LSHR]:
        total, amount = shift.operand(0), shift.operand(1).constant
        if not amount or total.kind != Kind.INSTRUCTION or total.op not in (Op.ADD, Op.OR):
            continue
        is_exact = llvm.GetNUW(total) if total.op == Op.ADD else llvm.GetIsDisjoint(total)
        if is_exact and (number := total.operand(1).constant) and number % (1 << amount) == 0:
            builder = Builder(shift)
            quotient = builder.binary(Op.LSHR, total.operand(0), shift.operand(1))
            result = builder.binary(Op.ADD, quotient, constant(shift.type.bits, number >> amount))
            llvm.SetNUW(result, True)
            shift.erase(result)


def separate_cases(module: Module) -> None:
    """Makes a switch between short cases that load into one `if` after another, as it most likely was written.

    ptxas predicates each of those, so a warp whose lanes take several has all their loads in flight together.
    """
    for function in module.definitions():
        flow = ControlFlow(function)
        for block in flow.order:
            if block.terminator.op == Op.SWITCH:
                end, *cases = block.successors
                if len(cases) <= _MOST_CASES and all(_is_short_load(flow, case, end) for case in cases):
                    if next(end.instructions()).op != Op.PHI:
                        _separate(block.terminator, cases, end)


def _is_short_load(flow: ControlFlow, case: Block, end: Block) -> bool:
    ops = [each.op for each in case.instructions()]
    is_plain = len(ops) <= _MOST_INSTRUCTIONS and Op.LOAD in ops and Op.PHI not in ops
    return is_plain and len(flow.predecessors[case]) == 1 and case.successors == [end]


def _separate(switch: Value, cases: list[Block], end: Block) -> None:
    builder = Builder(switch)
    for number, case in enumerate(cases, 1):
        following = Builder.in_new_block(switch.function)
        following.take_line_of(switch)
        is_taken = builder.compare(Compare.EQ, switch.operand(0), switch.case_value(number))
        builder.branch_if(is_taken, case, following.block)
        llvm.SetSuccessor(case.terminator, 0, following.block)
        builder = following
    builder.branch(end)
    switch.erase()


def sum_absolute_differences(module: Module) -> None:
    """Makes `|a - b|`, and its sum with another number, one `sad`, which LLVM has here but never chooses."""
    for distance in [each for each in module.instructions() if each.type.bits == 32 and each.op in (Op.SUB, Op.CALL)]:
        difference = distance.operand(0)
        if is_distance(distance):
            name, operands = "llvm.nvvm.sad.ui", difference.arguments
        elif distance.callee_name == "llvm.abs.i32" and difference.op == Op.SUB and llvm.GetNSW(difference):
            name, operands = "llvm.nvvm.sad.i", difference.operands
        else:
            continue
        result, other, users = distance, constant(32, 0), distance.users
        if len(users) == 1 and users[0].op == Op.ADD and users[0].operands.count(distance) == 1:
            result, other = users[0], users[0].operand(users[0].operand(0) == distance)
        result.erase(Builder(result).call_named(name, result.type, [*operands, other]))


def hoist_chosen_divisions(module: Module) -> None:
    """Makes `1 / (if c { a } else { b })` a choice between `1 / a` and `1 / b`, if a loop changes only `c`.

    LLVM joins such divisions to save one, even where that brings it into the loop.
    """
    for function in module.definitions():
        flow = ControlFlow(function)
        for header, body in flow.bodies.items():
            entries = [block for block in flow.predecessors[header] if block not in body]
            divisions = [
                each for block in flow.order if block in body for each in block.instructions() if each.op == Op.FDIV
            ]
            for division in divisions if len(entries) == 1 else ():
                choices = [_choices(operand, body) for operand in division.operands]
                if 1 < choices[0] * choices[1] <= _MOST_CASES:
                    division.erase(_distributed(division, division.operands, body, Builder(entries[0].terminator)))


def _is_in(value: Value, body: set[Block]) -> bool:
    return value.kind == Kind.INSTRUCTION and value.block in body


def _choices(value: Value, body: set[Block], depth: int = _MOST_CASES) -> int:
    """Counts the values from before a loop that one in it is chosen from. It gives 0 if the value is anything else."""
    if not _is_in(value, body):
        return 1
    counts = (
        [_choices(each, body, depth - 1) for each in value.operands[1:]] if value.op == Op.SELECT and depth else [0]
    )
    return sum(counts) if all(counts) else 0


def _distributed(division: Value, operands: list[Value], body: set[Block], before: Builder) -> Value:
    for at, operand in enumerate(operands):
        if _is_in(operand, body):
            condition, *ways = operand.operands
            results = [_distributed(division, [*operands[:at], way, *operands[at + 1 :]], body, before) for way in ways]
            return Builder(division).select(condition, *results)
    copy = before.copy(division, {})
    for at, operand in enumerate(operands):
        copy.set_operand(at, operand)
    return copy
