"""The variants of a Tile kernel: what its code assumes of its arguments.

A variant's name has two characters for each tensor: the axis whose stride is 1, or `x`; then `a` if the address, the
other strides, and the extent and any open slab extent of that axis are all multiples of 16 bytes; `w` if the elements
are narrower than a word of 4 bytes, and those are all multiples of a word; or else `u`. A kernel with raw pointers
builds its own tensors, so there each pointer and integer has `xa` or `xu`, for whether it is a multiple of 16.
`general` assumes nothing. `aligned` is all `a`, with each tensor's last axis contiguous.

The suffix `-list` marks code that serves lists of tensors, of which all items meet the assumptions. A schedule may
follow after a `+`, as in `aligned+warps=8,stages=4`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rutile.bundle.schedule import Schedule
from rutile.bundle.signature import Parameter
from rutile.bundle.targets import ALIGNMENT, Variant

WORD_BYTES = 4
"""The least that a thread can copy to shared memory in the background."""
_FOR_LISTS = "-list"
_LETTERS = {ALIGNMENT: "a", WORD_BYTES: "w", 1: "u"}
_ALIGNMENTS = {letter: alignment for alignment, letter in _LETTERS.items()}


class Assumed(NamedTuple):
    """What a variant assumes of one parameter."""

    unit_axis: int | None
    alignment: int
    """In bytes: 16, 4, or 1 if nothing is assumed."""


def _specialised(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Lists the parameters that a variant's name describes."""
    kinds = ("tensor", "pointer", "value") if any(p.kind == "pointer" for p in parameters) else ("tensor",)
    return [
        p
        for p in parameters
        if p.kind in kinds and (p.kind != "value" or p.layout.scalar in ("i32", "i64", "u32", "u64", "usize"))
    ]


def _name(assumptions: Sequence[Assumed]) -> str:
    return "".join(f"{'x' if axis is None else axis}{_LETTERS[alignment]}" for axis, alignment in assumptions)


def _best(parameters: Sequence[Parameter]) -> str:
    """Spells out the variant that is called `aligned`."""
    return _name([Assumed(len(p.shape) - 1 if p.shape else None, ALIGNMENT) for p in _specialised(parameters)])


def choose(parameters: Sequence[Parameter], arguments: bytes) -> Variant:
    """Names the variant that assumes all that is true of some packed arguments."""
    assumptions = []
    for parameter in _specialised(parameters):
        first, *words = (int.from_bytes(arguments[at : at + 8], "little") for at in parameter.slots())
        rank = len(parameter.shape)
        extents, strides = words[:rank], words[rank : 2 * rank]
        axis = next((axis for axis in reversed(range(rank)) if strides[axis] == 1), None)
        counts = [extents[k] if k == axis else strides[k] for k in range(rank)]
        if axis is not None and parameter.shape[axis] == -1:
            counts.append(words[2 * rank + axis])  # The slab's extent, which the type leaves open.
        common = math.gcd(first, *(count * parameter.layout.size for count in counts))
        if common % ALIGNMENT == 0 and (axis is not None or not rank):
            assumptions.append(Assumed(axis, ALIGNMENT))
        else:
            has_words = axis is not None and parameter.layout.size < WORD_BYTES and common % WORD_BYTES == 0
            assumptions.append(Assumed(axis, WORD_BYTES if has_words else 1))
    name = _name(assumptions)
    return "aligned" if name == _best(parameters) else name


def for_lists(parameters: Sequence[Parameter], chosen: Iterable[Variant]) -> Variant:
    """Names the variant for lists that assumes only what all the variants of their items do."""
    common = []
    for each in zip(*(assumptions(parameters, variant).values() for variant in set(chosen)), strict=True):
        axes, alignments = zip(*each, strict=True)
        common.append(Assumed(axes[0], min(alignments)) if len(set(axes)) == 1 else Assumed(None, 1))
    return ("aligned" if (name := _name(common)) == _best(parameters) else name) + _FOR_LISTS


def is_for_lists(variant: Variant) -> bool:
    return variant.partition("+")[0].endswith(_FOR_LISTS)


def scheduled(variant: Variant, schedule: Schedule) -> Variant:
    """Replaces a variant's schedule."""
    return f"{variant.partition('+')[0]}+{schedule}".removesuffix("+")


def schedule_of(variant: Variant) -> Schedule:
    return Schedule.parse(variant.partition("+")[2])


def assumptions(parameters: Sequence[Parameter], variant: Variant) -> dict[str, Assumed]:
    """Gives what a variant assumes of each parameter, by the parameter's name."""
    name = variant.partition("+")[0].removesuffix(_FOR_LISTS)
    name = {"aligned": _best(parameters), "general": ""}.get(name, name)
    pairs = zip(_specialised(parameters), name[::2], name[1::2], strict=False)
    return {p.name: Assumed(None if axis == "x" else int(axis), _ALIGNMENTS[letter]) for p, axis, letter in pairs}
