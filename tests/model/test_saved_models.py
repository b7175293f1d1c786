"""Saved folders: they always open, their code is only a cache, and nothing else is ever overwritten."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import cellfuse
from cellfuse import InputError, ModelError, UnsupportedError
from cellfuse.runtime.cpu import jit
from tests.support import (
    TARGETS,
    assert_matches,
    commands,
    make_model,
    node,
    run_onnxruntime,
    single_node_model,
)
from tests.support.examples import TAGGER, tagger_feed

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ROWS = {"x": (np.float32, ["n", 3])}


def scaling(factor):
    return single_node_model("Mul", ROWS, {"y": ROWS["x"]}, {"w": np.float32([factor] * 3)})


def save(folder, factor=2):
    cellfuse.compile(scaling(factor), "cpu").save(folder)


def factor_and_compilations(folder, **options):
    model = cellfuse.load(folder, **options)
    return model(x=X)["y"][0, 1], model.compilations


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_new_process_runs_any_size_without_onnx_or_the_compiler(tmp_path):
    commands.cellfuse("compile", TAGGER, "-o", tmp_path / "saved")
    assert {".onnx", ".ll", ".cu", ".json", ".bin"} == {path.suffix for path in tmp_path.glob("saved/*")}
    for n, feed in enumerate([tagger_feed(), tagger_feed([2, 9])]):
        np.savez(tmp_path / f"in{n}.npz", **feed)
        np.savez(tmp_path / f"out{n}.npz", **run_onnxruntime(TAGGER, feed))
    script = """
import sys, numpy as np, cellfuse
model = cellfuse.load("saved")
for n in range(2):
    for name, value in model(dict(np.load(f"in{n}.npz"))).items():
        np.testing.assert_allclose(value, np.load(f"out{n}.npz")[name], 1e-4, 1e-4)
