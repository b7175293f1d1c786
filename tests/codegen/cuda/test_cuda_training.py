"""Backward scans and cells with norms, in the forms that spare a team from repeating work."""

import logging

import numpy as np
import pytest

import cellfuse
from cases.cells import cell_case
from cases.n_step import stack
from cellfuse import nn
from cellfuse.base.options import Options
from cellfuse.codegen.cuda.actions import H100
from cellfuse.codegen.cuda.plan import choices
from cellfuse.frontend.python import trees
from cellfuse.ir import closure, ops
from cellfuse.runtime import targets
from cellfuse.runtime.cuda import open_device, tuning
from tests.support import assert_matches
from tests.support import cuda_graphs as graphs
from tests.support.cuda_graphs import CUDA_TARGETS, L4, T4, check_graph, custom_cell, plan_of, take_candidate

pytestmark = pytest.mark.usefixtures("no_schedule_is_rejected")

CARDS = [T4, L4, H100]
thorough = pytest.mark.thorough


LAYERS = [
    (
        "LSTM",
        {"direction": "bidirectional", "lengths": [6, 0, 1, 4, 6], "optional": ("initial_h", "initial_c")},
    ),
    ("GRU", {"linear_before_reset": 1, "direction": "reverse", "lengths": True}),
    ("LSTM", {"clip": 1.0, "optional": ("P", "initial_h")}),
    ("RNN", {"activations": ["Relu"], "lengths": True}),
]


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=thorough) for n in (0, *range(2, 12)))])
def test_a_backward_scan_starts_with_its_product(target, seed, monkeypatch):
    (cell, attributes), kind = LAYERS[seed % 4], ["block", "grid", "cluster"][seed % 3]
    case = cell_case(cell, hidden=21 + seed, batch=5, steps=6, feed_weights=True, **attributes)
    monkeypatch.setattr(
        open_device("cuda-emulated"), "limits", H100 if kind == "cluster" else CARDS[seed // 4]
    )
    taken = take_candidate(monkeypatch, f"{kind}.*rotated", seed, otherwise="stepwise")
    models = (cellfuse.compile(case.model, x).grad("Y", ["X", "R", "initial_h"]) for x in (target, "numpy"))
    assert_matches(*(model(case.feed) for model in models), 2e-5)
    assert taken[-1].label.endswith("rotated")


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=thorough) for n in (0, *range(2, 6)))])
def test_each_row_of_a_layer_norm_cell_has_an_owner(target, seed, monkeypatch):
    monkeypatch.setattr(open_device("cuda-emulated"), "limits", CARDS[seed % 3])
    taken = take_candidate(monkeypatch, ".*tensor owned" if seed > 3 else r".*\d owned", seed)
    sizes, batch = (57 + seed if seed > 3 else 21 + 2 * seed,) * 2, 5 + 3 * (seed % 4)
    graph, arrays = custom_cell(graphs.layer_norm_lstm, sizes, 5, batch, seed % 3 != 2, seed % 2 == 1)
    check_graph(graphs.with_gradient(graph), arrays, target, 1e-4)
    assert len(taken) == 2


@thorough
@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("label", ["side by side owned", r"\d owned"])
def test_owners_of_a_cell_with_two_products(target, label, monkeypatch):
    case = cell_case("GRU", hidden=23, batch=7, lengths=True, direction="bidirectional", feed_weights=True)
    taken = take_candidate(monkeypatch, f".*{label}", 0, otherwise="stepwise")
    models = (cellfuse.compile(case.model, x).grad("Y", ["X", "R", "initial_h"]) for x in (target, "numpy"))
    assert_matches(*(model(case.feed) for model in models), 2e-5)
    assert taken[-1].label.endswith("owned")


@thorough
@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("cell", ["rnn", "gru", "lstm"])
def test_the_layers_of_nn_train_on_persistent_kernels(target, cell, caplog):
    case = stack(cell, [5, 3, 3, 1], hidden=12, inputs=7, layers=1, bidirectional=True)

    def loss(*arguments):
        return (np.concatenate(case.layer(*arguments)[-1]) ** 2).sum()

    step = cellfuse.value_and_grad(loss, range(len(case.arguments)))
    assert_matches(
        *(trees.flatten(cellfuse.jit(step, target=x)(*case.arguments))[0] for x in (target, "numpy"))
    )
    labels = [record.schedule for record in caplog.records if record.levelno == logging.INFO]
    assert len(labels) == 2 and "stepwise" not in labels


