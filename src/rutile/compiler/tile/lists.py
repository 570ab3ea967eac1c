"""Makes a kernel serve many items of some lists of tensors in one launch.

The items' blocks are launched one after another. Each block finds its item in a table, and reads its tensors and its
grid from that item's row. As in Apex's `multi_tensor_apply`, the table is a parameter, so no device memory must be
written before the launch or kept after it.
"""

from __future__ import annotations

from rutile.bundle.model import MAX_ITEMS, Kernel, Table
from rutile.compiler import intrinsics
from rutile.compiler.frontend import entry
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Compare, Op, Value, constant

_MAX_PARAMETER_BYTES = 32764


def read_items_from_table(module: Module, kernel: Kernel) -> Table:
    """Adds the table to the code of one thread. A row has only the words that the code uses."""
    module.run("function(adce)")
    own = {slot for p in kernel.parameters if p.kind == "tensor" for slot in p.slots()} | set(kernel.limit_slots())
    words = zip(kernel.slots(), module.get(intrinsics.KERNEL).parameters, strict=True)
    offsets = tuple(slot for slot, word in words if slot in own and word.is_used)
    room = _MAX_PARAMETER_BYTES - kernel.descriptor_slot() - 4 * MAX_ITEMS
    table = Table(offsets, min(room // (8 * len(offsets) or 1), MAX_ITEMS))

    function = entry.add_parameter(module, kernel.parameters, table.size, 8)
    function.add_attribute("nvvm.grid_constant", "", len(function.parameters))
    *arguments, start = function.parameters
    asked, builder = intrinsics.calls(module, "block_x"), Builder.at_entry(function)
    block = intrinsics.call(builder, "block_x", types.integer(32))
    item, first_block = _find_item(builder, start, block)
    row = builder.gep(types.byte_array(8 * len(offsets)), builder.offset(start, 4 * MAX_ITEMS), [item])
    for number, offset in enumerate(offsets):
        word = arguments[kernel.slots().index(offset)]
        word.replace_uses(builder.load(word.type, builder.offset(row, 8 * number), 8))
    block_in_item = builder.binary(Op.SUB, block, first_block)
    for call in asked:
        call.erase(block_in_item)
    return table


def _find_item(builder: Builder, first_blocks: Value, block: Value) -> tuple[Value, Value]:
    """Gives the number and the first block of the item that has a block, by a binary search without branches."""
    item = first_block = constant(32, 0)
    for bit in reversed(range(MAX_ITEMS.bit_length() - 1)):
        later = builder.binary(Op.OR, item, constant(32, 1 << bit))
        its_first = builder.load(block.type, builder.gep(block.type, first_blocks, [later]), 4)
        has_begun = builder.compare(Compare.ULE, its_first, block)
        item, first_block = builder.select(has_begun, later, item), builder.select(has_begun, its_first, first_block)
    return item, first_block
