"""What cellfuse is compared with: onnxruntime on this file or another, saved outputs, or a function."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from cellfuse.base.seeds import SEED
from cellfuse.dispatch.signature import Signature, unknown_name
from cellfuse.errors import BackendError, InputError
from cellfuse.frontend.onnx import OnnxModel
from cellfuse.frontend.onnx.fixed_noise import with_fixed_noise
from cellfuse.frontend.onnx.reading import read_model
from cellfuse.model.saving.folder import model_and_pins
from cellfuse.tools.check.calling import Callee
from cellfuse.tools.check.oracle import Oracle, OracleError
from cellfuse.tools.reading import holds_arrays, read_expected

ONNXRUNTIME = "onnxruntime"
Against: TypeAlias = str | os.PathLike[str] | Callable[..., Any]


def holds_outputs(against: Against) -> bool:
    return not callable(against) and against != ONNXRUNTIME and holds_arrays(against)


class OtherSide:
    """The source of the expected outputs.

    `proto` is the model that onnxruntime runs, if any. `inputs` are those that come with saved outputs.
    """

    def __init__(self, against: Against, model: OnnxModel, oracle: Oracle, seed: int) -> None:
        self.oracle = oracle
        self.proto: Any = None
        self.inputs: dict[str, np.ndarray] = {}
        self._model_outputs = [output.name for output in model.outputs]
        self._callee: Callee | None = None
        if callable(against):
            self._callee = Callee(
                against, [x.name for x in model.inputs if x.name != SEED], self._model_outputs
            )
            self.name, self.outputs = self._callee.name, self._model_outputs
            return
        self.name = os.fspath(against)
        if against == ONNXRUNTIME:
            self.proto = model.proto
        elif holds_outputs(against):
            self.inputs, self._saved = read_expected(against, model)
            for name, array in self._saved.items():
                if array.dtype.name == "bfloat16":
                    self._saved[name] = array.astype(np.float32)
                elif array.dtype.kind not in "biuf":
                    raise InputError(
                        f"output {name!r} in {self.name!r} is {array.dtype}, not real numbers. "
                        "Fix: save it as floats (bfloat16 as float32), integers or flags."
                    )
        elif Path(against).exists():
            self.proto = with_fixed_noise(read_model(model_and_pins(against, {})[0]), seed)
        else:
            raise InputError(
                f"there is nothing named {self.name!r} to compare with. "
                "Fix: give onnxruntime, or the path of an .onnx file or of saved outputs."
            )
        self.outputs = [value.name for value in self.proto.graph.output] if self.proto else list(self._saved)
        if set(self._model_outputs).isdisjoint(self.outputs):
            fix = (
                "give the outputs the same names in both"
                if self.proto
                else "save each under the key out:NAME"
            )
            raise BackendError(
                f"nothing was compared: {self.name!r} holds no output named as one of the model's "
                f"({', '.join(map(repr, self._model_outputs))}). Fix: {fix}."
            )
        if self.proto:
            oracle.load(self.proto)  # while we compile

    def given(self, signature: Signature, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Joins the given inputs with the saved ones. Saved outputs need every input that gave them."""
        saved = signature.without_pinned(self.inputs)
        for name in sorted(saved.keys() - signature.accepted.keys()):
            known = [*signature.fed, *self._model_outputs]
            raise unknown_name(name, known, "input or output", f"cannot use {self.name!r}: ")
        given = saved | signature.without_pinned(inputs)
        missing = [name for name in signature.fed if name not in given]
        if missing and self.proto is None and not self._callee:
            raise InputError(
                f"{self.name!r} lacks the input {missing[0]!r} that gave its outputs. "
                f"Fix: pass it with -i or --inputs, or save it with them under the key in:{missing[0]}."
            )
        return given

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self._callee:
            return self._callee(feed)
        if self.proto is None:
            return self._saved
        try:
            return self.oracle.run(feed)
        except OracleError as error:
            if self.name == ONNXRUNTIME:
                raise
            raise error.with_fix(f"see that {self.name!r} is valid, and takes the same inputs") from None
