"""Bundles: all that the compiler tells the runtime. `docs/bundles.md` describes the format."""
