"""The operations of a product that has been cut along K into steps, so that other work can go between them."""

from __future__ import annotations

from dataclasses import dataclass, field

from rutile.compiler.tile.ir.operations import Effect, Mma, Operation
from rutile.compiler.tile.ir.shared import SharedTile


@dataclass(eq=False)
class Step:
    """The part of a product that is one instruction deep. It names the registers in which its factors wait."""

    product: Mma
    start: int
    """Where it starts along K."""
    sides: tuple[int, ...]
    """The factors that are read ahead, with 0 for A and 1 for B."""


@dataclass(eq=False)
class ReadFactors(Operation):
    """Reads a step's part of some factors into registers, where they wait for its next `MmaStep`."""

    step: Step
    factors: list[SharedTile]

    OPERANDS = ("factors",)
    EFFECTS = Effect.READS_SHARED | Effect.ORDERED

    def details(self) -> list[str]:
        return [f"from k = {self.step.start}"]


@dataclass(eq=False)
class MmaStep(Mma):
    """Adds one step of a product to the accumulator."""

    step: Step = field(kw_only=True)

    def details(self) -> list[str]:
        return [*super().details(), f"from k = {self.step.start}"]
