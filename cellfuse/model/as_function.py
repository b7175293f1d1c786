"""A model as a Python function. Its graph becomes a part of the function that is being traced."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.base.seeds import SEED, SEED_INPUT
from cellfuse.base.tensor_info import TensorInfo, is_torch
from cellfuse.dispatch.signature import Signature
from cellfuse.errors import UnsupportedError
from cellfuse.frontend.importer import Importer
from cellfuse.frontend.onnx import OnnxModel
from cellfuse.frontend.onnx.training import with_weights_as_inputs
from cellfuse.frontend.python.array import TracedArray, is_weak, value_of
from cellfuse.frontend.python.calls import arrays_in
from cellfuse.frontend.python.trace import current, is_grad_enabled, running
from cellfuse.functions.programs import Programs
from cellfuse.ir import ops, random, scope
from cellfuse.ir.folding import const
from cellfuse.ir.graph import Value, is_float, watermark

if TYPE_CHECKING:
    from cellfuse.dispatch.dispatcher import Dispatcher
    from cellfuse.model.source import FileSource


def call_as_function(dispatcher: Dispatcher[FileSource], feed: Mapping[str, Any]) -> list[Any]:
    weights = frozenset(feed.keys() - dispatcher.source.signature.accepted.keys())
    return dispatcher.shared((_Function, weights), lambda: _Function(dispatcher, weights))(feed)


class _Function:
    """The model with some of its weights as further inputs."""

    def __init__(self, dispatcher: Dispatcher[FileSource], weights: frozenset[str]) -> None:
        pins, options = dispatcher.source.signature, dispatcher.store.options
        if options.float64:
            raise UnsupportedError(
                "a model with float64=True cannot take traced arrays or join autograd. "
                "Fix: compile it without that option."
            )
        onnx = with_weights_as_inputs(dispatcher.source.file.onnx, sorted(weights, key=str))
        self.signature = Signature(onnx, pins.shapes, pins.constants, seed=pins.seeds.seed)
        self._inline = partial(_inline, onnx, self.signature)
        self._programs = Programs(dispatcher.target, options, "library")

    def __call__(self, feed: Mapping[str, Any]) -> list[Any]:
        if running.get() is not None:
            return self._inline({**feed, SEED: _traced_seeds(self.signature)} if SEED in feed else feed)
        tensors = {name: x for name, x in feed.items() if is_torch(x)}
        checked = self.signature.check({**feed, **{name: x.detach() for name, x in tensors.items()}})
        return self._programs.call(self._inline, (checked.arrays | tensors,), {})


def _traced_seeds(signature: Signature) -> TracedArray:
    """Seeds that differ in each call and each step of a scan, as those of `nn.dropout` do."""
    if signature.seeds.seed is not None:
        raise UnsupportedError(
            "a model with seed= cannot count its calls inside a traced function. Fix: compile it without one."
        )
    trace = current()
    seed = ops.cast(trace.fresh_seed(), SEED_INPUT.dtype)
    for step in trace.step_numbers():
        seed = random.derived(seed, ops.cast(step, seed.dtype))
    return TracedArray(ops.broadcast(seed, (2,)))


def _inline(model: OnnxModel, signature: Signature, feed: Mapping[str, Any]) -> list[TracedArray]:
    trace, inputs = current(), _inputs(signature, feed)
    inputs |= {name: const(array) for name, array in signature.constants.items()}
    needs_steps = bool(trace.stand_ins) or (trace.has_tensors and is_grad_enabled())
    with trace.prober.importing(trace.actual, needs_steps):
        results = Importer(trace.prober, after=watermark()).run_model(model.body, inputs)
    is_tensor = any(is_torch(x) or getattr(x, "is_tensor", False) for x in feed.values())
    return [TracedArray(x, is_tensor=is_tensor) for x in results]


def _inputs(signature: Signature, feed: Mapping[str, Any]) -> dict[str, Value]:
    """Checks the feed as any other, with blank arrays in place of those that have no contents."""
    values = {
        name: _value(x, signature.accepted.get(name))
        for name, x in feed.items()
        if is_torch(x) or arrays_in(x)
    }
    blanks = {
        name: np.broadcast_to(np.zeros((), x.dtype), tuple(map(scope.estimate, x.shape)))
        for name, x in values.items()
    }
    inputs = {}
    for name, array in signature.check({**feed, **blanks}).arrays.items():
        x = values.get(name) or value_of(array)
        declared = signature.accepted[name].shape
        if declared is not None:  # the file's own sizes are numbers, although the function's may not be
            x = ops.reshape(
                x, [a if isinstance(a, int) else b for a, b in zip(declared, x.shape, strict=False)]
            )
            for a, b in zip(x.shape, values.get(name, x).shape, strict=False):
                scope.equal(a, b)
        inputs[name] = x
    return inputs


def _value(x: Any, info: TensorInfo | None) -> Value:
    """A Python number takes the input's type, unless that would cut off its fraction."""
    value = value_of(x)
    adapts = info and is_weak(x) and (is_float(info.dtype) or not is_float(value.dtype))
    return value_of(x, info.dtype) if info and adapts else value
