"""The compiler's main function, which answers one request in a process that `server.py` has forked."""

from __future__ import annotations

import os
import pickle
import pkgutil
import resource
import sys

from rutile.bundle.model import Bundle, scheduler_name
from rutile.compiler.driver.request import Files, Request, Task
from rutile.compiler.rustc import frontend, toolchain
from rutile.compiler.rustc.support import Support
from rutile.errors import Error


def serve(request: Request) -> Bundle:
    """Does what a request asks. Each stage is imported when it is reached, so that rustc can run meanwhile."""
    support = Support.of(request.toolchain or toolchain.require())
    bundle = request.compiled or Bundle()
    if request.source and request.exports:
        exports = [("export", name) for name in request.exports]
        with frontend.start(request.source, exports, support, features=request.options.features) as running:
            from rutile.compiler.driver.exports import compile_functions

            return compile_functions(running.finish(), request, support)
    if request.source:
        options = request.options
        with frontend.start(request.source, request.instances, support, options.debug, options.features) as running:
            from rutile.compiler.driver.kernels import compile_kernels

            bundle = compile_kernels(running.finish(), request, support)
    if request.targets:
        from rutile.compiler.driver.lowering import add_code

        add_code(bundle, request.targets, support, request.dump)
    if request.scheduler:
        bundle.blobs[scheduler_name()] = support.build_scheduler()
    return bundle


def main(files: Files) -> None:
    """Reads a task, and writes its answer: a bundle, or an error."""
    with os.fdopen(files.task, "rb") as file:
        task: Task = pickle.load(file)
    os.environ.clear()
    # Out of memory, rustc and Cargo deadlock in printing a backtrace.
    os.environ.update(task.environment, RUST_BACKTRACE="0", RUSTC_ICE="0")
    answer = pkgutil.resolve_name(task.function)
    limit, hard_limit = task.limits.megabytes << 20, resource.getrlimit(resource.RLIMIT_DATA)[1]
    limit = limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(100_000)
    try:
        result: Bundle | Error = answer(task.request)
    except Error as error:
        result = error
    with os.fdopen(files.answer, "wb") as file:
        pickle.dump(result, file)
