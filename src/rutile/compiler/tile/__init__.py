"""The tile compiler.

A Tile kernel reaches us as LLVM IR whose tiles are opaque handles. Its scalar code and its control flow stay LLVM's, so
any Rust works. `lift` builds a graph of the tile operations over that code, and a lowering replaces them in place.
"""
