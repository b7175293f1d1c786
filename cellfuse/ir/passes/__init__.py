"""The passes over the tensor IR, in order, and their driver."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from cellfuse.base.long_work import report_stage
from cellfuse.ir.control import Cond, Scan, While
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Graph, Value
from cellfuse.ir.passes import (
    arithmetic,
    denormals,
    hoisting,
    indexing,
    joins,
    layers,
    loops,
    products,
    views,
    weights,
)
from cellfuse.ir.passes.rewriting import Pass, Replacement, Uses, is_merged, rewrite, rule
from cellfuse.ir.passes.step_functions import feeding_steps
from cellfuse.ir.printer import format_graph
from cellfuse.ir.verify import Verifier

simplify = rewrite(
    *views.RULES, *joins.RULES, *indexing.RULES, *arithmetic.RULES, *products.RULES, loops.last_step
)


def fold_into_weights(graph: Graph) -> Graph:
    """Folds scales into weights. That changes rounding, so it spares whatever feeds a step function."""
    spared = feeding_steps(graph)

    @rule(*weights.fold_into_weights.op_types)
    def fold_unless_spared(value: Value, uses: Uses) -> Replacement:
        return None if value in spared else weights.fold_into_weights.function(value, uses)

    return _everywhere(rewrite(fold_unless_spared), graph)


_ENTER_BODIES_THEMSELVES = (fold_into_weights, denormals.widen_denormals)

PASSES: list[tuple[str, Pass]] = [
    ("merge-twins", loops.merge_twins),
    ("drop-gradient-scales", rewrite(views.drop_gradient_scale)),
    # Early, because exporters put a one-step LSTM node inside a loop, and its input product can be hoisted.
    ("inline-steps", rewrite(loops.inline_single_step)),
    ("simplify", simplify),
    ("split-state", rewrite(layers.split_state)),
    ("simplify", simplify),
    # This and the folding go by counts of uses, which are right only once duplicates have been merged.
    ("narrow", rewrite(products.slice_before_computing)),
    ("simplify", simplify),
    ("prune", loops.prune),
    ("hoist", rewrite(hoisting.draw_in, hoisting.hoist, hoisting.sink, layers.split_layers)),
    # After hoisting, so that the steps of a short loop share one input product.
    ("unroll", rewrite(loops.unroll)),
    ("simplify", simplify),
    ("fold-into-weights", fold_into_weights),
    # After the folding, which needs a convolution's own result.
    ("split-phases", rewrite(products.split_phases)),
    ("split-joined-products", rewrite(products.split_joined_products)),
    ("merge-gate-products", products.merge_gate_products),
    ("merge-step-products", products.merge_step_products),
    ("prune", loops.prune),
    # Late, because folding may yet make a denormal constant.
    ("widen-denormals", denormals.widen_denormals),
    ("simplify", simplify),
]


def optimise(graph: Graph, dump: Path | None = None, last: Sequence[tuple[str, Pass]] = ()) -> Graph:
    """An equivalent graph with the same parameters.

    `dump` receives the IR after every pass. `last` holds the target's own passes, which follow `PASSES`.
    """
    verifier = Verifier()
    verifier.check(graph, "import")
    if dump:
        dump.mkdir(parents=True, exist_ok=True)
        (dump / "00-import.ir").write_text(format_graph(graph), encoding="utf-8")
    for number, (name, transform) in enumerate([*PASSES, *last], 1):
        report_stage(f"optimising, pass {number} of {len(PASSES) + len(last)}")
        before, start = graph, time.perf_counter()
        graph = transform(graph) if transform in _ENTER_BODIES_THEMSELVES else _everywhere(transform, graph)
        milliseconds = (time.perf_counter() - start) * 1000
        if graph is not before:
            verifier.check(graph, f"pass {number} ({name})", like=before)
        if dump:
            text = "# changed nothing\n" if graph is before else format_graph(graph)
            path = dump / f"{number:02}-{name}.ir"
            path.write_text(f"# {name}: {milliseconds:.1f} ms\n{text}", encoding="utf-8")
    return graph


def _everywhere(transform: Pass, graph: Graph) -> Graph:
    """Applies a pass to every body, innermost first, and then to the graph."""
    inner = [body for node in graph.nodes for body in node.op.bodies]
    done = {body: _everywhere(transform, body) for body in dict.fromkeys(inner)}
    finished = set(done.values())

    @rule(Scan, Cond, While)
    def enter_bodies(value: Value, uses: Uses) -> Replacement:
        if finished.issuperset(value.op.bodies):
            return None
        return apply(value.op.with_bodies([done[body] for body in value.op.bodies]), value.inputs)

    if inner and not (is_merged(graph) and finished.issuperset(inner)):
        graph = rewrite(enter_bodies)(graph)
    return transform(graph)
