"""Stacked recurrent layers with the same weights for `cellfuse.nn` and for PyTorch."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from cellfuse import nn

GATES = {"rnn": 1, "relu": 1, "gru": 3, "lstm": 4}


@dataclass
class Stack:
    """`arguments` are `[hx, (cx,) ws, bs, xs]`. PyTorch orders its gates as Chainer does."""

    cell: str
    layers: int
    bidirectional: bool
    arguments: list

    @property
    def layer(self):
        """A function of `arguments` alone."""
        name = "n_step_" + "bi" * self.bidirectional + self.cell.replace("relu", "rnn")
        return partial(
            getattr(nn, name), self.layers, **{"activation": "relu"} if self.cell == "relu" else {}
        )

    def __call__(self, *arguments, **keywords):
        return self.layer(*(arguments or self.arguments), **keywords)

    def peer(self, dtype=None, device="cpu"):
        """Gives the module, its states, and its packed input. All need gradients."""
        import torch

        *states, ws, bs, xs = self.arguments
        dtype, gates = dtype or torch.float32, GATES[self.cell]
        options = {"nonlinearity": "relu"} if self.cell == "relu" else {}
        module = getattr(torch.nn, self.cell.replace("relu", "rnn").upper())(
            xs[0].shape[1], states[0].shape[2], self.layers, bidirectional=self.bidirectional, **options
        )
        sides = [
            x[first : first + gates]
            for pair in zip(ws, bs, strict=True)
            for x in pair
            for first in (0, gates)
        ]
        module.load_state_dict(
            {
                name: torch.tensor(np.concatenate(x))
                for name, x in zip(module.state_dict(), sides, strict=True)
            }
        )
        *states, rows = (
            torch.tensor(x, dtype=dtype, device=device, requires_grad=True)
            for x in (*states, np.concatenate(xs))
        )
        packed = torch.nn.utils.rnn.PackedSequence(rows, torch.tensor([len(x) for x in xs]))
        return module.to(device, dtype), states, packed

    def as_peers(self, gradients):
        """Gradients by `arguments`, in the order and shapes of the peer's states, parameters and input."""
        *states, ws, bs, xs = gradients
        gates = GATES[self.cell]
        sides = [
            x[first : first + gates]
            for pair in zip(ws, bs, strict=True)
            for x in pair
            for first in (0, gates)
        ]
        return [*states, *map(np.concatenate, sides), np.concatenate(xs)]


def stack(cell, lengths, *, hidden=5, inputs=3, layers=1, bidirectional=False, dtype=np.float32, seed=0):
    random, gates, count = np.random.default_rng(seed), GATES[cell], layers * (1 + bidirectional)

    def weights(*shape):
        return (random.uniform(-1, 1, shape) / np.sqrt(hidden)).astype(dtype)

    widths = [inputs if index <= bidirectional else hidden * (1 + bidirectional) for index in range(count)]
    ws = [[weights(hidden, width if n < gates else hidden) for n in range(2 * gates)] for width in widths]
    bs = [[weights(hidden) for _ in range(2 * gates)] for _ in widths]
    states = [weights(count, len(lengths), hidden) for _ in range(1 + (cell == "lstm"))]
    batches = [sum(length > time for length in lengths) for time in range(max(lengths))]
    xs = [random.standard_normal((batch, inputs)).astype(dtype) for batch in batches]
    return Stack(cell, layers, bidirectional, [*states, ws, bs, xs])
