"""Random operators: what they draw, and that every place which should draw anew does."""

import math
import os
import pickle
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import cellfuse
from tests.support import make_model, node
from tests.support.c_programs import Calls, run_calls
from tests.support.commands import cellfuse as command
from tests.support.loops import body
from tests.support.networks import saved
from tests.support.noise import LIKE, X, by_chance, everything, in_functions, in_loops, noisy, walk
from tests.support.targets import COMPILED_TARGETS

COUNT = 100_000


def drawn(op_type, x=None, **attributes):
    feed = {} if x is None else {"x": x}
    model = make_model([node(op_type, list(feed), "y", **attributes)], feed, ["y"])
    return cellfuse.compile(model, seed=0).run(None, feed)[0]


def calls(model, count, feed=X):
    return np.array([model.run(None, feed)[0] for _ in range(count)])


def assert_distributed(draws, cdf):
    """Kolmogorov's test at a level of 0.001, and no correlation between near elements."""
    draws = draws.astype(np.float64).ravel()
    distance = np.abs(cdf(np.sort(draws)) - (np.arange(draws.size) + 0.5) / draws.size).max()
    assert distance < 1.95 / math.sqrt(draws.size)
    for lag in (1, 2, 16, 256):
        assert abs(np.corrcoef(draws[lag:], draws[:-lag])[0, 1]) < 4 / math.sqrt(draws.size)


def assert_shares(counts, probabilities):
    total, p = np.sum(counts), np.array(probabilities)
    assert (np.abs(counts - total * p) <= 4.5 * np.sqrt(total * p * (1 - p))).all()


def assert_all_differ(rows):
    """No number is drawn twice, but for the rare chance that 24 bits leave."""
    numbers = np.concatenate([np.ravel(x) for x in rows])
    assert len(np.unique(numbers)) >= numbers.size - 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal_and_uniform_numbers_have_their_distributions(dtype):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    normal = np.vectorize(lambda x: (1 + math.erf((x - 3) / 2 / math.sqrt(2))) / 2)
    for name, cdf, attributes in [
        ("RandomNormal", normal, {"mean": 3.0, "scale": 2.0}),
        ("RandomUniform", lambda x: (x + 1) / 4, {"low": -1.0, "high": 3.0}),
    ]:
        y = drawn(name, shape=[400, 250], dtype=code, **attributes)
        assert (y.dtype, y.shape) == (dtype, (400, 250))
        assert_distributed(y, cdf)
        like = drawn(f"{name}Like", np.full((400, 250), np.nan, dtype), **attributes)
        np.testing.assert_array_equal(like, y, strict=True)


def test_one_element_is_distributed_from_call_to_call_and_from_seed_to_seed():
    model = cellfuse.compile(noisy(LIKE), seed=1)
    assert_distributed(calls(model, 5000)[:, 0], lambda x: x)
    assert_all_differ([calls(cellfuse.compile(noisy(LIKE), "numpy", seed=n), 3) for n in range(-2, 3)])


def test_rounding_never_takes_a_uniform_number_to_its_upper_end():
    y = drawn("RandomUniformLike", np.zeros(COUNT, np.int32), dtype=TensorProto.FLOAT16)
    assert (y.dtype, y.max()) == (np.float16, 1 - 2**-11)
    assert drawn("RandomUniform", shape=[COUNT], low=1000.0, high=1001.0).max() < 1001
    assert np.isfinite(drawn("RandomUniform", shape=[99], low=-3e38, high=3e38)).all()


def test_bernoulli_gives_ones_at_its_probabilities():
    y = drawn("Bernoulli", np.tile(np.float32([0, 0.01, 0.7, 1]), (COUNT, 1)), dtype=TensorProto.BOOL)
    for ones, p in zip(y.sum(0), [0, 0.01, 0.7, 1], strict=True):
        assert_shares([ones, COUNT - ones], [p, 1 - p])


def test_multinomial_draws_classes_by_their_unnormalised_logits():
    shares = np.array([[0, 0.5, 0.2, 0.3, 0], [0.9, 0, 0, 0.099, 0.001]])
    with np.errstate(divide="ignore"):
        y = drawn("Multinomial", np.float32(np.log(shares) + np.array([[1000], [-50]])), sample_size=COUNT)
    assert (y.dtype, y.shape) == (np.int32, (2, COUNT))
    for row, p in zip(y, shares, strict=True):
        assert_shares(np.bincount(row, minlength=5), p)
    assert drawn("Multinomial", np.zeros((3, 1), np.float32), dtype=TensorProto.INT64).tolist() == [[0]] * 3


