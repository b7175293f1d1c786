"""The arguments of `Model.grad`, checked against the model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cellfuse.base.tensor_info import TensorInfo
from cellfuse.dispatch.signature import unknown_name
from cellfuse.errors import InputError
from cellfuse.frontend.onnx import OnnxModel
from cellfuse.frontend.onnx.training import with_gradients, with_weights_as_inputs
from cellfuse.ir.graph import is_float
from cellfuse.model.file import OnnxFile, open_file

_CONTEXT = "cannot differentiate: "


def differentiated(model: OnnxModel, of: Any, wrt: Any, suffix: Any) -> OnnxFile:
    names = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
    model = with_weights_as_inputs(model, [name for name in names if isinstance(name, str)])
    weights = {name: TensorInfo(name, x.dtype, x.shape) for name, x in model.body.initializers.items()}
    sources = {info.name: info for info in model.inputs} | weights
    outputs, taken = {info.name: info for info in model.outputs}, {*sources, *model.body.producers}
    if not isinstance(of, str) or of not in taken:
        raise unknown_name(of, outputs, "output", _CONTEXT)
    if not names:
        raise InputError(f"{_CONTEXT}wrt is empty. Fix: list some inputs or initializers.")
    for name in names:
        if not isinstance(name, str) or name not in sources:
            floats = [info.name for info in sources.values() if is_float(info.dtype)]
            raise unknown_name(name, floats, "input or initializer", _CONTEXT)
        if not isinstance(suffix, str) or name + suffix in taken:
            raise InputError(
                f"{_CONTEXT}{name!r} with the suffix {suffix!r} is not a new name. "
                "Fix: pass another string as suffix=."
            )
    infos = [sources[name] for name in dict.fromkeys(names)]
    for info in filter(None, [outputs.get(of), *infos]):
        if not is_float(info.dtype):
            raise InputError(f"{_CONTEXT}{info.name!r} is {info.dtype}. Fix: name only tensors of floats.")
    return open_file(with_gradients(model, of, infos, suffix))
