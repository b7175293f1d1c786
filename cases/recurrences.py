"""Recurrences whose step has no product with weights, written for `cellfuse.jit`, with seeded inputs."""

import numpy as np

import cellfuse
from cellfuse import nn
from cellfuse.frontend.operators.indexing import checked_lengths
from cellfuse.nn import ctc
from cellfuse.nn.operation import operation


def min_gru(gates, candidates, start, lengths=None, reverse=False):
    """The recurrence of a minGRU, after its two projections. Sequences are [time, batch, hidden]."""

    def step(h, x):
        update = nn.sigmoid(x[0])
        h = (1 - update) * h + update * x[1]
        return h, h

    return cellfuse.scan(step, start, (gates, candidates), lengths=lengths, reverse=reverse)[1]


def selective_scan(x, delta, b, c, a, start, lengths=None, reverse=False):
    """Mamba's recurrence. `x` and `delta` are [time, batch, width], and `b` and `c` [time, batch, state]."""

    def step(h, inputs):
        x, delta, b, c = inputs
        h = np.exp(delta[:, :, None] * a) * h + (delta * x)[:, :, None] * b[:, None, :]
        return h, (h * c[:, None, :]).sum(-1)

    return cellfuse.scan(step, start, (x, delta, b, c), lengths=lengths, reverse=reverse)[1]


IMPOSSIBLE = -1e30  # a logarithm. Unlike minus infinity, it can be compared within a tolerance


def ctc_lattice(emissions, may_skip, lengths=None):
    """The loop of `nn.ctc_loss`, over the log-probabilities [time, batch, label]. The last is the blank's."""
    return np.maximum(_lattice((), emissions=emissions, may_skip=may_skip, lengths=lengths), IMPOSSIBLE)


@operation
def _lattice(settings, emissions, may_skip, lengths=None):
    steps, rows, _ = emissions.shape
    lengths = lengths and checked_lengths(lengths, rows, steps)
    return ctc.lattice(emissions, may_skip, lengths)[1]


def _normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def min_gru_inputs(steps, batch, hidden):
    return _normal((steps, batch, hidden), (steps, batch, hidden), (batch, hidden))


def selective_scan_inputs(steps, batch, width, state=16):
    wide, narrow = (steps, batch, width), (steps, batch, state)
    x, delta, b, c, a, start = _normal(wide, wide, narrow, narrow, (width, state), (batch, width, state))
    return [x, np.abs(delta) / 8, b, c, -np.exp(a), start]


def ctc_lattice_inputs(steps, batch, states):
    emissions, skips = _normal((steps, batch, states), (batch, states))
    return [-np.abs(emissions), skips > -1]