assert not {"onnx", "cellfuse.codegen.lower"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with pytest.raises(InputError, match=r"'embed'.* is 50, outside -50\.\.49"):
        cellfuse.load(tmp_path / "saved")(tagger_feed() | {"tokens": np.full((3, 6), 50)})


def test_a_stream_starts_without_importing_the_model(tmp_path, monkeypatch):
    running_sum = make_model(
        [node("Add", "x h", "h_out"), node("Neg", "h_out", "y")], ROWS | {"h": ROWS["x"]}, ["y", "h_out"]
    )
    cellfuse.compile(running_sum, "cpu", shapes={"n": 2}).save(tmp_path)
    monkeypatch.setattr("cellfuse.frontend.onnx.OnnxModel.to_graph", None)
    stream = cellfuse.load(tmp_path).stream()
    assert_matches([stream.step({"x": X})["y"] for _ in range(2)], [-X, -2 * X])


@pytest.mark.parametrize("target", TARGETS)
def test_the_target_and_the_pins_are_kept(tmp_path, target):
    inputs = {"x": (np.float32, ["n", None]), "k": (ml_dtypes.bfloat16, [])}
    nodes = [node("Cast", "k", "scale", to=1), node("Mul", "x scale", "y")]
    source = make_model(nodes, inputs, {"y": (np.float32, ["n", None])})
    model = cellfuse.compile(source, target, 1, {"n": 2, "x": [None, 3]}, {"k": 3})
    model.save(tmp_path)
    loaded = cellfuse.load(tmp_path)
    assert (loaded.target, loaded.get_inputs()) == (target, model.get_inputs())
    assert loaded.get_outputs()[0].shape == [2, None]
    assert_matches(loaded(x=X)["y"], X * 3)
    with pytest.raises(InputError, match="give axis 0 the size 2"):
        loaded(x=X[:1])


def test_precision_is_kept(tmp_path):
    cellfuse.compile(scaling(2), "numpy", float64=True).save(tmp_path)
    assert cellfuse.load(tmp_path)(x=X)["y"].dtype == np.float64
    with pytest.raises(InputError, match="float64"):
        cellfuse.load(tmp_path, "cpu")


def test_code_for_the_values_of_earlier_calls_is_kept_and_serves_only_those_it_suits(tmp_path):
    model = cellfuse.compile(
        make_model([node("Tile", "x times", "y")], ROWS | {"times": np.int64([1, 1])}, ["y"])
    )
    model.save(tmp_path)
    assert contents(tmp_path).keys() == {"cellfuse.json", "model.onnx", "compiled.bin"}
    model(x=X, times=[2, 3])
    model.save(tmp_path)
    for _ in range(2):
        loaded = cellfuse.load(tmp_path)
        loaded.save(tmp_path)
        assert {"model.ll", "model.cu"} <= contents(tmp_path).keys()
        for times, compilations in (([2, 3], 0), ([3, 2], 0), ([0, 2], 1)):
            assert_matches(loaded(x=X, times=times)["y"], np.tile(X, times))
            assert loaded.compilations == compilations


def test_saved_code_keeps_its_guards(tmp_path):
    cellfuse.compile(single_node_model("Add", ROWS | {"z": (np.float32, ["m", 3])}), "cpu").save(tmp_path)
    loaded = cellfuse.load(tmp_path)
    for z, compilations in ((X, 0), (X[:1], 1)):
        assert_matches(loaded(x=X, z=z)["y"], X + z)
        assert loaded.compilations == compilations


def test_external_data_is_taken_in(tmp_path):
    onnx.save(scaling(5), tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    cellfuse.compile(tmp_path / "m.onnx").save(tmp_path / "saved")
    (tmp_path / "w").unlink()
    assert factor_and_compilations(tmp_path / "saved", target="numpy")[0] == 5


def test_a_folder_of_format_1_opens():
    """Release 0.1 wrote it. It must never be written anew."""
    model = cellfuse.load(Path(__file__).with_name("format_1"))
    assert [(x.name, x.shape) for x in model.get_inputs()] == [("x", [2, 3])]
    assert_matches(model(x=X)["y"], X * np.float32([1, 2, 3]) + 0.5)


def _on_another_processor(folder, monkeypatch):
    other = replace(jit.host(), l2_bytes=1 << 17)
    monkeypatch.setattr(jit, "host", lambda: other)


def _with_another_models_code(folder, monkeypatch):
    save(folder / "other", 7)
    shutil.copy(folder / "other" / "compiled.bin", folder)


def _with_a_flipped_bit(folder, monkeypatch):
    data = bytearray((folder / "compiled.bin").read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "compiled.bin").write_bytes(data)


@pytest.mark.parametrize(
    "change",
    [
        _on_another_processor,
        _with_another_models_code,
        _with_a_flipped_bit,
        lambda folder, monkeypatch: monkeypatch.setattr(
            "cellfuse.model.saving.contents.own_code", lambda: "a later one"
        ),
        lambda folder, monkeypatch: monkeypatch.setenv("CELLFUSE_SECRET", "somebody else's"),
        lambda folder, monkeypatch: (folder / "compiled.bin").write_bytes(b"short"),
        lambda folder, monkeypatch: [(folder / name).unlink() for name in ("compiled.bin", "model.ll")],
    ],
)
def test_foreign_or_damaged_code_is_rebuilt(tmp_path, monkeypatch, change):
    save(tmp_path)
    assert factor_and_compilations(tmp_path) == (2, 0)
    change(tmp_path, monkeypatch)
    assert factor_and_compilations(tmp_path) == (2, 1)
    commands.cellfuse("compile", tmp_path, "-o", tmp_path, "--target", "cpu")
    assert factor_and_compilations(tmp_path) == (2, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_STATE_HOME")
def test_the_secret_is_a_private_file_and_doing_without_it_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.delenv("CELLFUSE_SECRET")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    save(tmp_path / "saved")
    assert factor_and_compilations(tmp_path / "saved") == (2, 0)
    assert [path.stat().st_mode & 0o077 for path in tmp_path.glob("state/cellfuse/*")] == [0]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "saved" / "model.onnx"))
    save(tmp_path / "saved")
    assert factor_and_compilations(tmp_path / "saved") == (2, 1)


def _edit_manifest(folder, **changes):
    path = folder / "cellfuse.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (shutil.rmtree, ModelError, "No such file"),
        (lambda folder: (folder / "cellfuse.json").unlink(), ModelError, "has no cellfuse.json"),
        (lambda folder: (folder / "cellfuse.json").write_text("[1"), ModelError, "cellfuse.json is damaged"),
        (lambda folder: (folder / "model.onnx").unlink(), ModelError, "model.onnx is missing"),
        (lambda folder: onnx.save(scaling(3), folder / "model.onnx"), ModelError, "changed after saving"),
        (lambda folder: _edit_manifest(folder, constants=[{"name": "x"}]), ModelError, "missing"),
        (lambda folder: _edit_manifest(folder, shapes=7), ModelError, "damaged"),
        (lambda folder: _edit_manifest(folder, format_version=3), UnsupportedError, "upgrade cellfuse"),
    ],
)
def test_a_damaged_model_is_refused(tmp_path, damage, error, message):
    save(tmp_path / "saved")
    damage(tmp_path / "saved")
    with pytest.raises(error, match=message):
        cellfuse.load(tmp_path / "saved")


