"""Every schedule of a loop gives the right values, for every cell and attribute."""

import logging
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import cellfuse
from cases.cells import cell_case, random_cell_case
from cellfuse.codegen.cuda.actions import H100, Choice, Limits
from cellfuse.codegen.cuda.plan import choices
from cellfuse.codegen.cuda.source import Launch
from cellfuse.ir.graph import Graph
from cellfuse.ir.transforms.grad import grad
from cellfuse.runtime.cuda import open_device, tuning
from tests.support import assert_matches
from tests.support import cuda_graphs as graphs
from tests.support.cuda_graphs import A100, CUDA_TARGETS, check_graph, custom_cell, plan_of

pytestmark = pytest.mark.usefixtures("no_schedule_is_rejected")

KINDS = ["stepwise", "block", "cluster", "grid"]
CUSTOM_CELLS = {
    "layer norm": (graphs.layer_norm_lstm, (22, 22)),
    "projection": (graphs.projection_lstm, (11, 38)),
    "stacked": (graphs.stacked_cells, (19, 26)),
}


@pytest.fixture
def any_geometry(monkeypatch):
    return partial(graphs.take_candidate, monkeypatch)


def chosen(caplog):
    return [record.schedule for record in caplog.records if record.levelno == logging.INFO]


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_random_cell(target, kind, seed, any_geometry, caplog):
    seed += 100 * KINDS.index(kind)
    rng = np.random.default_rng(seed)
    case = random_cell_case(seed, hidden=int(rng.integers(9, 50)), steps=int(rng.integers(6, 10)))
    taken = any_geometry(kind, seed)
    model = cellfuse.compile(case.model, target=target)
    for _ in range(3):
        case.check(model(case.feed))
    assert chosen(caplog) == [candidate.label for candidate in taken] != []


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CUSTOM_CELLS)
def test_custom_cell(target, kind, name, any_geometry, caplog):
    seed = KINDS.index(kind) + list(CUSTOM_CELLS).index(name)
    any_geometry(kind, seed)
    check_graph(*custom_cell(*CUSTOM_CELLS[name], ragged=seed % 3 != 0, reverse=seed % 2 == 1), target)
    assert [label.split()[0] for label in chosen(caplog)] == [kind]


BACKWARD = [
    ("LSTM", {"direction": "bidirectional", "optional": ("B", "P", "initial_c"), "clip": 1.0}),
    ("GRU", {"direction": "reverse"}),
    ("GRU", {"linear_before_reset": 1}),
    ("RNN", {"activations": ["Relu"]}),
]


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize(
    "number, kind", [(0, "block"), (0, "grid"), (1, "cluster"), (1, "grid"), (2, "cluster"), (3, "grid")]
)
def test_backward_cell(target, kind, number, any_geometry, caplog):
    cell, attributes = BACKWARD[number]
    case = cell_case(cell, hidden=20, batch=5, lengths=True, feed_weights=True, **attributes)
    any_geometry(kind, number)
    models = (cellfuse.compile(case.model, x).grad("Y", ["X", "R", "B"]) for x in (target, "numpy"))
    assert_matches(*(model(case.feed) for model in models), 2e-5)
    assert [label.split()[0] for label in chosen(caplog)] == [kind] * 2


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize(
    "name, kind", [("layer norm", "grid"), ("projection", "cluster"), ("stacked", "grid")]
)
def test_backward_custom_cell(target, name, kind, any_geometry, caplog):
    graph, arrays = custom_cell(*CUSTOM_CELLS[name])
    y, (x, _, *states) = graph.results[-1], graph.parameters
    any_geometry(kind, 0)
    check_graph(Graph(graph.parameters, tuple(grad(y * y, [x, *states]))), arrays, target, 1e-4)
    assert [label.split()[0] for label in chosen(caplog)] == [kind] * 2


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("kind", ["stepwise", "block", "cluster.*x2", "grid.*x4"])
def test_one_general_variant_takes_any_batch_and_length(target, kind, monkeypatch):
    case = cell_case("LSTM", hidden=20, batch=5, lengths=True, direction="bidirectional")
    monkeypatch.setenv("CELLFUSE_SCHEDULE", kind)
    model = cellfuse.compile(case.model, target=target)
    for steps, batch in [(6, 5), (5, 7), (70, 6), (1, 8), (5, 7), (70, 6), (5, 7)]:
        other = case.resized(steps, batch, seed=steps)
        other.check(model(other.feed))


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("hidden, batch", [(100, 19), (256, 18), (256, 3)])
def test_stepwise_tiles_leave_out_the_rows_that_have_ended(target, hidden, batch, monkeypatch):
    monkeypatch.setenv("CELLFUSE_SCHEDULE", "stepwise")
    lengths = [5, 0, 3, *[2] * (batch - 3)]
    case = cell_case("LSTM", hidden=hidden, steps=5, lengths=lengths, direction="reverse")
    case.check(cellfuse.compile(case.model, target=target)(case.feed))


