"""Facts about LLVM IR. Nothing here changes it."""
