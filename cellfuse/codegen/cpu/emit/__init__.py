"""Writes a scheduled program as LLVM IR text."""
