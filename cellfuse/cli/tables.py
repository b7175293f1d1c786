"""Columns of plain text, for `inspect` and `bench`."""

import re
from collections.abc import Sequence

MAX_NAMED_NODES = 2
_NAME_WIDTH = 32
_SCHEDULE_WIDTH = 44


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Gives a table as indented lines. The columns numbered in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [x.rjust(n) if k in right else x.ljust(n) for k, (x, n) in enumerate(zip(row, widths, strict=True))]
        for row in rows
    )
    return [f"  {'  '.join(cells)}".rstrip() for cells in padded]


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1 if seconds * scale >= 10 else 2}f} {unit}"


def kernel_columns(schedule: str, nodes: Sequence[str]) -> list[str]:
    return [clipped(schedule, _SCHEDULE_WIDTH), node_list(nodes)]


def node_list(nodes: Sequence[str]) -> str:
    """Names the first few nodes. Exporters' names are paths, so a long one keeps its end."""
    parts = [re.split(" node (?:that makes )?", node, maxsplit=1) for node in nodes[:MAX_NAMED_NODES]]
    named = [
        " ".join(x if len(x) <= _NAME_WIDTH else f"'...{x[4 - _NAME_WIDTH :]}" for x in each)
        for each in parts
    ]
    more = len(nodes) - len(named)
    return ", ".join(named) + f" and {more} more" * (more > 0)


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
