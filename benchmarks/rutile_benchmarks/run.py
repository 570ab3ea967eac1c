"""Runs the parts of the benchmark, and prints the table."""

from __future__ import annotations

from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from rutile import outputs
from rutile.errors import SetupError
from rutile.runtime.cuda import driver
from rutile_benchmarks import chart
from rutile_benchmarks.machine import Unavailable, require_gpu
from rutile_benchmarks.parts import (
    applications,
    array_ops,
    cards,
    cargo,
    checker,
    edits,
    gradients,
    host,
    irregular,
    llama,
    matmuls,
    primitives,
    raw,
    runtime,
    safety,
    sequences,
    shapes,
    simt,
    tiles,
    training,
    vulkan,
    vulkan_host,
)

PARTS = {
    "kernels": simt.kernels,
    "applications": applications.applications,
    "launch": simt.launch,
    "compile": host.compile_time,
    "start": host.start,
    "cargo-rebuild": cargo.rebuild,
    "cargo-launch": cargo.launch,
    "cpu": host.cpu,
    "scaling": host.scaling,
    "proofs": safety.proofs,
    "unsafe-twins": safety.unsafe_baselines,
    "checker": checker.cost,
    "primitives": primitives.passes,
    "sorts": primitives.sorts,
    "along-axes": array_ops.along_axes,
    "waiting-ops": array_ops.waiting,
    "copies": tiles.copies,
    "rows": tiles.rows,
    "long-rows": tiles.long_rows,
    "gemm": matmuls.gemm,
    "tilings": matmuls.tilings,
    "variants": matmuls.variants,
    "attention": matmuls.attention,
    "attention-backward": gradients.attention,
    "backward": gradients.others,
    "changed-attention": matmuls.changed_attention,
    "edits": edits.edits,
    "random-matmuls": shapes.matmuls,
    "decoding": sequences.decoding,
    "packed-attention": sequences.packed,
    "atomic-backward": sequences.atomic_backward,
    "llama": llama.decoding,
    "irregular": irregular.irregular,
    "narrow-numbers": irregular.narrow_numbers,
    "training": training.step,
    "tile-launch": matmuls.launch,
    "mma-sync": cards.mma_sync,
    "raw-product": raw.gemm,
    "recordings": runtime.recordings,
    "ops-calls": runtime.calls,
    "pinned-copies": runtime.copies,
    "first-step": runtime.first_step,
    "vulkan-kernels": vulkan.kernels,
    "vulkan-rows": vulkan.rows,
    "vulkan-gemm": vulkan.gemm,
    "vulkan-llama": vulkan.decoding,
    "vulkan-launch": vulkan_host.launch,
    "cpu-product": tiles.cpu_matmul,
    "tile-compile": tiles.compile_time,
}


def run(only: list[str], picture: Path | None) -> None:
    """Runs the parts that `only` names, or all of them, and draws a chart if `picture` names a file."""
    if unknown := set(only) - PARTS.keys():
        raise SetupError(f"the benchmark has no part {min(unknown)!r}; its parts are {', '.join(PARTS)}")
    if picture:
        outputs.require_replaceable(picture, chart.is_chart)
    figures = [Column(name, justify="right") for name in ("Rutile", "Its time", "Ratio")]
    table = Table("Work", figures[0], "Peer", *figures[1:], box=None)
    console, charted = Console(width=140), []
    for name in only or PARTS:
        try:
            with console.status(f"Timing: {name}"):
                for row in PARTS[name]():
                    ours, theirs = (_show(value, row.unit) for value in (row.ours, row.theirs))
                    table.add_row(row.work, ours, row.peer, theirs, f"{row.ours / row.theirs:.3f}")
                    if row.charted:
                        charted.append(row)
        except Unavailable as reason:
            console.print(f"Skipped {name}: {reason}.", highlight=False)
    if driver.device_count():
        console.print(f"GPU: {require_gpu().name}", highlight=False)
    console.print(table)
    if picture:
        place = f", on an {require_gpu().name}" if driver.device_count() else ""
        outputs.write(picture, chart.draw(chart.TITLE + place, charted).encode(), chart.is_chart)


def _show(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:.0f} {unit}"
    if value >= 1:
        return f"{value:.4g} s"
    if value >= 1e-4:
        return f"{value * 1e3:.4g} ms"
    return f"{value * 1e6:.4g} µs"
