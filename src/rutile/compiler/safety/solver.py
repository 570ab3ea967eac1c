"""Asks Z3, which is imported only then. It is bounded by steps, so the verdict is the same on every machine."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable

from rutile.compiler.safety.launches import Assumption, Cost
from rutile.compiler.safety.pairs import Pair

_STEPS = 2_000_000
"""For one question."""
_FEW_STEPS = 300_000
"""For one whose answer a proof can do without."""
_ALL_STEPS = 24_000_000
"""For one kernel."""
_LEAST_STEPS = 5_000
"""What posing a question counts as."""


class Answer(enum.Enum):
    POSSIBLE = "sat"
    IMPOSSIBLE = "unsat"
    UNKNOWN = "unknown"


class Solver:
    def __init__(self) -> None:
        self._context: object = None
        self._steps = self._questions = 0

    def send(self, commands: str) -> str:
        import z3

        if self._context is None:
            self._context = z3.Context()
            self.send("(set-option :produce-unsat-cores true)(set-logic QF_LIA)")
        return str(z3.Z3_eval_smtlib2_string(self._context.ref(), commands))  # type: ignore[attr-defined]

    def pose(self, pair: Pair) -> None:
        """Replaces the question."""
        self.send("(pop)" * bool(self._questions) + "(push)" + pair.finish())
        self._questions += 1

    def check(self, switches: Iterable[str], is_optional: bool = False) -> Answer:
        if self._steps + self._questions * _LEAST_STEPS > _ALL_STEPS:
            return Answer.UNKNOWN
        limit = f"(set-option :rlimit {_FEW_STEPS if is_optional else _STEPS})"
        reply = self.send(f"{limit}(check-sat-assuming ({' '.join(switches)}))(get-info :rlimit)").split()
        self._steps = int(reply[-1].rstrip(")"))
        return Answer(reply[0])

    def values(self, *terms: str) -> list[int]:
        """In the solution that was just found."""
        replies = (self.send(f"(eval {term} :completion true)") for term in terms)
        return [int(re.sub(r"[()\s]", "", reply)) for reply in replies]

    def refute(self, pair: Pair, adopted: list[Assumption], most: Cost | None = Cost.ALONE) -> Answer:
        """Tries to show that the pair is impossible, adding to `adopted` the least that it must assume for that.

        With a lower `most`, it adds nothing that costs more, and gives up sooner.
        """
        self.pose(pair)
        known = {assumption.test for assumption in adopted}
        fixed = [name for name, each in pair.assumptions.items() if each.test in known]
        allowed = (name for name, each in pair.assumptions.items() if most is not None and each.cost <= most)
        optional = [name for name in allowed if name not in fixed]
        if (answer := self.check([*fixed, *optional], most != Cost.ALONE)) != Answer.IMPOSSIBLE:
            return answer

        def strictness(name: str) -> tuple[int, int]:
            cost, _, condition = pair.assumptions[name]
            return cost, -condition.test[2] if cost == Cost.SMALL_BLOCK else 0  # type: ignore[index]

        needed, core = set[str](), self._core(optional)
        while doubtful := [name for name in core if name not in needed]:
            worst = max(doubtful, key=strictness)
            rest = [
                name for name in optional if name in needed or (name != worst and strictness(name) <= strictness(worst))
            ]
            if self.check([*fixed, *rest], pair.assumptions[worst].cost == Cost.NO_WRAP) == Answer.IMPOSSIBLE:
                optional, core = rest, self._core(rest)
            else:
                needed.add(worst)
        adopted += [pair.assumptions[name] for name in core]
        return Answer.IMPOSSIBLE

    def _core(self, among: list[str]) -> list[str]:
        core = set(re.findall(r"\w+", self.send("(get-unsat-core)"))) if among else set()
        return [name for name in among if name in core]
