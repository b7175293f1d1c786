"""The public calls of a compiled model, and its choice of variants."""

import gc
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest

import cellfuse
from cases.cells import cell_case
from cases.comparing import open_onnxruntime
from cellfuse.dispatch import variants
from tests.support import TARGETS, assert_matches, make_model, node, run_onnxruntime, single_node_model
from tests.support.examples import TAGGER, tagger_feed
from tests.support.targets import why_no_gpu

every_target = pytest.mark.parametrize("target", TARGETS)
FLOATS = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def bits(outputs):
    return [array.tobytes() for array in outputs]


def test_importing_the_package_loads_nothing_heavy():
    code = (
        "import sys, cellfuse, cellfuse.cli; print(*{'numpy', 'onnx', 'llvmlite', 'cupy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("read", [str, lambda path: path.read_bytes(), onnx.load])
def test_every_kind_of_source_and_call(read):
    model, feed = cellfuse.compile(read(TAGGER), target="numpy"), tagger_feed()
    expected = run_onnxruntime(TAGGER, feed)
    scores, loss = expected.values()
    assert_matches(model.run(None, feed), [scores, loss])
    assert_matches(model.run([], input_feed=feed), [scores, loss])
    assert_matches(model.run(["loss", "scores"], feed), [loss, scores])
    assert_matches(model(**feed), expected)
    assert_matches(model({name: array.tolist() for name, array in reversed(feed.items())}), expected)
    assert_matches(model({"tokens": feed.pop("tokens")}, **feed), expected)


def test_the_signature_is_described_as_onnxruntime_does():
    ours, theirs = cellfuse.compile(TAGGER), open_onnxruntime(TAGGER)
    for side in ("get_inputs", "get_outputs"):
        described = [
            [(x.name, x.shape, x.type) for x in getattr(engine, side)()] for engine in (ours, theirs)
        ]
        assert described[0] == described[1]


def test_pinned_sizes_and_constants():
    feed = tagger_feed()
    expected = run_onnxruntime(TAGGER, feed)
    lengths = feed.pop("lengths")
    model = cellfuse.compile(TAGGER, shapes={"batch": 3, "tokens": (None, 6)}, constants={"lengths": lengths})
    lengths[:] = 0
    assert [(x.name, x.shape) for x in model.get_inputs()] == [("tokens", [3, 6]), ("labels", [3, "time"])]
    assert_matches(model(feed), expected)
    with pytest.raises(cellfuse.InputError, match="'lengths' was pinned"):
        model(feed, lengths=lengths)
    with pytest.raises(cellfuse.InputError, match=r"takes \[3, 6\]"):
        model({name: array[:, :5] for name, array in feed.items()})


def test_an_initializer_that_is_an_input_may_be_fed():
    proto = make_model([node("Add", "x b", "y")], {"x": FLOATS, "b": FLOATS}, ["y"], {"b": FLOATS})
    model = cellfuse.compile(proto)
    assert [x.name for x in model.get_inputs() + model.get_overridable_initializers()] == ["x", "b"]
    for _ in range(3):
        assert_matches(model(x=FLOATS)["y"], 2 * FLOATS)
        assert_matches(model(x=FLOATS, b=3 * FLOATS)["y"], 4 * FLOATS)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@every_target
def test_awkward_arrays_work_and_results_belong_to_the_caller(target):
    nodes = [node("Neg", "x", "y"), node("Identity", "x", "same"), node("Identity", "w", "weight")]
    model = cellfuse.compile(make_model(nodes, {"x": FLOATS}, ["y", "same", "weight"], {"w": FLOATS}), target)
    kinds = [
        np.copy,
        np.copy,
        np.asfortranarray,
        unaligned,
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: x.repeat(2, axis=2)[..., ::2],
        lambda x: x.astype(">f4"),
        lambda x: pickle.loads(pickle.dumps(x)),
    ]
    kept = []
    for scale, kind in enumerate(kinds):
        x = kind(FLOATS * scale)
        kept.append(model.run(None, {"x": x}))
        for scribbled in model.run(None, {"x": x}):
            scribbled[...] = -1
        assert (x == FLOATS * scale).all()
    for scale, outputs in enumerate(kept):
        assert_matches(outputs, [-FLOATS * scale, FLOATS * scale, FLOATS], 0)


def test_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    model = cellfuse.compile(single_node_model("Neg", {"x": FLOATS}))
    for _ in range(3):
        assert torch.equal(model(x=torch.tensor(FLOATS))["y"], -torch.tensor(FLOATS))
        assert type(model(x=FLOATS)["y"]) is np.ndarray
    with pytest.raises(cellfuse.InputError, match=r"is float64.*\.to\(torch\.float32\)"):
        model(x=torch.tensor(FLOATS).double())


def test_float64_on_request():
    case = cell_case("LSTM", lengths=True, feed_weights=True)
    assert_matches(cellfuse.compile(case.model, target="numpy", float64=True)(case.feed), case.exact(), 1e-13)


def test_cuda_without_a_gpu_fails_at_once():
    if why_no_gpu() is None:
        pytest.skip("this machine has a GPU")
    with pytest.raises(cellfuse.BackendError):
        cellfuse.compile(TAGGER, target="cuda")


def test_a_shape_keeps_its_bits_however_many_others_follow():
    model = cellfuse.compile(TAGGER, target="cpu")
    feeds = [
        tagger_feed([steps, *range(1, min(batch, steps))]) for steps in range(1, 20) for batch in (1, 4, 9)
    ]
    first = [bits(model.run(None, feed)) for feed in feeds]
    for feed, expected in zip(feeds[::-1], first[::-1], strict=True):
        assert [bits(model.run(None, feed)) for _ in range(3)] == [expected] * 3
    assert model.compilations <= 3


@every_target
def test_a_value_that_steers_the_graph_is_read_in_every_call(target):
    inputs = {"x": (np.float32, ["a", "b", "c"]), "axis": np.int64(0)}
    model = cellfuse.compile(single_node_model("CumSum", inputs), target=target)
    axis = np.array(0)
    for axis[...] in [0, 0, 0, 2, 2, 2, 0, 2]:
        assert_matches(model(x=FLOATS, axis=axis)["y"], FLOATS.cumsum(int(axis)))
    assert_matches(model(x=FLOATS, axis=2)["y"], FLOATS.cumsum(2))
    assert model.compilations == 2


@every_target
def test_a_size_computed_from_data_is_found_in_every_call(target):
    nodes = [
        node("ReduceMax", "x", "top", keepdims=0),
        node("Cast", "top", "count", to=onnx.TensorProto.INT64),
        node("Range", "zero count one", "y"),
    ]
    proto = make_model(nodes, {"x": FLOATS}, ["y"], {"zero": np.int64(0), "one": np.int64(1)})
    model = cellfuse.compile(proto, target=target)
    for scale in (1, 1, 1, 2, 3):
        assert_matches(model(x=FLOATS * scale)["y"], np.arange(23 * scale))
    assert model.compilations == 1


def test_memory_levels_off_however_many_shapes_are_seen(monkeypatch):
    monkeypatch.setattr(
        "cellfuse.dispatch.dispatcher.MAX_PLANS", 32
    )  # so that the first round fills the table
    case = cell_case("GRU", optional=(), outputs=["Y_h"])
    model, held = cellfuse.compile(case.model, target="cpu"), []
    for first in (901, 601, 301, 1):  # the arena is as large as the longest call needs
        for steps in np.arange(first, first + 300).repeat(2):
            model(X=np.zeros((steps, 2, 5), np.float32))
        tracemalloc.start()  # once the compilations are over
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[3] - held[1] < 50_000


def test_sizes_that_must_agree_become_one_symbol(tmp_path):
    free = (np.float32, [None, None])
    proto = make_model(
        [node("Concat", "a b", "c", axis=1), node("MatMul", "c w", "y")],
        {"a": free, "b": (np.float32, [None, 1])},
        ["y"],
        {"w": FLOATS[0]},
    )
    model = cellfuse.compile(proto, dump=tmp_path)
    for rows in (2, 5, 3):
        a, b = np.ones((rows, 2), np.float32), np.ones((rows, 1), np.float32)
        assert_matches(model(a=a, b=b)["y"], np.ones((rows, 3), np.float32) @ FLOATS[0])
    imports = [path.read_text().splitlines()[0] for path in sorted(tmp_path.glob("*/00-import.ir"))]
    assert imports == [
        "graph(%0 'a': float32[2, 2], %1 'b': float32[2, 1]):",
        "graph(%0 'a': float32[a[0], 2], %1 'b': float32[a[0], 1]):",
    ]


def test_variants_are_bounded_and_the_first_is_kept(monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 3)
    model = cellfuse.compile(single_node_model("Neg", {"x": (np.float32, None)}), target="numpy")
    for rank, size, made in [
        (1, 2, 1),
        (2, 2, 2),
        (3, 2, 3),
        (4, 2, 4),
        (3, 3, 4),
        (2, 3, 5),
        (1, 2, 5),
    ]:
        x = np.ones([size] * rank, np.float32)
        assert_matches(model(x=x)["y"], -x)
        assert model.dispatcher.variants.made == made


def test_a_tensor_exposed_by_its_bare_name_gets_its_type():
    x = np.float32([-1, 2])
    proto = make_model([node("Relu", "x", "inner"), node("Neg", "inner", "y")], {"x": x}, {"y": x})
    proto = onnx.shape_inference.infer_shapes(proto)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("inner", "x"))
    model = cellfuse.compile(proto, target="numpy")
    assert [output.type for output in model.get_outputs()] == ["tensor(float)"] * 3
    assert [result.tolist() for result in model.run(None, {"x": x})] == [[0, -2], [0, 2], [-1, 2]]
