"""What a compiled model's `run` expects of its caller, and the mode that it computes in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from cellfuse.codegen.cpu.emit.builder import Function, constant
from cellfuse.codegen.cpu.machine import Machine

# `run` takes a table of words: these, then a pointer for each input and output, then each symbol's value,
# then the offset of each temporary in the arena, unless all their sizes are fixed.
ARENA, CONSTANTS, THREAD_COUNT, ERROR_WORDS, FIRST_ARRAY = range(5)
SLACK = 1024  # bytes past the arena and the constants that a vector load may touch


@contextmanager
def flushing_denormals(f: Function, machine: Machine) -> Iterator[None]:
    """Flushes denormals to zero inside. Decaying state makes them, and each can cost a hundred cycles."""
    if machine.is_x86:
        saved, changed = f.stack("i32"), f.stack("i32")
        f.call("llvm.x86.sse.stmxcsr", "void", saved)
        f.store(f.op("or", f.op("and", f.load(saved, "i32"), 0x3F), 0x9FC0), changed)
        f.call("llvm.x86.sse.ldmxcsr", "void", changed)
        yield
        f.call("llvm.x86.sse.ldmxcsr", "void", saved)
    elif machine.is_arm:
        saved = f.call("llvm.aarch64.get.fpcr", "i64")
        f.call("llvm.aarch64.set.fpcr", "void", constant(1 << 24))
        yield
        f.call("llvm.aarch64.set.fpcr", "void", saved)
    elif machine.is_arm32:  # NEON always flushes, but scalar code follows this register
        saved = f.call("llvm.arm.get.fpscr", "i32")
        f.call("llvm.arm.set.fpscr", "void", constant(1 << 24, "i32"))
        yield
        f.call("llvm.arm.set.fpscr", "void", saved)
    else:
        yield
