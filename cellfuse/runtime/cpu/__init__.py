"""The `cpu` target: machine code made in the process by llvmlite."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cellfuse.runtime.cpu.executable import CpuExecutable

__all__ = ["CpuExecutable"]


def __getattr__(name: str) -> Any:
    """Loads the compiler on first use: a model from the cache does without it."""
    if name != "CpuExecutable":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cellfuse.runtime.cpu.executable import CpuExecutable

    return CpuExecutable
