"""Has a kernel tell the CPU device's checker of each access, fence and collective operation before it happens.

This works on the shared IR, before a target's optimiser can merge, move or invent accesses.
`crates/routines/src/checks.rs` has the routines that it calls. ThreadSanitizer instruments code in the same way.
"""

from __future__ import annotations

import enum

from rutile.bundle.model import Kernel
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.analysis.memory import Access
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.intrinsics.lowerings import Effect, Model
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder, scope_id
from rutile.compiler.llvm.constants import gep_terms, split_address
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Linkage, Op, Ordering, Value, constant, undefined, zeros
from rutile.compiler.targets.reports import ROUTINE


class How(enum.IntFlag):
    """The kind of an access, as `how` in `crates/cpu/src/interface.rs` has it."""

    READS = 1
    WRITES = 2
    BLOCK = 4
    DEVICE = 8
    ACQUIRES = 16
    RELEASES = 32
    ALIKE = 64
    COMPARES = 128
    PARTIAL = 256
    SCATTERS = ALIKE | COMPARES


_ALIGNMENT_SHIFT = 9
_ANYWHERE = 0xFFFF_FFFF
_MAX_LABELS = 1 << 16
_FUNCTION_PROMISES = ("memory", "nosync", "nofree", "willreturn", "speculatable")
_POINTER_PROMISES = ("noalias", "readonly", "readnone", "writeonly", "captures")


def instrument(module: Module, kernel: Kernel) -> None:
    """Adds the checker's calls to a kernel."""
    _Instrumenter(module, kernel).run()
    for function in module.definitions():  # They are untrue of code that calls the checker.
        for value in (function, *function.calls):
            value.remove_attributes(*_FUNCTION_PROMISES)
            for index in range(len(function.parameters)):
                value.remove_attributes(*_POINTER_PROMISES, index=index + 1)


