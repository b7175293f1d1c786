"""Memory that stays level over many calls, and over many models."""

import ctypes
import gc
import tracemalloc

import numpy as np
import pytest

import cellfuse
from cellfuse.dispatch import dispatcher, variants
from tests.support import assert_matches, make_model, node, single_node_model


def nonzero_model():
    model = cellfuse.compile(single_node_model("NonZero", {"x": (np.int64, ["n"])}), "cpu")
    return lambda ids: model(x=ids)["y"][0], np.flatnonzero


def masking_function():
    return cellfuse.jit(lambda ids: ids[ids != 0]), lambda ids: ids[ids != 0]


@pytest.mark.parametrize("make", [nonzero_model, masking_function])
def test_calls_are_not_remembered_by_long_inputs(make):
    (function, oracle), rng = make(), np.random.default_rng(0)

    def call():
        ids = rng.integers(3, size=50_000)
        for _ in range(3):  # a call that is repeated is bound
            assert_matches(function(ids), oracle(ids))

    call()
    call()
    tracemalloc.start()
    for _ in range(20):
        call()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 50_000 * 8


def test_plans_keep_few_of_the_variants_that_were_dropped(monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 2)
    monkeypatch.setattr(dispatcher, "MAX_DROPPED_BYTES", 10_000)
    weights = np.random.default_rng(0).random(10_000, np.float32)
    nodes = [node("Add", "x w", "sum"), node("Slice", "sum start end axis step", "y")]
    inputs = {"x": weights, "step": np.int64([1])}
    constants = {"w": weights, "start": [0], "end": [10_000], "axis": [0]}
    model = cellfuse.compile(make_model(nodes, inputs, ["y"], constants), "cpu")
    for step in range(1, 11):
        assert_matches(model(x=weights, step=np.int64([step]))["y"], 2 * weights[::step])
    assert model.compilations == 10
    assert len({plan.variant for plan in model.dispatcher._plans.values()}) <= 4


class Heap(ctypes.Structure):
    _fields_ = (("others", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("more", ctypes.c_size_t * 2))


def heap_bytes():
    library = ctypes.CDLL(None)
    if not hasattr(library, "mallinfo2"):
        pytest.skip("needs glibc's count of the heap")
    gc.collect()
    library.mallinfo2.restype = Heap
    return library.mallinfo2().in_use


@pytest.mark.parametrize("is_model", [True, False])
def test_deleted_code_leaves_nothing_behind(is_model):
    x = np.ones(3, np.float32)

    def compile_and_delete():
        if is_model:
            cellfuse.compile(single_node_model("Neg", {"x": x}), "cpu")(x=x)
        else:
            cellfuse.jit(lambda x: -x)(x)

    growth = []
    for _ in range(3):  # Python's own tables grow now and then
        before = heap_bytes()
        for _ in range(16):
            compile_and_delete()
        growth.append(heap_bytes() - before)
    assert min(growth) < 16 * 2000
