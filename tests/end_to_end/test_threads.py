"""One model, called from many threads at once."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import cellfuse
from cases.comparing import open_onnxruntime
from cellfuse.base.concurrency import cached_property, once
from cellfuse.dispatch import dispatcher, variants
from tests.support import TARGETS, assert_matches, make_model, node, run_onnxruntime, single_node_model
from tests.support.examples import TAGGER, tagger_feed

every_target = pytest.mark.parametrize("target", TARGETS)
THREADS = 8


@pytest.fixture(autouse=True)
def hasty_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def together(work):
    """The results of `work(number)`, begun by all threads at the same moment."""
    start = threading.Barrier(THREADS)

    def begin(number):
        start.wait(60)
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(begin, range(THREADS)))


@every_target
def test_differing_shapes_and_failing_calls_from_the_first_call_on(target, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_PLANS", 32)
    rng, session = np.random.default_rng(0), open_onnxruntime(TAGGER)
    feeds = [tagger_feed(rng.integers(1, 20, rng.integers(1, 7)), seed) for seed in range(70)]
    assert len({feed["tokens"].shape for feed in feeds}) > dispatcher.MAX_PLANS
    model, calls = cellfuse.compile(TAGGER, target), 400 if target == "cpu" else 8

    def work(number):
        results = []
        for position in np.random.default_rng(number).integers(len(feeds), size=calls):
            feed = feeds[position]
            results += [(position, model(feed)), (position, model(feed))]
            if position % 4 == 0:  # the error names this thread's value, and reaches no other
                with pytest.raises(cellfuse.InputError, match=f" {1000 + number}"):
                    model(feed | {"tokens": np.full_like(feed["tokens"], 1000 + number)})
        return results

    results, first = [pair for pairs in together(work) for pair in pairs], {}
    for position, outputs in results:
        alike = first.setdefault(position, outputs)
        assert all(outputs[name].tobytes() == alike[name].tobytes() for name in outputs)
    for position, outputs in first.items():
        assert_matches(outputs, run_onnxruntime(session, feeds[position]))
    assert model.compilations == 2


@every_target
def test_each_thread_gets_the_variant_for_its_own_values_while_variants_are_dropped(target, monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 2 if target in ("numpy", "cpu") else 3)
    monkeypatch.setattr(dispatcher, "MAX_PLANS", 2)
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    model = cellfuse.compile(single_node_model("CumSum", {"x": x, "axis": np.array(0)}), target)

    def work(number):
        for turn in range(20):
            axis = (number + turn // 5) % 3
            assert_matches(model(x=x + number, axis=np.array(axis))["y"], (x + number).cumsum(axis))

    together(work)


@every_target
def test_sizes_that_are_computed_from_each_thread_s_data(target):
    nodes = [
        node("ReduceMax", "x", "top", keepdims=0),
        node("Cast", "top", "count", to=onnx.TensorProto.INT64),
        node("Range", "zero count one", "y"),
    ]
    constants = {"zero": np.int64(0), "one": np.int64(1)}
    model = cellfuse.compile(make_model(nodes, {"x": (np.float32, [9, 9])}, ["y"], constants), target)

    def work(number):
        for count in range(2 + number, 200, THREADS):
            assert_matches(model(x=np.full((9, 9), count, np.float32))["y"], np.arange(count))

    together(work)
    assert model.compilations == 1


@every_target
def test_each_thread_has_streams_pools_and_batches_of_one_model(target):
    nodes = [node("Add", "x total", "total_out"), node("Mul", "total_out x", "y")]
    declared = {"x": np.zeros((1, 3), np.float32), "total": np.zeros((1, 3), np.float32)}
    model = cellfuse.compile(
        make_model(nodes, declared, dict(zip(["y", "total_out"], declared.values(), strict=True))), target
    )

    def work(number):
        frames = np.random.default_rng(number).integers(9, size=(5 + number, 1, 3)).astype(np.float32)
        expected, stream, pool = frames.cumsum(0) * frames, model.stream(), model.pool()
        assert_matches(stream.run({"x": frames[:-2]})["y"], expected[:-2])
        assert_matches([stream.step({"x": x})["y"] for x in frames[-2:]], list(expected[-2:]))
        assert_matches(pool.step([pool.open() for _ in frames], {"x": frames})["y"], frames**2)
        assert_matches(
            [y for y, _ in model.run_batch([{"x": x, "total": x} for x in frames])], list(2 * frames**2)
        )

    together(work)


FROM_THE_START = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import cellfuse

sys.setswitchinterval(1e-5)
targets = ["cpu", "cpu", "cpu", "numpy", "cuda-emulated", "cuda-emulated"]
start = threading.Barrier(len(targets))

def work(target):
    start.wait()
    model = cellfuse.compile(sys.argv[1], target)
    start.wait(60)
    return [model(x=np.ones((3, 4), "f"))["y"].sum() for _ in range(20)]

with ThreadPoolExecutor(len(targets)) as pool:
    print(np.unique(np.round(list(pool.map(work, targets)), 4)))
"""


def test_the_first_models_of_a_process_are_compiled_side_by_side(tmp_path):
    onnx.save(single_node_model("Softmax", {"x": (np.float32, ["rows", 4])}), tmp_path / "model.onnx")
    command = [sys.executable, "-c", FROM_THE_START, tmp_path / "model.onnx"]
    assert subprocess.check_output(command, text=True, timeout=200) == "[3.]\n"


def test_what_a_process_has_one_of_is_made_once():
    @once
    def make():
        threading.Event().wait(0.01)
        return object()

    assert len(set(together(lambda number: make()))) == 1


def test_a_cached_property_holds_no_other_instance_up():
    meeting = threading.Barrier(THREADS)

    class Waiting:
        @cached_property
        def place(self):
            return meeting.wait(10)

    assert sorted(together(lambda number: Waiting().place)) == list(range(THREADS))


PARENTS_FIRST = """
import builtins, sys

def watched(name, scope=None, *rest):
    parts = name.split(".")
    for count in range(2, len(parts) if parts[0] == "cellfuse" else 0):
        if (package := ".".join(parts[:count])) not in sys.modules:
            original(package)
            if ".".join(parts[: count + 1]) in sys.modules:
                print(f"{scope['__name__']} must import {package} before {name}")
    return original(name, scope, *rest)

original, builtins.__import__ = builtins.__import__, watched
for first in sys.argv[1:]:
    for name in [name for name in sys.modules if name.startswith("cellfuse.")]:
        del sys.modules[name]
    original(f"cellfuse.{first}")
"""


def test_what_is_loaded_on_first_use_enters_each_package_from_the_top():
    """Python locks a module before its package. If the package needs that module, two threads deadlock."""
    lazy = "functions nn streaming batching.requests tools.check.checker model.gradients"
    lazy += " runtime.cpu.executable runtime.cuda"
    assert subprocess.check_output([sys.executable, "-c", PARENTS_FIRST, *lazy.split()], text=True) == ""
