"""Inputs and expected outputs as people have them: JSON, one array, the model zoo's folders, functions."""

import io
import json
import os
import pickle
import sys
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import cellfuse
from cellfuse.tools.reading import holds_arrays
from tests.support import make_model, node
from tests.support.commands import cellfuse as command

FEED = {"x": np.float32([[1, 2.5], [-3, 4]]), "n": np.int64([2**53 + 1])}
EXPECTED = {"y": FEED["x"] * 2, "m": FEED["n"] + 1}
CLEAN = '{"x": [[1, 2.5], [-3, 4]], "n": [9007199254740993]}'
MODEL = make_model([node("Add", "x x", "y"), node("Add", "n one", "m")], FEED, ["y", "m"], {"one": [1]})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    return tmp_path


def run(*flags, code=0):
    return json.loads(command("run", "m.onnx", "--target", "numpy", "--json", *flags, code=code).stdout)


def assert_right(record):
    assert {k: x["values"] for k, x in record["outputs"].items()} == {
        k: x.tolist() for k, x in EXPECTED.items()
    }


def check(*flags, code=0):
    return command("check", "m.onnx", "--target", "numpy", *flags, code=code).output


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        json.dumps(json.loads(CLEAN), indent="\t").replace("\n", "\r\n").encode() + b"\r\n\r\n",
        b'{"n": 9007199254740993, "x": [[1.0, 25E-1], [-3e0, 4]]}',
        b'{"inputs": ' + CLEAN.encode() + b"}",
        b'{"in:x": {"shape": [2, 2], "values": [1, 2.5, -3, 4]}, "in:n": {"0": 9007199254740993}}',
        b'{"x": {"dims": [2, 2], "data": {"0": 1, "1": 2.5, "2": -3, "3": 4}}, "n": [9007199254740993]}',
        b'{"inputs": [{"name": "n", "shape": [1], "data": [9007199254740993]},'
        b' {"name": "x", "shape": [2, 2], "datatype": "FP32", "data": [[1, 2.5], [-3, 4]]}]}',
    ],
)
def test_json_as_programs_save_it(folder, data):
    (folder / "IN.JSON").write_bytes(data)
    assert_right(run("--inputs", "IN.JSON"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("4]]", "4,]]", "line 1, column 2"),
        ('"x"', "'x'", "straight double quotes"),
        ('"x"', "\u201cx\u201d", "straight double quotes"),
        ("{", "// inputs\n{", "comments"),
        ("}", "}\n" + CLEAN, "line 2, column 1"),
        (CLEAN, "", "no JSON"),
        (CLEAN, "[1, 2]", "names no input"),
        (CLEAN, "[" * 100_000, "nests too deeply"),
        ("[[1, 2.5], [-3, 4]]", "[" * 70 + "]" * 70, "same length and depth"),
        ("}", ', "n": [1]}', "'n' twice"),
        ("}", ', "in:n": [1]}', "'n' twice"),
        ("2.5", "null", "'x' holds null at [0, 1]"),
        ("2.5", '"2,5"', "without quotes"),
        ("2.5", "2,5", "same length"),
        ("2.5", "1e999", "too large"),
        ("2.5", "1e39", "no float32"),
        ("9007199254740993", "1.5", "no int64"),
        ("9007199254740993", "NaN", "no int64"),
        ("9007199254740993", "9007199254740993.0", "too large to be exact"),
        ("9007199254740993", str(2**63), "no int64"),
        ("[[1, 2.5], [-3, 4]]", '{"shape": [2, 2], "values": [[1, 2, 3, 4]]}', "make them agree"),
        ("[[1, 2.5], [-3, 4]]", '{"0": [1, 2], "2": [3, 4]}', "give a nested list"),
        ('"x"', '"X"', "no input named 'X'"),
    ],
    ids=lambda text: text[:12],
)
def test_json_that_is_wrong_or_ambiguous_names_the_cause(folder, old, new, cause):
    (folder / "in.json").write_text(CLEAN.replace(old, new), "utf-8")
    assert cause in run("--inputs", "in.json", code=2)["message"]


