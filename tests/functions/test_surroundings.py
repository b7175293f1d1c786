"""Each call sees what the function reads from outside, and is traced only if that may have changed."""

import argparse
import enum
import functools
import itertools
import math
import os
import random
import sys
import time
from collections import OrderedDict, namedtuple
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cellfuse
from cellfuse import InputError, jit, nn, scan, value_and_grad
from cellfuse.functions import tracing
from cellfuse.functions.programs import Programs

ONES = np.ones(3, np.float32)


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], tracing.Invocation.trace
    monkeypatch.setattr(tracing.Invocation, "trace", lambda *a, **k: made.append(1) or trace(*a, **k))
    return made


# Each makes something that `read` reads, and `write` then sets to `value`.
STATES = [
    ("w = np.ones(3)", "w", "w = np.full(3, value)"),
    ("w = np.ones(3)", "w", "w[:] = value"),
    ("w = np.ones(3)", "float((w * 2).mean() / 2)", "w.fill(value)"),
    ("w = 1", "w", "w = value"),
    ("w = {'a': [1]}", "w['a'][0]", "w['a'][0] = value"),
    ("w = {}", "w.get('a', 1)", "w['a'] = value"),
    ("w = {}; get = w.get", "get('a', 1)", "w['a'] = value"),
    ("w = [1]", "len(w)", "w[:] = [0] * value"),
    ("w = {1}", "max(w)", "w.add(value)"),
    ("w = collections.deque([1])", "w[-1]", "w.append(value)"),
    ("w = collections.Counter(a=1)", "w['a']", "w['a'] = value"),
    ("w = collections.UserDict(a=1)", "w['a']", "w['a'] = value"),
    ("w = bytearray([1])", "w[0]", "w[0] = value"),
    ("d = {'a': 1}; w = types.MappingProxyType(d)", "w['a']", "d['a'] = value"),
    ("w = types.SimpleNamespace(a=1)", "w.a", "w.a = value"),
    ("w = types.SimpleNamespace(a=1)", "vars(w)['a']", "w.a = value"),
    ("w = types.SimpleNamespace(a=1)", "w.__dict__['a']", "w.a = value"),
    ("w = types.SimpleNamespace(a=1); get = operator.attrgetter('a')", "get(w)", "w.a = value"),
    ("w = types.SimpleNamespace(a=1)", "int('{0.a}'.format(w))", "w.a = value"),
    ("w = types.SimpleNamespace(a=1)", "int(repr(w)[-2])", "w.a = value"),
    (
        "w = types.SimpleNamespace(a=1)",
        "2 if w == types.SimpleNamespace(a=2) else 3 if w == types.SimpleNamespace(a=3) else 1",
        "w.a = value",
    ),
    ("class W: a = 1", "getattr(W, 'a')", "W.a = value"),
    ("class W: a = 1\nw = W()", "w.a", "w.a = value"),
    ("class W: a = 1\nclass V(W): pass", "V().a", "W.a = value"),
    ("class W: __slots__ = ['a']\nw = W(); w.a = 1", "w.a", "w.a = value"),
    ("class W(list): pass\nw = W(); w.a = 1", "w.a", "w.a = value"),
    ("class W:\n def sum(self, **_): return a\nw = W(); a = 1", "np.sum(w)", "a = value"),
    ("class W:\n def __getattr__(self, _): return a\nw = W(); a = 1", "w.b", "a = value"),
    ("class W:\n def __get__(self, *_): return a\nclass V: b = W()\nw = V(); a = 1", "w.b", "a = value"),
    ("class W:\n b = property(lambda _: a)\nw = W(); a = 1", "w.b", "a = value"),
    ("w = types.ModuleType('settings'); w.a = 1", "w.a", "w.a = value"),
    ("def w(): return 1", "w()", "w = lambda a=value: a"),
    ("def w(a=1): return a", "w()", "w.__defaults__ = (value,)"),
    ("def w(): return w.a\nw.a = 1", "w()", "w.a = value"),
    ("def w(): pass", "getattr(w, 'a', 1)", "w.a = value"),
    ("a = [1]; w = functools.partial(max, a)", "w()", "a[0] = value"),
    ("a = 1; w = cellfuse.jit(lambda: a)", "w()", "a = value"),
    ("a = 1; w = np.vectorize(lambda _: a)", "w(0)", "a = value"),
    ("a = 1; w = np.frompyfunc(lambda _: a, 1, 1)", "w(0)", "a = value"),
    ("w = 1", "globals()['w']", "w = value"),
    ("w = 1", "eval('w')", "w = value"),
    ("class W:\n def __init__(s): s.b = a\na = 1", "W().b", "a = value"),
    ("class W:\n def __init__(s): s.b = a\na = 1; w = W()", "type(w)().b", "a = value"),
    ("class W:\n def __init__(s): s.b = a\na = 1; w = W()", "w.__class__().b", "a = value"),
    (
        "class W:\n def __init__(s): s.b = a\n c = classmethod(lambda c: c())\na = 1; w = W()",
        "w.c().b",
        "a = value",
    ),
    (
        "class W:\n def __init__(s): s.b = a\nclass V(W):\n def __init__(s): super().__init__()\na = 1",
        "V().b",
        "a = value",
    ),
    ("class W: a = 1\nw = W(); name = 'a'", "getattr(w, name)", "w.a = value"),
    ("class W: ab = 1\nw = W(); name = 'b'", "getattr(w, 'a' + name)", "w.ab = value"),
    ("w = types.SimpleNamespace(a=[1])", "int(repr(w)[-3])", "w.a[0] = value"),
    ("np.save(path, 1); name = 'load'; p = str(path)", "getattr(np, name)(p)", "np.save(path, value)"),
    ("pass", "abs(1)", "abs = lambda _: value"),
    ("np.save(path, 1)", "np.load(path)", "np.save(path, value)"),
    ("path.write_text('1')", "int(open(path).read())", "path.write_text(str(value))"),
    ("path.write_text('1')", "np.loadtxt(str(path))", "path.write_text(str(value))"),
    ("os.environ['SCALE'] = '1'", "int(os.getenv('SCALE'))", "os.environ['SCALE'] = str(value)"),
]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("make", "read", "write"), STATES)
def test_a_change_outside_is_seen(make, read, write, tmp_path, monkeypatch):
    monkeypatch.setenv("SCALE", "0")
    scope = {"__name__": "script", "np": np, "path": tmp_path / "a.npy"}
    exec(f"import cellfuse, collections, functools, operator, os, types\n{make}", scope)
    function = jit(eval(f"lambda x: x * ({read})", scope), target="numpy")
    for scope["value"] in (1, 2, 3):
        exec(write if scope["value"] > 1 else "", scope)
        assert [function(ONES)[0] for _ in range(2)] == [scope["value"]] * 2


