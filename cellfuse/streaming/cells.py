"""The recurrent cells of a graph: its loops, and the steps of a GRU or an LSTM written as plain nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from cellfuse.ir import primitives as p
from cellfuse.ir.control import Cond, Scan, While
from cellfuse.ir.folding import as_scalar, const
from cellfuse.ir.graph import Graph, Node, Value, behind, following, is_float, reachable
from cellfuse.ir.symbolic import Dim
from cellfuse.streaming.copies import copied, is_constant, is_copy_of_inputs, originals, unrounded

Polynomial = dict[frozenset[Value], int]  # each product of distinct values, with its factor

_MOST_TERMS = 3  # of a GRU's update, multiplied out


@dataclass(frozen=True)
class Cell:
    """A recurrence. Its `memory` leaves out the carries that its work ignores, such as counters."""

    origin: str
    carries: tuple[tuple[Value, Value], ...]  # the first and the last value of each
    memory: tuple[Value, ...]  # first values
    steps: Dim | None  # None if data decides, or if the next step is another `Cell`
    is_reversed: bool = False


def find_cells(graph: Graph) -> list[Cell]:
    """The graph's cells, in the order in which they run."""
    cells = list(_written_out(graph))
    loops = [_loop(node, node.op) for node in graph.nodes if isinstance(node.op, Scan | While)]
    continued = {start for cell in cells + loops for start in cell.memory}
    cells = [replace(x, steps=None) if x.carries[0][1] in continued else x for x in cells]
    cells += [*_plain_steps_from_constants(graph), *loops]
    cells.sort(key=lambda cell: max((end.node.serial for _, end in cell.carries), default=0))
    branches = [body for node in graph.nodes if isinstance(node.op, Cond) for body in node.op.bodies]
    return cells + [cell for branch in branches for cell in find_cells(branch)]


def _loop(node: Node, op: Scan | While) -> Cell:
    count = op.carry_count if isinstance(op, Scan) else len(node.outputs)
    starts, inner = (x[op.const_count :][:count] for x in (node.inputs, op.body.parameters))
    changing = [n for n in range(count) if op.body.results[n] is not inner[n]]
    floats = [n for n in changing if is_float(starts[n].dtype)]

    def is_read(slot: int) -> bool:
        readers = [x for n, x in enumerate(op.body.results) if n != slot or len(floats) == 1]
        return inner[slot].node in reachable(readers)

    return Cell(
        node.origin,
        tuple((starts[n], node.outputs[n]) for n in changing),
        tuple(starts[n] for n in floats if is_read(n)),
        op.steps if isinstance(op, Scan) else None,
        isinstance(op, Scan) and op.reverse,
    )


def _written_out(graph: Graph) -> Iterator[Cell]:
    """The GRU and LSTM steps among plain nodes. Multiplying out their updates finds any spelling."""
    known: dict[Value, Polynomial] = {}
    old_c: dict[Value, tuple[Value, Value]] = {}  # by an LSTM's new c: the old one, and the forget gate
    h_of: dict[Value, Value] = {}  # by the c of the same step
    for node in graph.nodes:
        if not isinstance(node.op, p.Elementwise) or not (terms := _multiplied_out(node, known)):
            continue
        (value,) = node.outputs
        if h := _gru_start(terms):
            yield Cell(node.origin, ((h, value),), (h,), 1)
        elif start := _lstm_start(terms):
            old_c[value] = start
        elif new_c := next((x for x in _squashed(terms) if x in old_c and x not in h_of), None):
            (c, forget), h_of[new_c] = old_c[new_c], value
            weighed = [h_of[c]] if c in h_of else _weighed(forget)
            hs = [x for x in weighed if c in h_of or (x.size == value.size and is_copy_of_inputs(x))]
            # Gates weigh the data and h. If they weigh only one thing, h is a constant.
            has_h = c in h_of or sum(not is_constant(x) for x in {*chain(*map(originals, weighed))}) > 1
            memory = (c,) if has_h else (c, const(0, c.dtype))
            yield Cell(node.origin, ((c, new_c), *((h, value) for h in hs)), memory, 1)
        else:
            known[value] = terms


