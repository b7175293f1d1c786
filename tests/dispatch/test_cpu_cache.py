"""The disk cache: what it saves, and that it never changes a result."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import cellfuse
from cellfuse.runtime import cache
from tests.support import make_model, node, single_node_model
from tests.support.native import normal

X = normal(3, 5)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def product(scale=1):
    weights = {"w": normal(5, 4) * np.float32(scale)}
    return single_node_model("MatMul", {"x": (np.float32, ["n", 5])}, {"y": (np.float32, ["n", 4])}, weights)


def first_call(source, feed=None, **options):
    model = cellfuse.compile(source, "cpu", **options)
    return model.run(None, feed or {"x": X})[0], model


def test_a_new_process_needs_neither_onnx_nor_the_compiler(tmp_path):
    onnx.save(product(), path := tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", first_call(path)[0])
    script = """
import sys, numpy as np, cellfuse
model = cellfuse.compile("model.onnx")
assert np.array_equal(model(x=np.load("x.npy"))["y"], np.load("y.npy"))
assert (model.get_inputs()[0].shape, model.get_outputs()[0].type) == (["n", 5], "tensor(float)")
assert not {"onnx", "ml_dtypes", "cellfuse.codegen.lower"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_other_shapes_still_compile_after_a_hit_even_if_the_file_is_gone(tmp_path):
    onnx.save(product(), path := tmp_path / "model.onnx")
    expected, _ = first_call(path)
    _, model = first_call(path)
    path.unlink()
    assert model.compilations == 0
    np.testing.assert_allclose(model(x=X[:2])["y"], expected[:2], atol=1e-6)


def test_other_weights_pins_or_threads_miss():
    expected, _ = first_call(product())
    np.testing.assert_array_equal(first_call(product(2))[0], expected * 2)
    assert first_call(product(), threads=61)[1].compilations == 1
    for value in (X, X * 4):
        pinned = cellfuse.compile(product(), "cpu", constants={"x": value})
        np.testing.assert_allclose(pinned.run(None, {})[0], value @ normal(5, 4), atol=1e-5)


def test_code_for_one_value_of_an_input_serves_no_other():
    inputs = {"x": X, "axis": np.array([0])}
    model = make_model([node("ReduceSum", "x axis", "y")], inputs, {"y": (np.float32, None)})
    for first, compilations in ((0, 1), (1, 0), (0, 0)):
        result, compiled = first_call(model, {"x": X, "axis": np.array([first])})
        assert compiled.compilations == compilations
        np.testing.assert_allclose(result, X.sum(first, keepdims=True), atol=1e-6)
        assert compiled(x=X, axis=np.array([1 - first]))["y"].shape == X.sum(1 - first, keepdims=True).shape


def test_changed_external_data_is_noticed(tmp_path):
    for scale in (1, 2):
        (tmp_path / "weights").unlink(missing_ok=True)
        path = tmp_path / "model.onnx"
        onnx.save(product(scale), path, save_as_external_data=True, location="weights", size_threshold=0)
        np.testing.assert_allclose(first_call(path)[0], X @ normal(5, 4) * scale, atol=1e-5)


def test_stored_code_still_checks_indices():
    model = single_node_model("Gather", {"x": X, "i": np.array([0])}, {"y": (np.float32, None)})
    first_call(model, {"x": X, "i": np.array([1])})
    with pytest.raises(cellfuse.InputError, match=r"'only'.* is 3, outside -3\.\.2"):
        first_call(model, {"x": X, "i": np.array([3])})


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-9] + b"x" * 9]
)
def test_damaged_files_only_cost_time(folder, damage):
    expected, _ = first_call(product())
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    result, model = first_call(product())
    np.testing.assert_array_equal(result, expected)
    assert (model.compilations, first_call(product())[1].compilations) == (1, 0)


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("a file is in the way")
    np.testing.assert_allclose(first_call(product())[0], X @ normal(5, 4), atol=1e-6)


def test_files_are_private_and_a_folder_that_others_can_write_is_not_trusted(folder):
    first_call(product())
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    folder.chmod(0o777)
    assert first_call(product())[1].compilations == 1


def test_the_least_recently_used_files_go_and_strangers_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1_000_000)
    keys = [cache.key_of(str(n)) for n in range(30)]
    cache.write(keys[0], bytes(100_000))
    (folder / "notes.cellfuse").write_text("mine")
    for age, key in enumerate(keys[1:]):
        cache.write(key, bytes(100_000))
        os.utime(folder / f"{key}.cellfuse", (age, age))
        assert cache.read(keys[0])
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 1_000_000
    assert cache.read(keys[-1]) and not cache.read(keys[1]) and (folder / "notes.cellfuse").exists()
