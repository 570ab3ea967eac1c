"""Compiles the kernels of one crate: its own, and the instances that its host code launches."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rutile import settings
from rutile.bundle import cache
from rutile.bundle.model import Bundle, Options
from rutile.bundle.schedule import Schedule
from rutile.bundle.targets import Variant
from rutile.cargo import instances
from rutile.cargo.device_build import DeviceBuild
from rutile.cargo.units import DoesNotCompile, Unit
from rutile.compiler.driver import embedded, kernels
from rutile.compiler.driver.embedded import Declaration
from rutile.compiler.driver.kernels import Separated
from rutile.compiler.rustc import frontend
from rutile.compiler.rustc.frontend import Emitted
from rutile.compiler.rustc.support import Support
from rutile.errors import CompileError, SetupError
from rutile.loading import trust

_VULKAN = 'feature="vulkan"'


@dataclass
class Compiled:
    bundle: Bundle = field(default_factory=Bundle)
    keys: dict[str, int] = field(default_factory=dict)
    """The number by which the host asks for each kernel, by the kernel's name."""
    sources: str = ""
    """A digest of the crate's files."""
    declared: list[Declaration] = field(default_factory=list)
    """The kernels that the crate defines, generic ones included."""
    wanted: list[Declaration] = field(default_factory=list)
    """The kernels and instances in the bundle, some of which other crates may define."""


def compile_crate(unit: Unit, support: Support) -> Compiled:
    """Compiles all that a crate embeds, and notes in its unit what the device's build reached and read."""
    options, listed = Options(not settings.no_fmad(), settings.fast_math(), settings.debug()), instances.listed(unit)
    emitted, parts, compiled = _separate_and_note(unit, listed, options, support)
    with_vulkan = any(each.name == "cuda_core" and _VULKAN in each.values("--cfg") for each in unit.below.values())
    for part in parts:
        schedules = instances.schedules(unit.name, listed, part.declaration)
        compiled.bundle.merge(_compile_cached(part, emitted, options, support, schedules, with_vulkan))
    return compiled


def refusals(unit: Unit, support: Support) -> Iterator[str]:
    """Takes each of a crate's kernels through its front end, which has the race proof, and yields the errors."""
    options = Options(not settings.no_fmad(), settings.fast_math())
    emitted, parts, _ = _separate_and_note(unit, instances.listed(unit), options, support)
    for part in parts:
        try:
            key = cache.digest("accepted", _digest(part, emitted, support), repr(options))
            if not cache.read(key):
                with kernels.explained(part.declaration, emitted):
                    kernels.compile_separated(part, emitted, options, support)
                cache.write(key, Bundle())
        except CompileError as error:
            yield str(error)


def _separate_and_note(
    unit: Unit, listed: list[instances.Listed], options: Options, support: Support
) -> tuple[Emitted, list[Separated], Compiled]:
    unit.reached = sorted({name for each in (unit.earlier(), *unit.below.values()) if each for name in each.reached})
    emitted, parts, compiled = _separate(unit, listed, options, support)
    unit.device_files, unit.device_variables = [*emitted.inputs.files], [*emitted.inputs.environment]
    return emitted, parts, compiled


def compile_again(unit: Unit, sources: str, name: str, wanted: tuple[str, Variant], options: Options) -> Bundle:
    """Compiles one variant of one Tile kernel after the build. The process takes on the build's environment."""
    os.environ.update(unit.environment(), RUTILE_RUSTC=os.environ.get("RUTILE_RUSTC") or unit.rustc)
    support = Support.of(trust.trusted())
    changed = SetupError(f"the sources of `{unit.package}` have changed since it was built")
    try:
        emitted, parts, compiled = _separate(unit, [instances.Listed.parse(f"{unit.name}::{name}")], options, support)
    except DoesNotCompile:
        raise changed from None
    if compiled.sources != sources:
        raise changed
    part = next(part for part in parts if part.declaration.name == name)
    return embedded.compile_variant(part, emitted, options, support, wanted)


def _sources(emitted: Emitted) -> str:
    return cache.digest(sorted(emitted.inputs.files.items()))


def _separate(
    unit: Unit, listed: list[instances.Listed], options: Options, support: Support
) -> tuple[Emitted, list[Separated], Compiled]:
    """Runs rustc until it has made every listed instance, and each crate that kernels reach has a device build."""
    requests: tuple[tuple[str, str], ...] = ()
    while True:
        build = DeviceBuild(unit, unit.reached)
        unbuilt = {each.name for stem, each in unit.below.items() if stem not in build.units} - set(unit.reached)
        try:
            emitted = _emit(build, requests, options, support)
        except CompileError as error:
            # A library from a check lacks its code, and rustc says so where a build would leave a symbol.
            if lacking := set(re.findall(r"missing optimized MIR for .* crate `(\w+)`", str(error))) & unbuilt:
                unit.reached += sorted(lacking)
                continue
            raise
        declared = embedded.declared(emitted)
        if not requests and (requests := instances.requests(unit.name, listed, declared)):
            continue
        unit.has_generics = any(not each.entry and not each.is_tile for each in declared)
        wanted, keys = embedded.find_wanted(emitted)
        parts = list(kernels.separate(emitted, wanted, options))
        reached = {name for part in parts for name in embedded.crates_reached(part)} & unbuilt
        if not reached:
            return emitted, parts, Compiled(Bundle(), keys, _sources(emitted), declared, wanted)
        unit.reached += sorted(reached)


def _emit(build: DeviceBuild, requests: tuple[tuple[str, str], ...], options: Options, support: Support) -> Emitted:
    with frontend.start_crate(
        build.crate(), Path(build.root.folder), True, requests, support, options.debug
    ) as running:
        try:
            return running.finish()
        except CompileError as error:
            raise (error if requests else DoesNotCompile(str(error))) from None


def _digest(part: Separated, emitted: Emitted, support: Support) -> str:
    return cache.digest(
        embedded.digest(part, emitted), support.folder.name, cache.fingerprint("bundle", "cargo", "compiler")
    )


def _compile_cached(
    part: Separated, emitted: Emitted, options: Options, support: Support, schedules: list[Schedule], with_vulkan: bool
) -> Bundle:
    """Takes a kernel from the cache, or compiles it. An edit changes few kernels, so each has its own entry."""
    key = cache.digest(
        _digest(part, emitted, support),
        repr((options, schedules, settings.architectures(), settings.check(), embedded.default_cpus(support))),
        with_vulkan,
    )
    if bundle := cache.read(key):
        return bundle
    if settings.verbose():
        print(f"rutile: compiling kernel `{part.declaration.name}`", file=sys.stderr)
    bundle = embedded.compile_for_build(part, emitted, options, support, schedules, with_vulkan)
    cache.write(key, bundle)
    return bundle
