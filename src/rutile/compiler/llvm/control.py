"""Adds loops and conditions in the middle of a basic block."""

from __future__ import annotations

from rutile.compiler.llvm.api import array, llvm
from rutile.compiler.llvm.builder import Builder, add_incoming
from rutile.compiler.llvm.values import Block, Compare, Op, Value, constant


def split_before(instruction: Value) -> Builder:
    """Moves what is before an instruction to a new block, and gives a builder at its end, which lacks a terminator.

    The old block keeps its terminator, so the phis of its successors stay right.
    """
    tail = instruction.block
    head = Block(llvm.InsertBasicBlockInContext(llvm.context, tail, b""))
    for branch in Value(llvm.BasicBlockAsValue(tail)).users:
        for index in range(llvm.GetNumSuccessors(branch)):
            if llvm.GetSuccessor(branch, index) == tail:
                llvm.SetSuccessor(branch, index, head)
    builder = Builder.at_end(head)
    for earlier in tail.instructions():
        if earlier == instruction:
            break
        builder.move_here(earlier)
    builder.take_line_of(instruction)
    return builder


def new_entry_block(function: Value) -> Builder:
    """Puts a new block first in a function, and moves its variables there. The caller must give it a terminator."""
    variables = [instruction for instruction in function.instructions() if instruction.op == Op.ALLOCA]
    builder = Builder.at_end(Block(llvm.InsertBasicBlockInContext(llvm.context, function.blocks[0], b"")))
    for variable in variables:
        builder.move_here(variable)
    return builder


def loop_before(
    instruction: Value, end: Value, start: Value | None = None, step: Value | None = None
) -> tuple[Value, Value]:
    """Adds a loop. Gives its counter, and the instruction that its body goes before."""
    start, step = start or constant(end.type.bits, 0), step or constant(end.type.bits, 1)
    head = split_before(instruction)
    body = Builder.in_new_block(instruction.function)
    body.take_line_of(instruction)
    head.branch_if(head.compare(Compare.UGT, end, start), body.block, instruction.block)
    counter = body.phi(end.type, [(start, head.block)])
    following = body.binary(Op.ADD, counter, step)
    add_incoming(counter, following, body.block)
    body.branch_if(body.compare(Compare.ULT, following, end), body.block, instruction.block)
    return counter, following


def only_if(condition: Value, instruction: Value) -> None:
    """Skips an instruction that has no result unless the condition holds."""
    head, body = split_before(instruction), Builder.in_new_block(instruction.function)
    head.branch_if(condition, body.block, instruction.block)
    rest = instruction.block
    body.move_here(instruction)
    body.branch(rest)


def leave_if(condition: Value, instruction: Value) -> Builder:
    """Branches away before an instruction if the condition holds. Gives a builder in the new block, which is empty."""
    head, away = split_before(instruction), Builder.in_new_block(instruction.function)
    head.branch_if(condition, away.block, instruction.block)
    away.take_line_of(instruction)
    return away


def copy_blocks(blocks: list[Block]) -> tuple[dict[Block, Block], dict[Value, Value]]:
    """Copies blocks, which are in reverse post-order, to their function's end. Only phis may use their values outside.

    Where the blocks are entered, the caller must add a branch to the copy.
    """
    function = blocks[0].terminator.function
    builders = {block: Builder.in_new_block(function) for block in blocks}
    clones = {block: builder.block for block, builder in builders.items()}
    copies = {Value(llvm.BasicBlockAsValue(old)): Value(llvm.BasicBlockAsValue(new)) for old, new in clones.items()}
    phis = []
    for block, builder in builders.items():
        for instruction in block.instructions():
            builder.take_line_of(instruction)
            if instruction.op == Op.PHI:
                copies[instruction] = builder.phi(instruction.type)
                phis.append(instruction)
            else:
                copies[instruction] = builder.copy(instruction, copies)
    for phi in phis:
        for value, block in phi.incoming:
            add_incoming(copies[phi], copies.get(value, value), clones.get(block, block))
    exits = dict.fromkeys(successor for block in blocks for successor in block.successors if successor not in clones)
    exit_phis = [each for block in exits for each in block.instructions() if each.op == Op.PHI]
    for phi in exit_phis:
        for value, block in phi.incoming:
            if block in clones:
                add_incoming(phi, copies.get(value, value), clones[block])
    return clones, copies


def has_unroll_factor(latch: Block) -> bool:
    """Tells whether `ask_to_unroll` gave a count above 1 for the loop that this block closes."""
    loop = llvm.GetMetadata(latch.terminator, llvm.GetMDKindIDInContext(llvm.context, b"llvm.loop", 9))
    return bool(loop) and any(llvm.GetMDNodeNumOperands(request) == 2 for request in Value(loop).operands[1:])


def ask_to_unroll(latches: list[Block], count: int = 0) -> None:
    """Has the loop that these blocks close unrolled `count` times, or else whole whatever it costs, if it can be."""

    def node(*operands: int) -> int:
        return int(llvm.MDNodeInContext2(llvm.context, array(operands), len(operands)))

    kind, request = b"llvm.loop", b"llvm.loop.unroll." + {0: b"full", 1: b"disable"}.get(count, b"count")
    times = [llvm.ValueAsMetadata(constant(32, count))] if count > 1 else []
    itself = llvm.TemporaryMDNode(llvm.context, None, 0)
    loop = node(itself, node(llvm.MDStringInContext2(llvm.context, request, len(request)), *times))
    llvm.MetadataReplaceAllUsesWith(itself, loop)
    for latch in latches:
        number = llvm.GetMDKindIDInContext(llvm.context, kind, len(kind))
        llvm.SetMetadata(latch.terminator, number, llvm.MetadataAsValue(llvm.context, loop))
