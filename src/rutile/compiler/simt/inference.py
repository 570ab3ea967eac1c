"""Works out how many threads a kernel needs, from its own guards.

If every effect is behind `i < x.len()`, that many threads do all the work. An unguarded write to the thread's own
element of `y` needs `y.len()` threads. In any doubt nothing is inferred, because a guess would drop work silently.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rutile.bundle import expressions as expr
from rutile.bundle.rules import Condition, Expression, Inference
from rutile.bundle.signature import Parameter
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.analysis.control_flow import Guard
from rutile.compiler.analysis.kernel import KernelFacts
from rutile.compiler.analysis.limits import implied_index_limit
from rutile.compiler.analysis.memory import Access
from rutile.compiler.analysis.symbols import BLOCK, GLOBAL, Fit, Monomial, Polynomial, Term
from rutile.compiler.intrinsics import AXES, Effect
from rutile.compiler.llvm.values import Compare, Kind, Op, Value
from rutile.compiler.safety.syntactic.own_element import own_element

_UNBOUNDED, _SMALL_START = 1 << 64, 1 << 16
_ARITHMETIC = (Op.ADD, Op.MUL, Op.SHL, Op.OR, Op.ZEXT, Op.SEXT, Op.TRUNC, Op.FREEZE)


class NotInferable(Exception):
    """Raised when a kernel's launch cannot be inferred. Its text follows the word "because" in a message."""


class _Bound(NamedTuple):
    """How many threads along an axis can pass one guard."""

    threads: Expression
    fits: tuple[Fit, ...]
    is_plain: bool
    """Whether the guard compares the index itself, give or take a constant."""


class _Effect(NamedTuple):
    """An instruction whose effect outlasts the thread, with its access if it is a write."""

    instruction: Value
    access: Access | None = None


def infer(facts: KernelFacts) -> tuple[Inference, list[int]]:
    """Infers a kernel's launch. Also gives the axes along which the kernel looks at its position."""
    module, block = facts.module, facts.symbols.block
    cooperates = intrinsics.uses(module, Effect.COLLECTIVE) or _has_shared_memory(facts)
    if cooperates and not block:
        raise NotInferable("its threads cooperate, and no `#[launch_contract]` declares its block")
    axes = _axes(facts)
    inference = _ExtentInference(facts)
    effects = list(_effects(facts))
    outputs = [parameter for parameter in facts.parameters if parameter.writes and parameter.kind == "slice"]
    if not effects and outputs and axes in ([], [0]):  # It always panics, or its writes change nothing.
        axes = [0]
        inference.outputs[0] = {parameter.name: expr.read(parameter.offset + 8, 8) for parameter in outputs}
    extents: list[Expression] = [1, 1, 1]
    needs_limit = False
    for axis in axes:
        bounds = [inference.needed_for(effect, axis) for effect in effects]
        panics = [
            inference.guarded(call, axis)
            for call in intrinsics.calls(module, "panic")
            if call.function == facts.function
        ]
        needs_limit |= None in panics or bool(facts.helpers) or bool(inference.outputs[axis])
        known = [bound for bound in (*bounds, *panics, *inference.outputs[axis].values()) if bound is not None]
        if not known:
            raise NotInferable(f"no guard such as `i < x.len()` limits its threads along {AXES[axis]}")
        extents[axis] = expr.maximum(*known)
    if not axes:
        raise NotInferable("it never asks for its thread's index")
    conditions = [*map(_is_bounded, axes), *inference.agreements(), *inference.conditions]
    if block and cooperates:  # The surplus threads have to run, for the sake of the others.
        for axis in axes:
            if inference.outputs[axis]:
                message = f"has no guard, so its outputs must fill whole blocks of {block[axis]} along {AXES[axis]}"
                conditions.append(Condition(expr.equal(expr.remainder(extents[axis], block[axis]), 0), message))
    return Inference(tuple(extents), unique(conditions), needs_limit and not cooperates), axes


def unique(conditions: list[Condition]) -> tuple[Condition, ...]:
    """Drops the conditions whose tests are repeated."""
    return tuple({repr(condition.test): condition for condition in conditions}.values())


def _is_bounded(axis: int) -> Condition:
    """Builds the condition that the inferred extent along an axis is one that a GPU can launch."""
    message = (
        f"has no guard that limits its threads along {AXES[axis]} with these arguments: a bound may have wrapped, as "
        "`len() - 1` does for an empty array, or the index has a large offset or a zero, negative or large factor"
    )
    return Condition(expr.less(expr.threads(axis), intrinsics.MAX_GRID[0] * intrinsics.MAX_BLOCK[0] + 1), message)


def _has_shared_memory(facts: KernelFacts) -> bool:
    return "dynamic_shared" in intrinsics.used(facts.module) or any(map(memory.is_shared, facts.module.globals()))


