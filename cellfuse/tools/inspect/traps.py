"""What an exporter may have got wrong, although the file is valid and runs."""

from __future__ import annotations

from collections.abc import Iterator

from cellfuse.frontend.probes import Imported
from cellfuse.ir.symbolic import leaves
from cellfuse.tools.check.layouts import Layout, Layouts


def find_traps(layouts: Layouts, layout: Layout) -> list[str]:
    imported = layout.outcome
    assert isinstance(imported, Imported)
    return [
        *_fixed_axes(layouts, layout),
        *_wrong_outputs(layouts, layout, imported),
        *_unused_inputs(layouts),
    ]


def _fixed_axes(layouts: Layouts, layout: Layout) -> Iterator[str]:
    for symbol in layouts.symbols:
        size, declared = layout.sizes[symbol], f"axis {symbol.name!r} is declared dynamic, but"
        if symbol in layouts.traced:
            yield (
                f"{declared} was traced at the fixed length {size}: of a longer input, only {size} steps are "
                "read, without an error. Fix: export the loop as a loop (torch.jit.script, or scan)."
            )
        elif isinstance(layouts.forced(layout).get(symbol), int):
            yield f"{declared} the graph takes only the fixed size {size}. Fix: feed that size."


def _wrong_outputs(layouts: Layouts, layout: Layout, imported: Imported) -> Iterator[str]:
    free = set(layouts.symbols) - layouts.forced(layout).keys()
    for info, result in zip(layouts.model.outputs, imported.graph.results, strict=True):
        if info.shape is not None and (
            len(info.shape) != result.rank
            or any(
                isinstance(declared, int) and (layout.number(size) != declared or free & leaves(size))
                for declared, size in zip(info.shape, result.shape, strict=True)
            )
        ):
            real = [size if isinstance(size, int) else str(size) for size in result.shape]
            yield (
                f"output {info.name!r} is declared as {list(info.shape)}, but is {real}. "
                "Fix: do not size buffers by the declaration."
            )


def _unused_inputs(layouts: Layouts) -> Iterator[str]:
    body = layouts.model.body
    used = body.needed(body.outputs)[1]
    for info in layouts.model.inputs:
        if info.name not in used:
            yield f"input {info.name!r} reaches no output. Fix: if it should, it was traced as a constant."
