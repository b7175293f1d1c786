"""The least time that one core could take: its products at the peak rate, or one read of its weights."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache

from benchmarks.engines import Feed, race
from cellfuse.codegen.cpu.emit.builder import Function, Val
from cellfuse.codegen.cpu.emit.maths import fma
from cellfuse.codegen.fusion import Policy
from cellfuse.codegen.kernels import Kernel, Loop, Step, nested, touched
from cellfuse.codegen.lower import lower
from cellfuse.frontend.onnx import load
from cellfuse.ir.graph import Graph
from cellfuse.ir.passes import optimise
from cellfuse.ir.scope import Scope, estimate
from cellfuse.ir.symbolic import product
from cellfuse.runtime.cpu import jit, pages

CALL_MICROSECONDS = 0.2
_CHAINS = 12


def optimised_graph(model: bytes, feed: Feed) -> tuple[Graph, Scope]:
    scope = Scope()
    imported = load(model).to_graph(scope, {name: array.shape for name, array in feed.items()}, None, feed)
    return optimise(imported.graph, None), scope


def floor(model: bytes, feed: Feed, share: float = 1) -> float:
    """In microseconds. Pointwise work and latency are left out. `share` of the steps are not padding."""
    graph, scope = optimised_graph(model, feed)
    steps = lower(graph, scope.symbols, Policy()).steps
    weights = sum(buffer.data.nbytes for buffer in touched(steps)[0] if buffer.data is not None)
    size = max(weights >> 17 << 17, 1 << 14)
    arithmetic = _multiply_adds(steps) * share * _microseconds_a_float(0)
    return max(arithmetic, weights / 4 * _microseconds_a_float(size)) + CALL_MICROSECONDS


def _multiply_adds(steps: Sequence[Step]) -> int:
    total = 0
    for step in steps:
        if isinstance(step, Kernel):
            depths = [product(axis.extent for axis in fold.axes) for fold in step.folds() if fold.factors]
            total += estimate(step.points * sum(depths))
        total += _multiply_adds(nested(step)) * (estimate(step.steps) if isinstance(step, Loop) else 1)
    return total


@cache
def _microseconds_a_float(size: int) -> float:
    """Of multiply-adds on a buffer of `size` bytes, or on registers alone for 0."""
    f, data, lanes, floats = (
        Function({}),
        Val("%data", "ptr"),
        jit.host().vector_bytes // 4,
        size // 4 or 2**20,
    )
    floats -= floats % (lanes * _CHAINS)
    passes = 2**25 // floats + 1
    factor = f.load(data, "float", lanes)
    totals = [f.load(f.at(data, n * lanes, "float"), "float", lanes) for n in range(_CHAINS)]
    with f.loop(0, passes, 1, totals) as outer:
        with f.loop(0, floats, lanes * _CHAINS, outer.values) as inner:
            block = f.at(data, inner.index, "float")
            for n, total in enumerate(inner.values):
                x = f.load(f.at(block, n * lanes, "float"), "float", lanes) if size else factor
                inner.values[n] = fma(f, x, factor, total)
        outer.values = inner.values
    for n, total in enumerate(outer.values):
        f.store(total, f.at(data, n * lanes, "float"))
    f.line("ret void")
    source = "\n".join([f.text("void @sweep(ptr %data)"), *f.declarations.values()])
    library, memory = jit.load(jit.object_code(source, jit.host()), ["sweep"]), pages.allocate(size + 4096)
    memory[:] = 0
    sweep = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["sweep"])
    return race({"": lambda: sweep(memory.ctypes.data)})[""] / (passes * floats)
