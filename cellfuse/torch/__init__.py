"""PyTorch's recurrent layers, computed by fused code."""

from __future__ import annotations

import copy
import sys
from functools import lru_cache, partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from cellfuse.base.options import Options
from cellfuse.errors import InputError
from cellfuse.functions.programs import MAX_PROGRAMS, Programs
from cellfuse.runtime.arrays.dynamo import DYNAMO, is_watched, unwatched
from cellfuse.runtime.arrays.torch import is_recorded
from cellfuse.torch.layer import Layer

__all__ = ["GRU", "LSTM", "RNN", "accelerate"]

M = TypeVar("M", bound=torch.nn.Module)

_PRECISIONS = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_PLAIN_TENSORS = {torch.Tensor, torch.nn.Parameter}


@lru_cache(MAX_PROGRAMS)
def _compiled(threads: int, precision: str | None, *settings: Any) -> Any:
    """Layers that are built alike share their code. A module holds none, so it copies and pickles as ever."""
    return partial(Programs("auto", Options(threads, precision=precision), "library").call, Layer(*settings))


class _Fused(torch.nn.RNNBase):
    _original: ClassVar[type[torch.nn.RNNBase]]

    def forward(self, input: Any, hx: Any = None) -> Any:
        if torch.compiler.is_exporting():
            return super().forward(input, hx)
        if DYNAMO in sys.modules and is_watched():
            return unwatched(_Fused.forward, self, input, hx)
        is_packed = isinstance(input, PackedSequence)
        x = input.data if is_packed else input
        if isinstance(x, torch.fx.Proxy):  # torch.fx records only torch.nn's own classes as one node
            return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), (input, hx), {})
        if is_recorded():
            return super().forward(input, hx)
        weights = [getattr(self, name) for name in self._flat_weights_names]
        if not isinstance(x, torch.Tensor):
            raise InputError(f"input is a {type(x).__name__}. Fix: give a tensor or a PackedSequence.")
        is_plain = _PLAIN_TENSORS.issuperset(map(type, [x, *weights])) and not x.is_complex()
        if not is_plain or not (x.is_cpu or x.is_cuda):
            return super().forward(input, hx)
        device = "cpu" if x.is_cpu else "cuda"
        run = _compiled(
            torch.get_num_threads(),
            _PRECISIONS.get(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None,
            *(self.mode, self.input_size, self.hidden_size, self.proj_size, self.num_layers),
            *(self.bias, self.batch_first, self.bidirectional, torch.is_autocast_enabled(device)),
        )
        dropout = self.dropout if self.training and self.dropout and self.num_layers > 1 else None
        if not is_packed:
            return run((x, hx, weights, dropout), {})
        batch_sizes = input.batch_sizes.numpy()
        orders = [np.arange(batch_sizes[:1].sum()) if order is None else order for order in input[2:]]
        y, state = run((x, hx, weights, dropout, batch_sizes, *orders), {})
        return input._replace(data=y), state

    def __prepare_scriptable__(self) -> torch.nn.RNNBase:
        """Gives TorchScript the original layer, with the same parameters."""
        original = copy.copy(self)
        _change_class(original, self._original)
        return original


class LSTM(_Fused, torch.nn.LSTM):
    """`torch.nn.LSTM`, with the same arguments, inputs, results and `state_dict`."""

    _original = torch.nn.LSTM


class GRU(_Fused, torch.nn.GRU):
    """`torch.nn.GRU`, with the same arguments, inputs, results and `state_dict`."""

    _original = torch.nn.GRU


class RNN(_Fused, torch.nn.RNN):
    """`torch.nn.RNN`, with the same arguments, inputs, results and `state_dict`."""

    _original = torch.nn.RNN


def accelerate(module: M) -> M:
    """Turns each `torch.nn.LSTM`, `GRU` and `RNN` in `module` into cellfuse's, and returns `module`.

    Each layer stays the same object, with its parameters and hooks, so an optimiser needs no change.
    Subclasses of those layers are left as they are.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"module is a {type(module).__name__}. Fix: give accelerate a torch.nn.Module.")
    fused = {kind._original: kind for kind in (LSTM, GRU, RNN)}
    for layer in module.modules():
        if kind := fused.get(parametrize.type_before_parametrizations(layer)):
            _change_class(layer, kind)
    return module


def _change_class(layer: torch.nn.Module, kind: type[torch.nn.RNNBase]) -> None:
    """A parametrisation lives in a subclass, which the layer's copies share. So that is made anew."""
    if parametrize.is_parametrized(layer):
        kind = type(type(layer).__name__, (kind,), dict(vars(type(layer))))
    layer.__class__ = kind
