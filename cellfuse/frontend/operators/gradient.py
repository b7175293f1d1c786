"""ONNX's Gradient operator, which differentiates the graph that it stands in."""

from __future__ import annotations

from collections.abc import Sequence

from cellfuse.errors import ModelError, UnsupportedError
from cellfuse.frontend.body import GRADIENT_DOMAIN
from cellfuse.frontend.importer import Subgraph
from cellfuse.frontend.operators.branches import tensors
from cellfuse.frontend.table import lowering
from cellfuse.ir.graph import Value, is_float
from cellfuse.ir.transforms.grad import grad


@lowering("Gradient", domain=GRADIENT_DOMAIN, keeps_halves=True, note="of the sum, if `y` is no scalar")
def gradient(
    *values: Value, y: str, xs: Sequence[str], zs: Sequence[str] = (), outputs: int, graph: Subgraph
) -> list[Value]:
    body, names, independent = graph.body, graph.outer, [*xs, *zs]
    if len(values) != len(independent) or outputs > len(xs) or len(set(independent)) < len(independent):
        raise ModelError(f"its {len(values)} inputs and {outputs} outputs do not match xs {xs} and zs {zs}")
    if outer := [name for name in (y, *independent) if not name or name in body.free]:
        raise UnsupportedError(f"it names {outer[0]!r}, which lies outside its own graph")
    given = dict(zip(independent, values, strict=True))
    if all(names[name] is value and name not in body.producers for name, value in given.items()):
        found = [names[name] for name in (y, *xs)]  # so that the forward pass is shared
    else:
        inputs = {name: names[name] for name in body.inputs if name in names}
        found = graph.importer.rerolled(tensors(graph.importer.run(body, inputs | given, names, [y, *xs])))
    of, *wrt = tensors(found)
    for name, value in zip((y, *xs[:outputs]), (of, *wrt), strict=False):
        if not is_float(value.dtype):
            raise ModelError(f"{name!r} is {value.dtype}, and only floats have gradients. Fix: name a float.")
    return grad(of, wrt)
