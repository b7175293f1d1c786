"""`cellfuse export`: programs linked with its objects, on every architecture."""

import os
import platform
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from cases.comparing import open_onnxruntime
from cases.real_models import speech_marks, speech_windows
from cellfuse.runtime.cpu import jit
from tests.support import assert_matches, make_model, model_case, node, run_onnxruntime, single_node_model
from tests.support.c_programs import Calls, Steps, build, run_calls, tools_for
from tests.support.commands import cellfuse
from tests.support.examples import TAGGER, tagger_feed
from tests.support.stateful import product

HERE = platform.machine()
ARCHITECTURES = ["x86_64", "aarch64", "armv7", "wasm32"]
FOUR_LANES = list(zip(ARCHITECTURES, ["sse2", "neon", "neon", "simd128"], strict=True))
TAGGER_SIZES = ["--dim", "batch=3", "--dim", "time=6"]
VECTOR = {"x": np.float32([1, -2, 3])}


def export(folder, model, name, *flags, code=0):
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, folder / "model.onnx")
        model = folder / "model.onnx"
    return cellfuse("export", model, "-o", folder, "--name", name, *flags, code=code)


def calls(name, model, feeds, state=None):
    """With the outputs of onnxruntime, driven by hand."""
    expected = []
    for feed in feeds:
        fed_back = {to: expected[-1][output] for output, to in (state or {}).items() if expected}
        expected.append(run_onnxruntime(model, feed | fed_back))
    return Calls(name, feeds, expected, state or {})


def steps(name, model, feeds, state):
    """The same calls as steps of a stream, which neither take nor give the state."""
    starts = {to: np.zeros_like(feeds[0][to]) for to in state.values()}
    whole = calls(name, model, [feed | starts for feed in feeds], state)
    frames = [{k: x for k, x in feed.items() if k not in starts} for feed in feeds]
    return Steps(name, frames, [{k: x for k, x in y.items() if k not in state} for y in whole.expected])


def assert_program_matches(folder, architecture, *models):
    status, results = run_calls(folder, architecture, *models)
    assert status == 0
    for result, expected in zip(results, [x for model in models for x in model.expected], strict=True):
        assert_matches(result, expected)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "names", [["dtln_1"], pytest.param(["dtln_2", "gtcrn"], marks=pytest.mark.thorough)], ids="+".join
)
def test_denoisers_stream_in_a_program_and_match_onnxruntime(tmp_path, architecture, names):
    tools_for(architecture)
    streams = []
    for name in names:
        cases = [model_case(name, seed) for seed in range(5)]
        export(tmp_path, cases[0].path, name, "--stream", "--triple", architecture)
        arguments = name, cases[0].path, [case.feed for case in cases], cases[0].state
        streams += [calls(*arguments), steps(*arguments)]
    assert_program_matches(tmp_path, architecture, *streams)


def test_silero_marks_the_same_frames_under_node(tmp_path):
    tools_for("wasm32")
    path, pins = model_case("silero_vad_v62").path, ["--shape", "input=1,576", "-i", "sr=16000"]
    export(tmp_path, path, "vad", "--stream", "--triple", "wasm32", *pins)
    frames = [{"input": window} for window in speech_windows()]
    _, results = run_calls(
        tmp_path, "wasm32", Steps("vad", frames, [{"output": np.float32([0])}] * len(frames))
    )
    expected = speech_marks(open_onnxruntime(path))
    assert [x["output"].item() > 0.5 for x in results] == expected and 0 < sum(expected) < len(expected)


@pytest.mark.parametrize(("architecture", "isa"), [("x86_64", "avx2"), ("x86_64", "avx512"), *FOUR_LANES])
def test_every_instruction_set_computes_and_checks_its_inputs(tmp_path, architecture, isa):
    tools_for(architecture)
    if isa.startswith("avx") and not jit.host().has(isa.replace("512", "512vl")):
        pytest.skip(f"this processor has no {isa}")
    export(tmp_path, TAGGER, "tagger", *TAGGER_SIZES, "--triple", architecture, "--isa", isa)
    tagging = calls("tagger", TAGGER, [tagger_feed(seed=seed) for seed in range(2)])
    assert_program_matches(tmp_path, architecture, tagging)
    tagging.feeds[1]["tokens"][0, 0] = 10**9
    status, _ = run_calls(tmp_path, architecture, tagging)
    assert f" {status}: Gather node 'embed': an index is outside" in (tmp_path / "tagger.h").read_text()


