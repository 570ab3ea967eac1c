"""Source code, compiled a piece at a time as the pieces are asked for, and kept in the cache.

One entry holds a source's plain kernels, and each generic instance has its own. An entry starts with the shared IR, and
gains code for a target when a kernel is first needed there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rutile import settings
from rutile.bundle import cache, choice, targets
from rutile.bundle.instances import alternatives, find_instance, split_schedule
from rutile.bundle.model import (
    WRITTEN_MEANWHILE,
    Bundle,
    Code,
    GenericKernel,
    Inputs,
    Kernel,
    Options,
    code_name,
    instance_name,
    ir_name,
    scheduler_name,
)
from rutile.bundle.schedule import Schedule
from rutile.bundle.targets import Variant
from rutile.bundle.variants import scheduled as scheduled_variant
from rutile.compiler.driver.request import Request
from rutile.compiler.rustc import toolchain
from rutile.errors import CompileError, SetupError
from rutile.runtime import progress


class Source(NamedTuple):
    """Rust source: a file, a crate, or text."""

    path: Path | None
    """A file or a crate's folder. None for text."""
    content: bytes
    """The contents of the file, or of the crate's manifest."""
    label: str = "source.rs"
    """The file name that text goes by."""

    @property
    def name(self) -> str:
        return self.path.name if self.path else self.label

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        """Gives a path that rustc can read, which for text is a temporary file."""
        if self.path:
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="rutile-") as folder:
            Path(folder, self.name).write_bytes(self.content)
            yield Path(folder, self.name)


def run_compiler(request: Request) -> Bundle:
    """Runs a request in the compiler's process, with a toolchain that has passed its trial."""
    from rutile.compiler.driver import client
    from rutile.loading import trust

    return client.run(dataclasses.replace(request, toolchain=trust.trusted()))


def _compile_steady(request: Request, home: Path) -> Bundle:
    """Compiles a source, and once more if a file's time says that it was written while rustc read it.

    That time may only be ahead of our clock, as a file server's can be. The second run goes by the contents.
    """
    bundle = run_compiler(request)
    if WRITTEN_MEANWHILE not in bundle.inputs.files.values():
        return bundle
    before = {name: cache.file_hash(home / name) for name in bundle.inputs.files}
    bundle = run_compiler(request)
    for name, known in bundle.inputs.files.items():
        if known == WRITTEN_MEANWHILE and cache.file_hash(home / name) == before.get(name):
            bundle.inputs.files[name] = before[name]
    return bundle


@contextlib.contextmanager
def _compiling(key: str, subject: str) -> Iterator[None]:
    """Locks an entry and shows progress. The wait may also be for another process, which compiles the same."""
    with progress.shown(f"Compiling {subject}"), cache.locked(key):
        yield


def every_variant(names: Sequence[str]) -> tuple[tuple[str, Variant], ...]:
    """Pairs each of some targets with each variant that is built ahead of time for it."""
    parsed = dict.fromkeys(map(targets.parse_target, names))
    return tuple((target, variant) for target in parsed for variant in targets.variants(target))


def _with_real_paths(ptx: bytes, source: Path | None) -> bytes:
    """Makes the paths in PTX absolute, so that a profiler finds the source.

    An entry's paths are relative, to the source's folder or its workspace.
    """

    if source is None:
        return ptx

    def place(match: re.Match[bytes]) -> bytes:
        files = (folder / os.fsdecode(match[2]) for folder in (source, *source.parents))
        found = os.fsencode(next(filter(os.path.isfile, files), ""))
        return match[1] + found if re.fullmatch(rb"[ !#-\[\]-~]+", found) else match[0]  # PTX is plain ASCII.

    return re.sub(rb'(\t\.file\t\d+ ")\./([^"]*)', place, ptx)


def _is_part_of(part: Inputs, whole: Inputs) -> bool:
    """Tells whether an instance read only what its source did. It may have left some modules out."""
    return part.files.items() <= whole.files.items() and part.environment.items() <= whole.environment.items()


def scheduler() -> bytes:
    """Gives the CPU device's scheduler, which is the same for all sources, and compiles it if need be."""
    key = cache.scheduler_key()
    if (bundle := cache.read(key)) is None:
        with _compiling(key, "the CPU device"):
            if (bundle := cache.read(key)) is None:
                cache.write(key, bundle := run_compiler(Request(scheduler=True)))
    return bundle.blobs[scheduler_name()]


_remembered_scheduler = functools.cache(scheduler)


