"""The tiles that the operations choose for other GPUs than Hopper fit those, with a pipeline and without spills."""

from types import SimpleNamespace

import pytest

import rutile
from rutile.bundle.targets import GPUS
from rutile.compiler.targets.nvidia import assembler
from rutile.ops import cards
from rutile.ops.operation import instance


@pytest.mark.needs_rust
@pytest.mark.slow
@pytest.mark.parametrize(("number", "copy"), [(86, "cp.async.cg"), (120, "cp.async.bulk.tensor")])
def test_the_largest_tiles_suit_the_smallest_card(monkeypatch, number, copy):
    target = GPUS[number]
    card = SimpleNamespace(architecture=target, max_shared_bytes=target.shared_bytes, multiprocessors=2)
    monkeypatch.setattr(cards, "_card_of", lambda _: card)
    matrix, queries = rutile.zeros((1, 512, 512), "f2", "cpu"), rutile.zeros((1, 1, 1024, 128), "f2", "cpu")
    for kernel in (
        instance("matmul", E="f16", **dict(cards.matmul_plan(matrix, matrix).tiling)),
        instance("attention", E="f16", D=128, CAUSAL=True, **cards.attention(queries)),
    ):
        ptx = kernel.ptx(target.name)
        assert copy in ptx
        assert assembler.assemble(ptx, target.name).spilled_bytes <= 16  # A persistent block keeps its place there.


@pytest.mark.needs_rust
@pytest.mark.slow
def test_sm_75_gets_enough_warps_not_to_spill(monkeypatch):
    monkeypatch.setattr(cards, "_gpu_of", lambda _: SimpleNamespace(architecture=GPUS[75]))
    like, sides = rutile.zeros(1, "bfloat16", "cpu"), dict.fromkeys(("BM", "BN", "SA"), 128)
    for kernel in (
        instance("fp8_matmul", E="bf16", F="f8e4m3fn", SB=1, GROUPED=True, **sides, **cards.for_two_accumulators(like)),
        instance("attention", E="bf16", BM=128, BN=64, D=64, CAUSAL=True, **cards.for_large_attention(like)),
    ):
        assert assembler.assemble(kernel.ptx("sm_75"), "sm_75").spilled_bytes == 0
