"""Compiled calls as nodes of PyTorch's autograd. Imported only when a tensor needs a gradient."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cellfuse.errors import UnsupportedError
from cellfuse.functions.arguments import Arguments
from cellfuse.functions.backward import Backward
from cellfuse.runtime.arrays.dynamo import DYNAMO, is_watched, unwatched
from cellfuse.runtime.arrays.torch import as_tensor, may_have_saving_hooks, readable

RunBackward = Callable[[Sequence[Any], Sequence[Any]], list[Any]]

_NOTHING = np.empty(0, np.float32)


def with_history(backward: Backward, run: RunBackward, arguments: Arguments, results: list[Any]) -> list[Any]:
    """The function's outputs among `results`, made to depend on the tensors that need gradients."""
    count = len(arguments.arrays)

    def kept(position: int) -> Any:
        if position >= count:
            return results[position - count]
        if position in arguments.tensors:
            return arguments.tensors[position]
        # Autograd notices a tensor that is changed before the backward pass, but not another array.
        array = arguments.arrays[position]
        return array.copy() if type(array) is np.ndarray else as_tensor(array).clone()

    outputs = list(map(as_tensor, results[: backward.outputs]))
    if backward.differentiable:
        work = (
            run,
            _to_save([kept(position) for position in backward.saved]),
            [outputs[n] for n in backward.differentiable],
        )
        tracked = _apply(work, *(arguments.tensors[n] for n in arguments.needing_gradients))
        for position, output in zip(backward.differentiable, tracked, strict=True):
            outputs[position] = output
    return outputs


def _to_save(arrays: list[Any]) -> list[Any]:
    """The tensors that autograd keeps until the backward pass, and then frees.

    Making tensors is a large part of a small call. So NumPy's arrays hang on one empty tensor, unless a hook
    has to see each, as a checkpoint's does.
    """
    if may_have_saving_hooks():
        return list(map(as_tensor, arrays))
    holder: Any = torch.from_numpy(_NOTHING)
    holder.cellfuse_arrays = [x if type(x) is np.ndarray else None for x in arrays]
    return [*(as_tensor(x) for x in arrays if type(x) is not np.ndarray), holder]


def _from_saved(tensors: Sequence[Any]) -> list[Any]:
    rest, held = map(readable, tensors), getattr(tensors[-1], "cellfuse_arrays", None) if tensors else None
    return list(rest) if held is None else [next(rest) if x is None else x for x in held]


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, work: tuple[RunBackward, list[Any], list[Any]], *inputs: Any
    ) -> tuple[Any, ...]:
        context.run, saved, outputs = work
        context.set_materialize_grads(False)
        context.save_for_backward(*saved)
        context.devices = [x.device for x in inputs]
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # a later pass would silently lack this call's second derivative
            raise UnsupportedError(
                "autograd cannot use create_graph=True through a compiled function. "
                "Fix: take the first derivative with cellfuse.value_and_grad, whose results join autograd. "
                "For a layer of cellfuse.torch, use that of torch.nn."
            )
        if DYNAMO in sys.modules and is_watched():
            return unwatched(_Compiled.backward, context, *cotangents)
        saved = _from_saved(context.saved_tensors)
        gradients = context.run(saved, [g if g is None else readable(g) for g in cotangents])
        tensors = (g if g is None else as_tensor(g) for g in gradients)
        return None, *(
            x if x is None or x.device == device else x.to(device)
            for x, device in zip(tensors, context.devices, strict=True)
        )


# The Python half of `apply` only serves torch.func, which a call with tensors has already ruled out.
_apply = super(torch.autograd.Function, _Compiled).apply


class ScaledGradient(torch.autograd.Function):
    """Going forward, a view."""

    @staticmethod
    def forward(context: Any, x: Any, scale: float) -> Any:
        context.scale = scale
        context.set_materialize_grads(False)
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, cotangent: Any) -> tuple[Any, None]:
        return None if cotangent is None else cotangent * context.scale, None