def dropout():
    inputs = {"x": (np.float32, ["n"]), "ratio": np.float32(0), "training": np.bool_(True)}
    return make_model([node("Dropout", "x ratio training", "y mask", name="drop")], inputs, ["y", "mask"])


def test_dropout_drops_only_in_training_and_checks_its_ratio():
    model, x = cellfuse.compile(dropout(), seed=0), np.arange(1, COUNT + 1, dtype=np.float32)
    y, mask = model.run(None, {"x": x, "ratio": 0.75, "training": True})
    assert_shares([mask.sum(), (~mask).sum()], [0.25, 0.75])
    np.testing.assert_array_equal(y, np.where(mask, 4 * x, 0))
    for ratio, training in [(0.75, False), (0.0, True)]:
        y, mask = model.run(None, {"x": x, "ratio": ratio, "training": training})
        assert mask.all() and (y == x).all()
    for ratio in (1.0, -0.1, np.nan):
        with pytest.raises(cellfuse.InputError, match=r"'drop'.*from 0 to under 1"):
            model.run(None, {"x": x, "ratio": ratio, "training": True})


def test_a_dropout_that_never_trains_needs_no_seed():
    off = node("Constant", "", "off", value=helper.make_tensor("", TensorProto.BOOL, [], [False]))
    for nodes in (
        [node("Dropout", "x", "y")],
        [off, node("Identity", "off", "same"), node("Dropout", ["x", "", "same"], "y")],
    ):
        assert not cellfuse.compile(noisy(*nodes)).signature.is_random


@pytest.mark.parametrize("target", COMPILED_TARGETS)
@pytest.mark.parametrize("make", [everything, in_loops])
def test_a_seed_gives_the_same_draws_on_every_target(make, target):
    ours, reference = (cellfuse.compile(make(), x, seed=7) for x in (target, "numpy"))
    for size in (21, 21, 21):
        feed = {"x": np.zeros(size, np.float32)}
        for a, b in zip(ours.run(None, feed), reference.run(None, feed), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True)


def test_each_call_and_each_step_draws_anew():
    model = cellfuse.compile(in_loops(), seed=0)
    assert_all_differ([y for _ in range(4) for y in model.run(None, X)])
    assert_all_differ([calls(cellfuse.compile(noisy(LIKE)), 4) for _ in range(2)])
    assert model.compilations == 1
    assert [x.name for x in model.get_inputs()] == ["x"]


def test_equal_nodes_are_not_merged_even_in_functions_and_branches():
    assert_all_differ(cellfuse.compile(in_functions()).run(None, X))


def test_a_loop_may_stop_and_count_by_chance():
    compiled = cellfuse.compile(by_chance(), seed=0)
    results = [compiled.run(None, {}) for _ in range(40)]
    assert all((y[:-1] < 0.8).all() and y[-1] >= 0.8 and total == len(y) - 1 for total, y in results)
    assert len({len(y) for _, y in results}) > 4


def test_a_nodes_own_seed_repeats_its_draws_and_equal_seeds_draw_alike():
    nodes = [
        node("RandomUniformLike", "x", name, seed=seed)
        for name, seed in zip("yab", (1.0, 1.0, 0.0), strict=True)
    ]
    first, second = (cellfuse.compile(noisy(*nodes, outputs="y a b"), x) for x in ("cpu", "numpy"))
    np.testing.assert_array_equal(rows := calls(first, 4), calls(second, 4))
    y, same, other = first.run(None, X)
    np.testing.assert_array_equal(y, same)
    assert_all_differ([rows, y, other])


@pytest.mark.parametrize("target", ["cpu", "numpy"])
def test_frames_streams_and_requests_draw_as_single_calls_would(target):
    feed, frames = X | {"h": X["x"]}, {"x": np.zeros((4, 8), np.float32)}
    expected = calls(cellfuse.compile(walk(), "numpy", seed=3), 44, feed)
    model = cellfuse.compile(walk(), target, seed=3)
    first, second, pool = model.stream(), model.stream(), model.pool()
    streams = [pool.open() for _ in range(4)]
    model.memory(feed)  # is no call
    rows = [x.step(X)["y"] for _ in range(4) for x in (first, second)]
    for _ in range(3):
        rows += [*first.run(frames)["y"], *pool.step(streams, frames)["y"]]
        rows += [y for y, _ in model.run_batch([feed] * 4)]
    np.testing.assert_array_equal(rows, expected)
    np.testing.assert_allclose(second.state["h"], expected[1:8:2].sum(0), 1e-6)
    assert_all_differ(rows)


