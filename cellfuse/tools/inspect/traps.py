"""What an exporter may have got wrong, although the file is valid and runs."""

from __future__ import annotations

from collections.abc import Iterator

from cellfuse.ir.symbolic import leaves
from cellfuse.tools.check.shapes import Attempt, ShapeSearch


def find_traps(search: ShapeSearch, attempt: Attempt) -> list[str]:
    return [*_fixed_axes(search, attempt), *_wrong_outputs(search, attempt), *_unused_inputs(search)]


def _fixed_axes(search: ShapeSearch, attempt: Attempt) -> Iterator[str]:
    for symbol in search.symbols:
        size, declared = attempt.sizes[symbol], f"axis {symbol.name!r} is declared dynamic, but"
        if symbol in search.traced:
            yield (
                f"{declared} was traced at the fixed length {size}: of a longer input, only {size} steps are "
                "read, without an error. Fix: export the loop as a loop (torch.jit.script, or scan)."
            )
        elif isinstance(search.forced(attempt).get(symbol), int):
            yield f"{declared} the graph takes only the fixed size {size}. Fix: feed that size."


def _wrong_outputs(search: ShapeSearch, attempt: Attempt) -> Iterator[str]:
    free = set(search.symbols) - search.forced(attempt).keys()
    for info, result in zip(search.model.outputs, attempt.imported.graph.results, strict=True):
        if info.shape is not None and (
            len(info.shape) != result.rank
            or any(
                isinstance(declared, int) and (attempt.number(size) != declared or free & leaves(size))
                for declared, size in zip(info.shape, result.shape, strict=True)
            )
        ):
            real = [size if isinstance(size, int) else str(size) for size in result.shape]
            yield (
                f"output {info.name!r} is declared as {list(info.shape)}, but is {real}. "
                "Fix: do not size buffers by the declaration."
            )


def _unused_inputs(search: ShapeSearch) -> Iterator[str]:
    body = search.model.body
    used = body.needed(body.outputs)[1]
    for info in search.model.inputs:
        if info.name not in used:
            yield f"input {info.name!r} reaches no output. Fix: if it should, it was traced as a constant."
