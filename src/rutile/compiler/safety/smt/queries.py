"""Builds a query about two threads. Each has its own copy of the terms that it may not share with the other."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from rutile.compiler.analysis.symbols import Polynomial
from rutile.compiler.llvm.values import Value
from rutile.compiler.safety.algebra.launch import Assumption
from rutile.compiler.safety.algebra.terms import DIVISIONS, FALSE, TRUE, Node, NodeKind, Test, Varies, number
from rutile.compiler.safety.smt.formulas import Formula, all_of, implies, numeral
from rutile.compiler.safety.symbolic.execution import Execution
from rutile.compiler.safety.symbolic.iterations import Iteration
from rutile.compiler.safety.symbolic.uniformity import uniformity

THREADS = (0, 1)
_MAX_BITWISE = 30
"""The most pairs of bitwise operations that get lemmas."""
_RELATIONS = {NodeKind.AT_MOST_ZERO: "<=", NodeKind.ZERO: "="}


class TwoThreadQuery:
    """A formula about threads 0 and 1, whose methods write its parts and declare the unknowns that they use."""

    EFFORT = 1
    """How many times the usual steps the solver may take."""
    COUNTS_TO_TWO = False
    """Whether a product's lemmas tell one row from several, as neighbours in a flat index need."""

    def __init__(
        self,
        execution: Execution,
        iterations: tuple[Iteration, Iteration],
        in_one_block: bool,
        places: Iterable[Value] = (),
    ) -> None:
        """Starts a query about two threads in these `iterations`, which may be at the instructions in `places`."""
        self.execution, self.terms, self.launch = execution, execution.terms, execution.launch
        self.formula, self.logic = Formula(self.COUNTS_TO_TWO), "QF_LIA"
        self.switches: dict[str, Assumption] = {}
        """The optional assumptions, by the name of the Boolean that switches each on."""
        self.used: dict[int, None] = {}
        """The unknowns and tests so far, in order."""
        self.routes: list[frozenset[Test]] = []
        """The tests on each thread's way to what the query is about."""
        self._iterations = iterations
        self._inside = iterations[0].counters | iterations[1].counters
        self._unfinished = {loop for place in places for loop in execution.unfinished_loops(place.block)}
        self._shared = Varies.BLOCK if in_one_block else Varies.LAUNCH
        self._pending: list[int] = []

    def unknown(self, atom: int, thread: int) -> int:
        """Gives the number of a thread's copy of an atom. The threads share one if they must agree on it."""
        return 2 * atom + (thread if self.terms.nodes[atom].varies > self._shared else 0)

    def nodes(self, *kinds: NodeKind) -> list[tuple[int, Node]]:
        """Lists the unknowns of these kinds so far, each with its node."""
        return [(unknown, node) for unknown in self.used if (node := self.terms.nodes[unknown // 2]).kind in kinds]

    def lift(self, polynomial: Polynomial, thread: int) -> Polynomial:
        """Rewrites a polynomial in terms of one thread's unknowns."""
        for atom in sorted(polynomial.atoms):
            self._define(self.unknown(atom, thread))
        return Polynomial((tuple(self.unknown(atom, thread) for atom in m), c) for m, c in polynomial.items())

    def value(self, polynomial: Polynomial, thread: int) -> str:
        return self.formula.text(self.lift(polynomial, thread))

    def test(self, test: Test, thread: int) -> str:
        if abs(test) == TRUE:
            return "true" if test == TRUE else "false"
        self._define(unknown := self.unknown(abs(test), thread))
        return f"v{unknown}" if test > 0 else f"(not v{unknown})"

    def passes(self, tests: Iterable[Test], thread: int) -> str:
        """States that all these tests are true in one thread."""
        return all_of(*(self.test(test, thread) for test in sorted(tests)))

    def require_route(self, tests: frozenset[Test], thread: int) -> None:
        """Asserts that one thread passes the tests on its way."""
        self.routes.append(tests)
        self.formula.require(self.passes(tests, thread))

    def route_queries(self, given: list[Test]) -> Iterator[TwoThreadQuery]:
        """Yields, for each of the routes, the query whether any thread can take it while some tests are true."""
        for route in dict.fromkeys(self.routes):
            query = TwoThreadQuery(self.execution, self._iterations, in_one_block=True)
            query.formula.require(query.passes([*route, *given], 0))
            yield query

    def agree(self, *values: Polynomial) -> str:
        """States that each of these values is the same in both threads."""
        return all_of(*(f"(= {self.value(value, 0)} {self.value(value, 1)})" for value in values))

    def same_iterations(self, counters: Iterable[int]) -> str:
        return self.agree(*map(Polynomial.of, sorted(counters)))

    def together(self, group: Varies) -> str:
        """States that both threads are in one block, or in one warp."""
        shared: list[Polynomial] = []
        if group >= Varies.BLOCK:
            shared += self.launch.block
        if group >= Varies.WARP:
            shared.append(self.launch.warp)
        return self.agree(*shared)

    def differ(self) -> str:
        """States that the two threads are not the same one."""
        return f"(not {self.agree(*self.launch.block, *self.launch.thread)})"

    def compare(self, first: Polynomial, second: Polynomial) -> str:
        """Writes the first thread's value less the second's, and adds the lemmas that can show it to be large."""
        difference = self.lift(first, 0) - self.lift(second, 1)
        self.formula.factor(difference, lambda each: (self._expand(each), *self._with_other_pitch(each)))
        return self.formula.text(difference)

    def _expand(self, polynomial: Polynomial) -> Polynomial:
        """Replaces each named or wrapped term with its part, and each choice with a part that has a product."""
        result = Polynomial()
        for monomial, coefficient in polynomial.items():
            term, node = Polynomial({monomial: 1}), self.terms.nodes[monomial[0] // 2 if len(monomial) == 1 else 0]
            if node.kind in (NodeKind.NAMED, NodeKind.WRAPPED):
                term = self.lift(node.parts[0], monomial[0] % 2)
            elif node.kind == NodeKind.CHOICE and (
                part := next((p for p in node.parts if any(len(m) > 1 for m in p)), None)
            ):
                term = self.lift(part, monomial[0] % 2)
            result += term * number(coefficient)
        return result

    def _with_other_pitch(self, polynomial: Polynomial) -> Iterator[Polynomial]:
        """Yields other forms of a polynomial in which a product has a factor such as `pitch = n + 2`.

        A lone `n` becomes `pitch - 2`, so that it counts as a row. If other products have `n`, as where LLVM has made
        `k * (n + 1)` of `k * n + k`, the pitch is multiplied out.
        """
        factors = {unknown for monomial in polynomial if len(monomial) > 1 for unknown in monomial}
        for pitch in sorted(factors):
            if (node := self.terms.nodes[pitch // 2]).kind == NodeKind.NAMED and node.varies == Varies.LAUNCH:
                part = self.lift(node.parts[0], 0)
                if times := next((polynomial[m] for m, c in part.items() if m and c == 1 and m in polynomial), 0):
                    yield polynomial + (Polynomial.of(pitch) - part) * number(times)
                if part.atoms & factors:
                    rows, rest = polynomial.split(pitch)
                    self.formula.require(f"(= {self.formula.text(polynomial)} {self.formula.text(rows * part + rest)})")
                    yield rows * part + rest

    def finish(self) -> str:
        """Adds what is known of the unknowns, and gives the whole formula."""
        self.formula.require(self.passes(self.launch.given, 0))
        for assumption in list(self.launch.offered.values()):
            self._assume(assumption, 0)
        self._describe()
        return "\n".join(self.formula.lines)

    def ties(self) -> list[str]:
        """Gives true statements that a proof does better without, but that a counterexample needs."""
        return []

    def _describe(self) -> None:
        self._settle()
        self._describe_products()
        self._describe_bits()

    def _settle(self) -> None:
        """Adds what is always true of each new unknown, which may bring in more of them."""
        require = self.formula.require
        while self._pending:
            atom, thread = divmod(self._pending.pop(), 2)
            node = self.terms.nodes[atom]
            if node.holds:
                require(self.passes(node.holds, thread))
            for assumption in self.execution.integers.offers.get(atom, ()):
                self._assume(assumption, thread)
            if 2 * atom + 1 - thread in self.used and (test := self._agreement(atom, node)):
                require(test)

    def _assume(self, assumption: Assumption, thread: int) -> None:
        """Asserts an assumption behind a switch, so that an unsatisfiable core shows whether it was needed."""
        name = f"a{assumption.test}" if assumption.test >= 0 else f"a{-assumption.test}n"
        if name not in self.switches:
            self.switches[name] = assumption
            self.formula.lines.append(f"(declare-const {name} Bool)")
        self.formula.require(implies(name, self.test(assumption.test, thread)))

    def _define(self, unknown: int) -> None:
        """Declares an unknown and asserts its definition, after those of its parts."""
        if unknown in self.used:
            return
        atom, thread = divmod(unknown, 2)
        node, formula = self.terms.nodes[atom], self.formula
        is_opaque = node.kind in (NodeKind.FUNCTION, NodeKind.LOAD, NodeKind.BITS, NodeKind.TABLE)
        parts = [] if is_opaque else [self.value(part, thread) for part in node.parts]
        tests = [self.test(test, thread) for test in node.tests]
        self.used[unknown] = None
        if node.kind == NodeKind.ALL or node.kind in _RELATIONS:
            test = all_of(*tests) if node.kind == NodeKind.ALL else f"({_RELATIONS[node.kind]} {parts[0]} 0)"
            formula.lines.append(f"(declare-const v{unknown} Bool)(assert (= v{unknown} {test}))")
            return
        self._pending.append(unknown)
        name = formula.declare(unknown, node.low, node.high)
        match node.kind:
            case NodeKind.NAMED:
                formula.require(f"(= {name} {parts[0]})")
            case NodeKind.CHOICE:
                formula.require(f"(ite {tests[0]} (= {name} {parts[0]}) (= {name} {parts[1]}))")
            case NodeKind.QUOTIENT | NodeKind.REMAINDER if (node.parts[1].constant or 0) > 0:
                formula.require(
                    f"(= {name} ({'div' if node.kind == NodeKind.QUOTIENT else 'mod'} {parts[0]} {parts[1]}))"
                )
            case NodeKind.WRAPPED:
                formula.require(self._wrapping(atom, node, name, parts[0]))

    def _wrapping(self, atom: int, node: Node, name: str, value: str) -> str:
        """States that `name` is `value` wrapped into a node's range."""
        span = node.high - node.low + 1
        least, most = ((end - node.low) // span for end in self.terms.range(node.parts[0]))
        if most - least > 2 and not self.execution.integers.offers[atom]:
            return f"(= {name} (+ (mod (- {value} {numeral(node.low)}) {span}) {numeral(node.low)}))"
        # Huge moduli are slow. Further out than this, the value is left unknown.
        cases = []
        for wraps in range(max(least, -1), min(most, 1) + 1):
            low, high = (numeral(end + wraps * span) for end in (node.low, node.high))
            cases.append(implies(f"(<= {low} {value} {high})", f"(= {name} (- {value} {numeral(wraps * span)}))"))
        return all_of(*cases)

    def _agreement(self, atom: int, node: Node) -> str | None:
        """States when the two threads must have the same value for an atom, though that value is not known."""
        execution, own = self.execution, Polynomial.of(atom)
        is_division = node.kind in DIVISIONS and node.parts[1].constant is None
        if is_division or node.kind in (NodeKind.FUNCTION, NodeKind.AND, NodeKind.BITS, NodeKind.TABLE):
            return implies(self.agree(*node.parts), self.agree(own))
        if node.kind in (NodeKind.LOAD, NodeKind.VOTE):
            iteration, instruction = node.detail
            point = execution.point(iteration, instruction.block)
            route = point.route if point else frozenset([FALSE])
            if node.kind == NodeKind.LOAD:  # If they differed, a write in that phase would be a race of its own.
                address, *phases = node.parts
                premises = [self.together(execution.readers(instruction)), self.agree(address)]
                for barrier_phase, phase in zip(execution.barrier_phases, phases, strict=True):
                    group = min(barrier_phase.group, Varies.BLOCK)
                    premises.append(implies(self.together(group), self.agree(phase)))
            else:
                premises = [self.together(Varies.WARP), self.same_iterations(node.loops)]
        elif node.kind == NodeKind.CARRIED or (node.kind == NodeKind.COUNTER and atom not in self._inside):
            given = node.loops - {atom}
            if (group := uniformity(execution, [atom], given, self._unfinished)) == Varies.THREAD:
                return None
            route = (node.detail[0] if node.kind == NodeKind.CARRIED else execution.counted[atom]).start.route
            premises = [self.together(group), self.same_iterations(given)]
        else:
            return None
        return implies(all_of(*premises, *(self.passes(route, thread) for thread in THREADS)), self.agree(own))

    def _describe_products(self) -> None:
        """Adds lemmas about products, and the exact value of each product with a power of two."""
        formula = self.formula
        formula.relate_products()
        for unknown in sorted({unknown for product in formula.products for unknown in product}):
            if (node := self.terms.nodes[unknown // 2]).kind == NodeKind.POWER:
                for exponent in range(node.low.bit_length() - 1, node.high.bit_length()):
                    value = 1 << exponent
                    formula.require(implies(f"(= v{unknown} {value})", formula.fixing(unknown, value)))

    def _describe_bits(self) -> None:
        """Adds the lemmas that show `i ^ gap`, or `i | gap` under `i & gap == 0`, to pair threads off."""

        def pairs(kind: NodeKind) -> Iterable[tuple[tuple[str, ...], ...]]:
            found = [(f"v{u}", *(self.value(part, u % 2) for part in node.parts)) for u, node in self.nodes(kind)]
            return itertools.islice(itertools.combinations(found, 2), _MAX_BITWISE)

        require = self.formula.require
        for first, second in pairs(NodeKind.XOR):  # Of three numbers whose XOR is zero, any two determine the third.
            for order in itertools.permutations(second):
                equal = [f"(= {a} {b})" for a, b in zip(first, order, strict=True)]
                for third in range(3):
                    require(implies(all_of(equal[third - 2], equal[third - 1]), equal[third]))
        for couple in pairs(NodeKind.AND):  # `(a | mask) & mask` is the mask.
            for (both, *left), (result, *right) in (couple, couple[::-1]):
                for (a, mask), (b, other) in itertools.product((left, left[::-1]), (right, right[::-1])):
                    is_union = all_of(f"(= {mask} {other})", f"(= (+ {b} {both}) (+ {a} {mask}))")
                    require(implies(is_union, f"(= {result} {mask})"))