def _plain_steps_from_constants(graph: Graph) -> Iterator[Cell]:
    """The RNN steps `f(x @ W + h @ R)` whose h is a constant. Only `h @ R` tells them from dense layers."""
    products = {node.origin for node in graph.nodes if isinstance(node.op, p.Dot)}

    def summands(x: Value) -> tuple[Value, ...]:
        return x.inputs if x.op == p.Elementwise("add") or isinstance(x.op, p.View) else ()

    def is_constant_product(x: Value) -> bool:
        is_folded = x.node.origin.startswith(("Gemm", "MatMul")) and x.node.origin not in products
        return (is_folded or isinstance(x.op, p.Dot)) and is_constant(x)

    for node in graph.nodes:
        is_relu = node.op == p.Elementwise("where") and node.inputs[0].op == p.Elementwise("le")
        if is_relu or node.op == p.Elementwise("tanh"):
            for x in filter(is_constant_product, following(node.inputs, summands)):
                yield Cell(node.origin, (), (x,), None)


def _multiplied_out(node: Node, known: dict[Value, Polynomial]) -> Polynomial | None:
    def operand(value: Value) -> Polynomial:
        if (number := as_scalar(value)) is not None and number == 1:
            return {frozenset(): 1}
        value = unrounded(value)
        return known.get(value, {frozenset([value]): 1})

    terms: Counter[frozenset[Value]] = Counter()
    match node.op, [operand(x) for x in node.inputs]:
        case p.Elementwise("neg"), [a]:
            terms.subtract(a)
        case p.Elementwise("add" | "sub" as function), [a, b]:
            terms.update(a)
            (terms.update if function == "add" else terms.subtract)(b)
        case p.Elementwise("mul"), [a, b] if all(x.isdisjoint(y) and len(x | y) <= 2 for x in a for y in b):
            for x in a:
                terms.update({x | y: a[x] * b[y] for y in b})
    result = {product: factor for product, factor in terms.items() if factor}
    return result if len(result) <= _MOST_TERMS else None


def _is(function: str, value: Value) -> bool:
    return behind(value, p.View).op == p.Elementwise(function)


def _gated(product: frozenset[Value]) -> tuple[Value, Value] | None:
    """Splits a product of two values into its sigmoid gate and the other factor."""
    gates, others = ([x for x in product if _is("sigmoid", x) == wanted] for wanted in (True, False))
    return (gates[0], others[0]) if len(gates) == len(others) == 1 else None


def _gru_start(terms: Polynomial) -> Value | None:
    """The h of `a + z * b - z * a`, where a and b are h and a candidate with a reset gate."""
    mixed = {terms[x]: gated for x in terms if (gated := _gated(x))}
    if len(terms) != 3 or mixed.keys() != {1, -1}:
        return None
    (gate, a), (same_gate, b) = mixed[-1], mixed[1]
    h, candidate = (a, b) if _is("tanh", b) else (b, a)
    if gate is not same_gate or terms.get(frozenset([a])) != 1 or not _is("tanh", candidate):
        return None
    first = originals(h)[0].node

    def since_h(value: Value) -> list[Node]:
        return reachable([value], first.serial - 1)

    resets = [x.outputs[0] for x in since_h(candidate) if x.op == p.Elementwise("sigmoid")]
    if first in since_h(gate) and any(first in since_h(x) for x in reversed(resets)):
        return h
    # The products of a constant h have been folded, so its gates no longer lead back to it.
    return h if any(_is("sigmoid", x) for x in _until_weights(candidate)) and is_constant(h) else None


def _lstm_start(terms: Polynomial) -> tuple[Value, Value] | None:
    """The c and f of `f * c + i * tanh(g)`."""
    gated = [gated for x in terms if terms[x] == 1 and (gated := _gated(x))]
    kept = [(x, gate) for gate, x in gated if not _is("tanh", x)]
    return kept[0] if (len(terms), len(gated), len(kept)) == (2, 2, 1) else None


def _until_weights(value: Value) -> list[Value]:
    """What the value is computed from since the last product with weights, newest first."""
    is_first = p.Dot | p.Conv | Scan | While | Cond
    return following([value], lambda x: () if isinstance(x.op, is_first) else x.inputs)[::-1]


def _squashed(terms: Polynomial) -> list[Value]:
    """The values that may be c in an LSTM's `h = o * tanh(x)`, newest first. x is c, or a norm of it."""
    gated = _gated(next(iter(terms))) if list(terms.values()) == [1] else None
    return _until_weights(gated[1]) if gated and _is("tanh", gated[1]) else []


def _weighed(gate: Value) -> list[Value]:
    """The operands of the products that a gate is made of, and the parts of those that are joins."""
    products = [x for x in _until_weights(gate) if isinstance(x.op, p.Dot | p.Conv)]
    operands = [unrounded(x) for product in products for x in product.inputs]
    return following(operands, lambda x: copied(x) if isinstance(x.op, p.Concat) else ())
