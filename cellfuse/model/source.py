"""An ONNX file with its pins, as a source of graphs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from cellfuse.dispatch.signature import Signature
from cellfuse.dispatch.source import ModelSource, Shapes, Translation
from cellfuse.errors import InputError
from cellfuse.ir.scope import Scope
from cellfuse.model.file import OnnxFile
from cellfuse.runtime.cache import key_of

if TYPE_CHECKING:
    from cellfuse.frontend.probes import Imported, RunSegment

_MANY_NODES = 1000


class FileSource(ModelSource):
    """Its key covers the pinned values. The file names the store, and each variant checks its own shapes."""

    def __init__(self, file: OnnxFile, signature: Signature) -> None:
        self.file, self.signature, self.outputs = file, signature, file.outputs
        pinned = signature.constants.items()
        self.key = key_of(
            *(part for name, x in pinned for part in (name, f"{x.dtype}{x.shape}", x.tobytes()))
        )

    def trace(
        self,
        scope: Scope,
        shapes: Shapes,
        inputs: Mapping[str, np.ndarray] | None,
        run: RunSegment | None = None,
    ) -> Imported:
        return self.file.onnx.to_graph(scope, shapes, self.signature.constants, inputs, run)

    @property
    def is_large(self) -> bool:
        return len(self.file.onnx.body.steps) > _MANY_NODES

    def default(self, name: str) -> np.ndarray:
        return self.file.onnx.body.initializers[name]

    def validate(self) -> Translation | None:
        """Reports what is wrong with the model or the pins, as far as that shows without a call.

        Gives the trace if the model's shapes are all fixed, since its first call needs just that.
        """
        from cellfuse.frontend.probes import NeedsCallError

        try:
            trial = self.translate(self.declared_pattern())
        except NeedsCallError as need:
            self.has_segments = need.ends_segment
            return None
        except InputError:
            self.file.onnx.validate()  # tells an invalid model from pins that do not suit it
            raise
        return None if trial.imported.scope.symbols else trial