@pytest.mark.parametrize("kind", ["block", "cluster", "grid"])
def test_a_small_device_takes_rows_in_rounds_and_keeps_weights_further_out(kind, monkeypatch):
    small = Limits(multiprocessors=3, shared_bytes=12 << 10, clusters=((2, 1),), registers=14_000, threads=64)
    monkeypatch.setattr(open_device("cuda-emulated"), "limits", small)
    monkeypatch.setenv("CELLFUSE_SCHEDULE", kind)
    case = cell_case("GRU", hidden=64, batch=29, lengths=True, linear_before_reset=1)
    case.check(cellfuse.compile(case.model, target="cuda-emulated")(case.feed))


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("kind", KINDS)
def test_nan_stays_in_its_row(target, kind, any_geometry):
    """All ones is also how a grid's board marks what has not been written."""
    case = cell_case("RNN", hidden=24, batch=4, activations=["Relu"])
    case.operands["X"].view(np.uint32)[2, 1] = 0xFFFFFFFF
    any_geometry(kind, 0)
    y = cellfuse.compile(case.model, target=target)(case.feed)["Y"]
    assert np.isnan(y[2:, 0, 1]).all()
    np.testing.assert_allclose(y, case.exact()["Y"], 1e-5, 1e-5)


def test_a_layer_that_fits_a_block_is_one_launch_for_both_directions():
    case = cell_case("LSTM", hidden=32, steps=50, direction="bidirectional")
    shapes = {name: array.shape for name, array in case.feed.items()}
    sources = cellfuse.compile(case.model, target="cuda-emulated", shapes=shapes).sources("cuda")
    assert list(sources) == ["model.cu", "loop0.cu"]
    assert re.match("// Schedule: block .* side by side", sources["loop0.cu"])


@pytest.mark.parametrize("limits", [A100, H100, replace(A100, multiprocessors=20, shared_bytes=99 << 10)])
def test_no_candidate_exceeds_the_device(limits):
    graph, _ = custom_cell(graphs.projection_lstm, (128, 320), batch=40)
    (choice,) = choices(plan_of(graph, limits).actions)
    assert isinstance(choice, Choice)
    for candidate in choice.candidates(40)[::97]:
        launch = candidate.build(0)[1][-1]
        assert isinstance(launch, Launch)
        assert launch.shared_bytes <= limits.shared_bytes
        assert launch.blocks * launch.lanes <= limits.multiprocessors
        assert launch.cluster <= max([1, *(size for size, _ in limits.clusters)])


@pytest.fixture
def timing_emulator(monkeypatch, tmp_path):
    device = open_device("cuda-emulated")
    monkeypatch.setattr(device, "tunes", True)
    monkeypatch.setattr(tuning, "TRIED", 2)
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path))
    return device


def test_the_timed_choice_is_remembered(timing_emulator, monkeypatch, caplog):
    case = cell_case("GRU", hidden=12, steps=12, lengths=True, direction="reverse")
    case.check(cellfuse.compile(case.model, target="cuda-emulated")(case.feed))
    monkeypatch.setattr(timing_emulator, "seconds", lambda work: pytest.fail("timed again"))
    case.check(cellfuse.compile(case.model, target="cuda-emulated")(case.feed))
    first, second = chosen(caplog)
    assert first == second


def test_a_candidate_that_disagrees_cannot_win(timing_emulator, monkeypatch, caplog):
    monkeypatch.setattr("cellfuse.codegen.cuda.scan.products.ProductPhase._fetch", lambda self, turn: None)
    case = cell_case("RNN", hidden=12, steps=12)
    case.check(cellfuse.compile(case.model, target="cuda-emulated")(case.feed))
    assert chosen(caplog) == ["stepwise"]
    assert "disagrees with the plain schedule" in caplog.text
    caplog.clear()
