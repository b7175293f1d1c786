"""The settings that travel with one compilation."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    threads: int | None = None
    float64: bool = False  # the numpy target computes and returns floats in float64
    dump: Path | None = None  # a folder that receives the IR after every pass, and the source
