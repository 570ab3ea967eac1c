"""A fork server: it imports the compiler once, and forks a fresh worker for each request from `client.py`.

Importing takes longer than compiling a small kernel. The server itself never loads LLVM, so each worker starts clean.
The one in `multiprocessing` belongs to the user's program, and would import that program's main module.

A request is one message with five file descriptors, in the order of `Files`.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback

from rutile.compiler.driver import worker
from rutile.compiler.driver.request import Files

_IDLE_SECONDS = 60
_REQUESTS_BEFORE_PRELOADING = 3
"""A command that compiles one kernel makes no more than these, and would not gain from the other stages' imports."""
_STAGES = (
    "driver.kernels",
    "driver.lowering",
    "simt.pipeline",
    "simt.opt.pipeline",
    "tile.front",
    "tile.lower",
    "targets.nvidia.ptx",
    "targets.spirv.shader",
    "targets.cpu.library",
)


def serve(connection: socket.socket) -> None:
    """Answers requests until the client has gone, or has long been silent."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The supervisors report to the client themselves.
    served = 0
    while select.select([connection], [], [], _IDLE_SECONDS)[0]:
        _, descriptors, _, _ = socket.recv_fds(connection, 1, len(Files._fields))
        if not descriptors:
            return
        if served == _REQUESTS_BEFORE_PRELOADING:
            for stage in _STAGES:
                importlib.import_module(f"rutile.compiler.{stage}")
        served += 1
        gc.freeze()  # A collection in a worker would touch, and so copy, every page of these objects.
        if os.fork() == 0:
            connection.close()
            _supervise(Files(*descriptors))
        for descriptor in descriptors:
            os.close(descriptor)


def _supervise(files: Files) -> None:
    """Runs a worker and sends its exit status. Then, or if the client goes, it ends all that the worker started."""
    os.setsid()
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in files:
            os.set_inheritable(descriptor, False)
        os.write(files.status, b"+")
        has_ended, is_running = os.pipe()
        if (pid := os.fork()) == 0:
            _work(files)
        os.close(is_running)
        if has_ended in select.select([has_ended, files.status], [], [])[0]:
            os.write(files.status, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os.killpg(0, signal.SIGKILL)


def _work(files: Files) -> None:
    status = 1
    try:
        os.close(files.status)
        os.dup2(files.log, sys.stdout.fileno())
        os.dup2(files.log, sys.stderr.fileno())
        os.fchdir(files.folder)
        worker.main(files)
        status = 0
    except BaseException:
        with contextlib.suppress(MemoryError):
            traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # The compiler makes few cycles, and the default spends a tenth of its time on them.
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