def test_requests_of_unequal_length_draw_as_they_would_alone():
    model = make_model([LIKE], {"x": (np.float32, ["a", "t"])}, ["y"])
    for rows in (1, 3):
        feeds = [{"x": np.zeros((rows, t), np.float32)} for t in (5, 7, 6, 7)]
        together, alone = (cellfuse.compile(model, "numpy", seed=0) for _ in range(2))
        for feed, (y,) in zip(feeds, together.run_batch(feeds), strict=True):
            np.testing.assert_array_equal(y, alone.run(None, feed)[0])


def test_a_gpus_arrays_get_the_same_draws(cupy):
    expected = calls(cellfuse.compile(walk(), "numpy", seed=3), 21, X | {"h": X["x"]})
    model, x = cellfuse.compile(walk(), seed=3), cupy.asarray(X["x"])
    stream, pool, frames = model.stream(), model.pool(), {"x": cupy.asarray(np.zeros((2, 8), np.float32))}
    streams, rows = [pool.open(), pool.open()], []
    for _ in range(3):
        rows += [stream.step({"x": x})["y"].get(), *stream.run(frames)["y"].get()]
        rows += [*pool.step(streams, frames)["y"].get()]
        rows += [y.get() for y, _ in model.run_batch([{"x": x, "h": x}] * 2)]
    np.testing.assert_array_equal(rows, expected)


def test_unrolled_steps_that_draw_become_a_loop_and_still_draw_anew():
    nodes, x = [node("Identity", "x", "h0")], np.zeros((500, 8), np.float32)
    for t in range(40):
        nodes += [node("RandomNormalLike", "x", f"z{t}"), node("MatMul", f"h{t} w", f"kept{t}")]
        nodes += [node("Add", f"kept{t} z{t}", f"h{t + 1}")]
    model = cellfuse.compile(make_model(nodes, {"x": x}, ["h40"], {"w": np.eye(8, dtype=x.dtype)}), seed=0)
    assert any(each.op.bodies for each in model.dispatcher.source.declared().graph.nodes)
    assert model.run(None, {"x": x})[0].var() == pytest.approx(40, rel=0.1)  # equal draws would give 1,600


def test_a_size_that_is_computed_from_draws_belongs_to_those_draws():
    nodes = [LIKE, node("Less", "y half", "low"), node("Compress", "y low", "kept")]
    model = cellfuse.compile(noisy(*nodes, outputs="y kept", half=np.float32(0.5)), "numpy", seed=0)
    for y, kept in [model.run(None, X) for _ in range(4)] + model.run_batch([X] * 4):
        np.testing.assert_array_equal(kept, y[y < 0.5])


def test_threads_share_out_the_draws_of_a_seed():
    model = cellfuse.compile(noisy(LIKE), seed=0)
    with ThreadPoolExecutor(4) as threads:
        rows = np.concatenate(list(threads.map(lambda _: calls(model, 200), range(4))))
    expected = calls(cellfuse.compile(noisy(LIKE), seed=0), 800)
    assert sorted(rows.tolist()) == sorted(expected.tolist())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_does_not_repeat_its_parent():
    model, (reading, writing) = cellfuse.compile(noisy(LIKE)), os.pipe()
    calls(model, 3)
    if not (child := os.fork()):
        try:
            os.write(writing, calls(model, 1).tobytes())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert_all_differ([np.frombuffer(pipe.read(), np.float32).reshape(8), calls(model, 1)])


def test_tensors_follow_pytorchs_generator_unless_there_is_a_seed():
    torch = pytest.importorskip("torch")
    feed, rows = {"x": torch.zeros(8)}, []
    for model in cellfuse.compile(noisy(LIKE)), cellfuse.compile(noisy(LIKE), seed=0):
        for _ in range(2):
            torch.manual_seed(0)
            rows.append(torch.stack([model.run(None, feed)[0] for _ in range(4)]).numpy())
    np.testing.assert_array_equal(rows[0], rows[1])
    assert_all_differ(rows[1:])


