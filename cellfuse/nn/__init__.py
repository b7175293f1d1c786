"""Cells, losses, metrics and activations. Each takes arrays of any kind, or traced ones inside a function."""

import cellfuse.functions  # noqa: F401 (before its modules, or threads that import at once can deadlock)
from cellfuse.nn.activations import (
    elu,
    gelu,
    layer_norm,
    leaky_relu,
    log_softmax,
    logsumexp,
    relu,
    sigmoid,
    softmax,
    softplus,
    tanh,
)
from cellfuse.nn.cells import (
    lstm,
    n_step_bigru,
    n_step_bilstm,
    n_step_birnn,
    n_step_gru,
    n_step_lstm,
    n_step_rnn,
)
from cellfuse.nn.convolution import conv1d
from cellfuse.nn.ctc import ctc_loss
from cellfuse.nn.dropping import dropout
from cellfuse.nn.gradients import flip_gradient, scale_gradient, stop_gradient
from cellfuse.nn.losses import (
    cumsum,
    log_loss,
    nll_loss,
    sigmoid_cross_entropy_with_logits,
    softmax_cross_entropy,
)
from cellfuse.nn.metrics import Auc, auc

__all__ = [
    "Auc",
    "auc",
    "conv1d",
    "ctc_loss",
    "cumsum",
    "dropout",
    "elu",
    "flip_gradient",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "log_loss",
    "log_softmax",
    "logsumexp",
    "lstm",
    "n_step_bigru",
    "n_step_bilstm",
    "n_step_birnn",
    "n_step_gru",
    "n_step_lstm",
    "n_step_rnn",
    "nll_loss",
    "relu",
    "scale_gradient",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "stop_gradient",
    "tanh",
]
