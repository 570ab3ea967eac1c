"""Application kernels in two sets. The compiler is tuned on one, and judged on the other.

Each kernel has a function of its name, which makes its inputs at a scale. The scale is about the number of threads, and
must be a power of four, from 1,024.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from rutile_benchmarks.kernels.applications import held_out, solvers_and_searches, stencils_and_walks, tuning
from rutile_benchmarks.kernels.applications.inputs import Application

FOLDER = Path(__file__).parent
TWINS = FOLDER.parent.parent / "peers" / "applications"
SCALE = 1 << 22
SETS: dict[str, Sequence[Callable[[int], Application]]] = {
    "tuning": tuning.ALL,
    "solvers_and_searches": solvers_and_searches.ALL,
    "stencils_and_walks": stencils_and_walks.ALL,
    "held_out": held_out.ALL,
}
"""The kernels, by the name of their sources. All but `held_out` belong to the tuning set."""
