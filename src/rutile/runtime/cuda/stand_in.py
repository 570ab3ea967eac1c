"""Lets the GPU at hand stand in for another architecture, whose code it then runs within that one's limits.

The driver assembles the PTX of an older architecture as it is. That of a newer one differs only in the line that names
its target, unless a kernel asks for one of the newer instructions, which the driver then refuses.
"""

from __future__ import annotations

import re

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


def retargeted(ptx: bytes, capability: int) -> bytes:
    """Names another architecture as the target of some PTX. A suffix such as `a` stays."""
    return re.sub(rb"(?m)^\.target sm_\d+", b".target sm_%d" % capability, ptx, count=1)
