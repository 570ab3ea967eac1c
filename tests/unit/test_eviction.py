"""The cache keeps itself under its size."""

import os
import time

from rutile.bundle import cache
from rutile.bundle.model import Bundle


def test_the_entries_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("RUTILE_CACHE", str(tmp_path))
    monkeypatch.setenv("RUTILE_CACHE_MEGABYTES", "1")
    idle, busy = (cache.writable(f"cargo/{cache.digest(name)}") for name in ("idle", "busy"))
    kept = [busy / "output", cache.writable("tuning") / "result.json", cache.writable("bundles") / "notes.txt"]
    for path in (idle / "output", *kept):
        path.write_bytes(bytes(100_000))
    for path in (idle, *kept):
        os.utime(path, (1e9, 1e9))

    keys = [cache.digest(number) for number in range(60)]
    for number, key in enumerate(keys):
        cache.write(key, Bundle(blobs={"code": os.urandom(40_000)}))
        os.utime(tmp_path / "bundles" / f"{key}.rutile", (time.time() - 100 + number,) * 2)
        assert cache.read(keys[0])
        assert (
            sum(path.stat().st_size for path in (*tmp_path.glob("*/*.rutile"), *tmp_path.glob("cargo/*/*"))) < 1 << 20
        )

    present = [bool(cache.read(key)) for key in keys[1:]]
    assert present == sorted(present) and 15 < sum(present) < 26
    assert not idle.exists() and all(path.exists() for path in kept)
