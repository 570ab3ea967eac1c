"""Which of a kernel's compiled code runs on a device. `docs/bundles.md` has the rule, which every host follows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rutile.bundle import vulkan
from rutile.bundle.model import Bundle, Code, Kernel, code_name
from rutile.bundle.targets import DEFAULT_GPUS, GPUS, SMALL_GPU, Target, Variant, gpu_number, is_cpu, is_vulkan


def record_of(target: str) -> Target | None:
    """Gives the GPU that a target's code is shaped for. A target such as `cpu+sm_90` runs that code on the CPU."""
    if is_vulkan(target):
        return vulkan.parse(target)
    number = gpu_number(target.rpartition("+")[2])
    return GPUS[number] if number else None


def candidates(bundle: Bundle, kernel: Kernel, targets: Sequence[str], variant: Variant) -> Iterator[str]:
    """Yields the names of the code that could stand in for a variant on the first of the targets, best first.

    The variant counts for more than the architecture. Refusals are included, and so is code that does not fit.
    """
    if is_vulkan(targets[0]):
        targets = _vulkan_targets(bundle, targets[0])
    for each in dict.fromkeys([variant, variant.partition("+")[0], "general"]):
        for target in targets:
            code = bundle.code.get(name := code_name(kernel, target, each))
            if code is None or (code.is_specific and target != targets[0]):
                continue
            if not (code.descriptors and "tma=0" in variant):
                yield name


def _vulkan_targets(bundle: Bundle, own: str) -> list[str]:
    """Lists a Vulkan device's target, and then the others in a bundle that it can run, best first."""
    present = dict.fromkeys(name.partition("/")[0] for name in bundle.code if is_vulkan(name))
    usable = [name for name in present if vulkan.parse(own).runs(vulkan.parse(name))]
    return list(dict.fromkeys([own, *sorted(usable, key=lambda name: vulkan.parse(name).rank, reverse=True)]))


def fits(code: Code, target: str) -> bool:
    """Tells whether a target has the shared memory that some code needs."""
    record = None if is_cpu(target) else record_of(target)
    return record is None or code.needed_shared_bytes <= record.shared_bytes


def choose(bundle: Bundle, kernel: Kernel, targets: Sequence[str], variant: Variant) -> str | None:
    """Names the best code in a bundle that can run as a variant on the first of the targets."""
    names = candidates(bundle, kernel, targets, variant)
    return next((name for name in names if not bundle.code[name].refusal and fits(bundle.code[name], targets[0])), None)


def for_small_gpus(bundle: Bundle, kernel: Kernel, built: Iterable[tuple[str, Variant]]) -> list[tuple[str, Variant]]:
    """Lists what a build for the default GPUs must add, where its code for sm_80 is too large for some later ones."""
    pairs = list(built)
    if not {target for target, _ in pairs}.issuperset(DEFAULT_GPUS):
        return []
    return [
        (SMALL_GPU, variant)
        for target, variant in pairs
        if target == "sm_80"
        and (SMALL_GPU, variant) not in pairs
        and not fits(bundle.code[code_name(kernel, target, variant)], SMALL_GPU)
    ]
