"""Places a shader's variables, and declares the memory that holds them.

All shared memory is one array, and so is all of a thread's local memory, because Rust may view any bytes as any type.
Where the device allows, shared memory has one view for each width of access. Otherwise both hold only words.
"""

from __future__ import annotations

import functools

from rutile.bundle.signature import align_up
from rutile.bundle.targets import ALIGNMENT
from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler.analysis import memory
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.targets import common
from rutile.compiler.targets.spirv import interface
from rutile.compiler.targets.spirv.binary import OPCODES, Binary, BuiltIn, Id, Storage

THREADS, DYNAMIC_BYTES = 0, 4
"""The ids of two specialisation constants. Those between are the block's extents."""
_EXPLICIT = "WorkgroupMemoryExplicitLayout{}KHR"


class Layout:
    def __init__(self, module: Module, device: VulkanTarget, out: Binary, pushed_words: int) -> None:
        self._out = out
        self.has_views = "explicit_shared_layout" in device.features
        self.segment = interface.lay_out_segment(module)
        self.offsets: dict[Value, int] = {}
        """The offset of each variable in shared or local memory."""
        shared = [each for each in module.globals() if memory.is_shared(each) and each.is_used]
        sizes = {each: module.size_of(each.value_type) for each in sorted(shared, key=lambda each: -each.alignment)}
        self.shared_bytes = align_up(self._place(sizes), max(common.dynamic_shared_alignment(module), ALIGNMENT))
        """The static shared memory, which the dynamic follows."""
        slots = (each for each in module.instructions() if each.op == Op.ALLOCA)
        self.local_bytes = self._place(
            {s: module.size_of(s.allocated_type) * (s.operand(0).constant or 1) for s in slots}
        )
        self._pushed_offsets = [0, 8, 12, *(interface.HEADER_BYTES + 8 * n for n in range(pushed_words))]
        self._made: dict[tuple[object, ...], Id] = {}
        one = out.u32(1)
        size = out.declare("SpecConstantComposite", out.vector(out.word, 3), self.specialized(THREADS), one, one)
        out.decorate(size, "BuiltIn", BuiltIn.WORKGROUP_SIZE)

    def _place(self, sizes: dict[Value, int]) -> int:
        end = 0
        for variable, size in sizes.items():
            self.offsets[variable] = align_up(end, max(variable.alignment, 4))
            end = self.offsets[variable] + size
        return end

    def address_of(self, variable: Value) -> Id:
        if variable in self.offsets:
            return self._out.u32(self.offsets[variable])
        return self._out.op_with("IAdd", self.pushed(0, self._out.long), self.segment.offsets[variable])

    def specialized(self, number: int) -> Id:
        if (key := ("specialized", number)) not in self._made:
            self._made[key] = self._out.declare("SpecConstant", self._out.word, int(number != DYNAMIC_BYTES))
            self._out.decorate(self._made[key], "SpecId", number)
        return self._made[key]

    def builtin(self, which: int, component: int) -> Id:
        out, is_scalar = self._out, which == BuiltIn.SUBGROUP_LANE
        kind = out.vector(out.word, 1 if is_scalar else 3)
        if (key := ("builtin", which)) not in self._made:
            self._made[key] = out.variable(Storage.INPUT, kind)
            out.decorate(self._made[key], "BuiltIn", which)
        if is_scalar:
            out.need("GroupNonUniform")
        whole = out.make("Load", kind, self._made[key])
        return whole if is_scalar else out.make("CompositeExtract", out.word, whole, component)

    def private(self, name: str, kind: Id) -> Id:
        """Gives a variable of each thread's own, which starts as zero."""
        if (key := ("private", name)) not in self._made:
            self._made[key] = self._out.variable(Storage.PRIVATE, kind, self._out.number(kind, 0))
        return self._made[key]

    @functools.cached_property
    def _push_constants(self) -> Id:
        out = self._out
        members = ((out.word if at in (8, 12) else out.long, at) for at in self._pushed_offsets)
        return out.variable(Storage.PUSH_CONSTANT, out.block(members))

    def pushed(self, offset: int, kind: Id) -> Id:
        out, member = self._out, self._out.u32(self._pushed_offsets.index(offset))
        pointer = out.make("AccessChain", out.pointer(Storage.PUSH_CONSTANT, kind), self._push_constants, member)
        return out.make("Load", kind, pointer)

    @functools.cached_property
    def _frame(self) -> Id:
        out = self._out
        return out.variable(Storage.PRIVATE, out.type("TypeArray", out.word, out.u32(self.local_bytes // 4 + 1)))

    def local_word(self, index: Id) -> Id:
        return self._out.make("AccessChain", self._out.pointer(Storage.PRIVATE, self._out.word), self._frame, index)

    def shared_element(self, kind: Id, size: int, index: Id) -> Id:
        """Points into shared memory, viewed as an array of a type. Without views, that must be `u32`."""
        out = self._out
        if (key := ("shared", kind)) not in self._made:
            array = out.new_type("TypeArray", kind, self._shared_length(size))
            if self.has_views:
                out.need(_EXPLICIT.format(""), "SPV_KHR_workgroup_memory_explicit_layout")
                out.need(_EXPLICIT.format(f"{8 * size}BitAccess" if size < 4 else ""))
                out.decorate(array, "ArrayStride", size)
            self._made[key] = out.variable(Storage.WORKGROUP, out.block([(array, 0)]) if self.has_views else array)
            if self.has_views:
                out.decorate(self._made[key], "Aliased")
        path = [out.u32(0), index] if self.has_views else [index]
        return out.make("AccessChain", out.pointer(Storage.WORKGROUP, kind), self._made[key], *path)

    def _shared_length(self, size: int) -> Id:
        """Counts the elements of a size in the static and the dynamic shared memory. An array cannot be empty."""
        out = self._out

        def computed(name: str, *operands: Id, kind: Id = out.word) -> Id:
            return out.constant("SpecConstantOp", kind, OPCODES[name], *operands)

        total = computed("IAdd", self.specialized(DYNAMIC_BYTES), out.u32(self.shared_bytes + size - 1))
        length = computed("UDiv", total, out.u32(size))
        return computed("Select", computed("IEqual", length, out.u32(0), kind=out.boolean), out.u32(1), length)

    def read_only(self, kind: Id) -> Id:
        """Gives a struct whose one member cannot be written, which is how a driver learns that of an address."""
        if (key := ("read only", kind)) not in self._made:
            self._made[key] = self._out.block([(kind, 0)])
            self._out.decorate_member(self._made[key], 0, "NonWritable")
        return self._made[key]
