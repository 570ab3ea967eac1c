"""Makes a CUDA graph of some launches, with the edges that the caller chooses."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rutile.runtime.cuda import driver
from rutile.runtime.cuda.driver import call, call_direct

_NON_BLOCKING = 1
_EDGE_DATA_VERSION = 12030
_PROGRAMMATIC = struct.pack("<3B5x", 1, 0, 1)
"""A `CUgraphEdgeData` of the type `CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC`, from the port of the same name."""


class Edge(NamedTuple):
    """Says that one launch comes after another. Launches go by their positions."""

    before: int
    after: int
    is_programmatic: bool = False
    """Whether the later one may start early, because its code waits by itself."""


def has_programmatic_edges() -> bool:
    return driver.version() >= _EDGE_DATA_VERSION


def instantiate(launches: Sequence[Callable[[int], None]], edges: Sequence[Edge]) -> Any:
    """Gives an executable graph. Each launch is a function that enqueues one kernel on a stream.

    The launches are captured in a line, and then its edges are replaced. It needs a current context.
    """
    with contextlib.ExitStack() as stack:
        stream = call("cuStreamCreate", _NON_BLOCKING)
        stack.callback(call, "cuStreamDestroy", stream)
        call("cuStreamBeginCapture", stream, driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            nodes = [_capture(launch, int(stream)) for launch in launches]
        finally:
            graph = call("cuStreamEndCapture", stream)
            stack.callback(call, "cuGraphDestroy", graph)
        _replace_edges(ctypes.c_void_p(int(graph)), nodes, edges)
        return call("cuGraphInstantiate", graph, 0)


def _capture(launch: Callable[[int], None], stream: int) -> int:
    """Captures a launch, and gives its node."""
    launch(stream)
    status, last, count = ctypes.c_int(), ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_size_t()
    results = (ctypes.byref(status), None, None, ctypes.byref(last), ctypes.byref(count))
    call_direct("cuStreamGetCaptureInfo", 11030, ctypes.c_void_p(stream), *results)
    assert count.value == 1
    return int(last[0])


def _replace_edges(graph: ctypes.c_void_p, nodes: Sequence[int], edges: Sequence[Edge]) -> None:
    def ends(chosen: Sequence[Edge]) -> list[bytes]:
        return [struct.pack(f"<{len(chosen)}Q", *(nodes[edge[end]] for edge in chosen)) for end in (0, 1)]

    line = {Edge(*pair) for pair in itertools.pairwise(range(len(nodes)))}
    if removed := sorted(line.difference(edges)):
        call_direct("cuGraphRemoveDependencies", 10000, graph, *ends(removed), ctypes.c_size_t(len(removed)))
    if plain := [edge for edge in edges if edge not in line and not edge.is_programmatic]:
        call_direct("cuGraphAddDependencies", 10000, graph, *ends(plain), ctypes.c_size_t(len(plain)))
    if early := [edge for edge in edges if edge.is_programmatic]:
        data, count = _PROGRAMMATIC * len(early), ctypes.c_size_t(len(early))
        call_direct("cuGraphAddDependencies", _EDGE_DATA_VERSION, graph, *ends(early), data, count)
