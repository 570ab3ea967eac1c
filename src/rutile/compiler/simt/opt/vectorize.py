"""Gives each thread of an element-wise kernel several elements, so that it moves 16 bytes at a time.

The launcher counts the groups of elements that are inside every bound which the kernel sets for its index, and passes
that in place of the extent along y. Those groups go to the first threads, and need no guards. Each element that is left
has a thread of its own, which runs the kernel as it was written. With no groups, that is all that happens.

    thread t < groups     load 16 bytes of each array; the kernel for t * width, t * width + 1, ..; store 16 bytes
    any other             the kernel for t + groups * (width - 1)

Merging the work of several threads into one is also known as thread coarsening.
"""

from __future__ import annotations

from typing import NamedTuple

from rutile.bundle import expressions as expr
from rutile.bundle.model import Groups, Kernel
from rutile.bundle.rules import Expression
from rutile.bundle.targets import ALIGNMENT
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.analysis.memory import Access
from rutile.compiler.analysis.symbols import GLOBAL, Polynomial, Symbols
from rutile.compiler.frontend import inline
from rutile.compiler.intrinsics import Effect
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.constants import gep_terms
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Kind, Op, Value, constant

_INDICES = ("index_1d", "global_x")
_SPELLED = ("block_x", "block_dim_x", "thread_x")
_HARMLESS = (*_INDICES, "panic", "f16_to_f32", "f32_to_f16", "f32_to_bf16")
_MOST_INSTRUCTIONS, _MOST_WIDTH = 300, 8
_INSIDE = {(Compare.ULT, 0): 1, (Compare.UGT, 1): 1, (Compare.UGE, 0): 0, (Compare.ULE, 1): 0}
"""What a comparison gives when the index, on one side of it, is below the other."""


def may_apply(module: Module, also: tuple[str, ...] = _SPELLED) -> bool:
    """Tells whether a thread does a little, alone, and knows nothing of its place but its index along x, and `also`."""
    function = module.get(intrinsics.KERNEL)
    flow, instructions = ControlFlow(function), list(function.instructions())
    return (
        all(name in _HARMLESS + also for name in intrinsics.used(module))
        and module.definitions() == [function]
        and len(instructions) <= _MOST_INSTRUCTIONS
        and not any(i.op == Op.ALLOCA or (i.op in (Op.LOAD, Op.STORE) and memory.synchronises(i)) for i in instructions)
        and not flow.bodies
        and not any(map(memory.is_shared, module.globals()))
    )


def recognize_global_index(module: Module, kernel: Kernel) -> list[Expression]:
    """Replaces `blockIdx_x() * blockDim_x() + threadIdx_x()` with the global index, and gives the conditions."""
    if not kernel.limit_slots() or kernel.launch.block or not may_apply(module) or may_apply(module, also=()):
        return []
    function, conditions = module.get(intrinsics.KERNEL), list[Expression]()
    slots = dict(zip(function.parameters, kernel.slots(), strict=True))
    symbols = Symbols(module, ControlFlow(function), slots, None)
    sums = ((each, symbols.term(each)) for each in function.instructions() if each.op == Op.ADD)
    for value in [each for each, term in sums if term.polynomial == Polynomial.of(GLOBAL[0]) and not term.fits]:
        index = intrinsics.global_index(Builder(value), 0)
        if value.type.bits == 32:
            conditions.append(expr.at_most(expr.threads(0), 1 << 31))
            for user in value.users:
                conditions += _use_whole_index(user, value, index, slots)
        value.erase(Builder(value).resize(index, value.type.bits))
    module.run("function(early-cse,adce)")
    return conditions


def _use_whole_index(user: Value, value: Value, index: Value, slots: dict[Value, int]) -> list[Expression]:
    """Rewrites one use of a 32-bit value that is the index, and below 2^31, to use the index. Gives the conditions."""
    if user.op in (Op.ZEXT, Op.SEXT) and user.type.bits == 64:
        user.erase(index)
    elif user.op == Op.ICMP and (bound := user.operand(1 - user.operands.index(value))) in slots:
        builder, predicate = Builder(user), user.predicate
        sides = [index if each == value else builder.resize(each, 64) for each in user.operands]
        user.erase(builder.compare(predicate.unsigned, *sides))
        return [expr.less(expr.read(slots[bound], 4), 1 << 31)] if predicate.unsigned != predicate else []
    return []


class _Staged(NamedTuple):
    """An array whose elements at the thread's index go through registers."""

    address: Value
    size: int
    accesses: list[Value]
    is_written: bool


def _staged(module: Module, kernel: Kernel, words: dict[int, Value], indices: list[Value]) -> dict[int, _Staged]:
    """Finds the arrays whose accesses can be vectorised, by the slot of each one's length."""
    accesses, found = list(memory.accesses(module, module.get(intrinsics.KERNEL))), {}
    for parameter in kernel.parameters:
        address, size = words.get(parameter.offset), parameter.layout.size
        if address is None or parameter.kind != "slice" or size not in (1, 2, 4, 8) or memory.escapes(address):
            continue
        every = [access for access in accesses if address in memory.roots(access.address)]
        own = [access.instruction for access in every if _is_own(module, access, address, size, indices)]
        if own and (len(own) == len(every) or not parameter.writes):
            found[parameter.offset + 8] = _Staged(address, size, own, any(access.writes for access in every))
    return found


def _is_own(module: Module, access: Access, array: Value, size: int, indices: list[Value]) -> bool:
    """Tells whether an access loads or stores just the element at the thread's index."""
    address = access.address
    if access.instruction.op not in (Op.LOAD, Op.STORE) or access.size != size or address.op != Op.GEP:
        return False
    terms = [(index, step) for index, step in gep_terms(module, address) if index is not None or step]
    return address.operand(0) == array and len(terms) == 1 and terms[0][0] in indices and terms[0][1] == size