def test_what_run_prints_serves_as_expected_outputs_with_nan_and_infinity(folder):
    (folder / "x.json").write_text('[[NaN, "-inf"], [1, 2]]')
    flags = ["-i", "x=x.json", "-i", "n=5"]
    record = run(*flags)
    assert record["outputs"]["y"]["values"] == [["nan", "-inf"], [2, 4]]
    (folder / "out.json").write_text(json.dumps(record))
    check(*flags, "--against", "out.json")
    check(*flags[:3], "n=6", "--against", "out.json", code=1)


def test_one_npy_is_the_only_output_or_the_one_that_it_is_named_after(folder):
    np.savez("in.npz", **FEED)
    for name, array, code in [("y", "y", 0), ("output_1", "m", 0), ("m", "y", 1), ("expected", "y", 2)]:
        np.save(name, EXPECTED[array])
        text = check("--inputs", "in.npz", "--against", f"{name}.npy", code=code)
    assert "name the file after one of them" in text
    single = make_model([node("Add", "x x", "y")], {"x": FEED["x"]}, ["y"])
    assert cellfuse.check(single, "expected.npy", inputs={"x": FEED["x"]}, target="numpy").ok
    with pytest.raises(cellfuse.InputError, match="lacks the input 'x'"):
        cellfuse.check(single, "expected.npy")


def test_one_array_may_be_a_tensor_or_json_and_a_model_may_end_in_pb(folder):
    np.savez("in.npz", **FEED)
    onnx.save_tensor(numpy_helper.from_array(EXPECTED["y"]), "y.pb")
    (folder / "m.json").write_text(json.dumps(EXPECTED["m"].tolist()))
    for name, output in [("y.pb", "y"), ("m.json", "m")]:
        assert f"output {output!r}: " in check("--inputs", "in.npz", "--against", name)
    onnx.save(MODEL, "output_graph.pb")
    assert not holds_arrays("output_graph.pb")


@pytest.mark.parametrize(("inputs", "output"), [("data shape", "0"), ("0 1", "outputs")])
def test_json_groups_whatever_the_ports_are_called_and_in_bfloat16(folder, inputs, output):
    x = np.array([1, 2], ml_dtypes.bfloat16)
    feed = dict(zip(inputs.split(), [x, np.int64([2, 1])], strict=True))
    onnx.save(make_model([node("Reshape", inputs, output)], feed, [output]), "m.onnx")
    (folder / "in.json").write_text(json.dumps({"inputs": {k: x.tolist() for k, x in feed.items()}}))
    record = run("--inputs", "in.json")
    assert record["outputs"][output]["values"] == [[1], [2]]
    (folder / "out.json").write_text(json.dumps(record))
    check("--inputs", "in.json", "--against", "out.json")


def test_a_pipe_is_read_and_a_broken_header_or_list_is_named(folder):
    np.save("x.npy", FEED["x"])
    data, n = (folder / "x.npy").read_bytes(), f"n={FEED['n'].tolist()}"
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(data)
        assert_right(run("-i", f"x=/dev/fd/{reader}", "-i", n))
    (folder / "x.npy").write_bytes(data.replace(b"2)", b"2 ", 1))
    assert "damaged" in run("-i", "x=x.npy", "-i", n, code=2)["message"]
    assert "1e999 is too large" in run("-i", "x=[[1e999]]", code=2)["message"]


def write_data_set(folder, inputs, outputs, names=True):
    folder.mkdir()
    for side, arrays in (("input", inputs), ("output", outputs)):
        for n, (name, x) in enumerate(arrays.items()):
            onnx.save_tensor(numpy_helper.from_array(x, name if names else ""), folder / f"{side}_{n}.pb")


