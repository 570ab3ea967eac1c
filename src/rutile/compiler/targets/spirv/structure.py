"""Gives any reducible control-flow graph the nested form that SPIR-V demands, and brings every thread to every barrier.

Each loop is one node in the acyclic graph of the loop around it. Those graphs are nested by their dominators. A jump
that cannot be nested writes its target to the variable `pending`, and falls to the end of the conditions that it is in.
The target then follows its dominator, under a test of that variable unless nothing else can arrive there:

    if a { if b { x } else { goto j } } else { goto j }       if a { if b { x; pending = k } else { pending = j } }
    j: y                                                      else { pending = j }
    k: z                                                      if pending == j { y }
                                                              z

So each block runs once in an iteration, with all the threads that reach it, which is what a warp's operations need.

In Vulkan, a barrier is undefined unless the whole block reaches it. Where that is in doubt, the kernel runs *in
lockstep*: barriers, and the loops that hold them, stand outside all conditions, and the code between them is guarded by
`pending`. A thread that has panicked, returned or gone another way skips that code, and still comes to each barrier.
Such a loop ends when a vote finds no thread inside it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from rutile.compiler.analysis.control_flow import ControlFlow
from rutile.compiler.llvm import control, types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Block, Op, Value, constant, undefined
from rutile.compiler.targets.spirv import barriers, calls, warps, workarounds
from rutile.compiler.targets.spirv.numbers import Number
from rutile.compiler.targets.spirv.variables import Variables

END = Block(0)
"""The target of a thread that has finished."""
_MOST_COPIED = 16
"""The instructions of the longest way out of a function that is copied to each branch that takes it."""
_DEEPEST, _MOST_RETURNS = 16, 40
"""How deeply conditions nest in one loop, and how many returns a run of code has, which Mesa turns into nesting.
lavapipe computes wrongly beyond 80 levels."""


@dataclass
class Structure:
    """A function's blocks in the order of its nesting, with what SPIR-V must be told of those that head a construct."""

    order: list[Block] = field(default_factory=list)
    merges: dict[Block, Block] = field(default_factory=dict)
    continues: dict[Block, Block] = field(default_factory=dict)


def structure(function: Value, may_wait: bool, varies_addresses: bool) -> Structure:
    """Rewrites a function that has no switches and no irreducible loops. Its variables must then be promoted.

    If a loop `may_wait` for another thread, then a panic ends all the loops that are in lockstep.
    """
    own = [call for call in barriers.of_block(Builder.at_entry(function).module) if call.function == function]
    in_lockstep = own if own and not barriers.are_uniform(function, own) else []
    for barrier in in_lockstep:
        for first in (barrier, barrier.following):
            control.split_before(first).branch(first.block)
    if varies_addresses:  # Not sooner, or what they load would count as differing between threads.
        workarounds.vary_addresses(function)
    _copy_exits(function)
    return _Nesting(function, {barrier.block for barrier in in_lockstep}, may_wait).run()


def _is_exit(block: Block) -> bool:
    """Tells whether a block does little more than end the thread, so that it need not wait for the others."""
    last, work = block.terminator, [each for each in block.instructions() if each.op != Op.PHI]
    if last.op == Op.RET:
        return len(work) == 1
    return last.op == Op.UNREACHABLE and len(work) <= _MOST_COPIED and not any(map(calls.is_collective, work))


def _copy_exits(function: Value) -> None:
    flow = ControlFlow(function)
    for block in flow.order:
        if flow.successors[block] or len(sources := set(flow.predecessors[block])) < 2 or not _is_exit(block):
            continue
        phis = {
            each: {source: value for value, source in each.incoming}
            for each in block.instructions()
            if each.op == Op.PHI
        }
        for source in sorted(sources, key=flow.order.index):
            builder, copies = Builder.in_new_block(function), {phi: values[source] for phi, values in phis.items()}
            for instruction in block.instructions():
                if instruction not in phis:
                    copies[instruction] = builder.copy(instruction, copies)
            for index, target in enumerate(source.successors):
                if target == block:
                    llvm.SetSuccessor(source.terminator, index, builder.block)
        llvm.DeleteBasicBlock(block)