def _guards(words: dict[int, Value], indices: list[Value]) -> tuple[dict[Value, int], dict[int, int]]:
    """Finds the comparisons of the index with a parameter. Gives their results in a group, and the
    parameters' sizes.
    """
    slots, answers, bounds = {value: slot for slot, value in words.items()}, {}, {}
    for index in indices:
        for test in index.users:
            if test.op != Op.ICMP:
                continue
            side = test.operands.index(index)
            other = test.operand(1 - side)
            if other.op == Op.ZEXT:
                other = other.operand(0)
            if other.kind == Kind.ARGUMENT and (test.predicate, side) in _INSIDE:
                answers[test], bounds[slots[other]] = _INSIDE[test.predicate, side], other.type.bits // 8
    return answers, bounds


def _splits_its_index(function: Value, staged: dict[int, _Staged]) -> bool:
    """Tells whether a kernel divides by a size to find several other elements, as a stencil on a flat index does.

    That gains more from indices of 32 bits, which groups do not have.
    """
    instructions, own = list(function.instructions()), {each for array in staged.values() for each in array.accesses}
    others = sum(each.op == Op.LOAD and each not in own for each in instructions)
    return others > 1 and any(i.op in (Op.UDIV, Op.UREM) and i.operand(1).constant is None for i in instructions)


def vectorize(original: Module, kernel: Kernel) -> tuple[Module, Groups | None]:
    """Vectorises a kernel for aligned arrays and a launch along x. Gives the module unchanged if a group
    could panic.
    """
    if not kernel.limit_slots() or kernel.launch.block or not may_apply(original, also=()):
        return original, None
    if any(part.scalar == "ptr" or p.kind == "pointer" for p in kernel.parameters for part in p.layout.parts()):
        return original, None
    module = original.clone()
    module.run(f"function({inline.TIDY})")
    function, indices = module.get(intrinsics.KERNEL), intrinsics.calls(module, *_INDICES)
    words = dict(zip(kernel.slots(), function.parameters, strict=True))
    staged, (answers, bounds) = _staged(module, kernel, words, indices), _guards(words, indices)
    if not staged or _splits_its_index(function, staged):
        return original, None
    width = min(ALIGNMENT // max(array.size for array in staged.values()), _MOST_WIDTH)
    blocks, groups = ControlFlow(function).order, words[kernel.limit_slots()[1]]
    extent = words[kernel.limit_slots()[0]]

    start, wide = Builder.in_new_block(function), Builder.in_new_block(function)
    llvm.MoveBasicBlockBefore(start.block, blocks[0])
    thread = intrinsics.global_index(start, 0)
    first, fast = wide.binary(Op.MUL, thread, constant(64, width)), wide.block
    buffers = {slot: start.alloca(types.byte_array(ALIGNMENT), ALIGNMENT) for slot in staged}
    for slot, array in staged.items():  # LLVM drops the load if every element is overwritten.
        _move(wide, array, first, width, buffers[slot], stores=False)
    for element in range(width):
        index = wide.binary(Op.ADD, first, constant(64, element))
        clones, copies = control.copy_blocks(blocks)
        wide.branch(clones[blocks[0]])
        wide = Builder.in_new_block(function)
        for slot, array in staged.items():
            for access in array.accesses:
                copy = copies[access]
                place = Builder(copy).offset(buffers[slot], element * array.size)
                copy.set_operand(1 if copy.op == Op.STORE else 0, place)
        for test, bit in answers.items():
            copies[test].erase(constant(1, bit))
        for call in indices:
            copies[call].erase(index)
        for block in clones.values():
            if (end := block.terminator).op == Op.RET:
                Builder(end).branch(wide.block)
                end.erase()
    for slot, array in staged.items():
        if array.is_written:
            _move(wide, array, first, width, buffers[slot], stores=True)
    wide.ret()

    single = start.binary(Op.ADD, thread, start.binary(Op.MUL, groups, constant(64, width - 1)))
    rest = Builder.in_new_block(function)
    surplus = Builder.in_new_block(function)
    choice = start.branch_if(start.compare(Compare.ULT, thread, groups), fast, rest.block)
    rest.branch_if(rest.compare(Compare.ULT, single, extent), blocks[0], surplus.block)
    surplus.ret()
    for index in indices:
        index.erase(single)
    if _can_panic(module, choice):
        return original, None
    bounds.pop(kernel.limit_slots()[0], None)  # No group is past the extent.
    return module, Groups(width, tuple(sorted((bounds | dict.fromkeys(staged, 8)).items())))


def _move(builder: Builder, array: _Staged, first: Value, width: int, buffer: Value, stores: bool) -> None:
    """Copies a group's elements between an array and its buffer, as one vector."""
    access = array.accesses[0]
    kind = (access.operand(0) if access.op == Op.STORE else access).type
    kind = types.vector(kind if kind.kind != types.TypeKind.VECTOR else types.integer(8 * array.size), width)
    place = builder.gep(types.integer(8 * array.size), array.address, [first])
    source, target = (buffer, place) if stores else (place, buffer)
    builder.store(builder.load(kind, source, width * array.size), target).set_alignment(width * array.size)


def _can_panic(module: Module, choice: Value) -> bool:
    """Tells whether a group can panic, in which case the elements before the panic would be lost."""
    test = choice.operand(0)
    choice.set_operand(0, constant(1, 1))
    trial = module.clone()
    choice.set_operand(0, test)
    trial.run(f"function({inline.TIDY})")
    return intrinsics.uses(trial, Effect.REPORT)
