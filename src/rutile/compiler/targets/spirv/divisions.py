"""Divides and takes square roots with correct rounding, where the device's own instructions do not.

Each has a short way, which is right for all but extreme operands. A driver inlines the long way, so a branch for each
would fill the instruction cache with code that never runs, and keep neighbours from overlapping. So a run of them takes
the short way, and one branch then repeats the run if any was wrong:

    p = a / b                 p = short(a, b)
    q = (p + 1) / c           q = short(p + 1, c)
                              if !(p is right && q is right) { p = long(a, b); q = long(p + 1, c) }
"""

from __future__ import annotations

from collections.abc import Iterator

from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler.intrinsics import mathematics
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.enums import FastMath
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import TypeKind
from rutile.compiler.llvm.values import Block, Op, Value, constant
from rutile.compiler.targets.reports import ROUTINE
from rutile.compiler.targets.spirv import calls

_MOST_DIVISIONS, _MOST_REPEATED = 4, 48
"""A run's divisions, whose operands keep their registers until its end, and all the instructions that it repeats."""
_HARMLESS = (Op.FADD, Op.FSUB, Op.FMUL, Op.FNEG, Op.FCMP, Op.SELECT, Op.FPEXT, Op.FPTRUNC, Op.BITCAST, Op.FREEZE)
_HARMLESS_CALLS = {"fma", "fmuladd", "fabs", "copysign", "minnum", "maxnum", "minimumnum", "maximumnum", "exp", "exp2"}


def lower(module: Module, device: VulkanTarget) -> None:
    if "exact_division" in device.features:
        return
    for function in module.definitions():
        for run in [run for block in function.blocks for run in _runs(block)]:
            _try_short_way(run, device)


def _operation(instruction: Value) -> str:
    """Gives `quotient` or `root` for one that must be correctly rounded, and nothing for any other instruction."""
    name = "quotient" if instruction.op == Op.FDIV else "root" * instruction.callee_name.startswith("llvm.sqrt.")
    is_single = instruction.type.kind == TypeKind.FLOAT
    return "" if name and is_single and FastMath.APPROXIMATE in llvm.GetFastMathFlags(instruction) else name


def _is_harmless(instruction: Value) -> bool:
    """Tells whether an instruction is short, and may be run twice, the first time with wrong operands."""
    name = instruction.callee_name
    stem = name.split(".")[1] if name.startswith("llvm.") else (mathematics.library_name(name) or "").removesuffix("f")
    return instruction.op in _HARMLESS or stem in _HARMLESS_CALLS


def _runs(block: Block) -> Iterator[list[Value]]:
    """Yields the divisions of each run, with those instructions between them that depend on one."""
    run, repeated, count = list[Value](), dict[Value, None](), 0
    for each in block.instructions():
        if is_division := bool(_operation(each)):
            repeated[each] = None
            run, count = list(repeated), count + 1
        depends = not is_division and count and any(operand in repeated for operand in each.operands)
        if depends and _is_harmless(each) and len(repeated) < _MOST_REPEATED:
            repeated[each] = None
        elif depends or count == _MOST_DIVISIONS:
            yield run
            run, repeated, count = [], {}, 0
    if run:
        yield run


def _try_short_way(run: list[Value], device: VulkanTarget) -> None:
    end, test = run[-1].following, types.integer(1)
    again, is_right = Builder.in_new_block(end.function), constant(1, 1)
    users = {each: [user for user in each.users if user not in run] for each in run}
    short, long = {each: each for each in run}, dict[Value, Value]()
    for each in run:
        if name := _operation(each):
            builder, operands = Builder(each), each.arguments if each.op == Op.CALL else each.operands
            short[each] = _call(builder, f"short_{name}", each.type, operands)
            passes = _call(builder, f"is_{name}", test, [short[each], *operands])
            is_right = builder.select(is_right, passes, constant(1, 0))
            flushes = each.type.kind == TypeKind.FLOAT and "denormals32" not in device.features
            routine = f"normal_{name}" if flushes else f"long_{name}"
            long[each] = _call(again, routine, each.type, [long.get(operand, operand) for operand in operands])
        else:
            long[each] = again.copy(each, long)
    head = control.split_before(end)
    head.branch_if(is_right, end.block, again.block)
    again.branch(end.block)
    for each in run:
        if users[each]:
            joined = Builder(end).phi(each.type, [(short[each], head.block), (long[each], again.block)])
            for user in users[each]:
                for index, operand in enumerate(user.operands):
                    if operand == each:
                        user.set_operand(index, joined)
        if short[each] != each:
            each.erase(short[each])


def _call(builder: Builder, routine: str, kind: types.Type, arguments: list[Value]) -> Value:
    return builder.call_named(f"{ROUTINE}vulkan_{routine}_{calls.suffix(arguments[0].type)}", kind, arguments)
