"""cellfuse as an `onnx.backend.base.Backend`. The module itself can be given to ONNX's test runner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from cellfuse.errors import BackendError, InputError
from cellfuse.frontend.tensors import value_info
from cellfuse.model import Model, compile

_TARGETS = {"CPU": "cpu", "CUDA": "cuda", "CPU:0": "cpu", "CUDA:0": "cuda"}


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._inputs = [arg.name for arg in model.get_inputs()]
        self._results = base.namedtupledict("Outputs", [arg.name for arg in model.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or one array. Outputs go by position or by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(self._inputs):
                raise InputError(f"{len(arrays)} inputs are given. Fix: give one for each of {self._inputs}.")
            inputs = dict(zip(self._inputs, arrays, strict=True))
        return self._results(*self.model.run(None, inputs))


class CellfuseBackend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Compiles a model. Of the keywords, it uses only `threads`, and `target` in place of the device."""
        if device not in _TARGETS:
            raise InputError(f"there is no device {device!r}. Fix: use 'CPU' or 'CUDA'.")
        return PreparedModel(compile(model, kwargs.get("target", _TARGETS[device]), kwargs.get("threads")))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on an array for each of its inputs. `opset_version` defaults to the newest."""
        names = [name for name in node.input if name]
        if len(inputs) != len(names):
            raise InputError(f"{len(inputs)} inputs are given. Fix: give one for each of {names}.")
        feed = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True)}
        declared = [value_info(name, array.dtype, array.shape) for name, array in feed.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(
            node.domain, kwargs.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        )
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.run_model(model, feed, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        if _TARGETS.get(device) != "cuda":
            return device in _TARGETS
        from cellfuse.runtime.cuda import open_device

        try:
            open_device("cuda")
        except BackendError:
            return False
        return True


prepare = CellfuseBackend.prepare
run_model = CellfuseBackend.run_model
run_node = CellfuseBackend.run_node
supports_device = CellfuseBackend.supports_device
is_compatible = CellfuseBackend.is_compatible
