"""Keeps ptxas from reading a `wgmma`'s result before the wait for it.

When ptxas 13 joins two conversions into one, it may move that above the wait. It moves nothing across a loop, so one
that it cannot see to be idle goes between the two. That costs attention up to 7%, so a result is spared if it goes only
into plain arithmetic or to memory, which ptxas has no need to rewrite.
"""

from __future__ import annotations

from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import counted_bytes, llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Kind, Op, Value

_IDLE_LOOP = "{ .reg .pred p; .reg .b32 c; again: mov.u32 c, %clock; setp.eq.u32 p, c, 0; @p bra.uni again; }"
_MMA, _WAIT, _SUM = b"wgmma.mma_async", b"wgmma.wait_group", b" red."
_PASSING = (Op.EXTRACTVALUE, Op.PHI, Op.SELECT, Op.FREEZE, Op.BITCAST, Op.INSERTELEMENT)
_PLAIN = (Op.FADD, Op.FSUB, Op.FMUL, Op.STORE)
_FUNCTIONS = ("llvm.fma.", "llvm.maxnum.", "llvm.minnum.", "llvm.maximumnum.", "llvm.minimumnum.")


def _assembly(instruction: Value) -> bytes | None:
    if instruction.op != Op.CALL or instruction.callee.kind != Kind.INLINE_ASM:
        return None
    return counted_bytes(llvm.GetInlineAsmAsmString, instruction.callee)


def guard(module: Module) -> None:
    """Puts in the idle loops. It follows the optimiser, which may remove the arithmetic.

    A Tile kernel takes each result back after its wait, and one loop serves all that it takes up to the next wait. If a
    result is used without that, every wait gets a loop.
    """
    texts = {instruction: text for instruction in module.instructions() if (text := _assembly(instruction)) is not None}
    at_risk, guarded = _at_risk(texts), None
    is_untraced = any(_MMA in texts[each] for each in at_risk)
    for instruction, text in texts.items():
        if _WAIT in text:
            guarded = None
            if is_untraced:
                _idle_before(instruction.following)
        elif instruction in at_risk and not is_untraced and guarded != instruction.block:
            guarded = instruction.block
            _idle_before(instruction)


def _idle_before(instruction: Value) -> None:
    Builder(instruction).assembly(_IDLE_LOOP, "~{memory}", types.void(), [], effects=True)


def _at_risk(texts: dict[Value, bytes]) -> set[Value]:
    """Finds the uses of results that ptxas may rewrite. It gives the last take before each, or else the `wgmma`."""
    pending = [(instruction, instruction) for instruction, text in texts.items() if _MMA in text]
    seen, found = set(pending), set()
    while pending:
        value, snippet = pending.pop()
        for user in value.users:
            text = texts.get(user)
            if user.op in _PASSING or text == b"":
                if (step := (user, user if text is not None and _is_take(user) else snippet)) not in seen:
                    seen.add(step)
                    pending.append(step)
            elif not (user.op in _PLAIN or user.callee_name.startswith(_FUNCTIONS) or _stays_put(text or b"")):
                found.add(snippet)
    return found


def _is_take(empty_snippet: Value) -> bool:
    """Only `wgmma_take` has a second operand."""
    return len(empty_snippet.arguments) == 2


def _stays_put(text: bytes) -> bool:
    return _MMA in text or _SUM in text
