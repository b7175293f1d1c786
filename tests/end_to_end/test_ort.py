"""`cellfuse.ort` beside onnxruntime, on the calls that published wrappers make."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import cellfuse
import cellfuse.ort as ort
from tests.support import assert_matches, make_model, node
from tests.support.examples import TAGGER, tagger_feed

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@pytest.fixture
def no_cupy(monkeypatch):
    def refuse(target):
        raise cellfuse.BackendError("No usable GPU. Fix: install one.")

    monkeypatch.setattr("cellfuse.runtime.cuda.open_device", refuse)


def as_wrappers_do(library, source):
    library.set_default_logger_severity(3)
    library.disable_telemetry_events()
    options = library.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena, options.log_severity_level = False, 4
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = library.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert CPU in library.get_available_providers()
    providers = [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]
    return library.InferenceSession(source, providers=providers, sess_options=options)


@pytest.mark.parametrize("source", [TAGGER, str(TAGGER), TAGGER.read_bytes()], ids=["path", "text", "bytes"])
def test_a_session_answers_as_onnxruntimes_does(source):
    ours, theirs = (as_wrappers_do(library, source) for library in (ort, onnxruntime))
    assert ours.get_providers() == theirs.get_providers() and ours.model.threads == 1
    for ports in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        described = ([(x.name, x.shape, x.type) for x in getattr(each, ports)()] for each in (ours, theirs))
        assert next(described) == next(described)
    names, feed = [x.name for x in theirs.get_outputs()][::-1], tagger_feed()
    for chosen in (None, [], names, names[:1]):
        assert_matches(ours.run(chosen, feed), theirs.run(chosen, feed))
    results = ours.run(output_names=names, input_feed=feed, run_options=ort.RunOptions())
    assert_matches(results, theirs.run(names, feed))
    assert_matches(pickle.loads(pickle.dumps(ours)).run(names, feed), results)


@pytest.mark.parametrize("version", [None, 7])
def test_the_metadata(version):
    model = onnx.load(TAGGER)
    model.doc_string, model.graph.doc_string, model.domain = "about", "the graph", "org.example"
    onnx.helper.set_model_props(model, {"character": "ä\n字", "rate": "16000"})
    if version:
        model.model_version = version
    ours, theirs = (as_wrappers_do(x, model.SerializeToString()).get_modelmeta() for x in (ort, onnxruntime))
    assert vars(ours) == {name: getattr(theirs, name) for name in vars(ours)}


def test_a_provider_is_passed_over_only_with_a_warning(no_cupy):
    assert (ort.get_available_providers(), ort.get_device()) == ([CPU], "CPU")
    with pytest.warns(UserWarning, match=f"uses {CPU}.*CoreML.*No usable GPU") as caught:
        session = ort.InferenceSession(TAGGER, providers=["CoreMLExecutionProvider", CUDA, CPU])
    assert session.get_providers() == [CPU] and caught[0].filename == __file__
    with pytest.raises(cellfuse.BackendError, match=f"No usable GPU.*add '{CPU}'"):
        ort.InferenceSession(TAGGER, providers=[CUDA])


def test_the_first_provider_and_its_gpu_are_used(stand_in):
    x = {"x": np.float32([1, -2])}
    model = make_model([node("Neg", "x", "y")], x, ["y"]).SerializeToString()
    assert ort.get_available_providers() == [CUDA, CPU]
    with warnings.catch_warnings(action="error"):
        session = ort.InferenceSession(model, None, [CPU, CUDA])
        assert session.get_providers() == [CPU] and session.model.target == "cpu"
        session.set_providers([CUDA, CPU], [{"device_id": "1"}, {}])
    assert session.get_providers() == [CUDA, CPU]
    assert session.run(None, x)[0].tolist() == [-1, 2]
    assert stand_in.machine.contexts == {1}


@pytest.mark.parametrize("declared", [None, ["rows", "columns"]])
def test_the_sizes_that_the_graph_fixes_are_filled_in(declared):
    x, y = (onnx.helper.make_tensor_value_info(*each) for each in [("x", 1, ["rows", 3]), ("y", 1, declared)])
    graph = onnx.helper.make_graph([node("Concat", "x x", "y", axis=1)], "g", [x], [y])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)
    ours, theirs = (as_wrappers_do(x, model.SerializeToString()).get_outputs()[0] for x in (ort, onnxruntime))
    assert ours.shape == ["rows", 6] and str(ours) == str(theirs)


def test_what_wrappers_read_beyond_the_documented_interface():
    class Wrapper(ort.InferenceSession):
        def __init__(self, path):
            super().__init__(path, providers=[CPU], provider_options=[None])
            self.model = self._options = "its own"

    session = Wrapper(TAGGER)
    assert (session._model_path, session._model_bytes, session._providers) == (str(TAGGER), None, [CPU])
    again = ort.InferenceSession(ort.InferenceSession(TAGGER.read_bytes())._model_bytes, providers=CPU)
    assert_matches(session.run(None, tagger_feed()), again.run(None, tagger_feed()))
    assert all(part.isdigit() for part in ort.__version__.split("."))
    assert int(ort.GraphOptimizationLevel.ORT_ENABLE_ALL) == 99
    assert len({ort.SessionOptions(), ort.SessionOptions(), *session.get_inputs()}) == 5


@pytest.mark.parametrize(
    ("providers", "options"), [([None], None), ((CUDA, {}), None), ([CPU], {"a": 1}), ([CPU], [{}, {}])]
)
def test_malformed_providers_are_named(providers, options):
    with pytest.raises(cellfuse.InputError, match="give a list of names"):
        ort.InferenceSession(TAGGER, None, providers, options)


def test_another_provider_keeps_the_settings_of_a_saved_folder(stand_in, tmp_path):
    x = {"x": np.float32([1, -2]), "k": np.float32([3, 4])}
    model = make_model([node("Add", "x k", "y")], x, ["y"])
    cellfuse.compile(model, "cpu", 1, constants={"k": x.pop("k")}, precision="float16").save(tmp_path)
    session = ort.InferenceSession(tmp_path)
    for provider in (CUDA, CPU):
        session.set_providers([provider])
        assert (session.model.precision, session.model.threads) == ("float16", 1)
    assert session.run(None, x)[0].tolist() == [4, 2]


def test_overridden_dimensions_are_pinned():
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_free_dimension_override_by_name("absent", 2)
    assert ort.InferenceSession(TAGGER, options).get_inputs()[0].shape == [2, "time"]


@pytest.mark.parametrize(
    ("use", "instead"),
    [
        (lambda: ort.InferenceSession(TAGGER).io_binding(), "CuPy arrays"),
        (lambda: ort.OrtValue, "CuPy arrays"),
        (lambda: ort.SessionOptions().register_custom_ops_library("x"), "standard operators"),
        (lambda: setattr(ort.SessionOptions(), "optimized_model_filepath", "x"), "save"),
        (lambda: setattr(ort.SessionOptions(), "enable_profiling", True), "cellfuse bench"),
        (lambda: setattr(ort.SessionOptions(), "intra_op_threads", 1), "spelling"),
        (lambda: setattr(ort.RunOptions(), "terminate", True), "between calls"),
    ],
)
def test_what_is_missing_says_what_to_do(use, instead):
    with pytest.raises(cellfuse.UnsupportedError, match=f"Fix: .*{instead}") as raised:
        use()
    assert isinstance(raised.value, AttributeError)


def test_onnxruntime_is_not_imported():
    program = f"""
import sys, cellfuse.ort as ort
ort.InferenceSession({str(TAGGER)!r}).run(None, {{"tokens": [[4]], "lengths": [1], "labels": [[0]]}})
assert "onnxruntime" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
