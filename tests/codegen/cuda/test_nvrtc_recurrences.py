"""The kernels for recurrences and for training compile for every card, within its limits."""

import re
from functools import cache

import numpy as np
import pytest

import cellfuse
from cases import recurrences
from cellfuse.codegen import pipeline
from cellfuse.codegen.cuda.actions import H100, Limits
from cellfuse.codegen.cuda.plan import LaunchPlan, choices
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.ir import closure, ops
from cellfuse.ir.graph import FLOAT64, Graph, TensorType
from cellfuse.ir.scope import Scope
from cellfuse.runtime.cuda.tuning import build_lean
from tests.support import cuda_graphs as graphs
from tests.support.cuda_graphs import A100, L4, T4, program_of
from tests.support.nvrtc import spilled_bytes

CARDS = {
    "sm_75": T4,
    "sm_80": A100,
    "sm_89": L4,
    "sm_90": H100,
    "sm_120": Limits(36, 99 << 10, ((2, 18), (4, 8), (8, 4), (16, 0)), major=12),
}


def gradient_of(function, count):
    return cellfuse.value_and_grad(lambda *arguments: (function(*arguments) ** 2).sum(), range(count))


@cache
def program(name):
    lengths = np.arange(4)
    match name:
        case "minGRU":
            return program_of(
                gradient_of(recurrences.min_gru, 3), *recurrences.min_gru_inputs(300, 4, 70), lengths
            )
        case "Mamba":
            inputs = recurrences.selective_scan_inputs(300, 4, 30)
            return program_of(gradient_of(recurrences.selective_scan, 6), *inputs)
        case "CTC":
            inputs = recurrences.ctc_lattice_inputs(30, 4, 301)
            return program_of(gradient_of(recurrences.ctc_lattice, 1), *inputs, lengths)
        case "embedding":
            words = np.zeros((50, 32), int)
            return program_of(gradient_of(lambda table, at: table[at], 1), graphs.normal(99, 300), words)
        case "any size":
            scope = Scope()
            x = ops.parameter(
                TensorType(FLOAT64, tuple(scope.symbol(x).expr for x in ("steps", "rows", "size")))
            )

            def step(state, xs):
                return [state[1] * xs[0], state[0] - state[1] / 2], state

            ys = closure.scan(step, [ops.index_axis(x, 0, 0)] * 2, [x])[1]
            return pipeline.for_cuda(Graph((x,), tuple(ys)), scope.symbols).program
    cell, size = {"LSTM": (graphs.lstm, 96), "layer norm": (graphs.layer_norm_lstm, 256)}[name]
    return graphs.plan_of(graphs.with_gradient(graphs.custom_cell(cell, (size, size), batch=32)[0])).program


@pytest.mark.parametrize("architecture", [pytest.param(x, marks=pytest.mark.thorough) for x in CARDS])
@pytest.mark.parametrize(
    "name, labels",
    [
        ("minGRU", ["thread", "chunks"]),
        ("Mamba", ["thread", "chunks"]),
        ("CTC", ["block"]),
        ("any size", ["thread", "chunks", "block"]),
        ("embedding", []),
        ("LSTM", [r"\d rotated"]),
        ("layer norm", [r"\d owned", "tensor owned"]),
    ],
)
def test_kernels_suit_the_card(name, labels, architecture):
    def spills(module):
        return any(spilled_bytes(module.text(), architecture).values())

    limits = CARDS[architecture]
    plan = LaunchPlan(program(name), limits)
    offered = [x.candidates(likely(x.rows)) for x in choices(plan.actions) if x.is_loop]
    assert labels or not spills(plan.module)
    for label in labels:
        firsts = [first for each in offered for first in [x for x in each if re.search(label, x.label)][:1]]
        assert firsts
        for launch in (x for first in firsts for x in build_lean(first, spills)[0].launches):
            assert launch.shared_bytes <= limits.shared_bytes and launch.threads <= limits.threads
            assert not launch.cooperative or launch.blocks * launch.lanes <= limits.multiprocessors
