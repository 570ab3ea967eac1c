"""Hopper's part of the table of intrinsics: mbarriers, TMA, `wgmma`, clusters and warp roles.

An operand `enabled` is a predicate on the instruction. `crates/routines/src/hopper` has the models.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from rutile.compiler.lowerings import Effect, Intrinsic, Model, Ptx, registers

WGMMA_TYPES = ("f16", "bf16", "tf32", "s8", "u8", "e4m3", "e5m2")
"""In the order that the CPU model numbers them."""


def _entry(name: str, text: str, constraints: str = "", *constants: int, model: str = "") -> tuple[str, Intrinsic]:
    return name, Intrinsic(Effect.COLLECTIVE, Ptx(text, constraints, True), Model(model or name, constants), 90)


def _synchronisation() -> Iterator[tuple[str, Intrinsic]]:
    # (barrier, arrivals), (barrier, bytes), (barrier, enabled), (barrier, enabled, block) and (barrier, parity)
    yield _entry("barrier_init", "mbarrier.init.shared::cta.b64 [$0], $1;", "s,r")
    yield _entry("barrier_expect", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "s,r")
    yield _entry("barrier_arrive", "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", "s,b")
    yield _entry(
        "barrier_arrive_in",
        "{ .reg .b32 a; @$1 mapa.shared::cluster.u32 a, $0, $2; @$1 mbarrier.arrive.shared::cluster.b64 _, [a]; }",
        "s,b,r",
        model="barrier_arrive",
    )
    yield _entry(
        "barrier_wait",
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra again; }",
        "s,r",
    )
    yield _entry("fence_barrier_init", "fence.mbarrier_init.release.cluster;", model="nothing")
    yield _entry("fence_async", "fence.proxy.async.shared::cta;", model="nothing")
    # (number, threads)
    yield _entry("sync_group", "bar.sync $0, $1;", "r,r", 1, model="group_barrier")
    yield _entry("arrive_group", "bar.arrive $0, $1;", "r,r", 0, model="group_barrier")
    yield _entry("sync_cluster", "barrier.cluster.arrive; barrier.cluster.wait;")
    yield _entry("outlive_cluster", "barrier.cluster.arrive; barrier.cluster.wait;", model="nothing")
    yield _entry("elect", "elect.sync _|$0, -1;", "=b")
    for name, direction in (("raise_registers", "inc"), ("lower_registers", "dec")):
        yield _entry(name, f"setmaxnreg.{direction}.sync.aligned.u32 $0;", "n", model="nothing")


def _tensor_copies() -> Iterator[tuple[str, Intrinsic]]:
    """Each takes (enabled, descriptor, shared), a load its barrier, and then the coordinates, the unit axis first."""
    for rank in range(1, 6):
        copy, numbers = f"@$0 cp.async.bulk.tensor.{rank}d", ",r" * rank
        load = f"{copy}.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = f"[$2], [$1, {registers(4, rank)}], [$3]"
        yield _entry(f"tensor_load_{rank}", f"{load} {operands};", f"b,l,s,s{numbers}", rank, 0, model="tensor_load")
        multicast = f"{load}.multicast::cluster {operands}, 3;"
        yield _entry(f"tensor_load_pair_{rank}", multicast, f"b,l,s,s{numbers}", rank, 1, model="tensor_load")
        store = f"{copy}.global.shared::cta.bulk_group [$1, {registers(3, rank)}], [$2];"
        yield _entry(f"tensor_store_{rank}", store, f"b,l,s{numbers}", rank, model="tensor_store")
    yield _entry("prefetch_descriptor", "prefetch.tensormap [$0];", "l", model="nothing")
    yield _entry("commit_stores", "cp.async.bulk.commit_group;")
    yield _entry("wait_stores", "cp.async.bulk.wait_group $0;", "n")
    yield _entry("wait_stores_read", "cp.async.bulk.wait_group.read $0;", "n", model="wait_stores")


def _products() -> Iterator[tuple[str, Intrinsic]]:
    """`wgmma_n<N>_<A>_<B>(totals.., a, b, adds, a is transposed, b is transposed)` multiplies 64 x K by K x N.

    `a` and `b` are descriptors. With the suffix `_registers`, `a` is four words.
    """
    pairs = [(kind, kind) for kind in ("f16", "bf16", "tf32", "e4m3", "e5m2")]
    pairs += [(a, b) for a in ("s8", "u8") for b in ("s8", "u8")]
    for (a, b), width, in_registers in itertools.product(pairs, (8, 16, 32, 64, 128, 256), (False, True)):
        depth = {"f16": 16, "bf16": 16, "tf32": 8}.get(a, 32)
        total, letter = ("s32", "r") if a in ("s8", "u8") else ("f32", "f")
        count = width // 2
        at = 2 * count + (4 if in_registers else 1)
        operands = [registers(0, count), registers(at - 4, 4) if in_registers else f"${at - 1}", f"${at}", f"${at + 1}"]
        operands += ["1", "1"] * (total == "f32")
        operands += [f"${at + 2}", f"${at + 3}"][in_registers:] * (depth == 16)
        text = f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.{total}.{a}.{b} {', '.join(operands)};"
        constraints = [f"={letter}"] * count + [*map(str, range(count)), *("rrrr" if in_registers else "l"), *"lbnn"]
        name = f"wgmma_n{width}_{a}_{b}{'_registers' * in_registers}"
        constants = WGMMA_TYPES.index(a), WGMMA_TYPES.index(b), width, in_registers
        yield _entry(name, text, ",".join(constraints), *constants, model="wgmma")
    yield _entry("wgmma_fence", "wgmma.fence.sync.aligned;")
    yield _entry("wgmma_commit", "wgmma.commit_group.sync.aligned;")
    yield _entry("wgmma_wait", "wgmma.wait_group.sync.aligned $0;", "n")
    # These emit nothing, but keep a register's writes before the fence and its reads after the wait. `take` also says
    # how many groups have been committed since the register's own.
    for kind, letter in (("f32", "f"), ("i32", "r")):
        yield _entry(f"wgmma_give_{kind}", "", f"={letter},0", 1, model="wgmma_give")
        yield _entry(f"wgmma_take_{kind}", "", f"={letter},0,n", model="wgmma_take")
    yield _entry("wgmma_give_operand", "", "=r,0", 0, model="wgmma_give")


def _pure(name: str, text: str, constraints: str) -> tuple[str, Intrinsic]:
    return name, Intrinsic(Effect.PURE, Ptx(text, constraints), Model(name), 90)


TABLE = dict(
    [
        *_synchronisation(),
        *_tensor_copies(),
        *_products(),
        ("descriptors", Intrinsic(Effect.PURE)),
        _pure("shared_offset", "mov.u32 $0, $1;", "=r,s"),
        _pure("cluster_rank", "mov.u32 $0, %cluster_ctarank;", "=r"),
        _pure("cluster_size", "mov.u32 $0, %cluster_nctarank;", "=r"),
    ]
)