@thorough
@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize(
    "cell",
    [
        lambda w, h, x: h * nn.sigmoid(x) * w[1, 0] + np.tanh(h @ w[0] + x),
        lambda w, h, x: np.tanh(h @ w[0] + x) * nn.sigmoid(h @ w[1]) + h * x / 4,
    ],
)
def test_a_custom_cell_is_rotated_at_any_batch_and_length(target, cell, monkeypatch):
    def loss(w, h, xs, lengths):
        last, ys = cellfuse.scan(lambda h, x: (cell(w, h, x),) * 2, h, xs, lengths=lengths)
        return (ys * ys).sum() + np.tanh(last).sum()

    taken = take_candidate(monkeypatch, ".*rotated", 0, otherwise="stepwise")
    steps = [cellfuse.jit(cellfuse.value_and_grad(loss, (0, 1, 2)), target=x) for x in (target, "numpy")]
    for lengths in ([7], [6, 0, 5, 1, 2]):
        sizes = (2, 18, 18), (len(lengths), 18), (lengths[0], len(lengths), 18)
        arguments = [*(graphs.normal(*size) / 4 for size in sizes), np.array(lengths)]
        assert_matches(*(trees.flatten(step(*arguments))[0] for step in steps), 2e-5)
        assert taken[-1].label.endswith("rotated")


def test_the_tuner_is_offered_owners_for_a_large_batch():
    graph, _ = custom_cell(graphs.layer_norm_lstm, (512, 512), batch=64, ragged=False)
    for choice in choices(plan_of(graphs.with_gradient(graph)).actions):
        if choice.is_loop:
            assert choice.candidates(64)[0].label.endswith("owned")


@thorough
@pytest.mark.parametrize("form", ["rotated", "owned"])
def test_the_tuner_finds_that_the_forms_agree_with_the_plain_schedule(form, monkeypatch, tmp_path, caplog):
    """Its check stops after a few steps, and the final states must agree there too."""
    monkeypatch.setattr(open_device("cuda-emulated"), "tunes", True)
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path))
    take_candidate(monkeypatch, f".*\\d {form}", 0, otherwise="stepwise")
    attributes = {"linear_before_reset": int(form == "rotated"), "lengths": [12, 3, 9], "feed_weights": True}
    case = cell_case("GRU", hidden=12, steps=tuning.TIMED_STEPS // 10, **attributes)
    models = (cellfuse.compile(case.model, x).grad("Y", ["initial_h"]) for x in ("cuda-emulated", "numpy"))
    assert_matches(*(model(case.feed) for model in models), 2e-5)
    assert [x.schedule for x in caplog.records if x.levelno == logging.INFO][-1].endswith(form)


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize(
    "function, words, shape, width",
    [
        ("add", 50, (13, 11), 37),
        pytest.param("add", 3, (2100,), 1, marks=thorough),
        pytest.param("max", 900, (70,), 300, marks=thorough),
        pytest.param(None, 20, (9, 9), 5, marks=thorough),
    ],
)
def test_a_scatter_of_many_rows_is_parallel_and_keeps_their_order(target, function, words, shape, width):
    indices = np.minimum(np.random.default_rng(0).zipf(1.3, shape), words) - 1
    table, rows = graphs.normal(words, width), graphs.normal(*shape, width)
    graph = graphs.graph_of(
        lambda x, at, y: ops.scatter(x, [ops.checked_index(at, words)], y, 0, function), table, indices, rows
    )
    assert any(action.name.startswith("scatter") for action in plan_of(graph).actions)
    (actual,) = targets.build(graph, [], target, Options()).run([table, indices, rows], {})
    for at, row in zip(indices.flat, rows.reshape(-1, width), strict=True):
        table[at] = {"add": table[at] + row, "max": np.maximum(table[at], row), None: row}[function]
    np.testing.assert_array_equal(actual, table)


def test_a_parallel_scatter_rounds_a_product_before_a_step_function():
    """Fused with the sum, the product could fall on the other side of a whole number."""
    graph = graphs.graph_of(
        lambda x, at, y: ops.scatter(x, [ops.checked_index(at, 9)], ops.floor(y * 0.1 + 1), 0, "add"),
        *(graphs.normal(9, 4), np.zeros(70, int), graphs.normal(70, 4)),
    )
    (text,) = (x for x in plan_of(graph).module.functions if "scatter_" in x)
    assert "__fmul_rn" in text


def test_a_persistent_kernel_rounds_a_product_before_a_step_function():
    def spiking(h):
        potential = h * 0.9 + h @ ops.const(graphs.normal(24, 24))
        return [ops.where(potential > 1, h, potential)]

    graph = graphs.graph_of(
        lambda h: closure.scan(lambda state, xs: (spiking(*state), []), [h], [ops.iota(20)])[0],
        graphs.normal(3, 24),
    )
    (choice,) = choices(plan_of(graph).actions)
    assert all("__fmul_rn" in x.build(0)[0].text() for x in (choice.plain, choice.candidates(3)[0]))


@thorough
@pytest.mark.parametrize("target", CUDA_TARGETS)
def test_an_embeddings_gradient_with_any_sizes(target):
    step = cellfuse.value_and_grad(lambda table, words: np.tanh(table[words]).sum())
    ours, plain = (cellfuse.jit(step, target=x) for x in (target, "numpy"))
    for steps, batch in [(9, 8), (11, 7), (2, 3), (40, 9)]:
        arguments = graphs.normal(30, 6), np.random.default_rng(steps).integers(-30, 30, (steps, batch))
        assert_matches(ours(*arguments), plain(*arguments), 1e-5)
    with pytest.raises(cellfuse.InputError):
        ours(arguments[0], arguments[1] + 30)
