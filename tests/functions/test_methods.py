"""`jit` on methods, whose object is read as a closure is."""

import gc
import os
import pickle
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

from cellfuse import InputError, jit

X = np.ones(2, np.float32)


@dataclass
class Scaler:  # which compares by value, and has no hash
    scale: np.ndarray

    @jit(target="numpy")
    def apply(self, x):
        return x * self.scale


def test_each_object_and_each_change_is_seen():
    first, second = Scaler(2 * X), Scaler(2 * X)
    assert first.apply(X)[0] == Scaler.apply(second, X)[0] == 2
    first.scale[0], second.scale = 3, 4 * X
    assert [first.apply(x=X)[0], second.apply(X)[0]] == [3, 4]
    assert [Scaler(n * X).apply(X)[0] for n in range(70)] == list(range(70))


def test_only_the_object_itself_may_be_anything():
    with pytest.raises(InputError, match="x is a Scaler"):
        Scaler(X).apply(Scaler(X))
    with pytest.raises(InputError, match="x is a Scaler"):
        jit(Scaler(X).apply)(Scaler(X))


def test_the_parameters_of_a_module_join_autograd():
    torch = pytest.importorskip("torch")

    class Dense(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(2, 3)

        @jit(target="numpy")
        def forward(self, x):
            return np.tanh(x @ self.inner.weight.T + self.inner.bias) * (2 if self.training else 1)

    for model, training in [(Dense(), True), (other := Dense(), True), (other, False)]:
        x, parameters = torch.randn(4, 2), list(model.train(training).parameters())
        ys = model(x), model.inner(x).tanh() * (1 + training)
        torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), parameters)] for y in ys))


class Slotted:
    __slots__ = ("__weakref__", "scale")

    def __init__(self, scale):
        self.scale = scale

    @jit(target="numpy")
    def apply(self, x):
        return x * self.scale


class Deciding(Scaler):
    @jit(target="numpy")
    def apply(self, x):
        return (x * self.scale)[x > 0]


class Opaque(Scaler):
    @jit(target="numpy")
    def apply(self, x):
        return x * self.scale * next(iter([os.path.isdir(".")]))


class Circular(Scaler):
    def __init__(self, scale):
        self.scale, self.unread = scale, [self]


@pytest.mark.parametrize("kind", [Scaler, Slotted, Deciding, Opaque, Circular])
def test_a_method_keeps_neither_its_object_nor_the_weights_alive(kind):
    for n in range(3):  # a new object often has the address of a dead one
        scaler = kind(n * X)
        assert [scaler.apply(X)[0] for _ in range(3)] == [n] * 3
        references = weakref.ref(scaler), weakref.ref(scaler.scale)
        del scaler
        gc.collect()
        assert [x() is None for x in references] == [True, True]


class Training:
    factor = 1

    @jit(target="numpy")
    def apply(self, x):
        return x * self.factor

    @staticmethod
    @jit(target="numpy")
    def doubled(x):
        return 2 * x


class Evaluating(Training):
    factor = 3


def test_an_object_may_change_its_class_or_all_its_attributes():
    model = Training()
    through_closure = jit(lambda x: x * model.factor, target="numpy")
    for name, value, factor in ("unread", 0, 1), ("__class__", Evaluating, 3), ("__dict__", {"factor": 5}, 5):
        setattr(model, name, value)
        for function in model.apply, through_closure:
            np.testing.assert_array_equal(function(X), factor * X)


def test_methods_are_pickled_by_name():
    for method in Training.apply, Training.doubled:
        assert pickle.loads(pickle.dumps(method)) is method
