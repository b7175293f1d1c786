"""The commands on models that draw noise."""

import json

import numpy as np
import pytest

import cellfuse
from cellfuse.frontend.onnx.fixed_noise import with_fixed_noise
from tests.support import node
from tests.support.commands import cellfuse as command
from tests.support.networks import saved
from tests.support.noise import LIKE, X, by_chance, everything, in_functions, in_loops, noisy, walk


@pytest.mark.parametrize("make", [everything, in_loops, in_functions, by_chance, walk])
def test_check_gives_both_sides_the_same_noise(make):
    report = cellfuse.check(make(), target="numpy")
    assert report.ok and "from one table" in report.notes[0]
    assert list(report.inputs) == [x.name for x in make().graph.input]


def test_the_table_gives_each_node_and_step_other_noise():
    model = cellfuse.compile(with_fixed_noise(in_loops(), 0), "numpy")
    numbers = np.concatenate([y.ravel() for y in model.run(None, X)])
    assert len(np.unique(numbers)) > 0.95 * numbers.size


def test_a_model_of_an_old_opset_is_checked_too():
    assert cellfuse.check(noisy(LIKE, opset=7)).ok


def test_a_change_in_the_noise_of_another_file_is_found(tmp_path):
    def model(scale):
        return noisy(node("RandomNormalLike", "x", "z", scale=scale), node("Add", "x z", "y"))

    assert cellfuse.check(model(1.0), saved(model(1.0), tmp_path), target="numpy").ok
    report = cellfuse.check(model(1.0), saved(model(1.1), tmp_path), target="numpy")
    assert report.first_difference.node == "y"


def test_run_repeats_only_with_a_seed_and_its_outputs_can_be_checked(tmp_path):
    path, out = saved(walk(), tmp_path), tmp_path / "out.npz"
    given = ["-i", f"x={[0] * 8}", "-i", f"h={[0] * 8}"]

    def drawn(model, *flags):
        return json.loads(command("run", model, *given, "--json", *flags).stdout)["outputs"]

    assert drawn(path) != drawn(path)
    command("compile", path, "--target", "cpu", "-o", tmp_path / "saved", "--seed", 3)
    assert drawn(path, "--seed", 3) == drawn(tmp_path / "saved") != drawn(path, "--seed", 4)
    command("run", path, *given, "--seed", 3, "-o", out)
    command("check", path, *given, "--seed", 3, "--against", out)
    other = command("check", path, *given, "--seed", 4, "--against", out, "--save-inputs", tmp_path, code=1)
    assert "--seed=4" in other.output


def test_no_command_shows_or_asks_for_the_seed(tmp_path):
    path = saved(walk(), tmp_path)
    np.save(tmp_path / "x.npy", np.zeros((5, 8), np.float32))
    results = [
        command("run", path, "--random"),
        command("run", path, "--stream", "-i", f"x={tmp_path / 'x.npy'}"),
        command("inspect", path),
        command("bench", path, "--seconds", 0.01, "--streams", 2),
    ]
    assert not any("random seed" in x.output for x in results)
