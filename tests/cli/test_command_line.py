"""The commands, their exit codes, and their care with files."""

import json
import subprocess
import sys
import xml.etree.ElementTree as xml

import numpy as np
import onnx
import pytest

from tests.support import assert_matches, run_onnxruntime, single_node_model
from tests.support.commands import cellfuse
from tests.support.examples import TAGGER, tagger_feed

VECTOR = {"x": (np.float32, [2])}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_module_runs_as_a_program():
    output = subprocess.check_output([sys.executable, "-m", "cellfuse", "check", TAGGER], text=True)
    assert "cpu matches onnxruntime" in output


def test_run_takes_files_archives_and_values():
    feed = tagger_feed()
    np.save("tokens.npy", feed["tokens"])
    np.savez("rest.npz", labels=feed["labels"], lengths=np.int32([1, 1, 1]))
    cellfuse(
        "run",
        TAGGER,
        "-i",
        "tokens=tokens.npy",
        "--inputs",
        "rest.npz",
        "-i",
        "lengths=[6,1,4]",
        "-o",
        "out.npz",
    )
    with np.load("out.npz") as saved:
        assert_matches(dict(saved), run_onnxruntime(TAGGER, feed))


def test_random_inputs_follow_the_seed_and_the_pinned_sizes():
    def scores(seed):
        flags = [
            "--random",
            "--dim",
            "batch=2",
            "--shape",
            "tokens=2,3",
            "--seed",
            seed,
            "--json",
            "--target",
            "numpy",
        ]
        return json.loads(cellfuse("run", TAGGER, *flags).stdout)["outputs"]["scores"]

    assert scores(1)["shape"] == [2, 3, 7]
    assert scores(1) == scores(1) != scores(2)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["run", TAGGER], 2, "-i tokens=FILE.npy"),
        (["run", TAGGER, "-i", "tokens"], 2, "write it as -i NAME="),
        (["run", TAGGER, "-i", "tokens=absent.npy"], 2, "cannot read 'absent.npy'"),
        (["run", TAGGER, "-i", "tokens=objects.npy"], 2, "without Python objects"),
        (["run", TAGGER, "--inputs", "empty.onnx"], 2, "a kind that cellfuse does not read"),
        (["run", TAGGER, "--random", "-i", "token=1"], 2, "no input named 'token'"),
        (["run", TAGGER, "--random", "--shape", "tokens=a,b"], 2, "'a' is no size"),
        (["run", TAGGER, "--random", "--dim", "time=20000000"], 2, "too large"),
        (["run", TAGGER, "--random", "--target", "tpu"], 2, "no target 'tpu'"),
        (["run", TAGGER, "--random", "-o", "absent/out.npz"], 2, "no folder 'absent'"),
        (["run", TAGGER, "--random", "-o", "empty.onnx"], 2, "will not replace"),
        (["run", TAGGER, "--bogus"], 2, "--bogus"),
        (["check", TAGGER, "--against", "ort"], 2, "nothing named 'ort'"),
        (["check", TAGGER, "--atol", "nan"], 2, "tolerance"),
        (["compile", TAGGER, "-o", "out", "--target", "numpy"], 2, "no source code"),
        (["run", "empty.onnx", "--random"], 3, "empty"),
        (["check", "absent.onnx"], 3, "absent.onnx"),
        (["compile", "strange.onnx", "-o", "out"], 4, "Strange"),
        (["check", "log.onnx", "-i", "x=[-1,-2]"], 5, "nothing meaningful"),
    ],
)
def test_exit_codes_and_messages(tmp_path, arguments, code, message):
    (tmp_path / "empty.onnx").touch()
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    onnx.save(single_node_model("Strange", VECTOR, {"y": VECTOR["x"]}, domain="org.example"), "strange.onnx")
    onnx.save(single_node_model("Log", VECTOR), "log.onnx")
    assert message in cellfuse(*arguments, code=code).stderr


def test_an_error_as_json():
    record = json.loads(cellfuse("run", TAGGER, "--json", code=2).stdout)
    assert (record["ok"], record["error"], record["exit_code"]) == (False, "InputError", 2)


def test_check_reports_on_every_model_and_names_stay_text():
    name = "\x1b[31m<b>&[red]"
    for op in ("Neg", "Abs"):
        onnx.save(single_node_model(op, {"x": (np.float32, [9])}, [name]), f"{op}.onnx")
    common = ["Neg.onnx", "Abs.onnx", "--against", "Neg.onnx"]
    assert "\\x1b[31m<b>&[red]" in cellfuse("check", *common, code=1).stdout
    result = cellfuse("check", "absent.onnx", *common, "--json", "--junit", "report.xml", code=3)
    assert [model["exit_code"] for model in json.loads(result.stdout)["models"]] == [3, 0, 1]
    cases = xml.parse("report.xml").getroot()
    assert [[child.tag for child in case] for case in cases] == [["error"], [], ["failure"]]


def test_compile_writes_both_sources_and_replaces_only_its_own(tmp_path):
    folder = tmp_path / "out"
    cellfuse("compile", TAGGER, "-o", folder)
    cuda, llvm = min(folder.glob("*.cu")), min(folder.glob("*.ll"))
    assert "__global__" in cuda.read_text() and "define " in llvm.read_text()
    (folder / "notes.txt").write_text("mine")
    cellfuse("compile", TAGGER, "-o", folder, "--target", "cpu", "--dim", "batch=1")
    assert (folder / "notes.txt").read_text() == "mine" and not cuda.exists()
    llvm.write_text("edited")
    assert "not as cellfuse wrote it" in cellfuse("compile", TAGGER, "-o", folder, code=2).stderr
    assert llvm.read_text() == "edited" and not cuda.exists()
    assert "not written by cellfuse" in cellfuse("compile", TAGGER, "-o", tmp_path, code=2).stderr


def test_compile_names_the_value_that_it_needs(tmp_path):
    onnx.save(single_node_model("CumSum", VECTOR | {"axis": np.int64(0)}), "sum.onnx")
    message = cellfuse("compile", "sum.onnx", "-o", "out", "--target", "cpu", code=2).stderr
    assert "'axis'" in message and "-i " in message and not (tmp_path / "out").exists()
    cellfuse("compile", "sum.onnx", "-o", "out", "--target", "cpu", "-i", "axis=0")
    assert list(tmp_path.glob("out/*.ll"))
