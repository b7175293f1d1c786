"""The `cpu` target: machine code made in the process by llvmlite."""

from cellfuse.runtime.cpu.executable import CpuExecutable

__all__ = ["CpuExecutable"]
