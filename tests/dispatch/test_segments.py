"""A size that is computed from data ends a segment. Nothing before it is compiled or computed twice."""

import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto

import cellfuse
from cases.comparing import open_onnxruntime
from cellfuse.ir.control import Scan, While
from cellfuse.ir.graph import all_nodes
from cellfuse.ir.primitives import Dot
from cellfuse.ir.transforms.reroll.search import Search
from cellfuse.runtime import targets
from cellfuse.runtime.reference import ReferenceExecutable
from tests.support import TARGETS, assert_matches, node, run_onnxruntime
from tests.support.differential import floats, weights
from tests.support.loops import body, cell, for_loop, model_of

F32 = np.float32


def count_of(mask, result):
    return [
        node("Cast", mask, f"{result}_ones", to=TensorProto.INT64),
        node("ReduceSum", f"{result}_ones", f"{result}_sum", keepdims=0),
        node("Reshape", f"{result}_sum ones", result),
    ]


def cut_loop():
    """A loop's result, cut to as many steps as it has large first elements."""
    return model_of(
        [
            for_loop([node("Gather", "x i", "frame"), *cell("frame", "h", "new")]),
            node("Gather", "ys zero", "row", axis=1),
            node("Gather", "row zero", "firsts", axis=1),
            node("Greater", "firsts level", "large"),
            *count_of("large", "n"),
            node("Slice", "ys first n first", "cut"),
        ],
        "cut last",
        level=F32(0.5),
    )


def masks():
    """A mask, its opposite, and a second mask of what the first selects."""
    return model_of(
        [
            node("MatMul", "x w", "y"),
            node("Greater", "y level", "inside"),
            node("Not", "inside", "outside"),
            *(node("NonZero", name, f"{name}_at") for name in ("outside", "inside")),
            node("NonZero", "inside", "again"),
            node("Transpose", "inside_at", "rows"),
            node("GatherND", "y rows", "picked"),
            node("Greater", "picked high", "few"),
            node("Compress", "picked few", "kept"),
            node("Add", "y h0", "later"),
        ],
        "outside_at again kept later",
        level=F32(0),
        high=F32(1),
    )


def stopping(limit="", width=3):
    """A loop that counts `h0` down to zero, beside a cell."""
    step = [
        *cell("h", "h", "new"),
        node("Sub", "left unit", "less"),
        node("ReduceMax", "less", "most", keepdims=0),
        node("Greater", "most nothing", "again"),
        node("Cast", "i", "number", to=TensorProto.FLOAT),
        node("Add", "new number", "y"),
    ]
    graph = body("i go h left", step, "again new less y")
    nodes = [
        node("Gather", "x zero", "start"),
        node("Loop", [limit, "yes", "start", "h0"], "last rest ys", body=graph),
    ]
    inputs = {"x": floats("t", "b", width), "h0": floats("b", width)}
    constants = {"unit": F32(1), "nothing": F32(0), "forty": np.int64(40), "w": weights(width, width) / width}
    return model_of(nodes, "last rest ys", inputs, **constants)


def feed(seed, t=9, b=2, shift=0, width=3):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.standard_normal((t, b, width), F32) + F32(shift),
        "h0": rng.standard_normal((b, width), F32),
    }