class Cached:
    """The `Provider` of source code."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.options = source, dataclasses.replace(options, without=settings.without())
        self._is_crate = bool(source.path and source.path.is_dir())
        self._entries: dict[str, tuple[str, Bundle]] = {}
        self._cargo_settings = self._read_cargo_settings()
        self.bundle = self._entry(())
        content = hashlib.sha256(source.content).hexdigest()
        files = sorted(self.bundle.inputs.files.items())
        content += self._cargo_settings + " ".join(options.features)
        self.identity = cache.digest(content, files, options.fuse, options.fast_math)

    def _read_cargo_settings(self) -> str:
        if not self._is_crate or not self.source.path:
            return ""
        from rutile.compiler.rustc import cargo_config

        return cargo_config.digest(self.source.path)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles a file that reads no other as its text, so that it need not exist where it arrives."""
        source = self.source
        stands_alone = not self._is_crate and not self.bundle.inputs.files
        return (
            Cached,
            (Source(None, source.content, source.name) if stands_alone else source, self.options),
            self.identity,
        )

    def __setstate__(self, identity: str) -> None:
        if identity != self.identity:
            raise self._changed()

    def instance(self, generic: GenericKernel, arguments: str) -> Kernel:
        name = instance_name(generic.name, arguments)
        if name not in self._entries:
            self._entry(((generic.identity, arguments),))
        return self._entries[name][1].kernels[name]

    def code(self, kernel: Kernel, targets: Sequence[str], variant: Variant) -> tuple[Code, bytes]:
        key, bundle = self._entries[kernel.name]
        name = code_name(kernel, targets[0], variant)
        if kernel.launch.tiled:  # Which variants a Tile kernel needs is known only at its launches.
            prebuilt = dict.fromkeys((target, variant) for target, _ in every_variant(settings.prebuild()))
            self._complete(key, bundle, tuple(prebuilt), [kernel])
        if name not in bundle.code and toolchain.locate() is None:
            name = choice.choose(bundle, kernel, targets, variant) or name
        if name not in bundle.code:
            self._add_code(key, bundle, [kernel], ((targets[0], variant),))
        blob = bundle.blobs[name]
        return bundle.code[name], _with_real_paths(blob, self.source.path) if name.startswith("sm_") else blob

    def scheduler(self) -> bytes:
        return _remembered_scheduler()

    def export(self, instances: Sequence[str], wanted: tuple[tuple[str, Variant], ...]) -> Bundle:
        """Makes a bundle that stands alone. An instance is written `scale<f32, 4|8>`, or `matmul<bf16>+warps=8`."""
        bundle = Bundle(
            self.source.name,
            self.options,
            Inputs(self.bundle.inputs.toolchain),
            generics=self.bundle.generics,
            constants=self.bundle.constants,
        )
        chosen = [(kernel, Schedule()) for kernel in self.bundle.kernels.values()]
        spelt_out = [each for instance in instances for each in alternatives(instance)]
        for name, schedule in map(split_schedule, spelt_out):
            plain = [k for k in self.bundle.kernels.values() if f"::{k.name}".endswith(f"::{name}") and str(schedule)]
            chosen.append((plain[0] if len(plain) == 1 else self.named_instance(name), schedule))
        for kernel, schedule in chosen:
            if str(schedule) and not kernel.launch.tiled:
                raise CompileError(f"`{kernel.name}` is no Tile kernel, so it takes no schedule")
            key, entry = self._entries[kernel.name]
            scheduled = [
                (target, scheduled_variant(variant, schedule)) for target, variant in wanted if variant == "aligned"
            ]
            own = tuple(dict.fromkeys([*wanted, *scheduled]))
            self._complete(key, entry, own, [kernel] if str(schedule) else None)
            if smaller := tuple(choice.for_small_gpus(entry, kernel, own)):
                self._complete(key, entry, smaller, [kernel])
                own += smaller
            bundle.kernels[kernel.name] = kernel
            for target, variant in own:
                name = code_name(kernel, target, variant)
                bundle.code[name], bundle.blobs[name] = entry.code[name], entry.blobs[name]
            codes = [bundle.code[code_name(kernel, *each)] for each in wanted]
            if codes and all(code.refusal for code in codes):
                raise CompileError(codes[0].refusal)
        if any(targets.is_cpu(target) for target, _ in wanted):
            bundle.blobs[scheduler_name()] = scheduler()
        return bundle

    def compiled_so_far(self, kernel: Kernel) -> Bundle:
        """Gives a bundle with all the code of one kernel that is at hand."""
        return self._entries[kernel.name][1].part_of(kernel) if kernel.name in self._entries else Bundle()

    def named_instance(self, name: str) -> Kernel:
        return self.instance(*self.parse_instance(name))

    def parse_instance(self, name: str) -> tuple[GenericKernel, str]:
        return find_instance(self.bundle.generics, name, self.source.name)

    def _complete(
        self, key: str, bundle: Bundle, wanted: tuple[tuple[str, Variant], ...], only: list[Kernel] | None = None
    ) -> None:
        """Compiles what an entry lacks of the wanted code, for all its kernels or `only` some."""
        kernels = only or bundle.kernels.values()
        if lacking := [k for k in kernels if any(code_name(k, *each) not in bundle.code for each in wanted)]:
            self._add_code(key, bundle, lacking, wanted)

    def _entry(self, instances: tuple[tuple[str, str], ...]) -> Bundle:
        """Reads or compiles the entry of the plain kernels, or that of some instances."""
        source = self.source
        version = cache.fingerprint("bundle", "compiler", "crates")
        name = self._cargo_settings if self._is_crate else source.name
        key = cache.digest(version, name, hashlib.sha256(source.content).hexdigest(), repr(self.options), instances)
        prebuilt = every_variant(settings.prebuild())
        if (bundle := self._read(key)) is None:
            with _compiling(key, source.name):
                if (bundle := self._read(key)) is None:
                    bundle = self._compile(Request(None, self.options, instances, targets=prebuilt))
                    cache.write(key, bundle)
        if instances and not _is_part_of(bundle.inputs, self.bundle.inputs):
            raise self._changed()
        for kernel in bundle.kernels:  # Another thread may have come first, and be adding code to its entry.
            self._entries.setdefault(kernel, (key, bundle))
        self._complete(key, bundle, prebuilt)
        if any(targets.is_cpu(target) for target, _ in prebuilt):
            scheduler()
        return bundle

    def _read(self, key: str) -> Bundle | None:
        """Reads an entry, unless it is stale.

        The toolchain and a debug build's folder count only where there is Rust.
        """
        bundle, path = cache.read(key), self.source.path
        home = path if path and self._is_crate else (path or Path()).parent
        if bundle is None or cache.changed_input(bundle.inputs, home):
            return None
        if (found := toolchain.find()) is None:
            return bundle
        has_moved = path is not None and bundle.inputs.folder not in ("", str(home))
        return None if has_moved or found.identity != bundle.inputs.toolchain else bundle

    def _compile(self, request: Request) -> Bundle:
        """Compiles the source, and refuses the result if the source is no longer the one that was loaded."""
        with self.source.on_disk() as path:
            bundle = _compile_steady(dataclasses.replace(request, source=path), path if self._is_crate else path.parent)
        known = bundle.inputs.files.pop("Cargo.toml" if self._is_crate else self.source.name, None)
        is_same = known == hashlib.sha256(self.source.content).hexdigest()
        if not is_same or self._read_cargo_settings() != self._cargo_settings:
            raise self._changed()
        return bundle

    def _changed(self) -> CompileError:
        return CompileError(
            f"{self.source.path or self.source.name} or something that it reads has changed since it was loaded; "
            "load it again"
        )

    def _add_code(
        self, key: str, bundle: Bundle, kernels: list[Kernel], wanted: tuple[tuple[str, Variant], ...]
    ) -> None:
        """Adds code to an entry, from another process's work on it or else from the compiler."""
        with _compiling(key, f"{self.source.name} for {', '.join(dict(wanted))}"):
            stored = cache.read(key)
            is_ours = stored is None or stored.inputs == bundle.inputs
            if stored and is_ours:
                bundle.merge(stored)
            if all(code_name(kernel, *each) in bundle.code for kernel in kernels for each in wanted):
                return
            from rutile.loading import trust

            if (found := trust.trusted()).identity != bundle.inputs.toolchain:
                raise SetupError(
                    f"Rust has changed to {found.identity} since {self.source.name} was loaded; load it again"
                )
            part = Bundle(
                options=self.options,
                kernels={k.name: k for k in kernels},
                blobs={ir_name(k): bundle.blobs[ir_name(k)] for k in kernels},
            )
            bundle.merge(run_compiler(Request(compiled=part, targets=wanted)))
            if is_ours:
                cache.write(key, bundle)
