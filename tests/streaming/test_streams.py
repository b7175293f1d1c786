"""A stream's state, its errors, and its memory."""

import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cellfuse
from cases.by_hand import ByHand, compiled_tagger, pick, stacked, switched, tagger
from tests.support import TARGETS, assert_matches, make_model, node


@pytest.mark.parametrize("target", TARGETS)
def test_a_call_that_raises_leaves_the_state_as_it_was(target):
    hand, stream = tagger(), compiled_tagger(target).stream()
    frames, bad = hand.frames(12), hand.frames(1500 if target != "cuda-emulated" else 3)
    bad["tokens"][-1] = 11
    parts = []
    for start in range(0, 12, 3):  # the later calls are bound
        parts += [
            stacked([stream.step(pick(frames, start))]),
            stream.run(pick(frames, slice(start + 1, start + 3))),
        ]
        for call, feed in ((stream.step, pick(bad, -1)), (stream.run, pick(bad, slice(-2, None)))):
            with pytest.raises(cellfuse.InputError, match="an index is 11"):
                call(feed)
    with pytest.raises(cellfuse.InputError, match="an index is 11"):
        stream.run(bad)
    expected, state = hand.run(frames)
    assert_matches(stacked(parts, np.concatenate), expected)
    assert_matches(stream.state, state)


@pytest.mark.parametrize("target", TARGETS)
def test_results_and_state_belong_to_the_caller(target):
    nodes = [node("Add", "x total", "total_out")]
    row = (np.float32, ["batch", 2])
    stream = cellfuse.compile(make_model(nodes, {"x": row, "total": row}, ["total_out"]), target).stream()
    ones, totals = {"x": np.ones((3, 2), np.float32)}, []
    for _ in range(5):
        totals.append(stream.step(ones)["total_out"])
        stream.state["total"][...] = np.nan
    assert [total[0, 0] for total in totals] == [1, 2, 3, 4, 5]
    totals[-1][...] = np.nan
    given = {"total": np.full((3, 2), 10, np.float32)}
    assert stream.step(ones)["total_out"][0, 0] == 6
    stream.state = given
    assert [stream.step(ones)["total_out"][0, 0] for _ in range(3)] == [11, 12, 13]
    assert (given["total"] == 10).all()


def test_state_follows_the_first_frame_until_a_reset():
    hand, stream = tagger(), compiled_tagger("cpu").stream()
    assert_matches(stream.state, hand.zeros)
    stream.step({"tokens": np.ones((2, 3), np.int64)})
    stream.step({"tokens": np.ones((5, 3), np.int64)})
    assert stream.state["memory"].shape == (1, 3, 9)
    with pytest.raises(cellfuse.InputError, match="batch size"):
        stream.step({"tokens": np.ones((2, 4), np.int64)})
    stream.reset()
    assert_matches(stream.step({"tokens": [[4]]}), hand.step({"tokens": np.array([[4]])}, hand.zeros)[0])


def test_state_that_would_be_broadcast_is_refused():
    shapes = {"x": (np.float32, [None, 2]), "total": (np.float32, [None, 2])}
    model = cellfuse.compile(make_model([node("Add", "x total", "total_out")], shapes, ["total_out"]))
    stream = model.stream()
    stream.step({"x": np.ones((1, 2), np.float32)})
    for call, shape in ((stream.step, (3, 2)), (stream.run, (4, 3, 2))):
        with pytest.raises(cellfuse.InputError, match=r"the state 'total' has the shape \[1, 2\]"):
            call({"x": np.ones(shape, np.float32)})
    assert stream.state["total"].tolist() == [[1, 1]]


