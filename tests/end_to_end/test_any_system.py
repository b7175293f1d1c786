"""What a new user does first. CI runs this on Windows too, and on the oldest and newest versions."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import cellfuse
from cases.cells import cell_case
from cellfuse.runtime.cpu import jit
from tests.support import assert_matches, make_model, node
from tests.support.examples import TAGGER, tagger_feed

README_FEED = {"tokens": [[4, 9, 1]], "lengths": [3], "labels": [[0, 2, 6]]}


def on_both(source, use, **settings):
    assert_matches(use(cellfuse.compile(source, "cpu", **settings)), use(cellfuse.compile(source, "numpy")))


def command(*arguments, code=0, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "cellfuse", *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=os.environ | environment,
    )
    assert done.returncode == code, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def cell():
    case = cell_case("GRU", hidden=16, inputs=5, steps=1, batch=1, optional=("B", "initial_h"))
    return case.model, np.random.default_rng(0).standard_normal((4, 1, 1, 5), np.float32)


def test_the_readmes_example():
    on_both(TAGGER, lambda model: [model.run(None, README_FEED) for _ in range(3)][-1])


def test_a_stream(cell):
    def step_all(model):
        stream = model.stream()
        return [stream.step({"X": frame})["Y"] for frame in cell[1]] + [stream.run({"X": cell[1]})["Y"]]

    on_both(cell[0], step_all)


def test_a_pool(cell):
    def step_twice(model):
        pool = model.pool()
        streams = [pool.open() for _ in cell[1]]
        return [pool.step(streams, {"X": cell[1]})["Y"] for _ in range(2)]

    on_both(cell[0], step_twice)


def test_a_call_with_helper_threads_from_several_threads():
    case = cell_case("LSTM", hidden=128, inputs=128, steps=40, batch=16)
    model, expected = cellfuse.compile(case.model, "cpu", 2), cellfuse.compile(case.model, "numpy")(case.feed)
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(model, [case.feed] * 9):
            assert_matches(results, expected)
    assert (
        "cellfuse_share"
        in cellfuse.compile(case.model, "cpu", 2, {"time": 40, "batch": 16}).sources("cpu")["model.ll"]
    )


def test_gradients():
    on_both(TAGGER, lambda model: model.grad("loss", ["head_bias"])(tagger_feed()))
    x = np.linspace(-1, 1, 9, dtype=np.float32)
    assert_matches([cellfuse.jit(cellfuse.value_and_grad(lambda x: np.sin(x).sum()))(x)[1]], [np.cos(x)])


def test_a_bad_index_is_an_error_and_the_model_lives_on():
    model = cellfuse.compile(TAGGER)
    feed = {name: np.array(x) for name, x in tagger_feed().items()}
    before = [model(feed) for _ in range(3)][-1]
    with pytest.raises(cellfuse.InputError, match="an index is"):
        model(feed | {"tokens": feed["tokens"] + 10**6})
    assert_matches(model(feed), before)


def test_saving_over_a_saved_model_and_pickling(tmp_path):
    model, folder = cellfuse.compile(TAGGER), tmp_path / "größe 模型"
    expected = cellfuse.compile(TAGGER, "numpy")(README_FEED)
    model(README_FEED)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(model.save, [folder] * 3))
    for copy in (cellfuse.load(folder), pickle.loads(pickle.dumps(model))):
        assert_matches(copy(README_FEED), expected)
        assert copy.compilations == 0


def test_external_data(tmp_path):
    weights, x = np.arange(4000, dtype=np.float32), {"x": np.ones(4000, np.float32)}
    model = make_model([node("Add", "x w", "y")], x, ["y"], {"w": weights})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert_matches(cellfuse.compile(tmp_path / "m.onnx")(x), {"y": weights + 1})


def test_the_command_line_and_the_disk_cache(tmp_path):
    assert b"--inputs" in command("run", "--help")
    assert json.loads(command("run", "--no-such-flag", "--json", code=2))["error"] == "InputError"
    (tmp_path / "in.json").write_text(json.dumps(README_FEED), "utf-16")
    arguments, cache = [TAGGER, "--inputs", tmp_path / "in.json"], {"CELLFUSE_CACHE": str(tmp_path / "cache")}
    (tmp_path / "out.json").write_bytes(command("run", *arguments, "--json", "--target", "numpy"))
    for _ in range(2):
        assert b"matches" in command("check", *arguments, "--against", tmp_path / "out.json", **cache)
    assert any((tmp_path / "cache").iterdir())
    assert b"tokens" in command("inspect", TAGGER)
    command("export", TAGGER, "--dim", "batch=1", "--dim", "time=3", "-o", tmp_path)
    assert b"tagger_run" in (tmp_path / "tagger.o").read_bytes()


def test_check_against_onnxruntime():
    pytest.importorskip("onnxruntime")
    cellfuse.check(TAGGER).raise_for_failure()


def test_a_system_that_forbids_generated_code_is_told_so(monkeypatch):
    def forbid():
        raise OSError(13, "cannot allocate executable memory")

    monkeypatch.setattr(jit.llvm, "check_jit_execution", forbid)
    with pytest.raises(cellfuse.BackendError, match=r"security policy.*target='numpy'"):
        cellfuse.compile(TAGGER)(README_FEED)