class _Instrumenter:
    def __init__(self, module: Module, kernel: Kernel) -> None:
        self.module, self.kernel, self.function = module, kernel, module.get(intrinsics.KERNEL)
        self.labels: list[str] = []
        self.lines: dict[str, int] = {}
        self.variables = [variable for variable in module.globals() if not variable.is_declaration]
        arguments = dict(zip(kernel.slots(), self.function.parameters, strict=False))
        self.origins = {arguments[p.offset]: n for n, p in enumerate(kernel.parameters) if p.kind != "value"}
        self.scattered = {arguments[p.offset] for p in kernel.parameters if p.access == "scattered"}
        self.dynamic = len(kernel.parameters)
        self.origins |= dict.fromkeys(intrinsics.calls(module, "dynamic_shared"), self.dynamic)
        self.origins |= {variable: n for n, variable in enumerate(self.variables, self.dynamic + 1)}

    def run(self) -> None:
        instructions = list(self.module.instructions())
        accesses = [a for function in self.module.definitions() for a in memory.accesses(self.module, function)]
        for access in sorted(accesses, key=lambda access: access.writes):  # A copy reads before it writes.
            self._access(access)
        for instruction in instructions:
            name = intrinsics.name_of(instruction)
            if instruction.op == Op.FENCE:
                if how := _atomicity(instruction):
                    _call(Builder(instruction), "fence", constant(32, how))
            elif entry := intrinsics.TABLE.find(name):
                if entry.effect in (Effect.COLLECTIVE, Effect.MEMORY) or isinstance(entry.cpu, Model) or name == "poll":
                    # Two barriers that are inlined from one line are still two barriers.
                    _call(Builder(instruction), "at", self._site(instruction, alone=name == "sync_threads"))
        self._declare()

    def _label(self, text: str) -> Value:
        if len(self.labels) == _MAX_LABELS:
            diagnostic = Diagnostic(f"the kernel has more than {_MAX_LABELS} places to check")
            raise diagnostic.to_error(None, self.kernel.location)
        self.labels.append(text.replace("\n", " "))
        return constant(32, len(self.labels) - 1)

    def _site(self, instruction: Value, alone: bool = False) -> Value:
        line = str(source.location(instruction) or self.kernel.location)
        if alone or line not in self.lines:
            self.lines[line] = len(self.labels)
            return self._label(line)
        return constant(32, self.lines[line])

    def _access(self, access: Access) -> None:
        instruction, address = access.instruction, access.address
        roots = memory.roots(address)
        root = next(iter(roots)) if len(roots) == 1 else None
        size, alignment = self._fixed_size(root), _alignment(access)
        base, offset = split_address(self.module, address)
        # The buffers of tiles are many, and only our own code indexes them.
        is_inside = self.kernel.launch.tiled or (
            base == root and 0 <= offset <= (size or 0) - (access.size or 1 << 64) and offset % alignment == 0
        )
        if size is not None and is_inside and root and root.op == Op.ALLOCA:
            return
        builder = Builder(instruction)
        if (count := _byte_count(builder, access)) is None:
            return
        how, value = self._how(builder, access, roots)
        arguments = [address, count, constant(32, how | alignment << _ALIGNMENT_SHIFT)]
        if root and size is not None:
            _call(builder, "local", *arguments, root, constant(64, size), self._site(instruction))
        else:
            origins = {self.origins.get(root, _ANYWHERE) for root in roots}
            origin = origins.pop() if len(origins) == 1 else _ANYWHERE
            _call(builder, "access", *arguments, constant(32, origin), self._site(instruction), value)

    def _fixed_size(self, root: Value | None) -> int | None:
        """Gives the size of a variable on the stack, if that is a constant."""
        if root is None or root.op != Op.ALLOCA or (count := root.operand(0).constant) is None:
            return None
        return count * self.module.size_of(root.allocated_type)

    def _how(self, builder: Builder, access: Access, roots: set[Value]) -> tuple[How, Value]:
        """Gives the kind of an access, and the address of the value that goes with it, if there is one."""
        instruction, how, value = access.instruction, How.WRITES if access.writes else How.READS, None
        if access.atomic:
            how |= _atomicity(instruction) | (How.READS if instruction.op != Op.STORE else 0)
        is_scattered = access.writes and bool(roots) and roots <= self.scattered
        if instruction.op == Op.CMPXCHG:
            how, value = how | How.COMPARES, instruction.operand(1)
        elif is_scattered and instruction.callee_name.startswith(("llvm.memcpy", "llvm.memmove")):
            return how | How.SCATTERS, instruction.arguments[1]
        elif instruction.op == Op.STORE and (is_scattered or instruction.has_metadata(memory.SCATTERED)):
            how, value = how | How.SCATTERS, instruction.operand(0)
        elif self.kernel.launch.tiled and instruction.op == Op.STORE and all(map(memory.is_shared, roots)):
            how, value = how | How.ALIKE, instruction.operand(0)  # All the threads that hold an element store it.
        elif how == How.READS and any(map(memory.is_shared, roots)) and (element := self._loose_element(access)):
            how, value = how | How.PARTIAL, undefined(types.struct([types.pointer(), types.integer(64)]))
            value = builder.insert(builder.insert(value, element[0], 0), constant(64, element[1]), 1)
        if value is None:
            return how, zeros(types.pointer())
        slot = Builder.at_entry(instruction.function).alloca(value.type, 16)
        builder.store(value, slot).set_alignment(16)
        return how, slot

    def _loose_element(self, access: Access) -> tuple[Value, int] | None:
        """Gives the start and the size of the element that a read lies in, if Rust lets its bytes be unset."""
        start, offset = split_address(self.module, access.address)
        if access.instruction.has_metadata("noundef") or start.op != Op.GEP or access.size is None:
            return None
        index, stride = list(gep_terms(self.module, start))[-1]
        return (start, stride) if index is not None and 0 <= offset <= stride - access.size else None

    def _declare(self) -> None:
        """Has the launch's first thread tell the checker where the variables are."""
        entry = self.function.blocks[0]
        for slot in [instruction for instruction in entry.instructions() if instruction.op == Op.ALLOCA]:
            if slot != entry.first_non_phi:  # They must stay in the first block.
                Builder(entry.first_non_phi).move_here(slot)
        start = next(instruction for instruction in entry.instructions() if instruction.op != Op.ALLOCA)
        head, body = control.split_before(start), Builder.in_new_block(self.function)
        shared = intrinsics.call(body, "dynamic_shared", types.pointer(), [constant(64, 1)])
        size = body.resize(intrinsics.call(body, "dynamic_shared_size", types.integer(32)), 64)
        _call(body, "declare", shared, size, constant(1, 1), self._label("dynamic shared memory"))
        for variable in self.variables:
            size = constant(64, self.module.size_of(variable.value_type))
            is_writable = not variable.is_read_only and variable.section != memory.CONSTANT_SECTION
            _call(body, "declare", variable, size, constant(1, is_writable), self._label(_describe(variable)))
        body.branch(start.block)

        text = "\n".join(self.labels).encode(errors="replace")
        content = Value(llvm.ConstStringInContext2(llvm.context, text, len(text), True))
        labels = self.module.add_global("rutile.labels", content, 1)
        labels.set_linkage(Linkage.PRIVATE)
        llvm.SetGlobalConstant(labels, True)
        is_first = head.call_named(ROUTINE + "check_begin", types.integer(1), [labels, constant(64, len(text))])
        head.branch_if(is_first, body.block, start.block)


