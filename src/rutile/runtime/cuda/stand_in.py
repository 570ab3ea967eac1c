"""Lets the GPU at hand stand in for another architecture, whose code it then runs within that one's limits.

The driver assembles the PTX of an older architecture as it is. For a newer one, LLVM would choose instructions that the
GPU lacks, such as sums of two floats at once. So its Tile kernels are lowered for that one, and emitted for this.
"""

from __future__ import annotations

from rutile import settings
from rutile.bundle import targets
from rutile.bundle.targets import Target
from rutile.errors import SetupError

_FEATURES = {"has_cp_async": "`cp.async`", "has_clusters": "clusters", "has_tma": "TMA", "has_wgmma": "`wgmma`"}


def chosen(name: str, capability: int, shared_bytes: int) -> Target | None:
    """Gives the architecture that RUTILE_RUN_AS has a GPU stand in for, if it names another than the GPU's own."""
    wanted, known = settings.run_as(), {each.name: each for each in targets.GPUS.values()}
    if wanted in (None, f"sm_{capability}") or capability < min(targets.GPUS):
        return None
    if wanted not in known:
        raise SetupError(f"RUTILE_RUN_AS is {wanted!r}; the choices are {', '.join(known)}")
    other, own = known[wanted], targets.architecture(capability)
    lacking = [word for feature, word in _FEATURES.items() if getattr(other, feature) and not getattr(own, feature)]
    if other.shared_bytes > shared_bytes:
        lacking.append(f"{other.shared_bytes >> 10} KB of shared memory for a block")
    if lacking:
        raise SetupError(f"RUTILE_RUN_AS is {wanted}, which has what {name} lacks: {', '.join(lacking)}")
    return other


def targets_as(other: Target, capability: int) -> list[str]:
    """Lists the targets that a GPU runs while it stands in for another, best first."""
    if other.number <= capability:
        return targets.gpu_targets(other.number)
    own = targets.gpu_targets(capability)
    return [targets.emulating(own[0], other.name), *own]