class _Region:
    """The acyclic graph of a loop's body, or of the whole function. An inner loop goes by its header."""

    def __init__(self, nesting: _Nesting, header: Block | None) -> None:
        flow = nesting.flow
        self.header = header
        self.blocks = nesting.bodies[header] if header else set(flow.order)
        self.in_lockstep = bool(self.blocks & nesting.barriers)
        self.loops = {each for each, outer in nesting.outer.items() if outer == header}
        self.nodes = [b for b in flow.order if b in self.loops or nesting.innermost.get(b) == header]
        self.meetings = {n for n in self.nodes if nesting.barriers & (nesting.bodies[n] if n in self.loops else {n})}
        self.targets = {
            node: nesting.exits(node) if node in self.loops else nesting.targets(node) for node in self.nodes
        }
        self.nested: set[Block] = set()
        """The nodes that go straight into the one branch that leads to them."""
        self.children: dict[Block | None, list[Block]] = {node: [] for node in (None, *self.nodes)}
        """The nodes that each dominates most nearly. A way through a barrier counts as one from outside."""
        sources: dict[Block, list[Block]] = {node: [] for node in self.nodes}
        depth: dict[Block, int] = {}
        above: dict[Block | None, Block | None] = {None: None}
        place: dict[Block | None, int] = {None: -1} | {node: n for n, node in enumerate(self.nodes)}
        for node in self.nodes:
            is_apart = node in self.meetings or not self.meetings.isdisjoint(sources[node])
            common = None if is_apart or not sources[node] else sources[node][0]
            for source in sources[node]:
                other: Block | None = source
                while common and common != other:
                    common, other = (above[common], other) if place[common] > place[other] else (common, above[other])
            if common:
                closes = len(sources[node]) > 1 and all(
                    each == common or (above[each] == common and self.targets[each] == [node]) for each in sources[node]
                )
                depth[node] = depth.get(common, 0) + (len(self.targets[common]) > 1 and not closes)
                if depth[node] > _DEEPEST and self.targets[node] != [END]:
                    common, depth[node] = None, 0
            above[node] = common
            self.children[common].append(node)
            if sources[node] == [common] and common not in self.loops:
                self.nested.add(node)
            for target in self.targets[node]:
                if target in sources and target != header:
                    sources[target].append(node)
        self.frontier: dict[Block, set[Block]] = {}
        """Where control may go from all that a node dominates."""
        for node in reversed(self.nodes):
            reached = set(self.targets[node]).union(*(self.frontier[child] for child in self.children[node]))
            self.frontier[node] = reached - set(self.children[node])


