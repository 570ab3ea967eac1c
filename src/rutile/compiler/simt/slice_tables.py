"""Takes apart the local arrays that hold slices, since a proof cannot follow an address through memory.

for k in 0..19 { planes[k][i] = .. }        is unrolled
planes[axis][i] = ..                        selects among the planes
"""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.frontend import inline
from rutile.compiler.llvm import control
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value
from rutile.compiler.simt.opt.promote_arrays import deciding_loops
from rutile.compiler.simt.opt.select_elements import select_all


def split(module: Module, outputs: list[Value]) -> None:
    """Splits the tables that hold addresses in some parameters, or in shared memory."""
    if not (tables := _tables(module, outputs)):
        return
    function = module.get(intrinsics.KERNEL)
    flow = ControlFlow(function)
    addresses = [
        each.address for each in memory.accesses(module, function) if memory.roots(each.address) & tables.keys()
    ]
    for header in {header for address in addresses for header in deciding_loops(flow, [address])}:
        control.ask_to_unroll(flow.latches(header))
    inline.unroll_without_rotating(module)
    for table in _tables(module, outputs):
        select_all(module, table)
    inline.simplify(module)


def _tables(module: Module, outputs: list[Value]) -> dict[Value, None]:
    """Finds the local variables in which such an address is stored, unless a call may see them."""
    arrays = [*outputs, *filter(memory.is_shared, module.globals())]
    stores = [each for array in arrays for each in memory.escapes(array) if each.op == Op.STORE]
    places = [root for store in stores if len(roots := memory.roots(store.operand(1))) == 1 for root in roots]
    return {place: None for place in dict.fromkeys(places) if place.op == Op.ALLOCA and not memory.escapes(place)}
