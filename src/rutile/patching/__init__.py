"""`rutile.patch_model`, which makes a model of transformers use `rutile.ops`."""

from __future__ import annotations

import collections
import sys
from typing import Any

from rutile.errors import ArgumentTypeError


def patch_model(model: Any, *, keep_logits: bool = False, quiet: bool = False) -> Any:
    """Makes a model of transformers use Rutile's kernels, in place, and returns it. Its weights stay as they are.

    In training, a call with `labels` gives the loss and no logits, unless `keep_logits`. Unless `quiet`, it prints to
    standard error what it patched, and what it left alone and why.
    """
    transformers = sys.modules.get("transformers")
    modules = model.modules() if hasattr(model, "modules") else ()
    if transformers is None or not any(isinstance(each, transformers.PreTrainedModel) for each in modules):
        raise ArgumentTypeError(f"patch_model takes a model of transformers, not a {type(model).__name__}")
    from rutile.patching import survey

    patched, left_alone = map(collections.Counter, survey.patch(model, keep_logits))
    if not quiet:
        for title, counts in (("patched", patched), ("left alone", left_alone)):
            listed = ", ".join(f"{count} x {what}" for what, count in counts.items())
            print(f"rutile.patch_model {title}: {listed or 'nothing'}", file=sys.stderr)
    return model
