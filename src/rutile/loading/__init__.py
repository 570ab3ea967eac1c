"""Where the runtime gets its bundles: from a file, the cache, or the compiler."""

from typing import TYPE_CHECKING

__all__ = ["compile", "load"]

if TYPE_CHECKING:
    from rutile.loading.api import compile, load
else:

    def __getattr__(name: str) -> object:
        """Imports the runtime, and so NumPy, only for these. Each Cargo build needs `trust`, and nothing of that."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from rutile.loading import api

        return getattr(api, name)
