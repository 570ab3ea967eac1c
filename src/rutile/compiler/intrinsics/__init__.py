"""The intrinsics: for each, its effect, its PTX, the least architecture, and its model on the CPU.

Our crates declare them as `rutile.<name>`. They stay opaque calls in the shared IR, and each target replaces them.
`table.py` lists them, with the larger families in the `*_instructions.py` files.
"""

from rutile.compiler.intrinsics.lowerings import Effect
from rutile.compiler.intrinsics.table import AXES, KERNEL, MAX_BLOCK, MAX_GRID, PREFIX, TABLE
from rutile.compiler.intrinsics.usage import (
    assume_flat,
    call,
    calls,
    declare_effects,
    global_index,
    mark_pure,
    name_of,
    used,
    uses,
)

__all__ = [
    "AXES",
    "KERNEL",
    "MAX_BLOCK",
    "MAX_GRID",
    "PREFIX",
    "TABLE",
    "Effect",
    "assume_flat",
    "call",
    "calls",
    "declare_effects",
    "global_index",
    "mark_pure",
    "name_of",
    "used",
    "uses",
]
