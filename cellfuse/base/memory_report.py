"""What one call of a model needs in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

MAX_LISTED = 10  # buffers
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


@dataclass(frozen=True)
class BufferSize:
    node: str  # that computes it
    kind: str  # "temporary" or "output"
    dtype: str
    bytes: int


@dataclass(frozen=True, repr=False)
class MemoryReport:
    arena_bytes: int  # the temporaries, which share storage where their lives do not overlap
    weight_bytes: int  # the constants, as the target holds them
    unplanned_bytes: int  # the temporaries, if each had storage of its own
    output_bytes: int
    largest: tuple[BufferSize, ...]

    def after(self, earlier: MemoryReport) -> MemoryReport:
        """This report with that of an earlier segment, which keeps its arena and hands its outputs on."""
        buffers = [*self.largest, *(replace(x, kind="temporary") for x in earlier.largest)]
        return MemoryReport(
            self.arena_bytes + earlier.arena_bytes + earlier.output_bytes,
            self.weight_bytes + earlier.weight_bytes,
            self.unplanned_bytes + earlier.unplanned_bytes + earlier.output_bytes,
            self.output_bytes,
            tuple(sorted(buffers, key=lambda x: -x.bytes)[:MAX_LISTED]),
        )

    def __repr__(self) -> str:
        totals = {
            "arena": self.arena_bytes,
            "without planning": self.unplanned_bytes,
            "weights": self.weight_bytes,
            "outputs": self.output_bytes,
        }
        lines = [f"{name:<17}{format_bytes(size):>11}" for name, size in totals.items()]
        lines += ["", f"{'largest buffers':<17}{'size':>11}  {'type':<9} node"] if self.largest else []
        lines += [
            f"{x.kind:<17}{format_bytes(x.bytes):>11}  {x.dtype:<9} {_printable(x.node)}".rstrip()
            for x in self.largest
        ]
        return "\n".join(lines)


def format_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.{min(power, 1)}f} {_UNITS[power]}"


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
