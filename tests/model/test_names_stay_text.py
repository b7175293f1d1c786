"""Whatever a model calls things stays text, nothing is unpickled, and nothing is sent anywhere."""

import pickle
import platform
import subprocess
import sys

import numpy as np
import onnx
import pytest

import cellfuse
from tests.support import COMPILED_TARGETS, assert_matches, commands, make_model, node
from tests.support.c_programs import Calls, run_calls
from tests.support.examples import TAGGER

# Each would end a comment, a string or a line in some language, or lead out of a folder.
HOSTILE = [
    '*/ PAYLOAD(); /* "\n#error PAYLOAD\n',
    "../../PAYLOAD??/\n\\",
    "\r@PAYLOAD = global i8 0 ; \x00\x1b[2J\u2028\u202e",
    "int",
    "a.b",
    "a/b",
    "*??/\n/",
    "名前" * 200,
]
X, INDEX = np.float32([[1, 2, 3], [4, 5, 6]]), np.int64([1, 0])


def hostile_model():
    """Its inputs, outputs, nodes and axes have those names. Each output is a Gather, which has a check."""
    inputs = {name: (np.float32, [HOSTILE[0], 3]) for name in HOSTILE} | {"index": INDEX}
    nodes = [node("Gather", [name, "index"], [f"{name} "], name=name) for name in HOSTILE]
    return make_model(nodes, inputs, {f"{name} ": X for name in HOSTILE})


FEED = {name: X + n for n, name in enumerate(HOSTILE)} | {"index": INDEX}
EXPECTED = {f"{name} ": X[INDEX] + n for n, name in enumerate(HOSTILE)}


@pytest.mark.parametrize("target", COMPILED_TARGETS)
def test_generated_code_compiles_and_holds_names_only_in_comments(tmp_path, target):
    model = cellfuse.compile(hostile_model(), target, dump=tmp_path / "deep" / "dump")
    assert_matches(model(FEED), EXPECTED)
    for text in model.sources(target).values():
        assert text.isascii()
        naming = [line for line in text.splitlines() if "PAYLOAD" in line]
        assert all(line.lstrip().startswith("//") and not line.endswith("\\") for line in naming)
    assert not list(tmp_path.rglob("*PAYLOAD*"))


def test_a_saved_folder_has_its_own_file_names_and_keeps_the_models(tmp_path):
    pinned, folder = {name: FEED[name] for name in HOSTILE[:3]}, tmp_path / "very" / "deep"
    cellfuse.compile(hostile_model(), "cpu", shapes={HOSTILE[0]: 2}, constants=pinned).save(folder)
    assert {path.stem.rstrip("012") for path in tmp_path.rglob("*.*")} == {
        "model",
        "compiled",
        "constant",
        "cellfuse",
    }
    assert_matches(cellfuse.load(folder)({k: x for k, x in FEED.items() if k not in pinned}), EXPECTED)


def test_a_header_compiles(tmp_path):
    path = tmp_path / '1 "odd" *.onnx'
    onnx.save(hostile_model(), path)
    cellfuse.compile(path, "numpy", shapes={HOSTILE[0]: 2}).save(tmp_path / path.stem)
    commands.cellfuse("export", tmp_path / path.stem, "-o", tmp_path / "out")
    assert {x.name for x in (tmp_path / "out").iterdir()} == {"model_1_odd.h", "model_1_odd.o"}
    header = (tmp_path / "out" / "model_1_odd.h").read_text()
    assert header.isascii() and header.replace("\n", "").isprintable()
    status, results = run_calls(
        tmp_path / "out", platform.machine(), Calls("model_1_odd", [FEED], [EXPECTED])
    )
    assert status == 0
    assert_matches(results[0], EXPECTED)


def test_advice_names_an_odd_input_without_control_characters(tmp_path):
    onnx.save(hostile_model(), tmp_path / "m.onnx")
    message = commands.cellfuse("export", tmp_path / "m.onnx", "-o", tmp_path, code=2).stderr
    assert "--shape a.b=N,3" in message and message.rstrip("\n").isprintable()


def test_no_command_unpickles_or_opens_a_connection(tmp_path):
    (tmp_path / "checkpoint.onnx").write_bytes(pickle.dumps(X))
    script = """
import sys
from cellfuse.cli import app

seen = []
sys.addaudithook(lambda event, _: event.startswith(("socket.", "pickle.")) and seen.append(event))
for command in (
    ["compile", sys.argv[1], "-o", "saved", "--target", "cpu", "--dim", "batch=1", "--dim", "time=2"],
    ["run", "saved", "--random"],
    ["check", "saved"],
    ["export", "saved", "-o", "c"],
    ["run", "checkpoint.onnx", "--random"],
):
    seen.append(app(command, standalone_mode=False) or 0)
assert seen == [0, 0, 0, 0, 3], seen
"""
    subprocess.run([sys.executable, "-c", script, TAGGER], cwd=tmp_path, check=True)