FEEDS = [feed(n // 2) for n in range(8)] + [
    feed(1, shift=-9),
    feed(2, 5, 3),
    feed(3, 7, 1),
    feed(4, shift=9),
] * 2


def countdown(steps, b=2, width=3):
    return feed(steps, b=b, width=width) | {"h0": np.full((b, width), steps, F32)}


@pytest.fixture
def work(monkeypatch):
    """Counts the primitives that the numpy target compiles, and those that it runs."""
    counts = {"compiled": Counter(), "run": Counter()}
    build, run = targets.build, ReferenceExecutable.run

    def note(kind, graph):
        counts[kind].update(type(x.op) for x in all_nodes(graph))

    monkeypatch.setattr(targets, "build", lambda graph, *rest: note("compiled", graph) or build(graph, *rest))
    monkeypatch.setattr(
        ReferenceExecutable, "run", lambda self, *rest: note("run", self.graph) or run(self, *rest)
    )
    return counts


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("make", [cut_loop, masks])
def test_results_match_for_any_sizes(make, target):
    model, session = cellfuse.compile(make(), target), open_onnxruntime(make())
    for each in FEEDS if target in ("numpy", "cpu") else FEEDS[:5]:
        assert_matches(model(each), run_onnxruntime(session, each), 1e-4)
        assert_matches(model(dict(reversed(each.items()))), run_onnxruntime(session, each), 1e-4)


@pytest.mark.parametrize("make", [cut_loop, masks])
def test_nothing_is_compiled_or_computed_twice(make, work):
    model = cellfuse.compile(make(), "numpy")
    for calls, each in enumerate(FEEDS, 1):
        model(each)
        assert work["run"][Dot] == calls
    assert work["compiled"][Dot] == 2  # for the first shapes, and for all others


def test_a_mask_shares_its_count_with_its_opposite():
    imported = cellfuse.compile(masks()).dispatcher.source.at(FEEDS[0])
    assert len(imported.probes) == 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("limit", ["", "forty", "steps"])
def test_a_loop_that_stops_on_data(limit, target, monkeypatch):
    monkeypatch.setattr("cellfuse.frontend.operators.loops._FIRST_BYTES", 0)
    model, session = cellfuse.compile(stopping(limit), target), open_onnxruntime(stopping(limit))
    counts = [3, 5, 5, 1, 15, 16, 17, 39, 40, 41, 144, 150, 3] if target in ("numpy", "cpu") else [3, 5]
    for each in map(countdown, counts):
        assert_matches(model(each), run_onnxruntime(session, each), 1e-4)


def test_a_loop_that_stops_on_data_takes_each_step_once(work):
    model = cellfuse.compile(stopping(), "numpy")
    for steps in (5, 7, 30, 5):
        assert len(model(countdown(steps))["ys"]) == steps
    assert (work["compiled"][While], work["run"][While], work["run"][Scan]) == (1, 4, 0)


def test_a_loop_whose_tables_would_be_huge_is_counted_first(work, monkeypatch):
    monkeypatch.setattr("cellfuse.frontend.operators.loops._FIRST_BYTES", 0)
    monkeypatch.setattr("cellfuse.frontend.operators.loops._MOST_BYTES", 1000)
    each = countdown(50)
    assert_matches(cellfuse.compile(stopping(), "numpy")(each), run_onnxruntime(stopping(), each), 1e-4)
    assert work["run"][Scan] == 1


def test_a_small_input_that_is_read_later_is_not_forgotten():
    """Only the variants with a positive element read `k`, after the first has been bound without it."""
    sized = body("", [node("Slice", "x first k first", "some")], "some")
    nodes = [
        node("ReduceMax", "x", "peak", keepdims=0),
        node("Greater", "peak level", "is_positive"),
        node(
            "If", "is_positive", "y", then_branch=sized, else_branch=body("", [node("Neg", "h0", "h")], "h")
        ),
    ]
    inputs = {"x": floats("t", "b", 3), "h0": floats("b", 3), "k": (np.int64, [1])}
    model = cellfuse.compile(model_of(nodes, "y", inputs, level=F32(0)), "cpu")
    for shift, k in [(-9, 2)] * 3 + [(9, 2), (9, 3), (9, 3), (-9, 3), (9, 4), (9, 2)]:
        assert len(model(feed(0, shift=shift) | {"k": np.array([k])})["y"]) == (k if shift > 0 else 2)


def test_saved_models_and_pickles_hold_every_segment(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE", "")
    model = cellfuse.compile(cut_loop(), "cpu")
    expected = model(FEEDS[0])
    model.save(tmp_path / "saved")
    assert {"model.ll", "segment1.model.ll"} <= {x.name for x in (tmp_path / "saved").iterdir()}
    copies = cellfuse.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))
    monkeypatch.setattr(targets, "build", None)
    for copy in copies:
        assert_matches(copy(FEEDS[0]), expected, 0)


def test_memory_and_dumps_cover_every_segment(tmp_path):
    model, each = cellfuse.compile(cut_loop(), "cpu", dump=tmp_path), feed(0, t=1000)
    report = model.memory(each)
    assert report.arena_bytes >= each["x"].nbytes and report.weight_bytes > 0
    assert report.output_bytes == sum(x.nbytes for x in model(each).values())
    assert "scan" in (tmp_path / "variant-1/segment-1/00-import.ir").read_text()
    assert "scan" not in (tmp_path / "variant-1/00-import.ir").read_text()


@pytest.mark.parametrize("is_retraced", [False, True])
@pytest.mark.parametrize("target", ["numpy", "cpu"])
def test_functions(target, is_retraced, work):
    def decode(x, h, w):
        _, ys = cellfuse.scan(lambda h, frame: (new := np.tanh(frame + h @ w), new), h, x)
        return ys[: np.sum(ys[:, 0, 0] > 0.5)], ys[ys > 0.9]

    def plain(x, h, w):
        ys = np.stack([h := np.tanh(frame + h @ w) for frame in x])
        return ys[: np.sum(ys[:, 0, 0] > 0.5)], ys[ys > 0.9]

    w = weights(3, 3)
    closed = cellfuse.jit(lambda x, h: decode(x, h, w), target=target)
    given = cellfuse.jit(decode, target=target)
    for calls, each in enumerate(FEEDS[:9], 1):
        w *= F32(0.99)
        results = closed(*each.values()) if is_retraced else given(*each.values(), w)
        for result, expected in zip(results, plain(*each.values(), w), strict=True):
            np.testing.assert_allclose(result, expected, atol=1e-5, strict=True)
        assert target != "numpy" or work["run"][Dot] == calls
    assert work["compiled"][Dot] <= 1 + is_retraced