@pytest.mark.parametrize(("make", "read", "write"), [x for x in STATES if "W" in x[0] or "np.load(" in x[1]])
def test_without_jit_every_call_is_traced(make, read, write, tmp_path):
    scope = {"__name__": "script", "np": np, "path": tmp_path / "a.npy"}
    exec(make, scope)
    step = value_and_grad(eval(f"lambda x: (x * ({read})).sum()", scope))
    for scope["value"] in (1, 2):
        exec(write if scope["value"] > 1 else "", scope)
        assert [step(ONES)[1][0] for _ in range(2)] == [scope["value"]] * 2


class Scaler:
    def __init__(self, scale):
        self.scale, self.history = scale, []

    @functools.partial(jit, static_argnums=0)
    def apply(self, x):
        return x * self.scale

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


def test_a_static_object_is_read_afresh_and_new_contents_compile_nothing(traces):
    scaler = Scaler(ONES.copy())
    for _ in range(3):
        scaler.history.append(scaler.apply(ONES))
    assert len(traces) == 1
    for value in range(2, 6):
        scaler.scale += 1
        assert [scaler.apply(ONES)[0] for _ in range(3)] == [value] * 3
    assert (len(traces), Scaler.apply.compilations) == (5, 2)
    assert Scaler(ONES * 9).apply(ONES)[0] == 9


WIDTH, TABLE, Pair = 3, np.arange(3, dtype=np.float32), namedtuple("Pair", "left right")


class Mode(enum.Enum):
    SUM = 1


@dataclass(frozen=True)
class Settings:
    scale: float = 0.3
    sizes: tuple = field(default_factory=tuple)

    def doubled(self):
        return replace(self, scale=2 * self.scale)


OPTIONS, NAMED = argparse.Namespace(rate=0.5, folders=[Path("out")], act="tanh"), OrderedDict(tanh=np.tanh)


class Base:
    def __init__(self):
        self.weight = np.random.randn(3).astype(np.float32)
        assert type(self.weight) is np.ndarray

    def apply(self, x):
        return x * self.weight


class Layer(Base):
    def apply(self, x):
        return super().apply(x) + 1


LAYER = Layer()


def tree_map(function, tree):
    if type(tree) in (list, tuple):
        return type(tree)(tree_map(function, x) for x in tree)
    return function(tree)


