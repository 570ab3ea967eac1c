"""Compiles an instance of a Tile entry for a running program. `crates/tile/src/host/compiler.rs` sends the request.

A module that stands alone is compiled from the text that the executable holds. Any other is compiled with its crate,
which needs the sources and the target folder as the build left them.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from rutile.bundle import cache, program, targets
from rutile.bundle.model import Bundle, Code, Kernel, Options, code_name, scheduler_name
from rutile.bundle.targets import Variant
from rutile.bundle.variants import schedule_of, scheduled
from rutile.cargo import units
from rutile.errors import CompileError, Error, SetupError
from rutile.loading import cached
from rutile.loading.cached import Cached, Source
from rutile.version import __version__

_REFUSED = 3
"""The status that says the kernel is at fault, and not this machine."""
_END = b"end of Rutile's answer"
"""Follows the answer and its length, which tells it from whatever else Python prints as it starts and ends."""


class Demand(NamedTuple):
    version: str
    instance: str
    target: str
    variant: str
    needs_scheduler: str
    switches: str
    """The variables that were 1 in the build."""
    module: str
    file: str
    line: str
    stands_alone: str
    build: str
    """Three lines, or none: the build's Python, a digest of the crate's sources, and the path of its unit's record."""
    text: str

    @property
    def options(self) -> Options:
        was_set = self.switches.split()
        return Options("RUTILE_NO_FMAD" not in was_set, "RUTILE_FAST_MATH" in was_set, "RUTILE_DEBUG" in was_set)


@contextlib.contextmanager
def _as_lone_file(demand: Demand) -> Iterator[Source]:
    """Writes a module out as a source. It keeps its file's name and its lines, for errors, panics and profilers."""
    *outer, name = demand.module.split("::")[1:]
    module = "".join(f"mod {each} {{ " for each in outer) + f"#[cutile::module] mod {name} {demand.text}"
    text = "\n" * (int(demand.line) - 1) + module + "}" * len(outer)
    file = PurePath(*(part for part in PurePath(demand.file).parts if part not in ("/", "..")))
    root = f'include!(r##"{file}"##); // {cache.digest(text)}\n'.encode()
    with tempfile.TemporaryDirectory(prefix="rutile-") as folder:
        Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, file).write_text(text)
        Path(folder, "rutile-root.rs").write_bytes(root)
        yield Source(Path(folder, "rutile-root.rs"), root)


def _compile(demand: Demand, names: list[str], variant: Variant) -> tuple[Kernel, Code, bytes]:
    why = "it uses the crate around it"
    if demand.stands_alone == "true":
        with _as_lone_file(demand) as source:
            try:
                module = Cached(source, demand.options)
            except CompileError as error:
                why = f"it does not compile alone:\n{error}\n"
            else:
                kernel = module.bundle.kernels.get(demand.instance) or module.named_instance(demand.instance)
                return kernel, *module.code(kernel, names, variant)

    _, sources, record = [*demand.build.split("\n", 2), "", ""][:3]
    version = cache.fingerprint("bundle", "cargo", "compiler", "crates")
    key = cache.digest(version, sources, record, demand.instance, names[0], variant, repr(demand.options))
    with cache.locked(key):
        if (bundle := cache.read(key)) is None:
            unit = units.read_record(Path(record)) if record else None
            if not unit or not os.path.isdir(unit.folder):
                raise SetupError(f"the module `{demand.module}` needs its Cargo build, which is not here, since {why}")
            from rutile.cargo.kernels import compile_again

            bundle = compile_again(unit, sources, demand.instance, (names[0], variant), demand.options)
            cache.write(key, bundle)
    ((name, code),), (kernel,) = bundle.code.items(), bundle.kernels.values()
    return kernel, code, bundle.blobs[name]


def answer(request: bytes) -> bytes:
    fields = request.decode().split("\0", len(Demand._fields) - 1)
    if fields[0].partition("+")[0] != __version__ or len(fields) != len(Demand._fields):
        raise SetupError(f"it was built with Rutile {fields[0]}, and the compiler here is {__version__}")
    demand = Demand(*fields)
    capability = targets.gpu_number(demand.target)
    names = targets.gpu_targets(capability) if capability else [targets.parse_target(demand.target)]
    variant = scheduled(demand.variant, schedule_of(demand.variant))
    kernel, code, blob = _compile(demand, names, variant)
    if code.refusal:
        raise CompileError(code.refusal)
    name = code_name(kernel, names[0], variant)
    bundle = Bundle(kernels={kernel.name: kernel}, code={name: code}, blobs={name: blob})
    if demand.needs_scheduler == "true":
        bundle.blobs[scheduler_name()] = cached.scheduler()
    return program.to_bytes("", bundle)


def main() -> int:
    """Answers the request on standard input, with a program on standard output."""
    sys.setrecursionlimit(100_000)
    try:
        made = answer(sys.stdin.buffer.read())
        sys.stdout.buffer.write(made + len(made).to_bytes(8, "little") + _END)
    except Error as error:
        print(error, file=sys.stderr)
        return 1 if isinstance(error, SetupError) else _REFUSED
    return 0