def test_state_is_restored_in_another_process(tmp_path):
    hand, stream = tagger(), compiled_tagger("numpy").stream()
    frames = hand.frames(8)
    stream.run(pick(frames, slice(5)))
    np.savez(tmp_path / "state.npz", **stream.state)
    np.savez(tmp_path / "rest.npz", **pick(frames, slice(5, None)))
    (tmp_path / "model.onnx").write_bytes(hand.source.SerializeToString())
    program = (
        "import cellfuse, numpy as np; stream = cellfuse.compile('model.onnx').stream();"
        "stream.state = np.load('state.npz'); np.savez('out.npz', **stream.run(np.load('rest.npz')))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    expected = pick(hand.run(frames)[0], slice(5, None))
    assert_matches(dict(np.load(tmp_path / "out.npz")), expected)
    assert_matches(pickle.loads(pickle.dumps(stream)).run(pick(frames, slice(5, None))), expected)


ONE = np.ones((1, 1), np.int64)


@pytest.mark.parametrize(
    ("method", "feed", "message"),
    [
        ("step", {}, "lacks 'tokens'"),
        ("step", {"tokens": ONE, "memory": np.zeros((1, 1, 9), np.float32)}, "'memory' is state"),
        ("step", {"tokens": ONE.astype(np.int32)}, "'tokens' is int32"),
        ("step", [ONE], "is a list"),
        ("run", {"tokens": ONE}, r"has the shape \[1, 1\], but must be int64 \['frames', 'time', 'batch'\]"),
        ("run", {"tokens": 3}, r"has the shape \[\], but must be"),
        ("run", {"token": ONE[None]}, "no input named 'token'"),
    ],
)
def test_bad_frames_are_named(method, feed, message):
    stream = compiled_tagger("cpu").stream()
    for _ in range(3):
        stream.step({"tokens": ONE}), stream.run({"tokens": ONE[None]})
    with pytest.raises(cellfuse.InputError, match=message):
        getattr(stream, method)(feed)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "lacks 'memory'"),
        ({"last": 0}, "no state input named 'last'"),
        ({"memory": np.zeros((1, 1, 8), np.float32)}, "give axis 2 the size 9"),
        ({"memory": np.zeros((1, 1, 9))}, "is float64"),
    ],
)
def test_bad_state_is_named(state, message):
    with pytest.raises(cellfuse.InputError, match=message):
        compiled_tagger("cpu").stream().state = state


def test_unequal_counts_of_frames_are_named():
    frames = switched().frames(4) | {"mode": np.zeros(3, np.int64)}
    with pytest.raises(cellfuse.InputError, match="'mode' has 3 frames on its first axis, but 'x' has 4"):
        cellfuse.compile(switched().source).stream().run(frames)


def test_no_frames_give_empty_results():
    stream = compiled_tagger("cpu").stream()
    assert stream.run(tagger().frames(0))["scores"].shape == (0, 1, 1, 1, 3)


def test_converted_frames_give_the_same():
    torch = pytest.importorskip("torch")
    hand, stream = tagger(), compiled_tagger("cpu").stream()
    frames = hand.frames(16)
    strided = np.repeat(frames["tokens"], 2, -1)[..., ::2]
    kinds = [np.ndarray.tolist, torch.from_numpy, np.asarray, np.asarray]
    results = [stream.step({"tokens": kinds[n % 4](x)})["scores"] for n, x in enumerate(strided)]
    assert [type(x) for x in results[-4:]] == [np.ndarray, torch.Tensor, np.ndarray, np.ndarray]
    assert_matches(np.stack(results), hand.run(frames)[0]["scores"])


@pytest.mark.parametrize("target", TARGETS)
def test_a_value_that_decides_the_code_may_change_between_frames(target):
    hand = switched()
    frames = hand.frames(7) | {"mode": np.array([0, 0, 1, 1, 1, 0, 1])}
    stream = cellfuse.compile(hand.source, target).stream()
    assert_matches(stream.run(frames), hand.run(frames)[0])
    stream.reset()
    assert_matches(stacked([stream.step(pick(frames, n)) for n in range(7)]), hand.run(frames)[0])


def test_sizes_computed_from_data_go_frame_by_frame():
    nodes = [
        node("NonZero", "x", "where"),
        node("Cast", "where", "positions", to=1),
        node("ReduceSum", "positions", "sum"),
        node("Add", "sum total", "total_out"),
    ]
    inputs = {"x": (np.float32, [80]), "total": (np.float32, [1, 1])}
    hand = ByHand(
        make_model(nodes, inputs, ["total_out"]),
        {},
        {"total": np.zeros((1, 1), np.float32)},
        {"total_out": "total"},
    )
    frames, model = {"x": np.tri(4, 80, 2, np.float32)}, cellfuse.compile(hand.source)
    assert_matches(model.stream().run(frames), hand.run(frames)[0])
    pool = model.pool()
    streams = [pool.open() for _ in range(4)]
    assert [pool.step(streams, frames)["total_out"].ravel().tolist() for _ in "ab"] == [
        [3, 6, 10, 15],
        [6, 12, 20, 30],
    ]


