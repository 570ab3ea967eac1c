"""Hopper's part of the table of intrinsics: mbarriers, TMA, the control of `wgmma`, clusters and warp roles.

An operand `enabled` is a predicate on the instruction. `crates/routines/src/hopper` has the models.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rutile.bundle.targets import GPUS
from rutile.compiler.intrinsics.lowerings import Effect, Intrinsic, Model, Ptx, registers


def _entry(
    name: str, text: str, constraints: str = "", *constants: int, model: str = "", **more: Any
) -> tuple[str, Intrinsic]:
    lowerings = Ptx(text, constraints, True), Model(model or name, constants)
    entry = Intrinsic(Effect.COLLECTIVE, *lowerings, 90, meeting="none")
    if text.startswith(("wgmma", "setmaxnreg")):
        entry = replace(entry, is_specific=True, meeting="warp")
    return name, replace(entry, **more)


def _tokens() -> Iterator[tuple[str, Intrinsic]]:
    """Yields the mbarrier operations that SIMT kernels use, some of which are as old as sm_80.

    An arrival gives a token of its phase, and a test takes a token or a parity.
    """
    yield _entry("barrier_invalidate", "mbarrier.inval.shared.b64 [$0];", "s", min_arch=80)
    arrival = "mbarrier.arrive{}.shared.b64 $0, [$1]{};"
    yield _entry("barrier_token", arrival.format("", ""), "=l,s", 0, 1, min_arch=80)
    unfinished = arrival.format(".noComplete", ", 1")
    yield _entry("barrier_token_unfinished", unfinished, "=l,s", 0, 0, model="barrier_token", min_arch=80)
    yield _entry("barrier_test", "mbarrier.test_wait.shared.b64 $0, [$1], $2;", "=b,s,l", min_arch=80)
    yield _entry("barrier_try", "mbarrier.try_wait.shared.b64 $0, [$1], $2;", "=b,s,l", model="barrier_test")
    for suffix, scope in (("", "cta"), ("_cluster", "cluster")):
        text = arrival.format(f".expect_tx.release.{scope}", ", $2")
        yield _entry(f"barrier_token_expect{suffix}", text, "=l,s,r", 1, 1, model="barrier_token")
        text = f"mbarrier.try_wait.parity.acquire.{scope}.shared.b64 $0, [$1], $2;"
        yield _entry(f"barrier_try_parity{suffix}", text, "=b,s,r", model="barrier_test")
    for suffix in ("", "_noinc"):
        text = f"cp.async.mbarrier.arrive{suffix.replace('_', '.')}.shared.b64 [$0];"
        yield _entry(
            f"barrier_after_copies{suffix}", text, "s", bool(suffix), model="barrier_after_copies", min_arch=80
        )


def _clusters() -> Iterator[tuple[str, Intrinsic]]:
    for name in ("sync_cluster", "outlive_cluster"):
        yield _entry(name, "barrier.cluster.arrive; barrier.cluster.wait;", model="sync_cluster", meeting="block")
    for suffix in ("", "_aligned", "_relaxed", "_relaxed_aligned"):
        text = f"barrier.cluster.arrive{suffix.replace('_', '.')};"
        yield _entry(f"barrier_cluster_arrive{suffix}", text, "", "relaxed" not in suffix, model="cluster_arrive")
    for suffix in ("", "_aligned"):
        yield _entry(
            f"barrier_cluster_wait{suffix}", f"barrier.cluster.wait{suffix.replace('_', '.')};", model="cluster_wait"
        )
    yield _entry("barrier_arrive_remote", "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [$0];", "r")
    # (address, word, barrier, block)
    store = (
        "{ .reg .b32 a, b; mapa.shared::cluster.u32 a, $0, $3; mapa.shared::cluster.u32 b, $2, $3; "
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [a], $1, [b]; }"
    )
    yield _entry("store_async_in", store, gpu=Ptx(store, "s,r,s,r", True, 81))
    for kind, space in (("release", "cta"), ("acquire", "cluster")):
        text = f"fence.proxy.async::generic.{kind}.sync_restrict::shared::{space}.cluster;"
        yield _entry(f"fence_async_{kind}", text, model="nothing", gpu=Ptx(text, "", True, 86))
    yield (
        "map_shared",
        Intrinsic(Effect.INTERNAL, Ptx("mapa.u64 $0, $1, $2;", "=p,p,r", has_effects=False), Model("map_shared"), 90),
    )


def _synchronisation() -> Iterator[tuple[str, Intrinsic]]:
    # (barrier, arrivals), (barrier, bytes), (barrier, enabled), (barrier, enabled, block) and (barrier, parity)
    yield _entry("barrier_init", "mbarrier.init.shared.b64 [$0], $1;", "s,r", min_arch=80)
    yield _entry("barrier_expect", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "s,r")
    yield _entry("barrier_arrive", "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", "s,b", min_arch=80)
    yield _entry(
        "barrier_arrive_in",
        "{ .reg .b32 a; @$1 mapa.shared::cluster.u32 a, $0, $2; @$1 mbarrier.arrive.shared::cluster.b64 _, [a]; }",
        "s,b,r",
    )
    yield _entry(
        "barrier_wait",
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra again; }",
        "s,r",
    )
    # ptxas takes the loop above for one instruction, and sinks arithmetic past it. With a vote, it stays a loop.
    yield _entry(
        "barrier_wait_as_warp",
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; "
        "vote.sync.all.pred p, p, -1; @!p bra.uni again; }",
        "s,r",
        model="barrier_wait",
    )
    yield _entry("fence_barrier_init", "fence.mbarrier_init.release.cluster;")
    yield _entry("fence_remote_arrivals", "fence.acq_rel.cluster;", model="nothing")
    yield _entry("fence_async", "fence.proxy.async.shared::cta;", model="nothing")
    # (number, threads)
    yield _entry("sync_group", "bar.sync $0, $1;", "r,r", 1, model="group_barrier", min_arch=75)
    yield _entry("arrive_group", "bar.arrive $0, $1;", "r,r", 0, model="group_barrier", min_arch=75)
    yield _entry("elect", "elect.sync _|$0, -1;", "=b")
    later = tuple(number for number in GPUS if number > 90)
    for name, direction in (("raise_registers", "inc"), ("lower_registers", "dec")):
        yield _entry(name, f"setmaxnreg.{direction}.sync.aligned.u32 $0;", "n", model="nothing", only_on=later)


def _tensor_copies() -> Iterator[tuple[str, Intrinsic]]:
    """Yields TMA's copies, which are `cp.async.bulk.tensor`, and their fences and waits.

    Each copy takes (enabled, descriptor, shared), a load its barrier, and then the coordinates, the unit axis first.

    A load for `many` takes a mask of blocks last. One for `own` can reach only its own block.
    """
    for rank in range(1, 6):
        copy, numbers = f"@$0 cp.async.bulk.tensor.{rank}d", ",r" * rank
        load = f"{copy}.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = f"[$2], [$1, {registers(4, rank)}], [$3]"
        yield _entry(f"tensor_load_{rank}", f"{load} {operands};", f"b,p,s,s{numbers}", rank, 0, model="tensor_load")
        own = Ptx(f"{load.replace('::cluster', '::cta')} {operands};", f"b,p,s,s{numbers}", True, 86)
        yield _entry(f"tensor_load_own_{rank}", own.text, own.constraints, rank, 0, model="tensor_load", gpu=own)
        multicast = f"{load}.multicast::cluster {operands}, 3;"
        yield _entry(f"tensor_load_pair_{rank}", multicast, f"b,p,s,s{numbers}", rank, 1, model="tensor_load")
        multicast = f"{load}.multicast::cluster {operands}, ${4 + rank};"
        yield _entry(f"tensor_load_many_{rank}", multicast, f"b,p,s,s{numbers},h", rank, 2, model="tensor_load")
        store = f"{copy}.global.shared::cta.bulk_group [$1, {registers(3, rank)}], [$2];"
        yield _entry(f"tensor_store_{rank}", store, f"b,p,s{numbers}", rank, model="tensor_store")
    # (enabled, global, shared, bytes)
    add = "@$0 cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$1], [$2], $3;"
    yield _entry("bulk_sum_f32", add, "b,l,s,r")
    yield _entry("bulk_prefetch", "cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r", model="nothing")
    yield _entry("prefetch_descriptor", "prefetch.tensormap [$0];", "p", model="nothing")
    # A kernel may hold a null descriptor that it never uses, or one in constant memory. The fence takes neither.
    acquire = (
        "{ .reg .pred p; isspacep.global p, $0; setp.ne.and.u64 p, $0, 0, p; "
        "@p fence.proxy.tensormap::generic.acquire.sys [$0], 128; }"
    )
    yield _entry("acquire_descriptor", acquire, model="nothing", gpu=Ptx(acquire, "p", True, 83))
    yield _entry("commit_stores", "cp.async.bulk.commit_group;")
    yield _entry("wait_stores", "cp.async.bulk.wait_group $0;", "n")
    yield _entry("wait_stores_read", "cp.async.bulk.wait_group.read $0;", "n", model="wait_stores")


def _wgmma_control() -> Iterator[tuple[str, Intrinsic]]:
    yield _entry("wgmma_fence", "wgmma.fence.sync.aligned;")
    yield _entry("wgmma_commit", "wgmma.commit_group.sync.aligned;")
    yield _entry("wgmma_wait", "wgmma.wait_group.sync.aligned $0;", "n")
    # These emit nothing, but keep a register's writes before the fence and its reads after the wait. `take` also says
    # how many groups have been committed since the register's own.
    for kind, letter in (("f32", "f"), ("i32", "r")):
        yield _entry(f"wgmma_give_{kind}", "", f"={letter},0", 1, model="wgmma_give")
        yield _entry(f"wgmma_take_{kind}", "", f"={letter},0,n", model="wgmma_take")
        yield _entry(f"wgmma_hold_{kind}", "", f"={letter},0", model="wgmma_hold")
    yield _entry("computed_f32", "", "f", model="nothing")  # The value must have been computed by here.
    yield _entry("wgmma_give_operand", "", "=r,0", 0, model="wgmma_give")
    # A copy that ptxas cannot remove, since it does not know that the size of shared memory has no top bit.
    copy = "{ .reg .b32 z; mov.u32 z, %dynamic_smem_size; shr.u32 z, z, 31; xor.b32 $0, $1, z; }"
    yield _entry("wgmma_copy_operand", copy, "=r,r", 0, model="wgmma_give", min_arch=75)


def _pure(name: str, text: str, constraints: str, arch: int = 90) -> tuple[str, Intrinsic]:
    return name, Intrinsic(Effect.PURE, Ptx(text, constraints), Model(name), arch)


TABLE = dict(
    [
        *_synchronisation(),
        *_tensor_copies(),
        *_tokens(),
        *_clusters(),
        *_wgmma_control(),
        ("descriptors", Intrinsic(Effect.PURE)),
        _pure("shared_offset", "mov.u32 $0, $1;", "=r,s", 75),
        _pure("cluster_rank", "mov.u32 $0, %cluster_ctarank;", "=r"),
        _pure("cluster_size", "mov.u32 $0, %cluster_nctarank;", "=r"),
    ]
)
