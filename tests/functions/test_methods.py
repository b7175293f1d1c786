"""`jit` on methods, whose object is read as a closure is."""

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