class _Nesting:
    """Relinks a function's blocks. Each step that emits code gives the targets that may be pending after it."""

    def __init__(self, function: Value, in_lockstep: set[Block], may_wait: bool) -> None:
        self.function, self.barriers = function, in_lockstep
        self.flow = flow = ControlFlow(function)
        # An exit stays inside the loop that it leaves, where it is a plain return.
        exits = {b: flow.predecessors[b][0] for b in flow.order[1:] if not flow.successors[b] and _is_exit(b)}
        self.bodies = {h: body | {b for b in exits if exits[b] in body} for h, body in flow.bodies.items()}
        self.innermost: dict[Block, Block] = {}
        self.outer: dict[Block, Block | None] = {}
        for header, body in self.bodies.items():
            self.outer[header] = self.innermost.get(header)
            self.innermost |= dict.fromkeys(body, header)
        # The blocks of a loop have consecutive numbers.
        place = {block: n for n, block in enumerate(flow.order)}
        paths = {block: [*(place[each] for each in self._loops_of(block)), place[block]] for block in flow.order}
        self.numbers = {block: n for n, block in enumerate([END, *sorted(flow.order, key=paths.__getitem__)])}
        self.has_few_returns = (
            function.value_type.result != types.void() or sum(b not in self.innermost for b in exits) <= _MOST_RETURNS
        )
        self.result, self.may_return = Structure(), self.has_few_returns and not in_lockstep
        living = flow.reaching([*in_lockstep, *flow.returning]) if may_wait and in_lockstep else set(flow.order)
        self.failing = set(flow.order) - living
        """The blocks that lead only to a panic, if others must hear of that."""
        self.cursor = control.new_entry_block(function)
        self.variables = Variables(function)
        self.pending, self.votes, self.has_failed = (self.variables.new(types.integer(32)) for _ in range(3))
        self._open: list[tuple[_Region, Block]] = []
        """The regions that the cursor is in, each with the block that follows it."""
        self._starts: dict[Block, Block] = {}

    def _loops_of(self, block: Block) -> list[Block]:
        """Lists the headers of the loops that hold a block, the outermost first."""
        found, header = [], self.innermost.get(block)
        while header:
            found.append(header)
            header = self.outer[header]
        return found[::-1]

    def targets(self, block: Block) -> list[Block]:
        return list(dict.fromkeys(self.flow.successors[block])) or [END]

    def exits(self, header: Block) -> list[Block]:
        body = self.bodies[header]
        return sorted({each for block in body for each in self.targets(block)} - body, key=self.numbers.__getitem__)

    def run(self) -> Structure:
        self.result.order.append(self.cursor.block)
        self.variables.demote_phis(self.flow.order)
        for variable in (self.votes, self.has_failed):
            self.cursor.store(constant(32, 0), variable)
        if self.failing:
            self.cursor.store(constant(64, 0), warps.scratch(self.cursor.module, "failures", 2)).set_alignment(4)
            barriers.add(self.cursor)
        self._set_pending(self.flow.entry)
        if self._region(_Region(self, None), END, {self.flow.entry}):
            self.cursor.ret()
        elif self._is_open:
            self.cursor.unreachable()
        self.variables.repair()
        for header, start in self._starts.items():
            self.variables.forget_at(start, header, self.bodies[header], bool(self.bodies[header] & self.barriers))
        return self.result

    # Blocks and conditions

    def _new_block(self) -> Block:
        return Builder.in_new_block(self.function).block

    def _enter(self, block: Block) -> None:
        self.result.order.append(block)
        self.cursor = Builder.at_end(block)

    @property
    def _is_open(self) -> bool:
        return not llvm.GetBasicBlockTerminator(self.cursor.block)

    def _continue_at(self, block: Block) -> None:
        if self._is_open:
            self.cursor.branch(block)

    def _if(self, test: Value, *arms: Callable[[], set[Block]] | None) -> set[Block]:
        """Emits a condition from its two arms, of which one may be absent."""
        self.result.merges[self.cursor.block] = merge = self._new_block()
        starts, left = [self._new_block() if arm else merge for arm in arms], set[Block]()
        self.cursor.branch_if(test, *starts)
        for arm, start in zip(arms, starts, strict=True):
            if arm:
                self._enter(start)
                left |= arm()
                self._continue_at(merge)
        self._enter(merge)
        return left

    def _read(self, variable: Value) -> Number:
        return Number(self.cursor, self.cursor.load(types.integer(32), variable))

    def _resolved(self, target: Block) -> Block:
        """A thread that is going to a barrier waits for what follows it."""
        return self.flow.successors[target][0] if target in self.barriers else target

    def _set_pending(self, target: Block) -> None:
        self.cursor.store(constant(32, self.numbers[target]), self.pending)

    def _is_inside(self, header: Block) -> Value:
        return (self._read(self.pending) - self.numbers[header]).test("ult", len(self.bodies[header])).value

    def _break(self) -> set[Block]:
        self.cursor.branch(self._open[-1][1])
        return set()

    def _leaves_at_once(self, target: Block) -> bool:
        """Tells whether a jump to the target is a return or a break."""
        region = self._open[-1][0]
        is_break = bool(region.header) and target not in region.blocks and not region.in_lockstep
        return is_break or (target == END and self.may_return)

    # Nodes

    def _region(self, region: _Region, merge: Block, arriving: set[Block]) -> set[Block]:
        self._open.append((region, merge))
        plain = [node for node in region.nodes if node in self.barriers]
        if region.header and region.in_lockstep and not plain:
            self._vote(region.header, None)
        remaining = set(region.meetings)
        for node in region.children[None]:
            self.may_return |= self.has_few_returns and not region.header and not remaining
            remaining.discard(node)
            if node not in region.meetings:
                arriving = self._guarded(node, arriving)
            elif node in region.loops:
                arriving = self._loop(node, arriving - {node}) | arriving - {node}
            elif region.header and node == plain[0]:
                self._vote(region.header, node)
            else:
                self._block(node)
        self._open.pop()
        return arriving

    def _guarded(self, node: Block, arriving: set[Block]) -> set[Block]:
        if others := arriving - {node}:
            is_due = self._read(self.pending).test("eq", self.numbers[node])
            return others | self._if(is_due.value, functools.partial(self._node, node), None)
        return self._node(node)

    def _node(self, node: Block) -> set[Block]:
        """Emits a node, and all that it dominates."""
        region = self._open[-1][0]
        left = self._loop(node, set()) if node in region.loops else self._branch(node)
        for child in region.children[node]:
            if child not in region.nested:
                left = self._guarded(child, left)
        return left

    def _block(self, block: Block) -> list[Value]:
        """Emits a block without its terminator, and gives the condition or the result that this had."""
        last = block.terminator
        operands = last.operands[:1] if last.op == Op.RET or len(self.flow.successors[block]) > 1 else []
        last.erase()
        self.cursor.branch(block)
        self._enter(block)
        return operands

    def _branch(self, block: Block) -> set[Block]:
        operands, targets, result = self._block(block), self.targets(block), self.function.value_type.result
        if targets == [END] and self.may_return:
            self.cursor.ret(*operands or ([] if result == types.void() else [undefined(result)]))
            return set()
        if len(targets) == 1:
            return self._go(targets[0])
        arms = [functools.partial(self._go, target) for target in targets]
        ending = [side for side, target in enumerate(targets) if self._never_falls(target)]
        if not ending:
            return self._if(operands[0], *arms)
        # The other arm follows the condition, so that a run of checks does not nest.
        side = min(ending, key=lambda side: len(self._open[-1][0].children.get(targets[side], ())))
        self._if(operands[0], *(arm if index == side else None for index, arm in enumerate(arms)))
        return arms[1 - side]()

    def _never_falls(self, target: Block) -> bool:
        region = self._open[-1][0]
        return all(map(self._leaves_at_once, region.frontier[target] if target in region.nested else [target]))

    def _go(self, target: Block) -> set[Block]:
        if target in self.failing:
            self.cursor.store(constant(32, 1), self.has_failed)
        if target in self._open[-1][0].nested:
            return self._node(target)
        self._set_pending(target := self._resolved(target))
        return self._break() if self._leaves_at_once(target) else {target}

    def _loop(self, header: Block, others: set[Block]) -> set[Block]:
        """Emits a loop. In lockstep, the threads that are bound for `others` go round with it."""
        region, start, latch, merge = _Region(self, header), self._new_block(), self._new_block(), self._new_block()
        self._starts[header], self.result.merges[start], self.result.continues[start] = start, merge, latch
        exits = {self._resolved(each) for each in self.exits(header) if each != END or not self.may_return}
        for block in (start, self._new_block()):
            self.cursor.branch(block)
            self._enter(block)
        self._region(region, merge, {header} | (exits | others if region.in_lockstep else set()))
        self._continue_at(latch)
        self._enter(latch)
        self.cursor.branch(start)
        self._enter(merge)
        staying, around = {each for each in exits if not self._leaves_at_once(each)}, self._open[-1][0].header
        if not exits:
            self.cursor.unreachable()
        elif not staying:
            self._break()
        elif staying != exits and around:
            self._if(self._is_inside(around), None, self._break)
        return staying

    def _vote(self, header: Block, barrier: Block | None) -> None:
        """Leaves a loop if no thread is inside it, which one of its own barriers can tell if it has any.

        Those inside write the number of the vote. Two words take turns, so that no write overtakes a read. If a word
        holds that number by chance, all the threads see it, and only go round once more.
        """
        number = self._read(self.votes) + 1
        self.cursor.store(number.value, self.votes)
        signs = self._sign("votes", number, self._is_inside(header))
        failures = (
            self._sign("failures", number, self._read(self.has_failed).test("ne", 0).value) if self.failing else None
        )
        if barrier:
            self._block(barrier)
        else:
            barriers.add(self.cursor)
        is_over = self._read(signs).test("ne", number)
        self._if((is_over | self._read(failures).test("ne", 0) if failures else is_over).value, self._break, None)

    def _sign(self, name: str, number: Number, test: Value) -> Value:
        """Writes a vote's number to one of two words if a test holds, and gives the word."""
        turn = Number(self.cursor, number.value) & 1
        place = self.cursor.gep(types.integer(32), warps.scratch(self.cursor.module, name, 2), [turn.value])

        def write() -> set[Block]:
            self.cursor.store(number.value, place)
            return set()

        self._if(test, write, None)
        return place
