"""Links the libraries that a kernel calls, and inlines everything into its own function."""

from __future__ import annotations

from collections.abc import Mapping

from rutile import settings
from rutile.compiler import intrinsics
from rutile.compiler.analysis.contents import Contents
from rutile.compiler.analysis.memory import SharedStorage
from rutile.compiler.frontend import atomics, captures, inline, shared
from rutile.compiler.frontend.messages import Messages
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.rustc.support import Support


def link_and_inline(
    module: Module, messages: Messages, support: Support, shared_types: Mapping[str, Contents] | None = None
) -> list[SharedStorage]:
    """Inlines a kernel and the library code that it calls, and gives the storage of its `shared!`s.

    `core` is linked only for what is left once messages are rewritten, which keeps its formatting out.
    """
    placed: list[SharedStorage] = []

    def inline_and_rewrite() -> None:
        module.link(support.bitcode("panics"))
        inline.inline_all(module)
        shared.place(module, placed, shared_types or {})
        atomics.lower(module)
        _lower_freezes(module)
        messages.rewrite()
        inline.simplify(module)

    inline_and_rewrite()
    if any(value.is_declaration and "core" in value.name for value in (*module.declarations(), *module.globals())):
        module.link(support.bitcode("core"))
        inline_and_rewrite()
    if captures.forward(module):
        inline.simplify(module)
    return placed


def _lower_freezes(module: Module) -> None:
    """Gives the padding of a value some fixed bits, before its words are passed to another thread."""
    for call in intrinsics.calls(module, "freeze"):
        call.erase(Builder(call).freeze(call.arguments[0]))


def verify(module: Module, stage: str) -> None:
    """Has LLVM verify the module, if the settings ask for that."""
    if settings.verify_ir():
        module.verify(stage)
