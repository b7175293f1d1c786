"""The CUDA source compiles for real GPUs, and keeps its values in registers. No GPU is needed."""

from functools import cache

import pytest

import cellfuse
from cases.cells import cell_case
from cellfuse.codegen.cuda.actions import H100
from cellfuse.codegen.cuda.plan import LaunchPlan, choices
from cellfuse.ir import ops
from cellfuse.ir.graph import INT64, Graph, TensorType
from cellfuse.runtime.cuda.device import UnfitError
from cellfuse.runtime.cuda.tuning import build_lean, shortlist
from tests.support import MODELS, model_case
from tests.support import cuda_graphs as graphs
from tests.support.cuda_graphs import A100
from tests.support.nvrtc import spilled_bytes

pytestmark = pytest.mark.parametrize("architecture, limits", [("sm_80", A100), ("sm_90", H100)])


@pytest.fixture
def plan_for(monkeypatch):
    def plan(source, feed, limits):
        plans = []
        monkeypatch.setattr(
            "cellfuse.runtime.cuda.sources", lambda program: plans.append(LaunchPlan(program, limits))
        )
        constants = {name: array for name, array in feed.items() if array.ndim == 0}
        shapes = {name: array.shape for name, array in feed.items() if array.ndim}
        cellfuse.compile(source, target="numpy", shapes=shapes, constants=constants).sources("cuda")
        return plans[0]

    return plan


def assert_no_spills(plan, architecture, candidates=1):
    """What `cellfuse compile` writes must fit as it is. Of the rest, the tuner may have to leave one out."""

    @cache
    def spills(module):
        return any(spilled_bytes(module.text(), architecture).values())

    assert not spills(plan.module)
    for choice in choices(plan.actions):
        first, *others = shortlist(choice.candidates(choice.rows))[:candidates]
        assert not spills(choice.plain.build(0)[0])
        assert not spills(first.build(0)[0] if plan.limits == H100 else build_lean(first, spills)[0]), (
            first.label
        )
        left_out = []
        for candidate in others:
            try:
                build_lean(candidate, spills)
            except UnfitError:
                left_out.append(candidate.label)
        assert len(left_out) <= 1, left_out


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_real_model(name, architecture, limits, plan_for):
    case = model_case(name)
    assert_no_spills(plan_for(case.path, case.feed, limits), architecture)


@pytest.mark.parametrize(
    "cell, hidden, batch, attributes",
    [
        ("LSTM", 96, 128, {"direction": "bidirectional"}),
        ("LSTM", 256, 8, {"lengths": True, "optional": ("B", "P", "initial_c"), "clip": 3.0}),
        ("LSTM", 1024, 32, {}),
        ("GRU", 128, 1, {}),
        ("GRU", 512, 32, {"linear_before_reset": 1, "lengths": True}),
        ("RNN", 1024, 32, {}),
    ],
)
def test_cell(cell, hidden, batch, attributes, architecture, limits, plan_for):
    case = cell_case(cell, hidden=hidden, batch=batch, steps=20, **attributes)
    assert_no_spills(plan_for(case.model, case.feed, limits), architecture, candidates=3)


@pytest.mark.parametrize("cell", [graphs.layer_norm_lstm, graphs.projection_lstm])
def test_custom_cell(cell, architecture, limits):
    graph, _ = graphs.custom_cell(cell, (256, 256), batch=8)
    assert_no_spills(graphs.plan_of(graph, limits), architecture, candidates=3)


def test_counting_is_atomic(architecture, limits):
    slots = ops.parameter(TensorType(INT64, (100_000,)))
    counts = ops.scatter(ops.full([7], 0, INT64), [slots], ops.full(slots.shape, 1, INT64), 0, "add")
    plan = graphs.plan_of(Graph((slots,), (counts,)), limits)
    assert "atomicAdd" in plan.module.text()
    assert_no_spills(plan, architecture)
