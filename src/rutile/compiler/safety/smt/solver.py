"""Puts queries to Z3, which is imported at the first.

Its limits count steps, so every machine gets one verdict. The exception is a hard query on which Z3 stalls, which a
limit on its time ends.
"""

from __future__ import annotations

import enum
import functools
import re
import time
from collections.abc import Iterable

from rutile.compiler.safety.algebra.launch import ANY_COST, Assumption, Cost
from rutile.compiler.safety.algebra.terms import Test, Varies
from rutile.compiler.safety.smt.queries import TwoThreadQuery

_STEPS = 2_000_000
"""The limit for one query."""
_FEW_STEPS = 300_000
"""The limit for a query whose answer a proof can do without."""
_ALL_STEPS = 24_000_000
"""The limit for all the queries about one kernel."""
_LEAST_STEPS = 5_000
"""What posing a query counts as."""
_STALL_SECONDS = 30
"""A precise query's steps take a few seconds. On a rare one Z3 stalls between steps, and then the proof gives up."""


class Answer(enum.Enum):
    POSSIBLE = "sat"
    IMPOSSIBLE = "unsat"
    UNKNOWN = "unknown"


class Solver:
    def __init__(self) -> None:
        self._contexts: dict[str, object] = {}
        """Z3 takes its settings from the logic, so each logic has a context."""
        self._totals: dict[str, int] = {}
        """The steps that each context has taken."""
        self._logic, self._effort, self._steps = "", 1, 0

    def send(self, commands: str) -> str:
        """Runs SMT-LIB commands, and gives what they print."""
        import z3

        if self._logic not in self._contexts:
            self._contexts[self._logic] = z3.Context()
            self.send(f"(set-option :produce-unsat-cores true)(set-logic {self._logic})(push)")
        return str(z3.Z3_eval_smtlib2_string(self._contexts[self._logic].ref(), commands))  # type: ignore[attr-defined]

    def pose(self, query: TwoThreadQuery) -> None:
        """Makes a query the current one, in place of the last."""
        formula, self._logic, self._effort = query.finish(), query.logic, query.EFFORT
        self.send("(pop)(push)" + formula)
        self._steps += _LEAST_STEPS

    def check(self, switches: Iterable[str], is_optional: bool = False) -> Answer:
        """Decides the current query with some assumptions switched on. An optional answer gets fewer steps."""
        if self._steps > _ALL_STEPS:
            return Answer.UNKNOWN
        limit = f"(set-option :rlimit {(_FEW_STEPS if is_optional else _STEPS) * self._effort})"
        limit += f"(set-option :timeout {_STALL_SECONDS * 1000 if self._effort > 1 else (1 << 32) - 1})"
        started = time.monotonic()
        reply = self.send(f"{limit}(check-sat-assuming ({' '.join(switches)}))(get-info :rlimit)").split()
        total = int(reply[-1].rstrip(")"))
        self._steps += (total - self._totals.get(self._logic, 0)) // max(self._effort // 2, 1)
        self._totals[self._logic] = total
        if self._effort > 1 and time.monotonic() - started >= _STALL_SECONDS:
            self._steps += _ALL_STEPS
        return Answer(reply[0])

    def values(self, *terms: str) -> list[int]:
        """Evaluates terms in the model that was just found."""
        replies = (self.send(f"(eval {term} :completion true)") for term in terms)
        return [int(re.sub(r"[()\s]", "", reply)) for reply in replies]

    def refute(self, query: TwoThreadQuery, adopted: list[Assumption], most: Cost | None = ANY_COST) -> Answer:
        """Tries to show that a query is unsatisfiable, and adds to `adopted` the least that it must assume for that.

        With a lower `most`, it adds nothing that costs more, and gives up sooner.
        """
        self.pose(query)
        known = {assumption.test for assumption in adopted}
        fixed = [name for name, each in query.switches.items() if each.test in known]
        allowed = (name for name, each in query.switches.items() if most is not None and each.cost <= most)
        optional = [name for name in allowed if name not in fixed]
        while (answer := self.check([*fixed, *optional], most != ANY_COST)) == Answer.IMPOSSIBLE:
            needed = self._least(query, fixed, optional)
            if not needed or not (vacuous := self.vacuous(query, [*fixed, *needed]).intersection(needed)):
                adopted += [query.switches[name] for name in needed]
                break
            optional = [name for name in optional if name not in vacuous]
        return answer

    def vacuous(self, query: TwoThreadQuery, switches: Iterable[str]) -> set[str]:
        """Finds the assumptions that an argument does not wrap, under which no thread reaches what the query is about.

        Such a wrap is meant: LLVM makes `k - 20 >= 2^32 - 19` of `0 < k && k < 20`. Assuming it away proves nothing.
        """

        def exclude(tests: list[Test]) -> bool:
            return any(self._aside.refute(each, [], None) == Answer.IMPOSSIBLE for each in query.route_queries(tests))

        tests = {name: query.switches[name].test for name in switches if query.switches[name].cost == Cost.NO_WRAP}
        tests = {name: test for name, test in tests.items() if query.terms.nodes[abs(test)].varies == Varies.LAUNCH}
        if not tests or not exclude([*tests.values()]):
            return set()
        kept: dict[str, Test] = {}
        for name in sorted(tests, key=lambda name: tests[name] < 0):  # Upper limits come first, and so are kept.
            if not exclude([*kept.values(), tests[name]]):
                kept[name] = tests[name]
        return tests.keys() - kept

    @functools.cached_property
    def _aside(self) -> Solver:
        """A solver for other queries, so that the current one stays posed."""
        return Solver()

    def _least(self, query: TwoThreadQuery, fixed: list[str], optional: list[str]) -> list[str]:
        """Minimises the last unsatisfiable core by deletion, costliest assumption first."""

        def strictness(name: str) -> tuple[int, int]:
            cost, _, condition = query.switches[name]
            return cost, -condition.test[2] if cost == Cost.SMALL_BLOCK else 0  # type: ignore[index]

        needed, core = set[str](), self._core(optional)
        while doubtful := [name for name in core if name not in needed]:
            worst = max(doubtful, key=strictness)
            rest = [
                name for name in optional if name in needed or (name != worst and strictness(name) <= strictness(worst))
            ]
            if self.check([*fixed, *rest], query.switches[worst].cost == Cost.NO_WRAP) == Answer.IMPOSSIBLE:
                optional, core = rest, self._core(rest)
            else:
                needed.add(worst)
        return core

    def _core(self, among: list[str]) -> list[str]:
        """Gives the switches among these that are in the last unsatisfiable core."""
        core = set(re.findall(r"\w+", self.send("(get-unsat-core)"))) if among else set()
        return [name for name in among if name in core]
