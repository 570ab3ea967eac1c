"""The source lines that profilers and debuggers see."""

from __future__ import annotations

import functools

from rutile.compiler.diagnostics import FOREIGN
from rutile.compiler.llvm import debug
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Value


def charge_to_callers(module: Module) -> None:
    """Gives code that was inlined from a library the user's line that called it. PTX has one line an instruction."""

    @functools.cache
    def own(location: int | None) -> int | None:
        if location is None or not debug.file_at(location).startswith(FOREIGN):
            return location
        return own(llvm.DILocationGetInlinedAt(location))

    for instruction in module.instructions():
        location = llvm.InstructionGetDebugLoc(instruction)
        if (found := own(location)) and found != location:
            llvm.InstructionSetDebugLoc(instruction, found)


def charge_to_users(module: Module) -> None:
    """Gives code that has lost its line, as all that is hoisted out of a loop does, the line that needs its result.

    A profiler would count it with whatever comes before it, such as the kernel's guard.
    """
    for instruction in reversed(list(module.instructions())):
        if not _line(instruction) and (found := next(filter(None, map(_line, instruction.users)), None)):
            llvm.InstructionSetDebugLoc(instruction, found)


def _line(instruction: Value) -> int | None:
    location: int | None = llvm.InstructionGetDebugLoc(instruction)
    return location if location and llvm.DILocationGetLine(location) else None
