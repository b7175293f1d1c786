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