def test_nothing_of_the_users_is_overwritten_or_deleted(tmp_path):
    onnx.save(scaling(3), tmp_path / "model.onnx")
    before = contents(tmp_path)
    for place in (tmp_path, tmp_path / "model.onnx"):
        with pytest.raises(InputError, match="not written by cellfuse"):
            save(place)
    assert contents(tmp_path) == before
    save(tmp_path / "saved")
    digests = json.loads((tmp_path / "saved" / "cellfuse.json").read_text())["sha256"]
    _edit_manifest(tmp_path / "saved", sha256=digests | {"../model.onnx": digests["model.onnx"]})
    onnx.save(scaling(2), tmp_path / "model.onnx")
    save(tmp_path / "saved", 4)
    assert onnx.load(tmp_path / "model.onnx") == scaling(2)


def test_a_full_disk_leaves_the_old_folder_whole(tmp_path, monkeypatch):
    def full(handle):
        raise OSError(28, "No space left on device")

    save(tmp_path / "old")
    before = contents(tmp_path / "old")
    monkeypatch.setattr(os, "fsync", full)
    for name in ("old", "new"):
        with pytest.raises(InputError, match="No space left"):
            save(tmp_path / name, 3)
    assert contents(tmp_path / "old") == before and not (tmp_path / "new").exists()


def test_a_save_that_is_killed_at_any_point_leaves_the_old_model_or_the_new(tmp_path, monkeypatch):
    save(folder := tmp_path / "saved")
    moments, rename = [], os.replace

    def rename_and_copy(*paths):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        rename(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", rename_and_copy)
        save(folder, 3)
    results = [factor_and_compilations(moment) for moment in moments]
    assert results == sorted(results) and set(results) == {(2, 0), (3, 0)}
    model = cellfuse.compile(scaling(4), "cpu")
    for moment in moments:
        model.save(moment)
        assert contents(moment).keys() == contents(folder).keys()


def test_saves_and_loads_at_once_never_mix_two_models(tmp_path):
    models = [cellfuse.compile(scaling(factor), "cpu") for factor in (2, 3)]

    def save_and_load(turn):
        models[turn % 2].save(tmp_path)
        return factor_and_compilations(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, range(12))) <= {(2, 0), (3, 0)}


def test_export_takes_a_saved_folder_with_its_pins(tmp_path):
    cellfuse.compile(scaling(2), "cpu", shapes={"n": 5}).save(tmp_path / "five rows")
    commands.cellfuse("export", tmp_path / "five rows", "-o", tmp_path)
    assert "five_rows_in_x_ELEMENTS 15 " in (tmp_path / "five_rows.h").read_text()


@pytest.mark.parametrize(("target", "float64"), [("cuda", False), ("numpy", True)])
def test_refreshing_a_folder_keeps_its_options(tmp_path, target, float64):
    cellfuse.compile(scaling(2), "numpy", 1, float64=float64).save(tmp_path)
    _edit_manifest(tmp_path, target=target)
    commands.cellfuse("compile", tmp_path, "-o", tmp_path)
    manifest = json.loads((tmp_path / "cellfuse.json").read_text())
    assert (manifest["target"], manifest["threads"], manifest["float64"]) == (target, 1, float64)


def test_a_users_file_with_the_name_of_the_code_is_kept(tmp_path):
    cellfuse.compile(scaling(2), "numpy").save(tmp_path)
    (tmp_path / "compiled.bin").write_text("mine")
    with pytest.raises(InputError, match="not as cellfuse wrote it"):
        save(tmp_path)
    assert (tmp_path / "compiled.bin").read_text() == "mine"


def test_given_inputs_may_repeat_a_pin_but_not_change_it(tmp_path):
    source = single_node_model("Mul", {"x": (np.float32, []), "k": (np.float32, [])})
    cellfuse.compile(source, "numpy", constants={"k": 3}).save(tmp_path)
    assert "= 6" in commands.cellfuse("run", tmp_path, "-i", "x=2", "-i", "k=3").stdout
    assert "pinned to another" in commands.cellfuse("run", tmp_path, "-i", "x=2", "-i", "k=4", code=2).stderr
    assert "such as [3,2]" in commands.cellfuse("run", tmp_path, "-i", "x=3,2", code=2).stderr
