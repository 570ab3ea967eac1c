"""Supplies what the routines of `crates/routines/src/vulkan/warps.rs` ask of the compiler."""

from __future__ import annotations

from rutile.bundle.rules import WARP
from rutile.bundle.signature import align_up
from rutile.bundle.vulkan import VulkanTarget
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Linkage, Value, constant, undefined
from rutile.compiler.targets.reports import ROUTINE
from rutile.compiler.targets.spirv import calls

_VOTES = ("ballot", "active_mask", "match_", "redux_")


def prepare(module: Module, device: VulkanTarget) -> None:
    """Chooses the routines that depend on more than an intrinsic's name."""
    for call in intrinsics.calls(module, "shuffle_bfly"):
        lanes = call.operand(2).constant
        if device.subgroup_size >= WARP or (lanes is not None and lanes % WARP < device.subgroup_size):
            call.erase(Builder(call).call_named(ROUTINE + "vulkan_shuffle_nearby", call.type, call.arguments))
    if device.subgroup_size < WARP and any(name.startswith(_VOTES) for name in intrinsics.used(module)):
        Builder.at_entry(module.get(intrinsics.KERNEL)).call_named(ROUTINE + "vulkan_clear_vote", types.void())


def answer(module: Module, device: VulkanTarget, threads: int) -> None:
    """Gives the subgroup's size, and scratch memory for a block of up to `threads`. What is not used is dropped."""
    for call in calls.native_calls(module, "spirv.subgroup_size"):
        call.erase(constant(32, device.subgroup_size))
    for name, words in (("lane_words", align_up(threads, WARP)), ("warp_words", -(-threads // WARP))):
        for call in calls.native_calls(module, f"spirv.{name}"):
            call.erase(scratch(module, name, words))


def scratch(module: Module, name: str, words: int) -> Value:
    """Gives the back end's own array of that name, in shared memory."""
    if not (variable := module.find(f"rutile.{name}")):
        variable = module.add_global(f"rutile.{name}", undefined(types.byte_array(4 * words)), 4)
        llvm.SetSection(variable, memory.SHARED_SECTION.encode())
        variable.set_linkage(Linkage.INTERNAL)
    return variable