def _axes(facts: KernelFacts) -> list[int]:
    """Gives the axes of the global indices that a kernel uses. Raises if its work depends on the launch's shape."""
    used = intrinsics.used(facts.module)
    axes = {0} if "index_1d" in used else set()
    for name, function in used.items():
        family, _, letter = name.rpartition("_")
        if family == "grid_dim":
            raise NotInferable("what it does depends on the size of the grid")
        if family in ("global", "thread", "block"):
            axes.add(AXES.index(letter))
        if (family in ("thread", "block", "block_dim") or name == "lane") and not facts.symbols.block:
            if name == "lane" or not all(_only_in_global_index(facts, call) for call in function.calls):
                raise NotInferable("it asks for its place in its block, and no `#[launch_contract]` declares the block")
    if "index_1d" in used and axes != {0}:
        raise NotInferable("it uses both `index_1d`, which is invalid in a 2-D launch, and other axes")
    return sorted(axes)


def _only_in_global_index(facts: KernelFacts, value: Value) -> bool:
    """Tells whether a position in a block or a grid is used only to compute a global index."""
    atoms = facts.symbols.term(value).polynomial.atoms
    if not any(atom < 0 and atom not in GLOBAL for atom in atoms):
        return value not in atoms
    return all(user.op in _ARITHMETIC and _only_in_global_index(facts, user) for user in value.users)


def _effects(facts: KernelFacts) -> Iterator[_Effect]:
    """Yields what a thread does that outlasts it, panics aside."""
    for access, roots in facts.accesses:
        if access.writes and not all(
            root.op == Op.ALLOCA or memory.is_shared(root) or _is_copy(facts, root) for root in roots
        ):
            yield _Effect(access.instruction, access)
    helpers_print = any(call.function != facts.function for call in intrinsics.calls(facts.module, "print"))
    has_statics = any(
        not variable.is_read_only and not memory.is_shared(variable) for variable in facts.module.globals()
    )
    escaped = any(memory.escapes(facts.word(p)) for p in facts.parameters if p.writes)
    holds_pointers = any(part.scalar == "ptr" for p in facts.parameters for part in p.layout.parts())
    helpers_matter = helpers_print or has_statics or escaped or holds_pointers
    for instruction in facts.function.instructions():
        if intrinsics.name_of(instruction) == "print" or (helpers_matter and memory.is_opaque_call(instruction)):
            yield _Effect(instruction)


def _is_copy(facts: KernelFacts, root: Value) -> bool:
    """Tells whether a root is the thread's copy of a struct parameter."""
    return root.kind == Kind.ARGUMENT and facts.function.has_attribute(
        "byval", facts.function.parameters.index(root) + 1
    )


