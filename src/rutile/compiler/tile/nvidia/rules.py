"""The functions that emit the operations whose instructions are NVIDIA's."""

from __future__ import annotations

from rutile.compiler.tile.codegen.gpu import Rules
from rutile.compiler.tile.ir import asynchronous as ops
from rutile.compiler.tile.ir.clusters import Fetch, Publish
from rutile.compiler.tile.ir.operations import Mma
from rutile.compiler.tile.ir.shared import AsyncFence
from rutile.compiler.tile.ir.steps import MmaStep, ReadFactors
from rutile.compiler.tile.nvidia import cast_codegen, casts, clusters, cp_async, mma_sync, tma_codegen, wgmma_codegen

RULES: Rules = {
    Mma: mma_sync.multiply,
    MmaStep: mma_sync.multiply_step,
    ReadFactors: mma_sync.read_factors,
    casts.Cast: cast_codegen.cast,
    Publish: clusters.publish,
    Fetch: clusters.fetch,
    ops.CopyAsync: cp_async.copy_async,
    ops.CommitCopies: cp_async.commit_copies,
    ops.WaitCopies: cp_async.wait_copies,
    ops.SetUp: tma_codegen.set_up,
    ops.Fill: tma_codegen.fill,
    ops.Acquire: tma_codegen.acquire,
    ops.Release: tma_codegen.release,
    ops.Send: tma_codegen.send,
    ops.Receive: tma_codegen.receive,
    ops.StartReduce: tma_codegen.start_reduce,
    ops.FinishReduce: tma_codegen.finish_reduce,
    ops.BulkStore: tma_codegen.bulk_store,
    ops.BulkSum: tma_codegen.bulk_sum,
    ops.WaitStores: tma_codegen.wait_stores,
    AsyncFence: tma_codegen.async_fence,
    ops.MmaOperands: wgmma_codegen.mma_operands,
    ops.IssueMma: wgmma_codegen.issue_mma,
    ops.WaitMma: wgmma_codegen.wait_mma,
    ops.ToAccumulator: wgmma_codegen.to_accumulator,
    ops.FromAccumulator: wgmma_codegen.from_accumulator,
    ops.ClearDeferred: wgmma_codegen.clear_deferred,
    ops.Defer: wgmma_codegen.defer,
    ops.DeferredStage: wgmma_codegen.deferred_stage,
    ops.Resume: wgmma_codegen.resume,
    ops.TakeTurn: wgmma_codegen.take_turn,
    ops.PassTurn: wgmma_codegen.pass_turn,
}