def helper(x):
    if x.ndim != 1:
        raise ValueError(f"a {type(x).__name__} of {x.ndim} axes")
    return nn.relu(x) * math.sqrt(WIDTH) + np.zeros(WIDTH, np.float32) + np.linalg.norm(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: helper(x) * TABLE * OPTIONS.rate,
        lambda x, _: cellfuse.scan(lambda h, x: (h + cellfuse.nn.tanh(x), h), 0.0, x),
        lambda x, _: value_and_grad(jit(lambda x: functools.reduce(np.add, itertools.chain(x))))(x),
        lambda x, settings: Pair(x * settings.scale, NAMED["tanh"](x) * Mode.SUM.value),
        lambda x, settings: x * settings.doubled().scale,
        lambda x, _, name="relu": getattr(nn, name)(x),
        lambda x, _: getattr(np, OPTIONS.act)(x) * getattr(OPTIONS, "absent", 1),
        lambda x, _: tree_map(LAYER.apply, [x, (x,)]),
    ],
)
def test_a_function_of_its_arguments_is_traced_once(function, traces):
    compiled = jit(function, static_argnums=1, target="numpy")
    for _ in range(3):
        compiled(ONES, Settings())
    assert (compiled.traced_because, len(traces)) == (None, 1)


def test_asking_for_a_class_keeps_sizes_and_numbers_general(traces):
    def step(xs, rate):
        message = f"a {type(xs).__name__}"
        return tree_map(lambda x: x * rate, xs), message

    compiled = jit(step, target="numpy")
    for n in range(2, 8):
        assert compiled([np.ones(n)], n / 7)[0][0][0] == n / 7
    assert (compiled.compilations, len(traces)) == (2, 2)
    asking = jit(lambda x, rate: x * (type(rate) is float), target="numpy")
    assert (asking(ONES, 0.5)[0], asking.traced_because) == (1, "a use of type()")


def test_the_methods_of_a_container_see_changes():
    class Weights(namedtuple("Weights", "w")):
        def apply(self):
            return self.w * scale

    compiled = jit(lambda weights: weights.apply(), target="numpy")
    for scale in (1, 2, 3):
        assert compiled(Weights(ONES))[0] == scale


@pytest.mark.parametrize("wrap", [jit, value_and_grad])
def test_a_counter_outside_compiles_only_at_first(wrap, monkeypatch):
    made, count = [], Programs.count_variant
    monkeypatch.setattr(Programs, "count_variant", lambda *a: made.append(1) or count(*a))
    step = wrap(lambda x: (x**2 * (1 - 0.9**now) / now + (np.arange(3, like=x) < now)).sum())
    for now in range(1, 9):
        value = step(ONES) if wrap is jit else step(ONES)[0]
        assert_allclose(value, 3 * (1 - 0.9**now) / now + min(now, 3), 1e-6)
    assert len(made) <= 3


def test_what_makes_every_call_a_trace_is_named(traces):
    timed = jit(lambda x: x * (os.getpid() > 0), target="numpy")
    assert [timed(ONES)[0] for _ in range(3)] == [1] * 3
    assert (timed.traced_because, len(traces), timed.compilations) == ("getpid", 3, 1)


@pytest.mark.parametrize("wrap", [jit, value_and_grad])
def test_a_function_with_effects_runs_once_in_each_call(wrap):
    batches, calls = iter(np.arange(1.0, 9).reshape(-1, 1)), [0]

    def loss(x):
        calls[0] += 1
        return (x * next(batches)).sum()

    step = wrap(loss)
    for count, length in enumerate([2, 2, 3, 4, 2], 1):
        assert (
            np.ravel(step(np.ones(length))[0] if wrap is value_and_grad else step(np.ones(length)))
            == count * length
        )
        assert calls == [count]


GENERATOR = np.random.default_rng(0)
DRAWS = [
    lambda: np.random.rand(3) > 0.5,
    lambda: GENERATOR.random(3, np.float32),
    lambda: 2 if random.random() < 1e-9 else 1,
]


@pytest.mark.parametrize("draw", DRAWS)
def test_random_numbers_are_refused_under_jit(draw):
    with pytest.raises(InputError, match=r"nn\.dropout"):
        jit(lambda x: x * draw())(ONES)


