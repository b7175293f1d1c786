"""What a model holds on the GPU follows its largest call, not the number of shapes or streams it has seen."""

import gc

import numpy as np
import pytest

import cellfuse
from cellfuse.runtime.cuda import executor
from tests.support import make_model, node
from tests.support.cupy_stand_in.memory import PinnedMemory

WIDTH = 64


def compiled():
    """Its result is small, and its arena holds a running sum as large as its input."""
    nodes = [node("CumSum", "x axis", "sums"), node("ReduceMax", "sums", "y", keepdims=0)]
    inputs, outputs = {"x": (np.float32, ["time", WIDTH])}, {"y": (np.float32, [])}
    return cellfuse.compile(make_model(nodes, inputs, outputs, {"axis": np.int64(1)}), target="cuda")


@pytest.fixture
def model(stand_in):
    """With nothing left that a call could free to make room."""
    gc.collect()
    stand_in.get_default_memory_pool().free_all_blocks()
    return compiled()


def ones(length):
    return np.ones((length, WIDTH), np.float32)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_ascending_lengths_keep_at_most_twice_the_largest_call(stand_in, model, on_gpu):
    x, machine = stand_in.asarray(ones(192)) if on_gpu else ones(192), stand_in.machine
    before, pinned = machine.allocated, PinnedMemory.total
    for length in range(2, 193, 2):
        y = model(x=x[:length])["y"]
        assert (y.get() if on_gpu else y) == WIDTH
    assert machine.allocated - before <= 2 * x.nbytes * (1 if on_gpu else 2)
    assert PinnedMemory.total - pinned <= 4 * x.nbytes
    assert machine.counts["malloc"] < 48  # since each growth waits for the GPU


def test_many_streams_keep_a_few_arenas_and_a_dropped_model_none(stand_in):
    machine, streams = stand_in.machine, [stand_in.cuda.Stream() for _ in range(3 * executor.KEPT_STREAMS)]
    other, held = compiled(), [machine.allocated]
    for stream in streams:
        with stream:
            assert other(x=ones(4))["y"] == WIDTH
        held.append(machine.allocated)
    assert held[-1] == held[executor.KEPT_STREAMS] > held[0]
    del other
    assert machine.allocated == held[0]


def test_a_call_that_just_fits_gets_the_room_that_cupy_had_cached(stand_in, model):
    machine, x = stand_in.machine, stand_in.asarray(ones(440))
    for length in (2, 3, 400):
        model(x=x[:length])
    machine.capacity = machine.allocated + x.nbytes // 5
    stand_in.empty(x.nbytes // 6, np.uint8)
    assert model(x=x)["y"].get() == WIDTH


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_full_gpu_is_a_backend_error(stand_in, model, on_gpu):
    machine, x = stand_in.machine, stand_in.asarray(ones(100)) if on_gpu else ones(100)
    machine.capacity = machine.allocated
    with pytest.raises(cellfuse.BackendError, match=r"(?s)the GPU has no room.*largest buffers"):
        model(x=x)
    machine.capacity += 1 << 20
    assert model(x=ones(100))["y"] == WIDTH