@pytest.mark.parametrize(("architecture", "isa"), FOUR_LANES)
def test_vector_functions_windows_and_sorts_on_four_lanes(tmp_path, architecture, isa):
    tools_for(architecture)
    rng = np.random.default_rng(0)
    feed = {name: rng.standard_normal((1, 3, 9, 37), np.float32) for name in ("x", "angle")}
    feed["angle"][0, 0, 0, :5] = [1e30, -3e7, np.inf, np.nan, -0.0]
    nodes = [
        *(
            node(name, "x", name)
            for name in ["Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Erf"]
        ),
        node("Tan", "angle", "Tan"),
        node("Pow", "Cosh x", "Pow"),
        node("Mod", "angle x", "Mod", fmod=1),
        node("Conv", "x w", "Conv", group=3, pads=[1] * 4),
        node("TopK", "x k", "top places"),
    ]
    constants = {"w": rng.standard_normal((3, 1, 3, 3), np.float32), "k": [4]}
    model = make_model(nodes, feed, [name for x in nodes for name in x.output], constants)
    export(tmp_path, model, "m", "--triple", architecture, "--isa", isa)
    assert_program_matches(tmp_path, architecture, calls("m", model, [feed]))


@pytest.mark.thorough
@pytest.mark.skipif("WINEPREFIX" not in os.environ, reason="needs a WINEPREFIX, as .ci/windows makes one")
@pytest.mark.parametrize("triple", ["x86_64-pc-windows-msvc", "x86_64-w64-mingw32"])
def test_an_object_for_windows_runs_there_and_has_unwind_tables(tmp_path, triple):
    tools_for("windows")
    export(tmp_path, TAGGER, "tagger", *TAGGER_SIZES, "--triple", triple)
    assert_program_matches(
        tmp_path, "windows", calls("tagger", TAGGER, [tagger_feed(seed=n) for n in (0, 1)])
    )
    listing = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-dx", tmp_path / "tagger.o"], text=True)
    covered = {
        int(start, 16)
        for start in re.findall(r"^ [0-9a-f]{16}:\t([0-9a-f]{16}) \w{16} \w{16}$", listing, re.M)
    }
    functions = re.findall(r"^([0-9a-f]{16}) <\w+>:\n(.*?)\n\n", listing, re.M | re.S)
    with_frames = {int(start, 16) for start, code in functions if re.search(r"\t(push|call)", code)}
    assert len(with_frames) > 3 and with_frames <= covered


@pytest.mark.skipif(not jit.host().has("avx512vnni"), reason="this processor has no VNNI")
def test_an_instruction_set_with_byte_products_uses_them(tmp_path):
    tools_for(HERE)
    rng = np.random.default_rng(0)
    feed, weights = {"x": rng.integers(256, size=(5, 64), dtype=np.uint8)}, rng.integers(-64, 64, (64, 48))
    model = make_model([node("MatMulInteger", "x w", "y")], feed, ["y"], {"w": weights.astype(np.int8)})
    for isa in ("avx512", "avx512vnni"):
        export(tmp_path, model, "m", "--isa", isa)
        assert_program_matches(tmp_path, HERE, calls("m", model, [feed]))
        code = subprocess.check_output(["objdump", "-d", tmp_path / "m.o"], text=True)
        assert ("vpdpbusd" in code) == (isa == "avx512vnni")


def test_an_output_may_overwrite_an_input(tmp_path):
    state = {"h": np.arange(100, dtype=np.float32)}
    model = single_node_model("Gather", state, initializers={"order": np.arange(100) * 37 % 100})
    export(tmp_path, model, "shuffle")
    assert_program_matches(tmp_path, HERE, calls("shuffle", model, [state] * 3, {"y": "h"}))


