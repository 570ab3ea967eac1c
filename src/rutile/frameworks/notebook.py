"""The `%%rutile` cell of IPython and Jupyter, which `%load_ext rutile` turns on."""

from __future__ import annotations

from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from rutile.errors import Error
from rutile.loading.api import compile
from rutile.runtime.launch.launcher import python_name


def register(shell: Any) -> None:
    """Adds the cell magic to an IPython shell."""
    parser = MagicArgumentParser("%%rutile", description="Compiles the cell as a file of Rust kernels.")
    parser.add_argument("name", nargs="?", help="The module's variable. Without it, each kernel gets its own.")
    parser.add_argument("--device", help="cpu, cuda, cuda:N, vulkan or vulkan:N.")
    parser.add_argument("--check", action="store_true", default=None, help="Run under the checker.")
    parser.add_argument("--no-fuse", action="store_true", help="Round `a * b + c` twice.")
    parser.add_argument("--fast-math", action="store_true", help="Allow approximate functions and reordered sums.")

    def rutile(line: str, cell: str) -> None:
        options = parser.parse_argstring(line)
        if options.name and python_name(options.name) != options.name:
            raise UsageError(f"%%rutile takes the name of a variable, not {options.name!r}")
        try:
            module = compile(
                "\n" + cell,  # For the line of `%%rutile`, so that errors and panics give the cell's line numbers.
                device=options.device,
                check=options.check,
                fuse=not options.no_fuse,
                fast_math=options.fast_math,
            )
        except Error as error:
            raise _without_traceback(error) from None
        kernels = {name: kernel for name, kernel in vars(module).items() if not name.startswith("_")}
        shell.push({options.name: module} if options.name else kernels)

    rutile.__doc__ = parser.format_help()
    shell.register_magic_function(rutile, "cell")


def _without_traceback(error: Error) -> Error:
    """Makes IPython show only an error's message. The fault is in the cell, so Python's frames would bury it."""
    error._render_traceback_ = str(error).splitlines  # type: ignore[attr-defined]
    return error
