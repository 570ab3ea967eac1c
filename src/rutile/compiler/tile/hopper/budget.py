"""How many blocks share an SM, and how many stages each ring has."""

from __future__ import annotations

from rutile.bundle.schedule import Schedule
from rutile.compiler.tile.hopper.plan import Unsuited
from rutile.compiler.tile.hopper.rings import BARRIER_BYTES, Ring
from rutile.compiler.tile.hopper.roles import first_registers, share_registers

_SM_BYTES, _DRIVER_BYTES = 228 << 10, 1 << 10
_ENOUGH_STAGES, _MOST_STAGES = 3, 8


def choose(
    rings: list[Ring], fixed: int, consumers: int, registers: int, widest: int, schedule: Schedule
) -> tuple[int, list[int]]:
    """`fixed` is the shared memory that the rings cannot have, `registers` a guess at what a consumer needs, and
    `widest` what its largest instruction needs."""
    for resident in range(schedule.resident or 3, 0, -1):
        stages = _stages(rings, _SM_BYTES // resident - _DRIVER_BYTES - fixed, schedule.stages or _MOST_STAGES)
        is_roomy = (
            share_registers(consumers, resident)[1] >= registers and first_registers(consumers, resident) >= widest
        )
        is_deep = max(stages, default=0) >= (schedule.stages or _ENOUGH_STAGES) or not any(r.depth for r in rings)
        if stages and (resident == 1 or (is_roomy and (is_deep or schedule.resident))):
            return resident, stages
    raise Unsuited("two stages of its loads do not fit in shared memory")


def _stages(rings: list[Ring], room: int, most: int) -> list[int]:
    """A ring in a loop needs two stages. The innermost get a third, the others a second, and the innermost the rest."""
    deepest = max(ring.depth for ring in rings)

    def fits(counts: list[int]) -> bool:
        return sum((ring.stage_bytes + BARRIER_BYTES) * n for ring, n in zip(rings, counts, strict=True)) <= room

    best = [2 if ring.depth else 1 for ring in rings]
    if not fits(best):
        return []
    for count in range(2, most + 1):
        deeper = [count if ring.depth == deepest else n for ring, n in zip(rings, best, strict=True)]
        best = deeper if fits(deeper) and (deepest or count == 2) else best
        doubled = [max(n, 2) for n in best]
        best = doubled if count == min(_ENOUGH_STAGES, most) and fits(doubled) else best
    return best