class _ExtentInference:
    """Finds the number of threads that each effect needs, and gathers the conditions that this rests on."""

    def __init__(self, facts: KernelFacts) -> None:
        self.facts, self.symbols = facts, facts.symbols
        self.conditions: list[Condition] = []
        self.outputs: list[dict[str, Expression]] = [{}, {}, {}]
        """For each axis, the extents of the outputs that are written without a guard."""

    def needed_for(self, effect: _Effect, axis: int) -> Expression | None:
        """Gives how many threads along an axis an effect needs, by its guards or else by the output that it writes."""
        threads = self.guarded(effect.instruction, axis)
        return self._by_output(effect, axis) if threads is None else threads

    def guarded(self, instruction: Value, axis: int) -> Expression | None:
        """Gives how many threads along an axis can get to an instruction, if guards limit it. A bounds
        check is none.
        """
        guards = (guard for guard in self.facts.flow.guards(instruction.block) if not guard.is_check)
        bounds = [bound for guard in guards if (bound := self._bound(guard, axis)) is not None]
        # Beside a plain guard, any other may be a hash or a half-plane. Ignoring it only adds idle threads.
        bounds = [bound for bound in bounds if bound.is_plain] or bounds
        self.conditions += self.symbols.conditions([fit for bound in bounds for fit in bound.fits])
        return expr.maximum(0, expr.minimum(*(bound.threads for bound in bounds))) if bounds else None

    def _bound(self, guard: Guard, axis: int) -> _Bound | None:
        """Solves a guard for the global index along an axis, if it is an upper limit on that."""
        if limit := implied_index_limit(self.symbols, guard):
            return _Bound(limit.threads, limit.fits, is_plain=True) if limit.axis == axis else None
        left, right = guard.left, guard.right
        if guard.predicate == Compare.EQ and self.symbols.uniform(left) is not None:
            left, right = right, left
        end, term, bits = self.symbols.uniform(right), self.symbols.term(left), left.type.bits
        if end is None or guard.predicate == Compare.NE or bits < 32 or (isinstance(end, int) and end >= 1 << 40):
            return None
        is_signed = guard.predicate in (Compare.SLT, Compare.SLE)
        if is_signed:
            end = expr.signed(bits, end)
        if guard.predicate not in (Compare.ULT, Compare.SLT):
            end = expr.add(end, 1)
        if (threads := self._solve(term.polynomial, end, axis, bits)) is None:
            return None if is_signed else self._bound_on_groups(term, end, axis)
        tests = list(self._grows_steadily(term.polynomial, bits, may_start_negative=True))
        tests += [test for fit in term.fits for test in self._grows_steadily(*fit, may_start_negative=False)]
        if 0 in tests:
            return None
        if tests := [test for test in tests if test != 1]:
            threads = expr.select(expr.minimum(*tests), threads, _UNBOUNDED)
        growing = Polynomial((m, c) for m, c in term.polynomial.items() if set(m) & set(GLOBAL))
        is_index = growing == Polynomial.of(GLOBAL[axis])
        fits = term.fits if is_index and bits >= 64 else (*term.fits, Fit(growing, bits - is_signed))
        return _Bound(threads, fits, is_index and not tests)

    def _bound_on_groups(self, term: Term, end: Expression, axis: int) -> _Bound | None:
        """Solves a guard on the number of a thread's group, such as `i / 32 + 1 < n` or `blockIdx_x() < n`."""
        start = term.polynomial.get((), 0)
        match list((term.polynomial - Polynomial.of(times=start)).items()):
            case [((atom,), 1)] if 0 <= start < _SMALL_START:
                pass
            case _:
                return None
        size, fits = 0, term.fits
        if atom == BLOCK[axis] and self.symbols.block:
            size = self.symbols.block[axis]
        elif atom > 0 and (group := Value(atom)).op in (Op.LSHR, Op.UDIV) and (amount := group.operand(1).constant):
            index = self.symbols.widened(group.operand(0), group.type.bits)
            if index and index.polynomial == Polynomial.of(GLOBAL[axis]) and amount > (group.op == Op.UDIV):
                size, fits = amount if group.op == Op.UDIV else 1 << min(amount, 64), (*fits, *index.fits)
        return _Bound(expr.multiply(expr.subtract(end, start), size), fits, is_plain=False) if size else None

    def _grows_steadily(self, polynomial: Polynomial, bits: int, may_start_negative: bool) -> Iterator[Expression]:
        """Yields tests that a polynomial's factors are small and not negative, and that it starts far from wrapping.

        Otherwise threads past the first that fails a guard may pass it again. A `Fit` cannot tell, since it looks only
        at the threads that were launched.
        """
        factors: dict[Monomial, Polynomial] = {}
        for monomial, coefficient in polynomial.items():
            indices = tuple(atom for atom in monomial if atom in GLOBAL)
            factors.setdefault(indices, Polynomial())[tuple(a for a in monomial if a not in GLOBAL)] = coefficient
        for indices, factor in factors.items():
            least, end = (0, 1 << (bits + 1) // 2) if indices else (-(1 << bits - 2), 1 << bits - 2)
            if factor.constant is not None:
                yield int(least <= factor.constant < end)
            elif not indices and may_start_negative:
                distance = expr.subtract(self.symbols.known_expression(factor), least)
                yield expr.less(expr.wrap(bits, distance), end - least)
            else:
                yield expr.less(self.symbols.known_expression(factor), end)

    def _solve(self, polynomial: Polynomial, end: Expression, axis: int, bits: int) -> Expression | None:
        """Gives the least extent that covers all solutions of `polynomial < end`, if it does not wrap."""
        step, rest = polynomial.split(GLOBAL[axis])
        start = Polynomial((m, c) for m, c in rest.items() if not set(m) & set(GLOBAL))
        if not step or step.atoms & set(GLOBAL) or any(c < 0 for c in (polynomial - start).values()):
            return None
        if self.symbols.expression(polynomial) is None:
            return None
        size, first = self.symbols.known_expression(step), self.symbols.known_expression(start)
        room = expr.subtract(end, expr.signed(bits, first))
        return room if size == 1 else expr.select(size, expr.divide_up(room, size), _UNBOUNDED)

    def _by_output(self, effect: _Effect, axis: int) -> Expression | None:
        """Gives the extent for an effect with no guard, from the output that it writes. A print follows the outputs."""
        if effect.access is None and not memory.is_opaque_call(effect.instruction):
            if any(parameter.writes for parameter in self.facts.parameters):
                return None
        elif effect.access is not None:
            roots = memory.roots(effect.access.address)
            for parameter in self.facts.parameters:
                if parameter.kind not in ("value", "pointer") and roots == {self.facts.word(parameter)}:
                    if (extent := self._own_extent(parameter, effect.access, axis)) is not None:
                        self.outputs[axis][parameter.name] = extent
                        return extent
        where = source.location(effect.instruction)
        raise NotInferable(
            f"what it does{f' at {where}' if where else ''} is behind no guard such as `i < x.len()` along {AXES[axis]}"
        )

    def _own_extent(self, parameter: Parameter, access: Access, axis: int) -> Expression | None:
        """Gives the number of threads that own an element of an array, if an access is to the thread's own."""
        if (found := own_element(self.facts, parameter, access)) is None:
            return None
        self.conditions += found[1]
        for word, index in enumerate(found[0].indices, 1):
            if index is None:
                continue
            extent = self._solve(index, expr.read(parameter.offset + 8 * word, 8), axis, 64)
            if extent is not None:
                return extent
        return None

    def agreements(self) -> Iterator[Condition]:
        """Yields the conditions that the outputs which are written without a guard have one length."""
        for extents in self.outputs:
            names = list(extents)
            for name in names[1:]:
                message = f"has no guard, so its outputs `{names[0]}` and `{name}` must have the same length"
                yield Condition(expr.equal(extents[names[0]], extents[name]), message)
