"""Graphs written straight in the IR, and running them on a CUDA target beside the interpreter."""

import re
from unittest import mock

import numpy as np
import pytest

import cellfuse
from cellfuse.base.options import Options
from cellfuse.codegen import pipeline
from cellfuse.codegen.cuda.actions import H100, Limits
from cellfuse.codegen.cuda.plan import LaunchPlan
from cellfuse.ir import closure, ops
from cellfuse.ir.graph import FLOAT32, Graph, TensorType
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.transforms.grad import grad
from cellfuse.runtime import targets
from cellfuse.runtime.cuda import CudaExecutable, tuning
from tests.support import assert_matches

A100 = Limits(108, 163 * 1024)
T4, L4 = Limits(40, 64 << 10, major=7), Limits(58, 99 << 10)
GPUS = {
    "sm_75": T4,
    "sm_80": A100,
    "sm_89": L4,
    "sm_90": H100,
    "sm_120": Limits(36, 99 << 10, ((2, 18), (4, 8), (8, 4), (16, 0)), major=12),
}
PORTABLE_SHARED_BYTES = 48 << 10  # what every GPU gives a block
CUDA_TARGETS = ["cuda-emulated", pytest.param("cuda", marks=pytest.mark.gpu)]


def graph_of(function, *arrays):
    parameters = tuple(ops.parameter(TensorType(x.dtype, x.shape)) for x in arrays)
    results = function(*parameters)
    return Graph(parameters, tuple(results) if isinstance(results, list | tuple) else (results,))


def plan_of(graph, limits=H100, precision=None):
    return LaunchPlan(pipeline.for_cuda(graph, [], precision=precision).program, limits)


def check_graph(graph, arrays, target, tolerance=2e-5):
    """Runs three times, since the first call launches directly, the second captures and the third replays."""
    exact = interpret(graph, arrays, {}, float64=True)
    expected = [x.astype(value.dtype) for x, value in zip(exact, graph.results, strict=True)]
    executable = targets.build(graph, [], target, Options())
    first = executable.run(arrays, {})
    assert_matches(first, expected, tolerance)
    for _ in range(2):
        assert_matches(executable.run(arrays, {}), first, 0)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def _weights(rows, columns):
    return ops.const(normal(rows, columns) / np.float32(np.sqrt(rows)))


def _normalised(x):
    centred = x - ops.mean(x, -1, keepdims=True)
    return centred / ops.sqrt(ops.mean(centred * centred, -1, keepdims=True) + 1e-5)


def _lstm_gates(sums, c):
    i, f, g, o = ops.split(sums, 4, -1)
    return ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g), ops.sigmoid(o)


def lstm(x, h, c):
    size = h.shape[-1]
    c, o = _lstm_gates(x @ _weights(x.shape[-1], 4 * size) + h @ _weights(size, 4 * size), c)
    return o * ops.tanh(c), c


def layer_norm_lstm(x, h, c):
    size = h.shape[-1]
    c, o = _lstm_gates(
        _normalised(x @ _weights(x.shape[-1], 4 * size)) + _normalised(h @ _weights(size, 4 * size)), c
    )
    return o * ops.tanh(_normalised(c)), c


def projection_lstm(x, h, c):
    size = c.shape[-1]
    c, o = _lstm_gates(x @ _weights(x.shape[-1], 4 * size) + h @ _weights(h.shape[-1], 4 * size), c)
    return (o * ops.tanh(c)) @ _weights(size, h.shape[-1]), c


def stacked_cells(x, lower, upper):
    """Two layers that feed each other, and so stay in one body. Each sums products of two lengths."""
    low, high = lower.shape[-1], upper.shape[-1]
    lower = ops.tanh(
        x @ _weights(x.shape[-1], low) + lower @ _weights(low, low) + upper @ _weights(high, low)
    )
    return lower, ops.tanh(lower @ _weights(low, high) + upper @ _weights(high, high))


def custom_cell(cell, sizes, steps=7, batch=5, ragged=True, reverse=False):
    """A graph that scans `cell(x, *state) -> state`, and its inputs."""
    lengths = np.random.default_rng(batch).integers(0, steps + 1, batch)
    arrays = [
        normal(steps, batch, 9),
        lengths,
        *(normal(batch, size, seed=n) for n, size in enumerate(sizes)),
    ]
    if ragged:
        arrays[0][np.arange(steps)[:, None] >= lengths] = np.nan

    def step(state, xs):
        state = cell(*xs, *state)
        return state, state[:1]

    def scanned(x, lengths, *state):
        checked = ops.bounded(lengths, 0, steps, "a length", "shorten it") if ragged else None
        finals, ys = closure.scan(step, state, [ops.cast(x, FLOAT32)], reverse=reverse, lengths=checked)
        return finals + ys

    return graph_of(scanned, *arrays), arrays


def with_gradient(graph):
    """A custom cell's graph, with the gradients by its input and state as further results."""
    y, (x, _, *states) = graph.results[-1], graph.parameters
    return Graph(graph.parameters, (*graph.results, *grad(y * y, [x, *states])))


def program_of(function, *arguments):
    """The kernels that `jit` would run on a GPU."""
    stopping = mock.patch.object(CudaExecutable, "__init__", side_effect=InterruptedError)
    with stopping as built, pytest.raises(InterruptedError):
        cellfuse.jit(function, target="cuda-emulated")(*arguments)
    return built.call_args.args[0]


def take_candidate(monkeypatch, kind, seed, otherwise=None):
    """Makes the tuner take one candidate of a kind at random, however poor. Gives those that it took."""
    taken = []

    def one(choice, rows):
        offered = [*choice.candidates(rows), choice.plain]
        fitting = [c for c in offered if re.match(kind, c.label)][:400]
        fitting = fitting or [c for c in offered if c.label == otherwise]
        taken.append(fitting[np.random.default_rng(seed).integers(len(fitting))])
        return taken[-1:]

    monkeypatch.setattr(tuning, "eligible", one)
    monkeypatch.setattr(tuning, "build_lean", lambda candidate, spills: candidate.build(0))
    return taken