def _call(builder: Builder, name: str, *arguments: Value) -> None:
    call = builder.call_named(f"{ROUTINE}check_{name}", types.void(), arguments)
    for index, argument in enumerate(arguments, 1):
        if argument.type.bits == 1:
            call.add_attribute("zeroext", index=index)


def _describe(variable: Value) -> str:
    name = variable.path.rpartition("::")[2]
    is_named = "::" in variable.path and name.isidentifier()
    if memory.is_shared(variable):
        return f"the shared `{name}`" if is_named else "a `shared!`"
    if is_named:
        return f"the static `{name}`"
    return "a constant" if variable.is_read_only else "a static"


def _byte_count(builder: Builder, access: Access) -> Value | None:
    if access.size is not None:
        return constant(64, access.size)
    name, arguments = access.instruction.callee_name, access.instruction.arguments
    if name == "strlen":
        return None
    # A panic or a print has each length after its address.
    position = arguments.index(access.address) + 1 if name.startswith(intrinsics.PREFIX) else 2
    return builder.resize(arguments[position], 64)


def _alignment(access: Access) -> int:
    instruction = access.instruction
    if instruction.op != Op.CALL:
        return instruction.alignment
    return instruction.argument_alignment(instruction.arguments.index(access.address))


def _atomicity(instruction: Value) -> How:
    """Gives the scope and the ordering of an atomic access or a fence."""
    scope = llvm.GetAtomicSyncScopeID(instruction)
    if scope == scope_id("singlethread"):
        return How(0)
    how = How.BLOCK if scope == scope_id("block") else How.BLOCK | How.DEVICE
    ordering = (llvm.GetCmpXchgSuccessOrdering if instruction.op == Op.CMPXCHG else llvm.GetOrdering)(instruction)
    orderings = {ordering, llvm.GetCmpXchgFailureOrdering(instruction) if instruction.op == Op.CMPXCHG else ordering}
    if orderings & {Ordering.ACQUIRE, Ordering.ACQ_REL, Ordering.SEQ_CST}:
        how |= How.ACQUIRES
    if ordering in (Ordering.RELEASE, Ordering.ACQ_REL, Ordering.SEQ_CST):
        how |= How.RELEASES
    return how
