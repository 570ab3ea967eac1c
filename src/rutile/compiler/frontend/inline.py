"""Inlining and the light clean-up that the analyses rely on."""

from __future__ import annotations

import collections

from rutile.compiler import intrinsics
from rutile.compiler.analysis import calls
from rutile.compiler.llvm.api import changed_option, llvm
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Value

_MAX_COPIED_BLOCKS = 1500
"""A function stays a call if inlining would add more basic blocks than this in extra copies of it."""

_COMBINE = "instcombine<no-verify-fixpoint>"
TIDY = f"sroa<modify-cfg>,early-cse<memssa>,{_COMBINE},simplifycfg"


def inline_all(module: Module) -> None:
    """Inlines all but recursion and the largest functions, `#[inline(never)]` or not: a proof must see the accesses."""
    for alias in module.aliases():
        alias.replace_uses(Value(llvm.AliasGetAliasee(alias)))
    module.keep_only([module.get(intrinsics.KERNEL)])
    graph = calls.direct_calls(module)
    recursive = set(calls.in_cycles(graph))
    sites = collections.Counter(callee for callees in graph.values() for callee in callees)
    sizes: dict[Value, int] = dict.fromkeys(recursive, 0)
    # Tiles exist only in the kernel's own function, and the shapes and strides of views must be seen there.
    used = intrinsics.used(module)
    pending = [function for name, function in used.items() if name.startswith("tile_")]
    always = {function for function in graph if pending and "cutile" in function.name}
    pending += [used[name] for name in ("shared_storage", "sync_threads") if name in used]  # A proof must see these.
    reached: set[Value] = set()
    while pending:
        callers = {call.function for call in pending.pop().calls} - reached
        reached |= callers
        pending += callers
    always |= reached

    def inlined_size(function: Value) -> int:
        """Counts the basic blocks that a call of the function turns into, which is 0 if it stays a call."""
        if function not in sizes:
            size = llvm.CountBasicBlocks(function) + sum(map(inlined_size, graph[function]))
            sizes[function] = (
                size if size < 50 or function in always or size * (sites[function] - 1) <= _MAX_COPIED_BLOCKS else 0
            )
        return sizes[function]

    for function in graph:
        function.remove_attributes("noinline", "optnone", "alwaysinline", "cold", "minsize", "optsize")
        if inlined_size(function) and function.name != intrinsics.KERNEL:
            function.add_attribute("alwaysinline")
        for call in function.calls:
            call.remove_attributes("noinline", "alwaysinline")
    module.run(f"function(lower-expect),cgscc(devirt<4>(inline<only-mandatory>,function({TIDY}))),globaldce")


def simplify(module: Module) -> None:
    """Leaves loops as they were written, and their guards as comparisons."""
    # `Range::next` leaves `i + (i < n)` in a loop's header. Sunk below the test, that becomes `i + 1`.
    module.run(f"function({TIDY},jump-threading,correlated-propagation,sink,{TIDY},adce),globaldce")


def unroll_without_rotating(module: Module) -> None:
    """Unrolls the loops that ask for it, and short ones, and leaves the others as they were written."""
    module.run(f"function(loop(loop-unroll-full),{TIDY},{TIDY})")
    simplify(module)


def unroll(module: Module) -> None:
    """Unrolls the loops whose length is known, or known to be small. An array that they walk can then be registers."""
    unrolling = "loop-unroll<O3;upperbound;no-runtime;no-partial;no-peeling>"
    module.run(f"function(loop(loop-rotate),{_COMBINE},loop(indvars),{unrolling},{TIDY},gvn,{TIDY})")


def unroll_keeping_widths(module: Module) -> None:
    """Does as `unroll`, but leaves counters of 32 bits so. With no target, LLVM takes 64 bits to be as cheap."""
    with changed_option("indvars-widen-indvars", 0, 1):
        unroll(module)
