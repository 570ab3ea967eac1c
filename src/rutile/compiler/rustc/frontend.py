"""Gets a crate's IR from rustc.

Two runs go side by side. One gives the code, with source lines only. The other has full debug information, which is
read for the layouts of parameters, and is the code of a debug build.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rutile import settings
from rutile.bundle import cache
from rutile.bundle.model import WRITTEN_MEANWHILE, Inputs
from rutile.compiler.llvm.constants import constant_bytes
from rutile.compiler.llvm.module import Module
from rutile.compiler.rustc import invoke, standard_library
from rutile.compiler.rustc.crate import Crate, lone_file
from rutile.compiler.rustc.support import Support
from rutile.errors import CompileError


@dataclass(frozen=True)
class Emitted:
    """What rustc made of a crate."""

    code: Module
    layouts: Module
    dependencies: list[Module]
    folder: Path
    """What the source paths in the IR are relative to."""
    inputs: Inputs
    with_all_calls: Callable[[], Emitted | None] = lambda: None
    """Gives the same crate with no function inlined by rustc, and with its dependencies linked in. That takes another
    run, so it is None if the sources have changed since."""
    foreign: list[str] = field(init=False, default_factory=list)
    """The PTX of CUDA C++ functions that the crates name."""

    def __post_init__(self) -> None:
        for module in (self.code, *self.dependencies):
            named = (variable for variable in module.globals() if "__RUTILE_PTX" in variable.name)
            self.foreign.extend((constant_bytes(module, each) or b"").decode(errors="replace") for each in named)


@dataclass(frozen=True)
class Running:
    """The two runs of rustc on a crate, which have started."""

    crate: Crate
    home: Path
    is_cargo: bool
    support: Support
    outputs: Path
    started: int
    runs: list[subprocess.Popen[str]]
    debug: bool
    instances: Sequence[tuple[str, str]]

    def finish(self) -> Emitted:
        """Waits for rustc, and reads its IR."""
        self.support.load_llvm()
        for run in self.runs:
            if diagnostics := invoke.failure(run):
                if "tried to allocate more memory than available" in diagnostics:
                    raise MemoryError(diagnostics)
                raise CompileError(diagnostics)
        code, layouts = (
            Module.read(next((self.outputs / name).glob("*.bc")).read_bytes()) for name in ("code", "layouts")
        )
        dependencies = [Module.read(path.read_bytes()) for path in self.crate.dependencies]
        for module in (code, *dependencies):
            standard_library.retarget(module)
        if self.debug:  # A debug build takes its code from this module.
            standard_library.retarget(layouts)
        inputs = self._inputs()
        again = functools.cache(functools.partial(self._with_all_calls, inputs))
        return Emitted(code, layouts, dependencies, self.crate.folder, inputs, again)

    def _with_all_calls(self, inputs: Inputs) -> Emitted | None:
        crate = replace(self.crate, overrides=[*self.crate.overrides, "-Zinline-mir=no"])
        with start_crate(crate, self.home, self.is_cargo, self.instances, self.support, self.debug) as running:
            emitted = running.finish()
        while emitted.dependencies:
            emitted.code.link(emitted.dependencies.pop(0))
        return emitted if emitted.inputs == inputs else None

    def _inputs(self) -> Inputs:
        files, variables = invoke.read_dependencies(next((self.outputs / "code").glob("*.d")), self.crate.folder)
        hashes = {}
        for path in (*files, *self.crate.files):
            if not path.is_relative_to(settings.cache_folder() / "cargo"):
                known = cache.file_hash(path)
                # rustc may have read what was there before, so such an entry must never be a hit.
                is_racy = path in files and known and self.started < path.stat().st_ctime_ns <= time.time_ns()
                hashes[self._name(path)] = WRITTEN_MEANWHILE if is_racy else known
        environment = {name: os.environ.get(name) for name in (*variables, *self.crate.variables)}
        return Inputs(self.support.toolchain.identity, hashes, environment, str(self.home) if self.debug else "")

    def _name(self, path: Path) -> str:
        """Names an input by a relative path, so that a source can move.

        What a lone file names by an absolute path does not move with it.
        """
        return os.path.relpath(path, self.home) if self.is_cargo or path.is_relative_to(self.home) else str(path)


@contextlib.contextmanager
def start(
    source: Path,
    instances: Sequence[tuple[str, str]],
    support: Support,
    debug: bool = False,
    features: Sequence[str] = (),
) -> Iterator[Running]:
    """Starts rustc on a Rust file, or on a crate's folder once its dependencies are built."""
    with contextlib.ExitStack() as stack:
        if source.is_dir():
            from rutile.compiler.rustc import cargo

            target = cargo.target_folder(source, support)
            stack.enter_context(cache.locked(target.name))
            crate, home = cargo.build_dependencies(source, support, target, features), source
        else:
            crate, home = lone_file(source, support), source.parent
        yield stack.enter_context(start_crate(crate, home, source.is_dir(), instances, support, debug))


@contextlib.contextmanager
def start_crate(
    crate: Crate, home: Path, is_cargo: bool, instances: Sequence[tuple[str, str]], support: Support, debug: bool
) -> Iterator[Running]:
    with contextlib.ExitStack() as stack:
        outputs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rutile-")))
        environment = {**crate.environment, "RUTILE_INSTANCES": "\n".join(map("\t".join, instances))}
        command = [*crate.command, *invoke.DEVICE_FLAGS, *crate.overrides, "--color=never"]
        command += _naming_files(instances)
        (outputs / "code").mkdir()
        started = time.time_ns()
        flags = {"code": ["--emit=dep-info"], "layouts": invoke.describing_flags(crate.folder.resolve(), debug)}
        runs = [
            stack.enter_context(
                invoke.start([*command, *own, f"--out-dir={outputs / name}"], crate.folder, environment)
            )
            for name, own in flags.items()
        ]
        yield Running(crate, home, is_cargo, support, outputs, started, runs, debug, instances)


def _naming_files(instances: Sequence[tuple[str, str]]) -> list[str]:
    """Tells a source which files have the instances that are compiled, so that it can leave other modules out."""
    places = (identity.partition("@")[2].rsplit(":", 2)[0] for identity, _ in instances)
    stems = sorted({Path(place).stem for place in places})
    named = [f'--cfg=rutile_instances_of="{stem}"' for stem in stems if stem.isidentifier()]
    return ["--cfg=rutile_instances", *named] if instances else []