def test_the_model_zoos_folders(folder):
    write_data_set(folder / "test_data_set_0", FEED, EXPECTED, names=False)
    write_data_set(folder / "test_data_set_2", *(dict(reversed(x.items())) for x in (FEED, EXPECTED)))
    assert "test_data_set_0; test_data_set_2" in check("--against", ".")
    assert_right(run("--inputs", "test_data_set_2"))
    assert_right(run("-i", "x=test_data_set_0/input_0.pb", "-i", "n=test_data_set_0/input_1.pb"))
    assert "2 data sets" in run("--inputs", ".", code=2)["message"]
    write_data_set(folder / "test_data_set_10", FEED, EXPECTED | {"y": EXPECTED["y"] + 1})
    assert "--against=test_data_set_10" in check("--against", ".", code=1)


def test_more_than_ten_tensors_go_by_number(folder):
    feed = {f"x{n}": np.float32([n]) for n in range(12)}
    write_data_set(folder / "data", feed, {"y": np.arange(12, dtype=np.float32)}, names=False)
    model = make_model([node("Concat", list(feed), "y", axis=0)], feed, ["y"])
    assert cellfuse.check(model, folder / "data", target="numpy").ok


def zipped(member):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(member, pickle.dumps([]))
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "kind"),
    [
        ("m.ort", b"\x14\0\0\0ORTM" + bytes(40), ".ort format"),
        ("m.pt", zipped("m/data.pkl"), "PyTorch"),
        ("m.npz", zipped("m/data.pkl"), "PyTorch"),
        ("m.pkl", pickle.dumps({}), "pickle"),
        ("m.tflite", b"\x1c\0\0\0TFL3" + bytes(40), "TensorFlow Lite"),
        ("m.safetensors", b'\x10\0\0\0\0\0\0\0{"a": {}}       ', "safetensors"),
        ("m.wav", b"RIFF\x24\0\0\0WAVEfmt ", "WAV"),
        ("m.csv", b"1,2\n3,4\n", "CSV"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_valid_file_of_another_kind_is_named_for_what_it_is(folder, name, data, kind):
    (folder / name).write_bytes(data)
    texts = [
        command("run", name, "--random", code=3).stderr,
        run("--inputs", name, code=2)["message"],
        run("-i", f"x={name}", code=2)["message"],
        check("--against", name, code=2 if name == "m.npz" else 3),
    ]
    assert all(kind in text and "damaged" not in text for text in texts), texts


@pytest.mark.parametrize(
    "words", [["run"], ["run", "m.onnx", "--threads", "many"], ["walk"], ["check", "-z"]]
)
def test_usage_errors_are_json_on_request(words):
    record = json.loads(command(*words, "--json", code=2).stdout)
    assert (record["ok"], record["error"], record["exit_code"]) == (False, "InputError", 2)
    assert not command(*words, code=2).stdout.startswith("{")


def test_a_function_is_called_in_order_or_by_name_and_on_copies():
    def spoiling(a, b):
        a *= 2
        return a, [b + 1]

    assert cellfuse.check(MODEL, spoiling, target="numpy").ok
    assert cellfuse.check(MODEL, lambda n, x: {"m": n + 1, "y": x + x}, target="numpy").ok
    report = cellfuse.check(MODEL, lambda x, n: (x * 2.01, n + 1), target="numpy")
    assert report.first_difference.output == "y"
    with pytest.raises(cellfuse.BackendError, match=r"gives 1 arrays.*Fix: return one for each"):
        cellfuse.check(MODEL, lambda x, n: x)
    with pytest.raises(cellfuse.BackendError, match=r"TypeError.*'x', 'n' as NumPy arrays"):
        cellfuse.check(MODEL, lambda a: a)


@pytest.mark.parametrize("extra", [{"loss": None}, {"hidden": 0.0}])
def test_a_dict_goes_by_name_whatever_else_it_holds(extra):
    report = cellfuse.check(MODEL, lambda x, n: {"m": n + 1, "y": x + x} | extra, target="numpy")
    assert report.ok and len(report.comparisons) == 2


def test_a_function_may_leave_out_the_state_and_take_an_input_with_a_default():
    x = FEED["x"]
    model = make_model(
        [node("Add", "x h", "h_out"), node("Neg", "h_out", "y")], {"x": x, "h": x}, ["y", "h_out"]
    )
    assert cellfuse.check(model, lambda x, h: {"y": -x - h}, target="numpy", state={"h_out": "h"}).ok
    model.graph.initializer.append(numpy_helper.from_array(x, "h"))
    assert cellfuse.check(model, lambda a, h=x: (-a - h, a + h), target="numpy", inputs={"h": x * 3}).ok


def test_a_module_undoes_what_it_did_for_evaluation():
    torch = pytest.importorskip("torch")

    class Merging(torch.nn.Identity):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    module, model = Merging(), make_model([node("Identity", "x", "y")], {"x": FEED["x"]}, ["y"])
    assert cellfuse.check(model, module, target="numpy").ok
    assert module.training and not module.is_merged


def test_a_pytorch_module_is_evaluated_and_left_as_it_was():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(
        torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(2, eps=3), torch.nn.Tanh().eval()
    )
    model = make_model(
        [node("Mul", "x half", "z"), node("Tanh", "z", "y")],
        {"x": FEED["x"]},
        ["y"],
        {"half": np.float32(0.5)},
    )
    assert cellfuse.check(model, module, target="numpy").ok
    assert [part.training for part in module] == [True, True, False]
    assert not module[1].running_mean.any()
    module[1].eps = 2
    assert not cellfuse.check(model, module, target="numpy").ok


@pytest.mark.parametrize(
    ("missing", "words", "extra"),
    [
        ("onnxruntime", ["check"], "check"),
        ("onnxruntime", ["bench"], "check"),
        ("matplotlib", ["bench", "--plot", "p.png"], "plot"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, missing, words, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    assert f"pip install 'cellfuse[{extra}]'" in command(*words, "m.onnx", code=5).stderr


def save_model(inputs, outputs, op_type="Identity", **attributes):
    onnx.save(make_model([node(op_type, "x", "y", **attributes)], inputs, outputs), "m.onnx")


@pytest.mark.parametrize("flag", ["--inputs", "--against"])
def test_a_second_file_does_not_replace_the_first(flag):
    np.savez("a.npz", **FEED, **EXPECTED)
    each_once = ["--inputs", "a.npz", "--against", "a.npz"]
    check(*each_once)
    assert f"{flag} is given twice" in check(*each_once, f"{flag}=a.npz", code=2)


def test_equal_values_of_another_kind_are_a_difference():
    save_model({"x": (np.float32, [2, 2])}, ["y"], "ArgMax", axis=1, keepdims=0)
    np.save("y.npy", [1.0, 0.0])
    assert "where float64 [2] is expected" in check("-i", "x=[[0,1],[1,0]]", "--against", "y.npy", code=1)


def test_saved_bfloat16_inputs_reproduce_a_difference(folder):
    save_model({"x": (ml_dtypes.bfloat16, [2])}, ["y"])
    np.save("y.npy", [5.0, 5.0])
    check("-i", "x=[1,2.5]", "--against", "y.npy", code=1)
    (saved,) = folder.glob("m-inputs-*.npz")
    assert "2 of 2 elements differ" in check("--inputs", saved, "--against", "y.npy", code=1)
    np.save("x.npy", np.float32([1, 1.001]))
    assert "float32" in run("-i", "x=x.npy", code=2)["message"]


@pytest.mark.parametrize("text", ['{"shape": [2], "values": [1, 2]}', '{"0": 1, "1": 2}'])
def test_one_expected_array_may_be_an_object(folder, text):
    save_model({"x": (np.float32, [2])}, ["y"])
    (folder / "y.json").write_text(text)
    assert "matches" in check("-i", "x=[1,2]", "--against", "y.json")


def test_an_empty_list_has_the_declared_inner_axes():
    save_model({"x": (np.float32, ["boxes", 4])}, ["y"])
    assert run("-i", "x=[]")["outputs"]["y"]["shape"] == [0, 4]
