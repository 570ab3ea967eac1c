"""What the compiler says of each kernel of a source, without stopping at the first that it refuses."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence

from rutile.bundle.instances import find_instance
from rutile.compiler.request import Request, Verdict, dump_name
from rutile.loading.cached import Source, run_compiler


def judge(source: Source, instances: Sequence[str] = ()) -> tuple[list[Verdict], list[str]]:
    """Also gives the generic kernels that no instance was named of. An instance is written `scale<f32, 4>`."""
    with source.on_disk() as path:
        request = Request(path, verdicts=True)
        bundles = [run_compiler(request)]
        named = [find_instance(bundles[0].generics, name, source.name) for name in instances]
        if named:
            wanted = tuple(dict.fromkeys((generic.identity, arguments) for generic, arguments in named))
            bundles.append(run_compiler(dataclasses.replace(request, instances=wanted)))
    blobs = (blob for each in bundles for name, blob in each.blobs.items() if name.startswith(dump_name("verdict", "")))
    skipped = bundles[0].generics.keys() - {generic.name for generic, _ in named}
    return [Verdict(*json.loads(blob)) for blob in blobs], sorted(skipped)
