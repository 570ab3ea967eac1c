"""Writes structured functions, block by block."""

from __future__ import annotations

from rutile.compiler import intrinsics
from rutile.compiler.llvm.values import Block, Op, Value
from rutile.compiler.targets.spirv import accesses, arithmetic, barriers, builtins
from rutile.compiler.targets.spirv.binary import Id
from rutile.compiler.targets.spirv.emitter import Emitter, Rule
from rutile.compiler.targets.spirv.structure import Structure

RULES: dict[Op, Rule] = arithmetic.RULES | accesses.RULES | builtins.RULES


def write(emitter: Emitter, function: Value, structure: Structure) -> None:
    out, labels = emitter.out, {block: emitter.out.new_id() for block in structure.order}
    emitter.current = next(iter(function.calls), Value(0))
    emitter.orders_global_memory = barriers.order_global_memory(function)
    parameters = [] if function.name == intrinsics.KERNEL else function.parameters
    kinds = [part.kind for parameter in parameters for part in emitter.shape(parameter.type)]
    result = builtins.result_type(emitter, function)
    out.add("Function", result, emitter.functions[function], 0, out.type("TypeFunction", result, *kinds))
    for parameter in parameters:
        emitter.values[parameter] = [out.make("FunctionParameter", part.kind) for part in emitter.shape(parameter.type)]
    phis = _Phis(emitter, labels)
    for block in structure.order:
        out.add("Label", labels[block])
        *body, last = block.instructions()
        for instruction in body:
            emitter.current, op = instruction, instruction.op
            if op == Op.PHI:
                phis.start(instruction)
            elif op in RULES:
                emitter.values[instruction] = RULES[op](emitter, instruction)
            else:
                raise emitter.refuse(f"needs LLVM's instruction `{op.name.lower()}`, which has no form in Vulkan")
        phis.leave(block)
        _end(emitter, last, structure, labels)
    phis.finish()
    out.add("FunctionEnd")


def _end(emitter: Emitter, last: Value, structure: Structure, labels: dict[Block, Id]) -> None:
    out, block = emitter.out, last.block
    targets = [labels[each] for each in block.successors]
    if len(targets) > 1:
        test = emitter.one(last.operand(0))
        out.add("SelectionMerge", labels[structure.merges[block]], 0)
        out.add("BranchConditional", test, *targets)
    elif targets:
        if block in structure.continues:
            out.add("LoopMerge", labels[structure.merges[block]], labels[structure.continues[block]], 0)
        out.add("Branch", *targets)
    elif last.op == Op.RET and last.operands:
        parts, kind = emitter.parts(last.operand(0)), builtins.result_type(emitter, last.function)
        out.add("ReturnValue", parts[0] if len(parts) == 1 else out.make("CompositeConstruct", kind, *parts))
    else:
        out.add("Return" if last.op == Op.RET else "Unreachable")


class _Phis:
    """Writes phis with gaps, which are filled once every block has said what it brings."""

    def __init__(self, emitter: Emitter, labels: dict[Block, Id]) -> None:
        self.emitter, self.labels = emitter, labels
        self._gaps: list[tuple[Value, int, Block, int]] = []
        self._brought: dict[tuple[Value, Block], list[Id]] = {}

    def start(self, phi: Value) -> None:
        emitter, out, sources = self.emitter, self.emitter.out, [source for _, source in phi.incoming]
        kinds = [out.word] if emitter.is_narrow(phi) else [part.kind for part in emitter.shape(phi.type)]
        parts = emitter.values[phi] = list[Id]()
        for index, kind in enumerate(kinds):
            self._gaps += [(phi, index, source, len(out.code) + 3 + 2 * n) for n, source in enumerate(sources)]
            parts.append(out.make("Phi", kind, *(word for source in sources for word in (0, self.labels[source]))))

    def leave(self, block: Block) -> None:
        for target in block.successors:
            for phi in target.instructions():
                if phi.op != Op.PHI:
                    break
                value = next(value for value, source in phi.incoming if source == block)
                self._brought[phi, block] = list(self.emitter.parts_for(phi, value))

    def finish(self) -> None:
        for phi, index, source, position in self._gaps:
            self.emitter.out.code[position] = self._brought[phi, source][index]
