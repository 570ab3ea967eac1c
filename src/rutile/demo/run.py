"""Runs the demo's kernels, and checks each against NumPy."""

from __future__ import annotations

import struct
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import rutile
from rutile import outputs
from rutile.runtime.arguments import devices

SOURCE = Path(__file__).with_name("kernels.rs")
TILE_SOURCE = Path(__file__).with_name("tiles.rs")
_ROWS, _COLUMNS, _SAMPLES = 360, 640, 32
_MATTE, _MIRROR, _CHEQUERED = range(3)
_SPHERES = [
    ((0.0, -201.0, 5.0), 200.0, (0.85, 0.85, 0.85), _CHEQUERED),
    ((0.0, 0.0, 5.5), 1.0, (0.9, 0.9, 0.9), _MIRROR),
    ((-1.9, -0.3, 4.8), 0.7, (0.75, 0.2, 0.1), _MATTE),
    ((1.9, -0.25, 5.0), 0.75, (0.95, 0.7, 0.25), _MIRROR),
    ((0.8, -0.7, 3.8), 0.3, (0.1, 0.35, 0.7), _MATTE),
]


def run(output: Path, device: str | None) -> None:
    """Runs the kernels of both tracks, and writes the rendered picture to `output`."""
    outputs.require_replaceable(output, _is_picture)
    number = devices.default(devices.parse(device))
    device = devices.name(number)
    print(f"Running on {_describe(number)}.")
    _run_tile(device)
    _run_simt(output, device)


def _load(track: str, source: Path, device: str) -> Any:
    started = time.perf_counter()
    kernels = rutile.load(source, device=device)
    print(f"{track} kernels: loaded {source} in {time.perf_counter() - started:.2f} s.")
    return kernels


def _run_tile(device: str) -> None:
    kernels, rng = _load("Tile", TILE_SOURCE, device), np.random.default_rng(0)
    x, out = rng.standard_normal((50, 100), np.float32), rutile.zeros((50, 100), device=device)
    kernels.softmax(out, rutile.to_device(x, device))
    expected = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    _check("softmax: rows of 100 in tiles of 128", np.allclose(out.numpy(), expected))

    a, b = rng.random((2, 200, 200)).astype(np.float16)
    c = rutile.zeros((200, 200), device=device)
    kernels.matmul(c, rutile.to_device(a, device), rutile.to_device(b, device))
    _check("matmul: 200 x 200 halves in tiles of 64 x 64", np.allclose(c.numpy(), a.astype(np.float64) @ b, rtol=1e-4))


def _run_simt(output: Path, device: str) -> None:
    kernels = _load("SIMT", SOURCE, device)
    a, b = np.random.default_rng(0).random((2, 1024), np.float32)
    c, total = rutile.zeros(1024, device=device), rutile.zeros(1, device=device)
    kernels.vector_add(rutile.to_device(a, device), rutile.to_device(b, device), c)
    _check("vector_add: 1,024 floats, with no launch configuration", np.array_equal(c.numpy(), a + b))
    kernels.sum[4, 256](c, total)
    _check("sum: shuffles, shared memory and an atomic", np.allclose(total.numpy(), (a + b).sum(dtype=np.float64)))

    spheres = rutile.to_device(np.array(_SPHERES, kernels.dtype("Sphere")), device)
    image, depth = rutile.zeros((_ROWS, _COLUMNS, 3), np.uint8, device), rutile.zeros((_ROWS, _COLUMNS), device=device)
    kernels.render(spheres, _SAMPLES, image, depth)
    # A ray that grazes a sphere may hit it in one precision and miss it in another.
    agreement = np.isclose(depth.numpy(), _expected_depth(), rtol=1e-3).mean()
    _check(f"render: {_COLUMNS} x {_ROWS} pixels of {_SAMPLES} paths, by their depths", agreement > 0.999)
    outputs.write(output, _png(image.numpy()), _is_picture)
    print(f"Wrote {output}.")


def _describe(device: int) -> str:
    if device == devices.CPU:
        return "the CPU device"
    return f"{devices.name(device) if devices.is_vulkan(device) else 'the GPU'}: {devices.get(device).model()}"


def _check(what: str, is_right: Any) -> None:
    if not is_right:
        raise rutile.Error(f"{what}: the result differs from NumPy's")
    print(f"  {what}: matches NumPy")


def _expected_depth() -> Any:
    """Computes the distance from the camera to the nearest sphere at each pixel."""
    rows, columns = np.mgrid[:_ROWS, :_COLUMNS] + 0.5
    rays = np.stack([columns - _COLUMNS / 2, _ROWS / 2 - rows, np.full_like(rows, _ROWS * 1.3)], axis=-1)
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    depth = np.full(rows.shape, np.inf)
    for centre, radius, *_ in _SPHERES:
        along = rays @ centre
        with np.errstate(invalid="ignore"):
            distance = along - np.sqrt(along**2 - np.dot(centre, centre) + radius**2)
        depth = np.where(distance > 1e-3, np.fmin(depth, distance), depth)
    return depth


def _is_picture(data: bytes) -> bool:
    """Says whether a file is laid out as `_png` does it: our size, one chunk of pixels, and no row filtered."""
    empty, row_bytes = _png(np.zeros((_ROWS, _COLUMNS, 3), np.uint8)), 1 + 3 * _COLUMNS
    start = empty.index(b"IDAT") - 4
    if data[:start] != empty[:start] or data[start + 4 : start + 8] != b"IDAT":
        return False
    try:
        lines = zlib.decompressobj().decompress(data[start + 8 :], _ROWS * row_bytes)
    except zlib.error:
        return False
    return lines[::row_bytes] == bytes(_ROWS)


def _png(pixels: Any) -> bytes:
    """Encodes RGB pixels as a PNG file."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">2I5B", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    lines = b"".join(b"\0" + row.tobytes() for row in pixels)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")
