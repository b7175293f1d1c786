"""What a pool or a batch costs does not depend on what it did before."""

import numpy as np

import cellfuse
from cellfuse.streaming.stateful import Stateful
from tests.support import make_model, node
from tests.support.networks import F32, subgraph
from tests.support.stateful import product


def test_a_pool_gives_back_the_room_of_closed_streams():
    pool = cellfuse.compile(product(), "cpu").pool()
    streams = [pool.open() for _ in range(3000)]
    pool.step(streams, {"x": np.arange(3000, dtype=F32)[:, None]})
    kept = streams[7::1000]
    for stream in set(streams) - set(kept):
        pool.close(stream)
    assert len(pool._roster._table["h"]) <= 64
    results = pool.step([*kept, pool.open()], {"x": np.full((4, 1), 2, F32)})
    assert results["h_out"].ravel().tolist() == [14, 2014, 4014, 2]


def sometimes_sized_by_data():
    """With `sparse`, it sums the positions of what is not zero, and so needs a size from data."""
    counting = [
        node("NonZero", "x", "where"),
        node("Cast", "where", "floats", to=1),
        node("ReduceSum", "floats", "a", keepdims=0),
    ]
    plain = [node("CumSum", "x axis", "sums"), node("ReduceSum", "sums", "b", keepdims=0)]
    sides = {
        "then_branch": subgraph(counting, {}, {"a": (F32, [])}),
        "else_branch": subgraph(plain, {}, {"b": (F32, [])}),
    }
    nodes = [node("If", "sparse", "y", **sides), node("Add", "h y", "h_out")]
    inputs = {"x": (F32, [100]), "sparse": (bool, []), "h": (F32, [])}
    return make_model(nodes, inputs, ["h_out"], {"axis": np.int64(0)})


def test_items_share_calls_again_after_some_that_could_not(monkeypatch):
    model, x = cellfuse.compile(sometimes_sized_by_data(), "numpy"), np.ones((6, 100), F32)
    pool, alone, step = model.pool(), [], Stateful.step
    monkeypatch.setattr(Stateful, "step", lambda *arguments: alone.append(1) or step(*arguments))
    streams = [pool.open() for _ in x]
    for sparse, total, singly in [(True, 4950, 6), (False, 10000, 0), (True, 14950, 6)]:
        alone.clear()
        assert pool.step(streams, {"x": x, "sparse": sparse})["h_out"].tolist() == [total] * 6
        assert len(alone) == singly
