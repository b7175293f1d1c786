"""Kernels and cuBLAS calls stay within what every supported GPU takes."""

import functools
import operator
from dataclasses import replace

import numpy as np
import pytest

import cellfuse
from cellfuse.base.options import Options
from cellfuse.codegen.cuda import library
from cellfuse.codegen.cuda.actions import H100
from cellfuse.codegen.cuda.plan import choices
from cellfuse.codegen.cuda.source import Module
from cellfuse.ir import ops
from cellfuse.runtime import targets
from cellfuse.runtime.cuda.tuning import build_lean, shortlist
from tests.support import cuda_graphs as graphs
from tests.support import make_model, node
from tests.support.cuda_graphs import (
    A100,
    GPUS,
    PORTABLE_SHARED_BYTES,
    check_graph,
    custom_cell,
    graph_of,
    normal,
    plan_of,
)
from tests.support.nvrtc import compile_cubin, spilled_bytes

OTHER_GPUS = {
    **{name: GPUS[name] for name in ("sm_75", "sm_89", "sm_120")},
    "sm_87": replace(A100, multiprocessors=8),
    "sm_100": replace(H100, multiprocessors=148),
}


def weights(seed):
    return ops.const(normal(32, 32, seed=seed) / 6)


def stacked_step(x, *arrays):
    results = []
    for h, c in zip(arrays[::2], arrays[1::2], strict=True):
        gates = [x @ weights(n) + h @ weights(n + 4) for n in range(4)]
        c = ops.sigmoid(gates[0]) * c + ops.sigmoid(gates[1]) * ops.tanh(gates[2])
        x = ops.sigmoid(gates[3]) * ops.tanh(c)
        results += [x, c]
    return results


def test_one_step_of_many_stacked_layers_runs_on_a_t4(stand_in):
    arrays = [normal(1, 32, seed=n) for n in range(13)]
    with stand_in.cuda.Device(2):
        check_graph(graph_of(stacked_step, *arrays), arrays, "cuda")


def total(terms):
    return functools.reduce(operator.add, terms)


@pytest.mark.parametrize(
    "function, shapes, dtype",
    [
        (stacked_step, [(1, 32)] * 49, np.float32),
        (lambda *xs: total(ops.sum(x, 1) for x in xs), [(1, 1000)] * 60, np.float64),
        (lambda *xs: total(ops.sum(x, 1) for x in xs), [(3, 9000)] * 60, np.float64),
        (lambda *xs: total(x @ ops.transpose(x, (1, 0)) for x in xs), [(900, 64)] * 60, np.float32),
        (lambda w, *xs: total(x @ w for x in xs), [(900, 40)] + [(7, 900)] * 60, np.float32),
    ],
)
def test_shared_memory_does_not_grow_with_the_model(function, shapes, dtype):
    plan = plan_of(graph_of(function, *(np.empty(shape, dtype) for shape in shapes)))
    assert 0 < max(launch.shared_bytes for launch in plan.module.launches) <= PORTABLE_SHARED_BYTES


@pytest.mark.parametrize("architecture", OTHER_GPUS)
def test_a_loops_schedules_suit_other_gpus(architecture):
    limits = OTHER_GPUS[architecture]
    plan = plan_of(custom_cell(graphs.layer_norm_lstm, (192, 192), batch=8)[0], limits)
    (choice,) = choices(plan.actions)
    first, *others = shortlist(choice.candidates(8))
    lean, _ = build_lean(first, lambda module: any(spilled_bytes(module.text(), architecture).values()))
    for module in [lean, choice.plain.build(0)[0], *(x.build(0)[0] for x in others)]:
        for launch in module.launches:
            assert launch.shared_bytes <= limits.shared_bytes and launch.threads <= limits.threads
            assert launch.cluster == 1 or any(n and size >= launch.cluster for size, n in limits.clusters)
            assert not launch.cooperative or launch.blocks * launch.lanes <= limits.multiprocessors


def test_more_arrays_than_one_kernel_argument_holds(cupy):
    arrays = [np.float32([n]) for n in range(4200)]
    graph = graph_of(lambda *xs: xs[0] + xs[256] + xs[-1], *arrays)
    executable = targets.build(graph, [], "cuda", Options())
    assert executable.run(arrays, {})[0] == 256 + 4199
    assert compile_cubin(Module.text(executable.plan.module), "sm_75")[0]


def test_the_cluster_exchange_acquires_at_cluster_scope():
    (choice,) = choices(plan_of(custom_cell(graphs.projection_lstm, (64, 128))[0]).actions)
    source = next(x for x in choice.candidates(5) if x.label.startswith("cluster")).build(0)[0].text()
    assert source.count("mbarrier.try_wait") == source.count("mbarrier.try_wait.parity.acquire.cluster") == 1


@pytest.mark.parametrize("transposed", ["", "x", "w", "xw"])
def test_cublas_takes_axes_of_size_one_and_zero(cupy, transposed, monkeypatch):
    """The layout is settled for large sizes, and the same code then meets small ones."""
    monkeypatch.setattr(library, "MIN_WORK", 1000)

    def stored(name, shape):
        return [*shape[:-2], shape[-1], shape[-2]] if name in transposed else shape

    orders = {"x": [0, 2, 1], "w": [1, 0]}
    nodes = [node("Transpose", name, f"{name}t", perm=orders[name]) for name in transposed]
    nodes.append(node("MatMul", [name + "t" * (name in transposed) for name in "xw"], "y"))
    inputs = {"x": (np.float32, stored("x", ["b", "m", "k"])), "w": (np.float32, stored("w", ["k", "n"]))}
    model = cellfuse.compile(make_model(nodes, inputs, {"y": (np.float32, None)}), target="cuda")
    for sizes in [(2, 17, 18, 19), (3, 20, 21, 22), *np.ndindex(3, 3, 3, 3)]:
        b, m, k, n = (size * 2 - 1 if size else 0 for size in sizes)
        x, w = normal(b, m, k), normal(k, n)
        feed = {name: a.swapaxes(-1, -2) if name in transposed else a for name, a in [("x", x), ("w", w)]}
        np.testing.assert_allclose(model(feed)["y"], x @ w, atol=1e-5, strict=True)


def test_a_transposed_input_of_one_frame_reaches_cublas(stand_in, monkeypatch):
    monkeypatch.setenv("CELLFUSE_SCHEDULE", "float32")
    w = normal(512, 1024) / 23
    nodes = [node("Transpose", "x", "frames", perm=[0, 2, 1]), node("MatMul", "frames w", "y")]
    source = make_model(nodes, {"x": (np.float32, ["B", 512, "T"])}, {"y": (np.float32, None)}, {"w": w})
    model = cellfuse.compile(source, target="cuda")
    for length in (400, 401, 1):
        stand_in.machine.counts.clear()
        x = normal(3 + length % 2, 512, length)
        np.testing.assert_allclose(model(x=x)["y"], x.swapaxes(1, 2) @ w, atol=2e-5)
        assert stand_in.machine.counts["gemm"] == 1
