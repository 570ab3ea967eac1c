"""A plugin for pytest that runs the code for subgroups of 64, as AMD's older GPUs have, on a device with smaller ones.

    RUTILE_DEVICE=vulkan python -m pytest -p tests.vulkan.wide_subgroups tests/simt/test_short_warps.py

Kernels are compiled for such a GPU, so each subgroup holds two warps. Only SPIR-V's own operations on subgroups are
then replaced, by a model in which 64 consecutive threads meet in shared memory.
"""

import dataclasses
import functools

import pytest

from rutile.bundle.signature import align_up
from rutile.compiler.driver import client, worker
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.values import Compare, Op, Ordering, Update, constant
from rutile.compiler.targets.spirv import barriers, calls, structure, warps
from rutile.compiler.targets.spirv.binary import BuiltIn, Scope
from rutile.runtime import vulkan

LANES = 64
PUSH_BYTES = 120
"""No driver has so few, so the cache keeps modelled code apart from a real device's."""
word = functools.partial(constant, 32)


class Subgroup:
    """Builds the model of one operation, before the call that it replaces."""

    def __init__(self, call, threads):
        self.name = calls.native_name(call.callee_name)
        self.build, self.threads = Builder(call), align_up(threads, LANES)
        self.rank = calls.native(
            self.build, "spirv.builtin", types.integer(32), [word(BuiltIn.LOCAL_INVOCATION), word(0)]
        )
        self.lane = self.build.binary(Op.UREM, self.rank, word(LANES))

    def cell(self, index):
        """Gives one of this subgroup's words. Two warps may be at different operations, so each has its own."""
        place = self.build.binary(Op.ADD, self.build.binary(Op.SUB, self.rank, self.lane), index)
        cells = warps.scratch(self.build.module, f"model.{self.name}", self.threads)
        return self.build.gep(self.rank.type, cells, [self.build.resize(place, 64)])

    def read(self, index):
        barriers.add(self.build)
        found = self.build.load(self.rank.type, self.cell(index))
        barriers.add(self.build)
        return found

    def shuffle(self, _, value, source):
        self.build.store(value, self.cell(self.lane))
        return self.read(source)

    def shuffle_xor(self, scope, value, lanes):
        return self.shuffle(scope, value, self.build.binary(Op.XOR, self.lane, lanes))

    def ballot(self, predicate, index):
        barriers.add(self.build)
        for each in range(LANES // 32):
            self.build.store(word(0), self.cell(word(each)))
        barriers.add(self.build)
        bit = self.build.binary(Op.SHL, word(1), self.build.binary(Op.UREM, self.lane, word(32)))
        own = self.cell(self.build.resize(self.build.compare(Compare.UGE, self.lane, word(32)), 32))
        self.build.atomic_update(Update.OR, own, self.build.select(predicate, bit, word(0)), Ordering.RELAXED, "block")
        return self.read(index)


OPERATIONS = {
    "GroupNonUniformShuffle": Subgroup.shuffle,
    "GroupNonUniformShuffleXor": Subgroup.shuffle_xor,
    "ballot": Subgroup.ballot,
}


def replace_operations(module, threads):
    for name, model in OPERATIONS.items():
        for call in calls.native_calls(module, f"spirv.{name}"):
            call.erase(model(Subgroup(call, threads), *call.arguments))
    for call in calls.native_calls(module, "spirv.builtin"):
        if call.operand(0).constant == BuiltIn.SUBGROUP_LANE:
            call.erase(Subgroup(call, threads).lane)
    for call in calls.native_calls(module, "spirv.barrier"):
        call.set_operand(0, word(Scope.WORKGROUP))


def serve(request):
    """Answers a request in the compiler's own process."""
    answer, nest = warps.answer, structure.structure

    def answer_with_model(module, device, threads):
        answer(module, device, threads)
        if (device.subgroup_size, device.push_bytes) == (LANES, PUSH_BYTES):
            replace_operations(module, threads)
            structure.structure = nest_for_lavapipe

    def nest_for_lavapipe(function, may_wait, _):
        left = {each.callee_name for each in function.instructions() if "spirv.Group" in each.callee_name}
        assert not left, f"the model lacks {left}"
        return nest(function, may_wait, True)

    warps.answer = answer_with_model
    return worker.serve(request)


@pytest.fixture(scope="session", autouse=True)
def subgroups_of_64():
    gpu, ask = vulkan.device(0), client.ask
    target = dataclasses.replace(gpu.adapter.target, subgroup_size=LANES, push_bytes=PUSH_BYTES, matrices=())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu.adapter, "target", target)
        patch.setattr(gpu, "_modes", {})
        patch.setattr(client, "ask", lambda _, *rest: ask(f"{__name__}:serve", *rest))
        yield
