"""Compiles a model's kernels ahead of its first step, and keeps them in a bundle for machines without Rust."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rutile import outputs
from rutile.bundle import archive, cache, targets
from rutile.bundle.model import Bundle, Kernel, scheduler_name
from rutile.errors import SetupError
from rutile.loading.api import open_source
from rutile.loading.built import Built
from rutile.loading.preloaded import Preloaded
from rutile.ops import operation
from rutile.runtime.launch import precompiling
from rutile.runtime.launch.module import Module


@contextlib.contextmanager
def precompile(bundle: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Compiles in parallel every kernel that the body of a `with` launches, and launches none. Operations give zeros.

    With `bundle`, it also writes the kernels of the operations to that file, for `load_bundle`.
    """
    path = None if bundle is None else _path(bundle)
    if path:
        outputs.require_replaceable(path, archive.is_bundle)
    with precompiling.precompiling() as kernels:
        yield
    if path:
        outputs.write(path, archive.to_bytes(_bundle_of(kernels)), archive.is_bundle)


def load_bundle(bundle: str | os.PathLike[str]) -> None:
    """Has the operations take their kernels from a bundle that `precompile` wrote. They compile what it lacks."""
    built = open_source(path := _path(bundle))
    if not isinstance(built, Built) or built.bundle.inputs.files != _sources():
        raise SetupError(f"{path} is not a bundle of this version's operations; write one with `ops.precompile`")
    provider = Preloaded(built, operation.SOURCE, "add the calls that need it to `ops.precompile`")
    operation.use_kernels(Module(provider, None, None))


def _path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise SetupError(f"a bundle is given by its path, not as a {type(given).__name__}")
    return Path(os.fsdecode(given)).expanduser()


def _sources() -> dict[str, str]:
    """Hashes the operations' Rust. Their Python suits only the kernels of its own version."""
    return {path.name: cache.file_hash(path) for path in sorted(operation.SOURCE.parent.rglob("*.rs"))}


def _bundle_of(kernels: Iterable[Kernel]) -> Bundle:
    provider = operation.kernels().__getstate__().provider
    own = provider.bundle
    inputs = dataclasses.replace(own.inputs, files=_sources())
    bundle = Bundle(own.source, own.options, inputs, dict(own.kernels), own.generics, own.constants)
    for kernel in kernels:
        bundle.merge(provider.compiled_so_far(kernel))
    if any(targets.is_cpu(name.partition("/")[0]) for name in bundle.code):
        bundle.blobs[scheduler_name()] = provider.scheduler()
    return bundle