def test_a_large_model_gets_general_code_at_once(monkeypatch, work):
    monkeypatch.setattr("cellfuse.model.source._MANY_NODES", 3)
    model = cellfuse.compile(cut_loop(), "numpy")
    for each in (feed(0), feed(0, 12, 3)):
        assert_matches(model(each), run_onnxruntime(cut_loop(), each), 1e-4)
    assert model.compilations == work["compiled"][Dot] == 1


def test_tables_do_not_grow_with_the_batch_beyond_need():
    model = cellfuse.compile(stopping(), "numpy")
    for b in (1, 2):
        model(countdown(2, b))
    assert model.memory(each := countdown(2, 20_000)).arena_bytes < 100 * each["h0"].nbytes


def test_values_stay_on_the_gpu_between_segments(cupy):
    model, session = cellfuse.compile(masks()), open_onnxruntime(masks())
    for each in FEEDS[:4]:
        results = model({name: cupy.asarray(x) for name, x in each.items()})
        assert all(isinstance(x, cupy.ndarray) for x in results.values())
        assert_matches({name: x.get() for name, x in results.items()}, run_onnxruntime(session, each), 1e-4)


def test_threads_keep_their_own_values():
    model, session = cellfuse.compile(cut_loop(), "cpu"), open_onnxruntime(cut_loop())
    feeds = [feed(n % 7, t=9 + n % 2) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for each, results in zip(feeds, pool.map(model, feeds), strict=True):
            assert_matches(results, run_onnxruntime(session, each), 1e-4)


def test_a_stream_carries_its_state_through_segments():
    stream, session = cellfuse.compile(cut_loop(), "cpu").stream({"last": "h0"}), open_onnxruntime(cut_loop())
    state = np.zeros((2, 3), F32)
    for seed in range(6):
        expected = run_onnxruntime(session, {"x": (x := feed(seed)["x"]), "h0": state})
        state = expected.pop("last")
        assert_matches(stream.step({"x": x}), expected, 1e-4)


def test_a_gradient_goes_back_through_a_cut():
    results = [cellfuse.compile(cut_loop(), x).grad("cut", "h0")(FEEDS[0]) for x in ("cpu", "numpy")]
    model, step = cellfuse.compile(cut_loop(), "numpy", float64=True), np.zeros((2, 3))
    step[1, 2] = 1e-6
    up, down = (model(FEEDS[0] | {"h0": FEEDS[0]["h0"] + x})["cut"].sum() for x in (step, -step))
    for each in results:
        assert each["h0_grad"][1, 2] == pytest.approx((up - down) / 2e-6, abs=1e-4)


def test_steps_on_either_side_of_a_cut_are_rerolled_in_one_search(monkeypatch, work):
    """The first state is a constant, so folding has changed the first step."""
    nodes = []
    for n in range(24):
        nodes += [node("NonZero", "h0", "where")] * (n == 12)
        nodes += [node("Gather", f"x at{n}", f"x{n}"), *cell(f"x{n}", f"s{n}", f"s{n + 1}")]
    positions = {f"at{n}": np.int64(n) for n in range(24)}
    inputs = {"x": floats(24, 2, 3), "h0": floats(2, 3)}
    proto = model_of(nodes, "where s24", inputs, s0=weights(2, 3), **positions)
    found, search = [], Search.run
    monkeypatch.setattr(Search, "run", lambda self: found.append(places := search(self)) or places)
    model, each = cellfuse.compile(proto, "numpy"), feed(0, 24)
    assert_matches(model(each), run_onnxruntime(proto, each), 1e-4)
    assert work["compiled"][Scan] == work["compiled"][Dot] == sum(map(bool, found)) == 1


def test_saved_source_is_that_of_the_segments_on_any_target(tmp_path):
    model = cellfuse.compile(cut_loop())
    with pytest.raises(cellfuse.InputError, match=r"model\.save works after a call"):
        model.sources("cuda")
    model(FEEDS[0])
    model.save(tmp_path / "saved")
    assert {"model.cu", "segment1.model.cu"} <= {x.name for x in (tmp_path / "saved").iterdir()}
    assert_matches(cellfuse.load(tmp_path / "saved")(FEEDS[0]), model(FEEDS[0]), 0)


def test_a_bad_index_before_a_cut_gives_the_same_error_in_every_call():
    nodes = [node("Cast", "h0", "at", to=TensorProto.INT64), node("Gather", "x at", "rows")]
    model = cellfuse.compile(model_of([*nodes, node("NonZero", "rows", "where")], "where"), "numpy")
    for _ in range(2):
        with pytest.raises(cellfuse.InputError, match=r"^Gather node that makes 'rows': an index is 99"):
            model(countdown(99))
        model(countdown(1))
