"""Streams along time: delays, edges, ports, refusals, and all that works as for any other stream."""

import pickle
import tracemalloc
from itertools import pairwise

import numpy as np
import onnx
import pytest

import cellfuse
from cases.real_models import model_case
from cellfuse.ir.primitives import Conv
from tests.support.causal import END, WIDTH, Network, assert_rule, block, whole


def built(layers):
    network = Network()
    outputs = layers(network, "x")
    return network.model(*([outputs] if isinstance(outputs, str) else outputs))


def conv(n, x, size=3, **attributes):
    return n.op("Conv", x, n.normal(WIDTH, WIDTH, size), n.normal(WIDTH), **attributes)


def gru(n, x, *start, **attributes):
    weights = n.normal(1, 3 * WIDTH, WIDTH), n.normal(1, 3 * WIDTH, WIDTH), n.normal(1, 6 * WIDTH)
    steps = n.op("Transpose", x, perm=[2, 0, 1])
    y, last = n.op("GRU", steps, *weights, *start, hidden_size=WIDTH, outputs=2, **attributes)
    return n.op("Transpose", n.op("Squeeze", y, [1]), perm=[1, 2, 0]), last


def noise(length, rows=1):
    return {"x": np.random.default_rng(length).normal(size=(rows, WIDTH, length)).astype("f")}


def streamed(stream, feed, size):
    length = feed["x"].shape[2]
    parts = [stream.step(block(feed, at, at + size)) for at in range(0, length - size + 1, size)]
    return [*parts, stream.flush(block(feed, length - length % size, None) if length % size else None)]


def frames(n, x):
    padded = n.op("Pad", n.op("ReduceSum", x, [1], keepdims=0), [0, 8, 0, 8], mode="reflect")
    bins = n.op("STFT", n.op("Unsqueeze", padded, [2]), 4, n.normal(16))
    return n.op("Transpose", bins, perm=[0, 2, 1, 3])


def grouped(n, x):
    return n.op("ReduceMax", n.op("Reshape", x, [0, WIDTH, -1, 2]), [3], keepdims=0)


def unfolded(n, x):
    starts = n.op("Range", 0, n.op("Sub", n.op("Squeeze", n.length(x)), 3), 2)
    windows = n.op("Gather", x, n.op("Add", n.op("Unsqueeze", starts, [1]), [0, 1, 2, 3]), axis=2)
    return n.op("MatMul", windows, n.normal(4))


def tied(n, x):
    """Layers that share their weights, which the importer rolls into a loop."""
    weights = n.name(n.normal(WIDTH, WIDTH, 2) / 2)
    for _ in range(40):
        x = n.op("Tanh", n.op("Add", x, n.op("Conv", x, weights, pads=[1, 0])))
    return x


def looked_up(n, x):
    """Zeros from before the start would make an index that is out of range."""
    late = n.op("MaxPool", n.op("Add", n.op("Sigmoid", x), 20.0), kernel_shape=[3])
    return n.op("Gather", n.normal(4), n.op("Sub", n.op("Cast", late, to=7), 19))


