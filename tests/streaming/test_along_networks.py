"""Drawn networks, cut in drawn ways, stream to what onnxruntime gives for the whole input."""

import numpy as np
import pytest

import cellfuse
from tests.support.causal import WIDTH, assert_rule, block, drawn, whole


def cases(quick, thorough):
    return [
        pytest.param(target, seed, marks=[pytest.mark.thorough] * (n >= quick[target]))
        for first, target in enumerate(quick)
        for n, seed in enumerate(range(1000 * first, 1000 * first + thorough[target]))
    ]


def drawn_feed(model, random, hop, rows):
    length = int(random.integers(20, 24) * hop + random.integers(0, hop))
    shapes = {"x": (rows, WIDTH, length), "speaker": (rows, WIDTH, 1)}
    return {x.name: random.normal(size=shapes[x.name]).astype("f") for x in model.graph.input}


@pytest.mark.parametrize(
    ("target", "seed"),
    cases({"numpy": 12, "cpu": 1, "cuda-emulated": 1}, {"numpy": 80, "cpu": 8, "cuda-emulated": 3}),
)
def test_a_stream_equals_one_run(target, seed):
    model, random = drawn(seed), np.random.default_rng(seed)
    stream, rows = cellfuse.compile(model, target).stream(along="T"), 1 + seed % 2
    for _ in range(2):
        feed, parts, at = drawn_feed(model, random, stream.hop, rows), [], 0
        length, ends_early = feed["x"].shape[2], random.integers(2)
        if not ends_early:
            feed = block(feed, 0, length := length - length % stream.hop)
        while (size := stream.hop * int(random.choice([1, 1, 2, 5]))) <= length - at:
            parts.append(stream.step(block(feed, at, at := at + size)))
        parts.append(stream.flush(block(feed, at, length) if at < length else None))
        assert_rule(parts, stream.delay, whole(model, feed))


@pytest.mark.parametrize(
    ("target", "seed"),
    cases({"numpy": 4, "cpu": 1, "cuda-emulated": 1}, {"numpy": 20, "cpu": 4, "cuda-emulated": 2}),
)
def test_each_stream_of_a_pool_equals_one_run(target, seed):
    model, random = drawn(500 + seed), np.random.default_rng(seed)
    pool = cellfuse.compile(model, target).pool(along={"x": 2})
    feeds = {pool.open(): drawn_feed(model, random, pool.hop, 1 + seed % 2) for _ in range(3)}
    parts, at = {x: [] for x in feeds}, dict.fromkeys(feeds, 0)
    for _ in range(9):
        size, listed = pool.hop * int(random.integers(1, 3)), random.permutation(list(feeds))[:2].tolist()
        blocks = [block(feeds[x], at[x], at[x] + size) for x in listed]
        outputs = pool.step(listed, {name: np.stack([x[name] for x in blocks]) for name in blocks[0]})
        for row, x in enumerate(listed):
            parts[x].append({name: y[row] for name, y in outputs.items()})
            at[x] += size
    for x, feed in feeds.items():
        assert_rule([*parts[x], pool.flush(x, block(feed, at[x], None))], pool.delay, whole(model, feed))
