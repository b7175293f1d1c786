"""The kernel IR as LLVM IR text, with explicit vectors. Nothing here needs llvmlite."""
