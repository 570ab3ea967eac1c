"""What is built once for each toolchain: our crates, and the standard library's code as bitcode."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rutile import settings
from rutile.bundle import cache
from rutile.compiler.llvm import library
from rutile.compiler.llvm.api import LlvmError as LlvmError
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op
from rutile.compiler.rustc import invoke, standard_library
from rutile.compiler.rustc.packages import CRATES
from rutile.compiler.rustc.toolchain import Toolchain
from rutile.errors import SetupError


@dataclass(frozen=True)
class Support:
    toolchain: Toolchain
    folder: Path
    target: str
    """The Rust target that kernels take their layouts from. Another machine's has no crates here: Cargo builds them."""

    @classmethod
    def of(cls, toolchain: Toolchain, target: str = "") -> Support:
        target = target or toolchain.host
        key = cache.digest(toolchain.identity, target, cache.fingerprint("crates", "compiler/rustc", "compiler/llvm"))
        support = cls(toolchain, settings.cache_folder() / "support" / key, target)
        cache.note_use(support.folder)
        if not cache.is_intact(support.folder):
            with cache.locked(key):
                if not cache.is_intact(support.folder):
                    shutil.rmtree(support.folder, ignore_errors=True)
                    cache.writable(f"support/{key}")
                    build = support._build if support.is_native else support._build_for_target
                    build()
        return support

    @property
    def is_native(self) -> bool:
        return self.target == self.toolchain.host

    @property
    def processor(self) -> str:
        return self.target.partition("-")[0]

    def load_llvm(self) -> None:
        library.load(self.toolchain.llvm())

    def bitcode(self, name: str) -> Module:
        """Reads a library for linking, which takes only what the other module uses."""
        return Module.read((self.folder / f"{name}.bc").read_bytes(), lazily=True)

    def externs(self, *names: str) -> list[str]:
        files = {"cuda_macros": "libcuda_macros.so", "std": "std/libstd.rlib", "core": "core/libcore.rlib"}
        return [
            f"-Ldependency={self.folder}",
            *(f"--extern={n}={self.folder / files.get(n, f'lib{n}.rlib')}" for n in names),
        ]

    def crates(self) -> list[Path]:
        """Lists the bitcode of the crates that kernels import."""
        return [self.folder / "cuda_device.bc", self.folder / "cutile.bc"]

    def build_scheduler(self, optimises: bool = True, linker: str = "") -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--crate-type=cdylib", f"-Copt-level={3 if optimises else 0}", "-Cdebug-assertions=off"]
            flags += ["-Cpanic=abort", *self._linking(linker)]
            _wait(self._start("cpu", "rutile_cpu", *flags, f"--out-dir={folder}"))
            return Path(folder, "librutile_cpu.so").read_bytes()

    def _linking(self, linker: str = "") -> list[str]:
        return [f"-Clinker={linker or self.toolchain.c_linker()}", "-Cstrip=symbols"]

    def _start(self, crate: str, name: str, *flags: str) -> subprocess.Popen[str]:
        common = (
            "--edition=2024",
            f"--crate-name={name}",
            f"--remap-path-prefix={CRATES}=/rutile",
            "-Cmetadata=rutile",
            f"--target={self.target}",
        )
        return invoke.start([self.toolchain.rustc, str(CRATES / crate / "src" / "lib.rs"), *common, *flags], CRATES)

    def _start_library(self, crate: str, name: str, *flags: str, subfolder: str = "") -> subprocess.Popen[str]:
        output = ("--crate-type=rlib", "--emit=link", "-Clinker-plugin-lto", f"--out-dir={self.folder / subfolder}")
        return self._start(crate, name, *invoke.DEVICE_FLAGS, *output, *flags)

    def _build(self) -> None:
        self.load_llvm()
        out = f"--out-dir={self.folder}"
        macros = self._start(
            "macros", "cuda_macros", "--crate-type=proc-macro", "--extern=proc_macro", *self._linking(), out
        )
        _wait(self._start_routines())
        self._check_barriers_survive()
        _wait(macros)
        device = self._start_library("device", "cuda_device", *self.externs("cuda_macros"))
        self._write_libraries()
        _wait(device)
        externs = self.externs("cuda_macros", "cuda_device")
        rest = [
            self._start_library("tile", "cutile", *externs),
            self._start_library("intrinsics", "cuda_intrinsics", *externs),
            self._start_library("core", "cuda_core", *externs),
            self._start_library("prelude", "std", *externs, subfolder="std"),
            self._start_library("prelude", "core", *externs, "--cfg=rutile_no_std", subfolder="core"),
        ]
        for process in rest:
            _wait(process)
        cache.seal(self.folder)

    def _build_for_target(self) -> None:
        self.toolchain.library("core", self.target)  # Its error names the cure.
        self.load_llvm()
        _wait(self._start_routines())
        self._write_libraries()
        cache.seal(self.folder)

    def _start_routines(self) -> subprocess.Popen[str]:
        flags = ("--crate-type=rlib", "--emit=llvm-bc", "-Copt-level=2", "-Cpanic=abort", "-Zmerge-functions=disabled")
        scalar = ("-Cno-vectorize-loops", "-Cno-vectorize-slp")
        return self._start("routines", "routines", *flags, *scalar, f"--out-dir={self.folder}")

    def _write_libraries(self) -> None:
        """Writes the bitcode that kernels are linked with, once the routines are compiled."""
        libraries = standard_library.extract(self.toolchain, self.target)
        libraries["routines"] = Module.read((self.folder / "routines.bc").read_bytes())
        for name, module in libraries.items():
            standard_library.make_linkable(module)
            (self.folder / f"{name}.bc").write_bytes(module.bitcode())

    def _check_barriers_survive(self) -> None:
        """Raises if this rustc copies a barrier, or merges loads across one, in spite of our flags."""
        source = Path(__file__).with_name("probe.rs")
        command = [self.toolchain.rustc, str(source), "--edition=2024", "--crate-type=rlib", *invoke.DEVICE_FLAGS]
        _wait(invoke.start(command, self.folder))
        probe = Module.read((self.folder / "probe.bc").read_bytes())
        barriers = [i for i in probe.get("guarded_twice").instructions() if i.callee_name == "barrier"]
        reference = probe.get("loaded_twice").parameters[0]
        if len(barriers) != 1 or sum(user.op == Op.LOAD for user in reference.users) != 2:
            raise SetupError("its rustc moves code across barriers in a way that Rutile cannot switch off")


def _wait(process: subprocess.Popen[str]) -> None:
    if message := invoke.failure(process):
        raise SetupError(f"rustc could not build Rutile's own crates:\n{message}")