def test_a_gradient_sees_the_draws_of_its_forward_pass():
    step = [node("RandomUniformLike", "x", "u"), node("Mul", "h u", "new"), node("Identity", "go", "again")]
    nodes = [
        node("Dropout", ["x", "", "yes"], "dropped"),
        node("Loop", "three yes dropped", "y", body=body("i go h", step, "again new")),
    ]
    inputs = {"x": (np.float32, ["n"])}
    model = make_model(nodes, inputs, {"y": inputs["x"]}, {"yes": True, "three": np.int64(3)})
    model, feed = cellfuse.compile(model, seed=0), {"x": np.ones(64, np.float32)}
    with_gradient = model.grad("y", "x")
    for _ in range(3):
        y, gradient = with_gradient.run(None, feed)
        np.testing.assert_allclose(gradient, y, 1e-6)
        np.testing.assert_allclose(model.run(None, feed)[0], y, 1e-6)
        assert 10 < np.count_nonzero(y) < 54


def test_a_folder_starts_the_draws_again_and_a_pickle_goes_on(tmp_path):
    model = cellfuse.compile(noisy(LIKE), seed=5)
    start = calls(model, 2)
    model.save(tmp_path)
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(calls(copy, 2), calls(model, 2))
    loaded, reseeded = cellfuse.load(tmp_path), cellfuse.compile(tmp_path, seed=6)
    np.testing.assert_array_equal(calls(loaded, 2), start)
    assert_all_differ([calls(reseeded, 2), start])
    assert (copy.compilations, loaded.compilations, reseeded.compilations) == (0, 0, 0)


def test_an_exported_model_takes_its_seed_as_an_input(tmp_path):
    source = saved(make_model([LIKE], X, {"y": X["x"]}), tmp_path, "noise.onnx")
    command("export", source, "-o", tmp_path)
    assert "new numbers in each call" in (tmp_path / "noise.h").read_text()
    feeds = [X | {"seed": np.uint64([n, n])} for n in (0, 1, 0)]
    status, results = run_calls(tmp_path, platform.machine(), Calls("noise", feeds, [{"y": X["x"]}] * 3))
    assert status == 0
    np.testing.assert_array_equal(results[0]["y"], results[2]["y"])
    assert_all_differ([x["y"] for x in results[:2]])


def test_an_export_has_no_seed_if_its_pins_turn_the_draws_off(tmp_path):
    command(
        "export",
        saved(dropout(), tmp_path, "off.onnx"),
        "-o",
        tmp_path,
        "--dim",
        "n=4",
        "-i",
        "training=false",
    )
    assert "seed" not in (tmp_path / "off.h").read_text()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (node("RandomUniform", "", "y", shape=[2], low=2.0, high=1.0), "from 2.0 up to 1.0"),
        (node("RandomNormal", "", "y", shape=[-2]), "negative size"),
        (node("RandomNormal", "", "y", shape=[2], dtype=TensorProto.INT32), "of type int32"),
        (node("Multinomial", "x", "y"), "rows of one or more classes"),
    ],
)
def test_a_wrong_node_is_refused(draw, message):
    with pytest.raises(cellfuse.ModelError, match=message):
        cellfuse.compile(make_model([draw], X, {"y": X["x"]}))


def test_a_scan_of_opset_8_and_a_seed_that_is_no_whole_number_are_refused():
    step = body("a", [node("RandomUniformLike", "a", "draw")], "draw")
    scan, x = node("Scan", ["", "x"], "y", body=step, num_scan_inputs=1), np.zeros((2, 3), np.float32)
    with pytest.raises(cellfuse.UnsupportedError, match="Scan of opset 8"):
        cellfuse.compile(make_model([scan], {"x": x}, {"y": x}, opset=8))
    with pytest.raises(cellfuse.InputError, match=r"the seed is 0\.5"):
        cellfuse.compile(noisy(LIKE), seed=0.5)


def test_errors_do_not_list_the_seed_among_the_inputs():
    nodes = [node("RandomUniformLike", "x", "a"), node("MatMul", "a h", "y")]
    model = make_model(nodes, {"x": (np.float32, ["a", "b"]), "h": (np.float32, ["c", "d"])}, ["y"])
    ones = np.ones((1, 3), np.float32)
    for mistake in [
        lambda: cellfuse.compile(model, constants={"other": 1}),
        lambda: cellfuse.compile(model, shapes={"other": (1,)}),
        lambda: cellfuse.compile(model).stream({"y": "other"}),
        lambda: cellfuse.compile(model)(x=ones, h=ones),
    ]:
        with pytest.raises(cellfuse.InputError, match=r"'x'.*'h'") as caught:
            mistake()
        assert "seed" not in str(caught.value)