def test_float64_is_kept_in_the_state():
    model = cellfuse.compile(tagger().source, "numpy", float64=True)
    frames, stream, pool = tagger().frames(3), model.stream(), model.pool()
    whole, only = model.stream().run(frames)["scores"], pool.open()
    for n in range(3):
        np.testing.assert_allclose(stream.step(pick(frames, n))["scores"], whole[n], 1e-13, strict=True)
        np.testing.assert_allclose(
            pool.step([only], pick(frames, [n]))["scores"][0], whole[n], 1e-13, strict=True
        )


def test_threads_take_turns_at_one_stream_and_share_a_model():
    hand, model = tagger(), compiled_tagger("cpu")
    frames, shared = {"tokens": np.full((40, 50, 1), 3)}, model.stream()

    def work(seed):
        own = hand.frames(30, seed)
        assert_matches(model.stream().run(own), hand.run(own)[0])
        for number in range(10):
            shared.step(pick(frames, number))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert_matches(shared.state, hand.run(frames)[1])


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_recording_needs_no_more_working_memory_than_a_short_one():
    model = cellfuse.compile(tagger().source, "cpu")

    def working_bytes(count):
        frames = {"tokens": np.broadcast_to(ONE, (count, 1, 1))}
        return peak_bytes(lambda: model.stream().run(frames)) - count * 3 * 4

    working_bytes(6000)
    assert working_bytes(3_600_000) <= working_bytes(6000) + 4096  # 10 hours and 1 minute, at 100 a second


@pytest.mark.thorough
def test_memory_stays_level_over_a_million_steps_and_many_streams():
    model, frame, frames = compiled_tagger("cpu"), {"tokens": ONE}, tagger().frames(10)
    stream, pool = model.stream(), model.pool()
    pool.open()  # it idles throughout

    def work(times):
        for _ in range(times):
            for _ in range(100):
                stream.step(frame)
            streams = [pool.open() for _ in range(10)]
            pool.step(streams, frames)
            for each in streams:
                pool.close(each)
        for _ in range(times // 5):
            brief = model.stream()
            brief.step(frame), brief.step(frame)

    work(200)
    # Steps allocate only through Python. Resident memory would also move with the system's huge pages.
    assert peak_bytes(lambda: work(10_000)) < 1 << 19


def test_a_later_process_streams_from_the_cache_without_onnx(tmp_path):
    (tmp_path / "model.onnx").write_bytes(switched().source.SerializeToString())
    program = """
import sys, cellfuse, numpy as np
model, x = cellfuse.compile("model.onnx"), np.ones((5, 3, 3), np.float32)
stream, pool = model.stream(), model.pool()
stream.step({"x": x[0], "mode": 1}), stream.run({"x": x, "mode": 1})
pool.step([pool.open(stream.state) for _ in x], {"x": x, "mode": 1})
print(pool.state(5)["total"][0].tolist(), "onnx" in sys.modules)
"""
    environment = os.environ | {"CELLFUSE_CACHE": str(tmp_path / "cache")}
    for imports_onnx in (True, False):
        printed = subprocess.check_output(
            [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
        )
        assert printed == f"[7.0, 14.0, 21.0] {imports_onnx}\n"


def test_the_state_of_a_stream_yet_to_start_leaves_its_batch_open():
    model, frame = compiled_tagger("cpu"), {"tokens": np.ones((1, 3), np.int64)}
    stream, pool = model.stream(), model.pool()
    stream.state = stream.state
    only = pool.open(stream.state)
    assert_matches(pick(pool.step([only], stacked([frame])), 0), stream.step(frame))
    pool.close(only)
    assert pool.step([pool.open()], {"tokens": ONE[None]})["scores"].shape == (1, 1, 1, 1, 3)


def test_frames_that_only_decide_the_code():
    nodes = [node("CumSum", "total axis", "total_out")]
    inputs = {"axis": (np.int64, []), "total": (np.float32, [2, 2])}
    stream = cellfuse.compile(make_model(nodes, inputs, ["total_out"])).stream()
    stream.state = {"total": np.ones((2, 2), np.float32)}
    assert stream.run({"axis": np.array([0, 1])})["total_out"][-1].tolist() == [[1, 2], [2, 4]]