def test_other_types_pinned_values_and_the_maths_library(tmp_path):
    feed = {"x": np.float64([1, 2, 3]), "half": np.float16([1, 2]), "none": np.zeros((0, 2), np.uint8)}
    nodes = [node("Sin", "x", "s"), node("CumSum", "s axis", "y"), node("IsNaN", "half", "flags")]
    model = make_model(nodes, feed | {"axis": np.array(0)}, ["y", "flags", "half"])
    export(tmp_path, model, "mixed", "-i", "axis=0")
    expected = run_onnxruntime(model, feed | {"axis": np.array(0)})
    assert_program_matches(tmp_path, HERE, Calls("mixed", [feed], [expected]))


def test_an_object_has_one_name_and_needs_only_memory_functions(tmp_path):
    tools_for(HERE)
    export(tmp_path, TAGGER, "tagger", *TAGGER_SIZES)
    names = subprocess.check_output(["nm", "-g", "-j", tmp_path / "tagger.o"], text=True).split()
    assert set(names) - {"memcpy", "memset"} == {"tagger_run"}


@pytest.mark.skipif(
    HERE != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs x86-64 and qemu-x86_64"
)
@pytest.mark.parametrize(
    ("isa", "processor", "status"),
    [("avx2", "Nehalem", -2), ("avx2", "Haswell", 0), ("avx512", "Haswell", -2), ("sse2", "Opteron_G1", 0)],
)
def test_a_processor_that_lacks_the_instructions_gets_an_error_code(tmp_path, isa, processor, status):
    export(tmp_path, model := single_node_model("Tanh", VECTOR), "m", "--isa", isa)
    runner = ["qemu-x86_64", "-cpu", processor]
    assert run_calls(tmp_path, HERE, calls("m", model, [VECTOR] * 2), runner=runner)[0] == status % 256


def test_a_null_pointer_gets_an_error_code(tmp_path):
    export(tmp_path, single_node_model("Neg", VECTOR), "m")
    source = """#include "m.h"
    int main(void) {
        static char workspace[M_WORKSPACE_BYTES];
        float x[m_in_x_ELEMENTS] = {0};
        return m_run(0, x, x) != m_NULL_POINTER || m_run(workspace, x, 0) != m_NULL_POINTER;
    }"""
    subprocess.run(build(tmp_path, source, HERE), check=True)


@pytest.mark.parametrize(
    ("triple", "magic"),
    [
        ("arm64-apple-darwin23.1.0", b"\xcf\xfa\xed\xfe\x0c"),
        ("x86_64-apple-darwin", b"\xcf\xfa\xed\xfe\x07"),
        ("x86_64-pc-windows-msvc", b"\x64\x86"),
        ("aarch64-pc-windows-msvc", b"\x64\xaa"),
        ("arm64-apple-ios17.0", b"\xcf\xfa\xed\xfe\x0c"),
        ("arm64-apple-ios-simulator", b"\xcf\xfa\xed\xfe\x0c"),
        ("armv7a-linux-androideabi24", b"\x7fELF\x01"),
        ("aarch64-linux-android24", b"\x7fELF"),
    ],
)
def test_other_systems_get_their_own_object_format(tmp_path, triple, magic):
    export(tmp_path, single_node_model("Tanh", VECTOR), "m", "--triple", triple)
    assert (tmp_path / "m.o").read_bytes().startswith(magic)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--shape tokens=N,N"),
        (["--name", "../up"], "no C identifier"),
        (["--triple", "riscv64-linux-gnu"], "use x86_64 or aarch64"),
        (["--triple", "x86_64-linux-gnux32"], "cannot export for"),
        (["--triple", "armv7-linux-gnueabi"], "armv7-linux-gnueabihf"),
        (["--triple", "wasm64"], "cannot export for"),
        (["--triple", "wasm32", "--dim", "batch=10000", "--dim", "time=3000"], "may take 2 GiB"),
        (["--triple", "aarch64", "--isa", "avx2"], "use neon"),
        (["--state", "scores=tokens"], "add --stream"),
        (["--stream", *TAGGER_SIZES], "no state to feed back"),
        (["--threads", "4"], "one CPU thread"),
    ],
)
def test_refusals_name_the_flag_and_write_nothing(tmp_path, flags, message):
    assert message in cellfuse("export", TAGGER, "-o", tmp_path / "out", *flags, code=2).stderr
    assert not any(tmp_path.iterdir())


