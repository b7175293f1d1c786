"""Recurrences whose step has no product with weights, written for `cellfuse.jit`, with seeded inputs."""

import numpy as np

import cellfuse
from cellfuse import nn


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


IMPOSSIBLE = -1e30  # a logarithm. Unlike minus infinity, it has a gradient


def ctc_lattice(emissions, may_skip, lengths=None):
    """CTC's forward variables after the last step, from the log-probabilities [time, batch, state]."""

    def shifted(alpha, by):
        return np.concatenate([np.full_like(alpha[:, :by], IMPOSSIBLE), alpha[:, :-by]], 1)

    def step(alpha, emission):
        skipping = np.where(may_skip, shifted(alpha, 2), IMPOSSIBLE)
        return np.logaddexp(np.logaddexp(alpha, shifted(alpha, 1)), skipping) + emission, None

    start = np.concatenate(
        [np.zeros_like(emissions[0, :, :1]), np.full_like(emissions[0, :, 1:], IMPOSSIBLE)], 1
    )
    return cellfuse.scan(step, start, emissions, lengths=lengths)[0]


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
    return [-np.abs(emissions), (skips > -1) & (np.arange(states) % 2 == 1)]