@pytest.mark.parametrize("wrap", [jit, lambda function: function])
@pytest.mark.parametrize(
    "draw",
    [
        *DRAWS,
        lambda: np.random.default_rng().random(3),
        lambda: np.random.default_rng().random() < 2,
        lambda: time.monotonic() > 0,
        lambda: os.urandom(3)[0] + os.times().elapsed + random.SystemRandom().random(),
    ],
)
def test_random_numbers_are_refused_in_a_scan(draw, wrap):
    with pytest.raises(InputError, match=r"nn\.dropout"):
        wrap(lambda xs: scan(lambda h, x: (h, x * draw()), 0, xs))(np.ones((4, 3)))


def test_a_scan_cannot_count_outside_its_carry():
    now, numbers = 0, itertools.count()

    def step(h, x):
        nonlocal now
        now += 1
        return h, x * (now > 3)

    for function in (step, lambda h, x: (h, x * (next(numbers) > 2))):
        with pytest.raises(InputError, match="in the carry"):
            scan(function, 0, ONES)


def test_a_scan_may_fill_a_cache_and_use_an_opaque_library():
    cache = {}

    def step(h, x):
        return h + x * cache.setdefault("w", TABLE * 2) * (os.getpid() > 0) * 0.1, None

    for _ in range(2):
        assert_allclose(scan(step, ONES * 0, ONES)[0], TABLE * 0.6, 1e-6)


def test_a_fault_of_the_compiler_is_not_hidden_by_exact_code(monkeypatch):
    doubled = jit(lambda x: np.tanh(x), target="numpy")
    doubled(ONES)
    elementwise = sys.modules["cellfuse.ir.ops"].broadcast_shapes

    def faulty(*shapes):
        assert all(isinstance(size, int) for shape in shapes for size in shape)
        return elementwise(*shapes)

    monkeypatch.setattr("cellfuse.ir.ops.broadcast_shapes", faulty)
    with pytest.raises(AssertionError):
        doubled(np.ones(5, np.float32))


@pytest.mark.parametrize("wrap", [jit, lambda function: function])
def test_dropout_draws_anew_in_each_call_use_and_step(wrap):
    def masks(x):
        inner = lambda _, row: (0, scan(lambda _, x: (0, nn.dropout(x, 0.25)), 0, row)[1])  # noqa: E731
        return np.concatenate([scan(inner, 0, x)[1], nn.dropout(x, 0.25), nn.dropout(x, 0.25)])

    function = wrap(masks)
    rows = np.concatenate([function(np.ones((2, 2, 500), np.float32)) for _ in range(3)]).reshape(-1, 500)
    assert len({row.tobytes() for row in rows}) == 36
    assert_array_equal(np.unique(rows), np.float32([0, 1 / 0.75]))
    assert abs((rows == 0).mean() - 0.25) < 0.02


def test_a_seed_fixes_dropout_on_every_target():
    x = np.ones(200, np.float32)
    mask = nn.dropout(x, 0.5, seed=7)
    assert_array_equal(jit(lambda x: nn.dropout(x, 0.5, 7), target="numpy")(x), mask)
    assert_array_equal(value_and_grad(lambda x: nn.dropout(x, 0.5, 7).sum())(x)[1], mask)
    assert (nn.dropout(x, 0.5, seed=8) != mask).any() and (nn.dropout(x, 0) == x).all()
    with pytest.raises(InputError, match="ratio"):
        nn.dropout(x, 1.0)


def test_a_call_that_needs_a_real_number_takes_one_item_of_an_iterator():
    items = itertools.count(1)
    scaled = jit(lambda x, s: x * next(items) * math.exp(s), target="numpy")
    assert [scaled(ONES, 0.0)[0] for _ in range(3)] == [1, 2, 3]


def test_a_counter_is_never_advanced_twice_in_silence():
    count = [0]

    def counted(x):
        count[0] += 1
        return nn.dropout(x, 1e-9) * count[0]

    with pytest.raises(InputError, match="run it twice"):
        jit(counted, target="numpy")(ONES)


def test_a_function_that_undoes_a_change_from_outside_runs_every_time():
    flags = argparse.Namespace()

    def once(x):
        was_reset, flags.reset = flags.reset, False
        return x * 0 if was_reset else x

    step, results = jit(once, target="numpy"), []
    for _ in range(3):
        flags.reset = True
        results += [step(ONES)[0], step(ONES)[0]]
    flags.reset = True
    assert [*results, step(ONES)[0]] == [0, 1, 0, 1, 0, 1, 0]


def test_a_scan_may_use_an_attribute_that_is_named_random():
    weights = argparse.Namespace(random=TABLE)
    assert_allclose(scan(lambda h, x: (np.maximum(h, x * weights.random), None), ONES * 0, ONES)[0], TABLE)