LAYERS = {
    "causal": (lambda n, x: conv(n, conv(n, x, pads=[2, 0]), pads=[4, 0], dilations=[2]), 1, 0),
    "padded once": (lambda n, x: conv(n, n.op("Tanh", conv(n, n.op("Pad", x, [0, 0, 4, 0, 0, 0])))), 1, 0),
    "chomped": (lambda n, x: n.chomped_conv(n.chomped_conv(x)), 1, 0),
    "edge": (lambda n, x: conv(n, n.op("Pad", x, [0, 0, 2, 0, 0, 0], mode="edge")), 1, 0),
    "shift": (lambda n, x: n.op("Pad", n.cut(x, 0, -1), [0, 0, 1, 0, 0, 0]), 1, 0),
    "centred": (lambda n, x: conv(n, gru(n, conv(n, x, pads=[1, 1]))[0], pads=[1, 1]), 1, 2),
    "valid": (conv, 1, 2),
    "strided": (lambda n, x: conv(n, conv(n, x, strides=[2], pads=[2, 0]), strides=[3], pads=[2, 0]), 6, 0),
    "spectrogram": (frames, 4, 2),
    "unfolded": (unfolded, 2, 1),
    "tied": (tied, 1, 0),
    "grouped": (grouped, 2, 0),
    "from the first": (lambda n, x: n.op("Sub", x, n.cut(x, 2, 3)), 1, 2),
    "looked up": (looked_up, 1, 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_output_is_no_later_than_it_has_to_be(name):
    layers, hop, delay = LAYERS[name]
    model = built(layers)
    stream = cellfuse.compile(model, "numpy").stream(along="T")
    assert (stream.hop, list(stream.delay.values())) == (hop, [delay])
    assert_rule(streamed(stream, noise(24), hop), stream.delay, whole(model, noise(24)))


@pytest.mark.parametrize("name", ["causal", "shift", "centred", "strided", "edge"])
@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_stream_may_be_shorter_than_its_windows(name, length):
    model = built(LAYERS[name][0])
    stream = cellfuse.compile(model, "numpy").stream(along="T")
    for size in (stream.hop, 6):
        assert_rule(streamed(stream, noise(length), size), stream.delay, whole(model, noise(length)))


@pytest.mark.parametrize("target", ["numpy", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_an_empty_block_gives_no_steps(target):
    model, feed = built(LAYERS["centred"][0]), noise(5)
    stream = cellfuse.compile(model, target).stream(along="T")
    assert [y.shape for y in stream.flush().values()] == [(1, WIDTH, 0)]
    parts = [stream.step(block(feed, *ends)) for ends in ((0, 0), (0, 3), (3, 3), (3, 5))]
    assert_rule([*parts, stream.flush()], stream.delay, whole(model, feed))


def test_a_last_step_and_a_final_state_give_their_values_so_far():
    def layers(n, x):
        y, last = gru(n, conv(n, x, pads=[2, 0]))
        return n.op("MatMul", n.op("Gather", y, -1, axis=2), n.normal(WIDTH, 2)), last

    model, feed = built(layers), noise(7, rows=2)
    stream = cellfuse.compile(model, "numpy").stream(along="T")
    for start, end in ((0, 1), (1, 5), (5, 7)):
        assert_rule([stream.step(block(feed, start, end))], {}, whole(model, block(feed, 0, end)))
    assert_rule([stream.flush()], {}, whole(model, feed))


def with_ports(kind):
    n = Network()
    n.inputs |= {"h": ("f", [1, "B", WIDTH])} | ({"cache": ("f", ["B", WIDTH, 2])} if kind == "cache" else {})
    joined = n.op("Concat", "cache", "x", axis=2) if kind == "cache" else None
    y, last = gru(n, conv(n, joined) if joined else conv(n, "x", pads=[1, 1]), "", "h")
    ports = {"h_out": n.op("Mul", last, 0.5) if kind == "changed" else last}
    for name, value in (ports | ({"cache_out": n.cut(joined, -2)} if joined else {})).items():
        n.op("Identity", value)
        n.nodes[-1].output[0] = name
        n.extra.append(name)
    return n.model(y)


@pytest.mark.parametrize("kind", ["cell", "cache", "changed"])
def test_the_models_own_ports_are_fed_back_and_start_the_stream(kind):
    model, feed = with_ports(kind), noise(9, rows=2)
    stream = cellfuse.compile(model, "numpy").stream(along="T")
    start = {"h": np.full((1, 2, WIDTH), 0.3, "f")} | ({"cache": noise(2, 2)["x"]} if kind == "cache" else {})
    assert stream.pairs == {f"{name}_out": name for name in start}
    stream.state, expected = start, whole(model, feed | start)
    parts = [stream.step(block(feed, at, at + 1)) for at in range(9)]
    for output, name in stream.pairs.items():
        final = expected.pop(output)
        if kind == "cache":
            np.testing.assert_allclose(stream.state[name], final, atol=1e-6)
    assert_rule([*parts, stream.flush()], stream.delay, expected)


@pytest.mark.parametrize("kind", ["cell", "cache", "changed"])
def test_a_port_that_is_changed_in_mid_stream_counts_or_is_refused(kind):
    stream = cellfuse.compile(with_ports(kind), "numpy").stream(along="T")
    stream.step(noise(3))
    state = stream.state
    usual = stream.step(noise(2))
    stream.state = state
    np.testing.assert_equal(stream.step(noise(2)), usual)
    if kind == "cell":
        stream.state = state | {"h": state["h"] + 1}
        assert not any(np.allclose(y, usual[name]) for name, y in stream.step(noise(2)).items())
    else:
        with pytest.raises(cellfuse.InputError, match="'h' has been changed"):
            stream.state = state | {"h": state["h"] + 1}


def test_a_stream_that_has_had_no_steps_flushes_at_the_sizes_of_its_state():
    compiled = cellfuse.compile(built(LAYERS["centred"][0]), "numpy")
    pool, stream = compiled.pool(along="T"), compiled.stream(along="T")
    busy, idle = pool.open(), pool.open()
    pool.step([busy], {"x": noise(3, rows=2)["x"][None]})
    pool.flush(busy)
    stream.step(noise(0, rows=2))
    for outputs in (pool.flush(idle), pool.flush(busy), stream.flush()):
        assert [y.shape for y in outputs.values()] == [(2, WIDTH, 0)]


def test_an_empty_block_leaves_a_value_so_far_as_it_was():
    def layers(n, x):
        y, last = gru(n, conv(n, x, size=5, pads=[2, 2]))
        return n.op("Gather", y, -1, axis=2), last

    stream = cellfuse.compile(built(layers), "numpy").stream(along="T")
    for length in (1, 4):
        so_far = stream.step(noise(length))
        np.testing.assert_equal(stream.step(noise(0)), so_far)
        assert all(y.any() == (length > 1) for y in so_far.values())  # zeros, until the first step is due


@pytest.mark.parametrize("strides", [1, 2])
def test_padding_to_a_multiple_by_a_negated_length_serves_every_length(strides):
    def layers(n, x):
        x = conv(n, x, pads=[1, 1], strides=[strides])
        missing = n.op("Mod", n.op("Neg", n.length(x)), 3)
        return conv(n, n.op("Pad", x, n.op("Concat", [0] * 5, missing, axis=0)), strides=[3])

    model = built(layers)
    stream = cellfuse.compile(model, "numpy").stream(along="T")
    for feed in map(noise, range(9, 15)):
        assert_rule(streamed(stream, feed, stream.hop), stream.delay, whole(model, feed))


def test_inputs_without_time_serve_the_flush_too_after_a_pickle():
    model = built(lambda n, x: conv(n, n.conditioned(conv(n, x, pads=[1, 1])), pads=[1, 1]))
    feed = noise(6, rows=2) | {"speaker": noise(1, rows=2)["x"]}
    stream = cellfuse.compile(model, "numpy").stream(along={"x": -1})
    parts = [stream.step(block(feed, 0, 2))]
    stacked = stream.run({name: np.stack([block(feed, at, at + 2)[name] for at in (2, 4)]) for name in feed})
    parts += [{name: y[n] for name, y in stacked.items()} for n in range(2)]
    assert_rule([*parts, pickle.loads(pickle.dumps(stream)).flush()], stream.delay, whole(model, feed))


def test_noise_is_that_of_one_run_however_the_input_is_cut():
    model = built(lambda n, x: n.op("Add", x, n.op("RandomNormal", shape=[WIDTH, 1])))
    compiled, again = (cellfuse.compile(model, "numpy", seed=3) for _ in range(2))
    stream = compiled.stream(along="T")
    assert_rule(streamed(stream, noise(5), 2), stream.delay, again(noise(5)))


@pytest.mark.thorough
def test_flush_gives_tensors_to_those_who_fed_tensors():
    torch = pytest.importorskip("torch")
    stream = cellfuse.compile(built(conv), "numpy").stream(along="T")
    stream.step({"x": torch.ones(1, WIDTH, 4)})
    assert all(isinstance(y, torch.Tensor) for y in stream.flush().values())


def test_layers_behind_one_long_padding_compute_each_step_once():
    model = built(lambda n, x: n.padded_once(n.op("Pad", x, [0, 0, 1, 0, 0, 0])))
    stream = cellfuse.compile(model, "numpy").stream(along="T")
    stream.step(noise(1))
    source = stream.stateful.source
    graph = source.at(noise(1) | stream.state).graph
    assert [x.outputs[0].shape[2] for x in graph.nodes if isinstance(x.op, Conv)] == [1, 1, 1]


def test_in_int8_what_lies_outside_the_sequence_spoils_no_scale():
    """The logarithm of the zeros there is infinite."""
    n = Network()
    wide = n.op("Log", n.op("Abs", n.op("Conv", "x", n.normal(64, WIDTH, 1))))
    halved = n.op("MaxPool", "x", kernel_shape=[2], strides=[2])  # so the last block is filled up to a hop
    model, feed = n.model(y := n.op("Conv", wide, n.normal(64, 64, 3) / 10), halved), noise(63)
    stream = cellfuse.compile(model, "cpu", precision="int8").stream(along="T")
    np.testing.assert_allclose(
        stream.flush(feed)[y][..., stream.delay[y] :], whole(model, feed)[y], atol=0.15
    )


def test_sizes_that_the_first_trace_took_for_equal_may_differ():
    model = built(lambda n, x: conv(n, n.conditioned(conv(n, x, pads=[1, 1])), pads=[2, 0]))
    feed = noise(6, rows=2) | {"speaker": noise(1)["x"]}
    stream = cellfuse.compile(model, "numpy").stream(along="T")
    assert_rule(streamed(stream, feed, 2), stream.delay, whole(model, feed))


def attend(n, x):
    return n.op("MatMul", x, n.op("MatMul", n.op("Transpose", x, perm=[0, 2, 1]), x))


REFUSED = {
    "ReduceMean.*reduces over time": lambda n, x: n.op("Sub", x, n.op("ReduceMean", x, [2])),
    "Softmax.*reduces over time": lambda n, x: n.op("Softmax", x, axis=2),
    "GRU.*backwards": lambda n, x: gru(n, x, direction="reverse")[0],
    "CumSum.*backwards": lambda n, x: n.op("CumSum", x, 2, reverse=1),
    "Slice.*(reverses|counts from the end)": lambda n, x: n.op("Slice", x, [-1], [-END], [2], [-1]),
    "MatMul.*every other": attend,
    "MatMul.*sums over time": lambda n, x: n.op("MatMul", x, n.op("Transpose", x, perm=[0, 2, 1])),
    "Sub.*last step": lambda n, x: n.op("Sub", x, n.cut(x, -1)),
    "Concat.*last step": lambda n, x: n.op("Concat", n.cut(x, -1), x, axis=2),
    "Concat.*after another": lambda n, x: n.op("Concat", x, x, axis=2),
    "Cast.*length of the input": lambda n, x: n.op("Div", x, n.op("Cast", n.length(x), to=1)),
    "Reshape.*several axes": lambda n, x: n.op("Reshape", x, [0, -1, WIDTH]),
    "Slice.*merged": lambda n, x: n.op("Slice", n.op("Reshape", x, [0, -1]), [1], [END], [1]),
    "Add.*fixed number of steps": lambda n, x: n.op(
        "Add", n.op("Gather", x, 0, axis=2), n.op("Gather", x, 3, axis=2)
    ),
    "the model.*whole length": lambda n, x: n.op("Resize", x, "", [1.0, 1.0, 0.3]),
    "the model.*fixed length 5": lambda n, x: n.op("Add", x, n.normal(5)),
}


@pytest.mark.parametrize("why", REFUSED)
def test_what_needs_the_future_is_refused_by_name(why):
    compiled = cellfuse.compile(built(REFUSED[why]), "numpy")
    for make in (compiled.stream, compiled.pool):
        with pytest.raises(cellfuse.UnsupportedError, match=f"^{why}.*Fix: "):
            make(along="T")


def test_a_stream_stops_at_the_end_of_a_table_of_positions():
    model = built(lambda n, x: n.op("Add", x, n.op("Slice", n.normal(WIDTH, 6), [0], n.length(x), [1])))
    stream, feed = cellfuse.compile(model, "numpy").stream(along="T"), noise(6)
    parts = [stream.step(block(feed, 0, 4))]
    with pytest.raises(cellfuse.InputError, match=r"length of the stream is 8, outside 0\.\.6"):
        stream.step(block(feed, 0, 4))
    assert_rule([*parts, stream.flush(block(feed, 4, 6))], stream.delay, whole(model, feed))


def test_a_length_at_which_the_model_pads_otherwise_is_refused():
    model = built(lambda n, x: conv(n, x, strides=[2], auto_pad="SAME_UPPER"))
    stream, feed = cellfuse.compile(model, "numpy").stream(along="T"), noise(6)
    parts = [stream.step(block(feed, 0, 4))]
    with pytest.raises(cellfuse.InputError, match="cannot end after 5 steps"):
        stream.flush(block(feed, 4, 5))
    assert_rule([*parts, stream.flush(block(feed, 4, 6))], stream.delay, whole(model, feed))


def two_inputs():
    n = Network()
    n.inputs["z"] = ("f", ["B", WIDTH, "T"])
    return n.model(conv(n, n.op("Add", "x", "z"), strides=[2], pads=[2, 0]))


@pytest.mark.parametrize("target", ["numpy", "cpu"])
def test_a_bad_block_leaves_the_state_as_it_was(target):
    compiled = cellfuse.compile(two_inputs(), target)
    stream, pool = compiled.stream(along="T"), compiled.pool(along="T")
    a = pool.open()

    def feed(x, z, rows=1):
        return {"x": noise(x, rows)["x"], "z": noise(z, rows)["x"]}

    def pool_step(given):
        return pool.step([a], {name: x[None] for name, x in given.items()})

    for step, flush, state in (
        (stream.step, stream.flush, lambda: stream.state),
        (pool_step, lambda given: pool.flush(a, given), lambda: pool.state(a)),
    ):
        for size in (2, 2, 4, 6):
            before = state()
            for call, bad, why in (
                (step, feed(3, 3), "3 steps, which is no multiple of the hop, 2"),
                (step, feed(4, 2), "'z' has 2 steps, but 'x' has 4"),
                (flush, feed(1, 3), "'z' has 3 steps, but 'x' has 1"),
            ):
                with pytest.raises(cellfuse.InputError, match=why):
                    call(bad)
                np.testing.assert_equal(state(), before)
            step(feed(size, size))
        with pytest.raises(cellfuse.InputError, match="batch size of the first frame"):
            step(feed(2, 2, rows=2))


@pytest.mark.parametrize("along", ["S", "", {"y": 2}, {"x": 1}, {"x": 3}, {"x": "T"}, {}, 2])
def test_an_unknown_axis_is_refused(along):
    with pytest.raises(cellfuse.InputError, match="Fix: "):
        cellfuse.compile(two_inputs(), "numpy").stream(along=along)


def test_only_a_stream_along_time_flushes():
    with pytest.raises(cellfuse.InputError, match="along="):
        cellfuse.compile(built(conv), "numpy").stream(state={}).flush()


def test_any_number_of_block_lengths_costs_two_compilations_which_a_saved_model_keeps(tmp_path):
    model, feed, ends = (
        built(LAYERS["centred"][0]),
        noise(66),
        np.cumsum([0, 3, 9, 1, 2, 4, 5, 6, 7, 8, 10, 11]),
    )
    compiled = cellfuse.compile(model, "cpu")
    for count in (2, 0):
        stream = compiled.stream(along="T")
        parts = [stream.step(block(feed, start, end)) for start, end in pairwise(ends)]
        assert_rule([*parts, stream.flush()], stream.delay, whole(model, feed))
        assert compiled.compilations == count
        compiled.save(tmp_path / f"saved{count}")
        compiled = cellfuse.load(tmp_path / f"saved{count}")


@pytest.mark.parametrize("name", ["dfn3_enc", pytest.param("dfn3_erb_dec", marks=pytest.mark.thorough)])
def test_deepfilternet_streams_as_published_in_level_memory(name):
    case = model_case(name)
    stream = cellfuse.compile(case.path, "cpu", threads=1).stream(along="S")
    axes = {x: 2 if array.ndim == 4 else 1 for x, array in case.feed.items()}
    feed = {x: array.take(range(20), axes[x]) for x, array in case.feed.items()}
    blocks = [{x: array.take([n], axes[x]) for x, array in feed.items()} for n in range(20)]
    parts = [*map(stream.step, blocks), stream.flush()]
    assert set(stream.delay.values()) == {0}
    for output, expected in whole(onnx.load(case.path), feed).items():
        joined = np.concatenate([part[output] for part in parts], 2 if expected.ndim == 4 else 1)
        np.testing.assert_allclose(joined, expected, rtol=1e-4, atol=1e-4, strict=True)
    tracemalloc.start()
    levels = [(all(map(stream.step, blocks * 100)), tracemalloc.get_traced_memory()[0])[1] for _ in range(3)]
    tracemalloc.stop()
    assert levels[2] - levels[0] < 4096