def test_only_files_that_export_wrote_are_replaced(tmp_path):
    for operator in ("Neg", "Abs"):
        export(tmp_path, model := single_node_model(operator, VECTOR), "m")
    assert_program_matches(tmp_path, HERE, calls("m", model, [VECTOR]))
    (tmp_path / "mine.h").write_text("int mine;")
    assert "not written by cellfuse" in export(tmp_path, model, "mine", code=2).stderr
    assert (tmp_path / "mine.h").read_text() == "int mine;" and not (tmp_path / "mine.o").exists()
    edited = (tmp_path / "m.h").read_bytes().replace(b"#ifdef", b"#define RATE 16000\n#ifdef", 1)
    (tmp_path / "m.h").write_bytes(edited)
    assert "edited" in export(tmp_path, model, "m", code=2).stderr
    assert (tmp_path / "m.h").read_bytes() == edited


def test_state_with_a_default_is_a_parameter_and_the_header_has_its_first_value(tmp_path):
    export(tmp_path, product([2], [1, 3]), "m")
    source = """
#include <string.h>
#include "m.h"
int main(void) {
    static char workspace[m_WORKSPACE_BYTES + 1];
    float x[] = {2, 2}, h[m_in_h_ELEMENTS];
    memcpy(h, m_in_h_INITIAL, sizeof h);
    m_run(workspace, x, h, h);
    m_run(workspace, x, h, h);
    return h[0] + h[1];
}
"""
    assert subprocess.run(build(tmp_path, source, HERE)).returncode == 4 + 12


def test_a_stream_starts_from_the_default_and_gives_its_state_if_that_is_all(tmp_path):
    export(tmp_path, product([2], [1, 3]), "m", "--stream")
    frames = [{"x": np.float32([2, 5])}] * 2
    expected = [{"h_out": np.float32([2, 15])}, {"h_out": np.float32([4, 75])}]
    assert_program_matches(tmp_path, HERE, Steps("m", frames, expected))


def test_a_failed_step_leaves_the_state_and_a_reset_starts_anew(tmp_path):
    nodes = [node("Gather", "table i", "x"), node("Add", "a x", "b"), node("Neg", "b", "y")]
    feed = {"i": np.int64([0]), "a": np.float32([0])}
    model = make_model(nodes, feed, ["b", "y"], {"table": np.float32([1, 10])})
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "rows"
    export(tmp_path, model, "m", "--stream", "--state", "b=a")
    source = """#include "m.h"
    static char state[M_STATE_BYTES], workspace[M_WORKSPACE_BYTES];
    static float y;
    static int step(int64_t i) { return m_step(state, workspace, &i, &y); }
    int main(void) {
        m_reset(state);
        if (step(1) || step(2) != 1 || m_step(state, workspace, 0, &y) != m_NULL_POINTER) return 1;
        if (m_step(0, workspace, &(int64_t){0}, &y) != m_NULL_POINTER || step(0) || y != -11) return 2;
        m_reset(state);
        return step(0) || y != -1;
    }"""
    subprocess.run(build(tmp_path, source, HERE), check=True)


def test_a_state_that_grows_is_refused(tmp_path):
    nodes = [
        node("Concat", "a x", "all", axis=0),
        node("Slice", "all from to", "b"),
        node("ReduceSum", "b", "y"),
    ]
    model = make_model(
        nodes, {"x": np.float32([1]), "a": np.float32([1])}, ["y", "b"], {"from": [-4], "to": [99]}
    )
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "past"
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    assert "'a'" in export(tmp_path, model, "m", "--stream", "--state", "b=a", code=2).stderr
    assert not (tmp_path / "m.o").exists()
