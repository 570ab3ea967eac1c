"""Where the runtime gets its bundles: from a file, the cache, or the compiler."""

from rutile.loading.api import compile, load

__all__ = ["compile", "load"]
