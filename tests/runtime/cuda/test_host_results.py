"""Large NumPy results lie in memory that serves again, and the errors name the extra to install."""

import importlib
import os
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from onnx.helper import make_node

import cellfuse
from cases.building import make_model
from cellfuse.runtime.arrays import installing
from tests.support.cupy_stand_in.memory import registered

SIZE = 70_001


@pytest.fixture
def doubled(cupy):
    """Gives a large result, a small one and another large one."""
    nodes = [
        make_node("Add", ["x", "x"], ["y"]),
        make_node("ReduceMax", ["x"], ["most"]),
        make_node("Neg", ["x"], ["z"]),
    ]
    outputs = {"y": (np.float32, [SIZE]), "most": (np.float32, [1]), "z": (np.float32, [SIZE])}
    model = cellfuse.compile(make_model(nodes, {"x": (np.float32, [SIZE])}, outputs), target="cuda")
    return lambda n: model.run(None, {"x": np.full(SIZE, n, np.float32)})


def test_a_later_call_leaves_results_and_their_views_alone(doubled):
    y, most, z = doubled(1)
    views = [doubled(2)[0][5:].reshape(-1, 2)[::2], memoryview(doubled(3)[2])]
    for n in range(4, 7):
        assert [x.max() for x in doubled(n)] == [2 * n, n, -n]
    assert (y == 2).all() and most == 1 and (z == -1).all()
    assert (views[0] == 4).all() and (np.asarray(views[1]) == -3).all()
    assert y.flags.writeable and y.flags.c_contiguous


def test_only_memory_that_serves_again_is_pinned_and_only_so_much(stand_in, doubled, monkeypatch):
    kept = [doubled(n) for n in range(2)]
    assert not registered
    del kept
    assert len({doubled(n)[0].ctypes.data for n in range(3)}) <= 2
    assert len(registered) == 2
    monkeypatch.setattr(importlib.import_module("cellfuse.runtime.cuda.host_results"), "KEPT_BYTES", 1)
    y = doubled(7)[0]
    assert not registered
    assert (y == 14).all()


def test_results_that_are_collected_hold_little_more_than_their_size(stand_in, doubled):
    kept = [x for n in range(4) for x in doubled(n)]
    blocks = importlib.import_module("cellfuse.runtime.cuda.host_results")._blocks
    assert sum(x.resource.base.nbytes for x in blocks) < 2 * sum(x.nbytes for x in kept)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_nothing_is_pinned_in_a_fork(stand_in, doubled):
    doubled(1)
    y = doubled(2)[0]
    assert registered
    if (child := os.fork()) == 0:
        os._exit(bool(registered) or not (y == 4).all())
    assert os.waitpid(child, 0)[1] == 0
    assert (doubled(3)[0] == 6).all() and (y == 4).all()


@pytest.mark.parametrize(
    ("driver", "of_torch", "advice"),
    [
        (13, None, r"uninstall cupy-cuda12x cupy-cuda13x, .*install 'cellfuse\[cuda13\]'$"),
        (14, None, r"'cellfuse\[cuda13\]'$"),
        (12, None, r"uninstall cupy-cuda12x cupy-cuda13x, .*install 'cellfuse\[cuda12\]'$"),
        (13, "12.8", r"'cellfuse\[cuda12\]'$"),
        (12, "13.0", r"'cellfuse\[cuda12\]'$"),
        (11, "11.8", r"driver for CUDA 12 or later \(this one is for CUDA 11\)"),
        (None, None, r"driver .*none was found"),
    ],
)
def test_the_error_names_the_right_extra(monkeypatch, driver, of_torch, advice):
    monkeypatch.setattr(installing, "driver_version", lambda: driver)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(cuda=of_torch)))
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "cellfuse.runtime.arrays.current", raising=False)
    with pytest.raises(cellfuse.BackendError) as raised:
        importlib.import_module("cellfuse.runtime.arrays.current")
    assert re.search(advice, str(raised.value).removesuffix("; or use the cpu target."))
