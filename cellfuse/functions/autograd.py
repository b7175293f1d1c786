"""Compiled calls as nodes of PyTorch's autograd. Imported only when a tensor needs a gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cellfuse.errors import UnsupportedError
from cellfuse.functions.arguments import Arguments
from cellfuse.functions.tensors import as_tensor, readable
from cellfuse.functions.tracing import Backward

RunBackward = Callable[[Sequence[Any]], list[Any]]


def joined(backward: Backward, run: RunBackward, arguments: Arguments, results: list[Any]) -> list[Any]:
    """The function's outputs among `results`, made to depend on the tensors that need gradients."""
    count = len(arguments.arrays)

    def kept(position: int) -> Any:
        if position >= count:
            return results[position - count]
        if position in arguments.tensors:
            return arguments.tensors[position]
        # Autograd notices a tensor that is changed before the backward pass, but not another array.
        array = arguments.arrays[position]
        return as_tensor(array.copy()) if type(array) is np.ndarray else as_tensor(array).clone()

    outputs = results[: backward.outputs]
    if backward.differentiable:
        work = (
            run,
            [kept(position) for position in backward.saved],
            [outputs[n] for n in backward.differentiable],
        )
        tracked = _Compiled.apply(work, *(arguments.tensors[n] for n in arguments.needing_gradients))
        for position, output in zip(backward.differentiable, tracked, strict=True):
            outputs[position] = output
    return outputs


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, work: tuple[RunBackward, list[Any], list[Any]], *inputs: Any
    ) -> tuple[Any, ...]:
        context.run, saved, outputs = work
        context.save_for_backward(*saved)
        context.devices = [x.device for x in inputs]
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # a later pass would silently lack this call's second derivative
            raise UnsupportedError(
                "autograd cannot use create_graph=True through a compiled function. "
                "Fix: take the first derivative with cellfuse.value_and_grad, whose results join autograd."
            )
        gradients = context.run([readable(x) for x in (*context.saved_tensors, *cotangents)])
        return None, *(
            x if x.device == device else x.to(device)
            for x, device in zip(map(as_tensor, gradients), context.devices, strict=True)
        )


class ScaledGradient(torch.autograd.Function):
    """Going forward, a view."""

    @staticmethod
    def forward(context: Any, x: Any, scale: float) -> Any:
        context.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, cotangent: Any) -> tuple[Any, None]:
        return cotangent * context.scale, None
