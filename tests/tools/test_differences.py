"""A difference is traced to its node, row and step."""

import json
import shlex

import numpy as np
import onnx
import pytest
from onnx import helper

import cellfuse
from cellfuse.ir import passes
from cellfuse.ir.closure import rebuild
from cellfuse.ir.graph import Graph
from cellfuse.ir.primitives import Elementwise
from tests.support import EXPORTS, MODELS, commands, make_model, networks, node, shared_folder
from tests.support.examples import TAGGER
from tests.support.networks import F32, looping, named, saved, scale_weights, weights

DAMAGES = {
    networks.zero_recurrent_weights: "are all zero there",
    networks.flip_linear_before_reset: "linear_before_reset is ",
    networks.drop_lengths: "the input sequence_lens is ",
}


def damaged(path, damage, folder, position=0):
    copy = onnx.load(path)
    cell = [x for x in networks.every_node(copy) if x.op_type in ("RNN", "GRU", "LSTM")][position]
    damage(copy, cell)
    return saved(copy, folder), cell.name


@pytest.mark.parametrize(("damage", "step"), list(zip(DAMAGES, [1, 0, 1], strict=True)))
def test_a_damaged_copy_exits_1_and_its_saved_inputs_reproduce_it(damage, step, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy, name = damaged(TAGGER, damage, tmp_path)
    result = commands.cellfuse("check", TAGGER, "--against", copy, "--target", "numpy", "--json", code=1)
    (record,) = json.loads(result.stdout)["models"]
    difference = record["first_difference"]
    assert (difference["node"], difference["step"], difference["nearer"]) == (name, step, "cellfuse")
    assert DAMAGES[damage] in record["message"] and "cellfuse is nearer the float64" in record["message"]
    if damage is networks.drop_lengths:
        assert np.load(record["saved_inputs"])["in:lengths"][difference["row"]] == 1
    again = commands.cellfuse(*shlex.split(record["message"].rpartition("reproduce: cellfuse")[2]), code=1)
    assert f"first difference: {difference['where']}" in again.stdout and "guessed" not in again.stdout


def test_a_report_raises_with_the_node(tmp_path):
    report = cellfuse.check(TAGGER, damaged(TAGGER, networks.drop_lengths, tmp_path)[0])
    with pytest.raises(AssertionError, match=r"DIFFERS(.|\n)*GRU node 'encoder', at row \d, step 1"):
        report.raise_for_failure()


@pytest.mark.parametrize("kind", ["Loop", "Scan"])
def test_a_node_inside_a_loop_is_named_with_its_row_and_step(kind, tmp_path):
    copy, x = looping(kind), np.zeros((6, 4, 8), F32)
    scale_weights(copy, "R", 0)
    x[3, 2] = 1  # so the state is zero until step 4, and in every other row
    found = cellfuse.check(
        looping(kind), saved(copy, tmp_path), inputs={"x": x}, target="numpy"
    ).first_difference
    assert (found.node, found.row, found.step) == ("recurrence", 2, 4) and f"inside {kind}" in found.where


def test_the_earliest_step_comes_before_the_order_of_the_nodes(tmp_path):
    copy = looping("Loop")
    named(copy, "squash").op_type = "Sigmoid"
    found = cellfuse.check(looping("Loop"), saved(copy, tmp_path), target="numpy").first_difference
    assert (found.node, found.step) == ("squash", 0) and "'Tanh' here and 'Sigmoid' there" in str(found)


def test_a_backward_cell_goes_wrong_at_its_last_steps_even_if_only_its_state_is_used(tmp_path):
    def model(recurrent):
        cell = node("RNN", "x W R", ["", "y"], name="cell", hidden_size=3, direction="reverse")
        return make_model([cell], {"x": (F32, [7, 2, 2])}, ["y"], {"W": weights(1, 3, 2), "R": recurrent})

    copy = saved(model(weights(1, 3, 3) / 2), tmp_path)
    found = cellfuse.check(model(weights(1, 3, 3)), copy, target="numpy").first_difference
    assert (found.node, found.step) == ("cell", 5)


def test_a_slight_change_that_a_later_node_magnifies_is_named(tmp_path):
    def model(offset):
        nodes = [
            node("Add", "x offset", "a", name="shift"),
            node("Sub", "a x", "b"),
            node("Mul", "b gain", "y"),
        ]
        return make_model(nodes, {"x": (F32, [40])}, ["y"], {"offset": F32(offset), "gain": F32(1000)})

    assert (
        cellfuse.check(model(0), saved(model(3e-5), tmp_path), target="numpy").first_difference.node
        == "shift"
    )


def test_a_node_inside_a_function_is_named(tmp_path):
    def model(op_type):
        made = make_model([node("Block", "x", "y", domain="local")], {"x": (F32, [9])}, {"y": (F32, [9])})
        nodes = [node(op_type, "a", "b", name="inner"), node("Neg", "b", "c")]
        made.functions.append(
            helper.make_function("local", "Block", ["a"], ["c"], nodes, made.opset_import[:1])
        )
        return made

    found = cellfuse.check(model("Tanh"), saved(model("Sin"), tmp_path), target="numpy").first_difference
    assert found.node.startswith("inner")


def test_a_fault_in_the_compiler_is_named_and_the_other_side_is_nearer(monkeypatch):
    def spoilt(graph):
        mapping = {}
        for each in graph.nodes:
            if each.op.bodies:
                each.op = each.op.with_bodies([spoilt(body) for body in each.op.bodies])
            elif each.op == Elementwise("tanh"):
                each.op = Elementwise("sin")
        rebuild(graph.nodes, mapping)
        return Graph(graph.parameters, tuple(mapping.get(x, x) for x in graph.results))

    optimise = passes.optimise
    monkeypatch.setattr(passes, "optimise", lambda graph, *rest: optimise(spoilt(graph), *rest))
    found = cellfuse.check(looping("Scan")).first_difference
    assert (found.node, found.step, found.nearer) == ("squash", 0, "other") and "the cpu code differs" in str(
        found
    )


def test_every_real_model_passes_with_no_flags():
    names = [(kind, name) for kind, listed in (("models", MODELS), ("exports", EXPORTS)) for name in listed]
    folder = shared_folder()
    paths = [folder / kind / f"{name}.onnx" for kind, name in names]
    result = commands.cellfuse("check", *paths, "--target", "numpy", "--json")  # other tests compile them
    records = {name: x for (_, name), x in zip(names, json.loads(result.stdout)["models"], strict=True)}
    assert records["keras_lstm_stateful_export"]["inputs"]["x"]["shape"] == [3, 7, 16]
    assert records["torch_lstmcell_loop_ts"]["inputs"]["x"]["shape"][0] == 7
    for silero in (records["silero_vad_v62"], records["silero_vad_v63"]):
        assert "--shape input=" in silero["notes"][0] and "'sr' = 8000" in silero["calls"][1]


@pytest.mark.parametrize(
    ("path", "damage", "position"),
    [
        ("exports/torch_tagger_packed_ts", networks.drop_lengths, 1),
        ("exports/torch_gru_bce_dynamo", networks.zero_recurrent_weights, 0),
        ("exports/torch_denoiser_ts", networks.flip_linear_before_reset, 1),
        ("exports/torch_lstmcell_loop_script", networks.zero_recurrent_weights, 0),
        ("models/aecmos", networks.zero_recurrent_weights, 1),
        ("models/dtln_1", networks.zero_recurrent_weights, 1),
        ("models/silero_vad_v62", networks.zero_recurrent_weights, 0),
    ],
)
def test_damage_to_a_real_model_is_named(path, damage, position, tmp_path):
    path = shared_folder() / f"{path}.onnx"
    copy, name = damaged(path, damage, tmp_path, position)
    found = cellfuse.check(path, copy, target="numpy").first_difference
    assert found.node == name and DAMAGES[damage] in str(found) and None not in (found.row, found.step)
