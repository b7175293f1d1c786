"""The settings that travel with one compilation."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

PRECISIONS = ("float16", "bfloat16", "int8")


@dataclass(frozen=True)
class Options:
    """A field that is compared is part of every key of compiled code, and is saved with a model."""

    threads: int | None = None
    float64: bool = False  # the numpy target computes and returns floats in float64
    dump: Path | None = field(
        default=None, compare=False
    )  # a folder for the IR after every pass, and the source
    precision: str | None = None  # the type to which the operands of products may be rounded

    def settings(self) -> dict[str, Any]:
        """The options that decide the code, in JSON's types."""
        return {x.name: getattr(self, x.name) for x in fields(self) if x.compare}

    def over(self, other: "Options") -> "Options":
        """These options, with `other`'s value for each that is left at its default."""
        return replace(
            other,
            **{x.name: value for x in fields(self) if (value := getattr(self, x.name)) is not x.default},
        )
