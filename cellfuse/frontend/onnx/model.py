"""A loaded ONNX model: its signature, and its translation for given shapes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from cellfuse.base.concurrency import cached_property
from cellfuse.base.seeds import SEED
from cellfuse.base.tensor_info import TensorInfo
from cellfuse.errors import InputError, ModelError, compiling
from cellfuse.frontend.body import REPAIR
from cellfuse.frontend.importer import Importer, Observer
from cellfuse.frontend.onnx.parsing import parse
from cellfuse.frontend.onnx.reading import read_model
from cellfuse.frontend.onnx.seeding import with_seeds
from cellfuse.frontend.probes import Imported, NeedsCallError, Prober, RunSegment
from cellfuse.frontend.tensors import numpy_dtype
from cellfuse.ir import ops
from cellfuse.ir.folding import const
from cellfuse.ir.graph import Graph, ShapeError, TensorType
from cellfuse.ir.scope import Scope, UndecidedError
from cellfuse.ir.symbolic import Dim, Symbol, substitute

_LARGE_WEIGHT = 1 << 19  # bytes


@compiling()
def load(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> OnnxModel:
    """Reads a model, with its external data, and checks its structure. `source` is never changed.

    Raises `ModelError`, or one `UnsupportedError` that lists every unsupported node.
    """
    return OnnxModel(read_model(source))


class OnnxModel:
    """A parsed ONNX model. It is immutable, so any number of threads may import from it.

    `inputs` must all be fed or pinned. `overridable` are the initializers that are also inputs, which
    may be. `proto` is self-contained: external data has been read into it.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto, seeded = proto, with_seeds(proto)
        self.body, self._without_weights = parse(seeded), b""
        declared = [_describe(value) for value in seeded.graph.input]
        self.inputs = [info for info in declared if info.name not in self.body.initializers]
        self.overridable = [info for info in declared if info.name in self.body.initializers]
        self.outputs = [_describe(value) for value in _typed_outputs(proto)]
        self._dtypes = {name: array.dtype for name, array in self.body.initializers.items()}
        self._dtypes |= {info.name: info.dtype for info in self.inputs}

    def with_weights_once(self) -> OnnxModel:
        """Takes the large weights out of `proto`, which nothing else may hold, until that is asked for."""
        large = [x for x in self.proto.graph.initializer if self._nbytes(x) >= _LARGE_WEIGHT]
        if large:
            self._taken = {x.name for x in large}
            for tensor in large:
                tensor.ClearField("raw_data")
            self._without_weights = self.proto.SerializeToString()  # a message frees nothing until it goes
            del self.proto
        return self

    def _nbytes(self, tensor: onnx.TensorProto) -> int:
        array = self.body.initializers.get(tensor.name)
        return array.nbytes if array is not None and tensor.HasField("raw_data") else 0

    @cached_property
    def proto(self) -> onnx.ModelProto:
        proto = onnx.ModelProto.FromString(self._without_weights)
        for tensor in proto.graph.initializer:
            if tensor.name in self._taken:
                tensor.raw_data = self.body.initializers[tensor.name].tobytes()
        return proto

    def inferred_output_shapes(self) -> list[Sequence[int | str | None]]:
        """What ONNX's own inference finds. A shape is empty if not even its rank is known."""
        proto = onnx.ModelProto.FromString(self._without_weights) if self._without_weights else self.proto
        return [_describe(value).shape or () for value in _inferred_outputs(proto)]

    def validate(self) -> None:
        """A trial import at the declared shapes, which raises `ModelError` for what no call could mend.

        It stops without complaint at the first decision that needs a call.
        """
        if any(info.shape is None for info in self.inputs):
            return
        scope = Scope()
        shapes = {
            info.name: [x if isinstance(x, int) else scope.symbol(x).expr for x in info.labels()]
            for info in self.inputs
        }
        try:
            self.to_graph(scope, shapes)
        except NeedsCallError:
            return
        except InputError as error:
            if isinstance(error.__context__, ShapeError):
                raise ModelError(f"{error.__context__}. {REPAIR}") from None
            raise

    @compiling()
    def to_graph(
        self,
        scope: Scope,
        shapes: Mapping[str, Sequence[Dim]],
        constants: Mapping[str, np.ndarray] | None = None,
        arrays: Mapping[str, Any] | None = None,
        run: RunSegment | None = None,
        observer: Observer | None = None,
    ) -> Imported:
        """One variant of the model. Its results are `outputs`, in order.

        Args:
            scope: owns the symbols in `shapes`, with the call's sizes as hints. The import adds its
                guards, and a symbol for each size that it had to compute from the inputs' values.
            shapes: the graph's parameters, in order: every input that is not pinned, and any
                initializer that is to be fed. An empty axis is the number 0, never a symbol.
            constants: pinned inputs or initializers, of the right dtype. They must not change afterwards.
            arrays: the call's inputs by name, read only where a decision depends on a value.
            run: runs each segment but the last, on the call's own target. By default the interpreter does.
            observer: is shown every node as it is imported, those inside subgraphs too.

        Raises `InputError`, naming the node, if the graph cannot take these sizes, and its subclass
        `NeedsCallError` if a decision needs a hint or an array that is missing.
        """
        try:
            parameters = {
                name: ops.parameter(TensorType(self._dtypes[name], tuple(shape)), name)
                for name, shape in shapes.items()
            }
            prober = Prober(scope, parameters, arrays, run)
            pinned = {name: const(array) for name, array in (constants or {}).items()}
            results = Importer(prober, observer).run_model(self.body, parameters | pinned)
        except ShapeError as error:
            if scope.has_guessed:
                raise _needs_sizes([x for x in scope.symbols if x not in scope.hints]) from None
            given = ", ".join(
                f"{name!r} {[substitute(size, scope.hints) for size in shape]}"
                for name, shape in shapes.items()
                if name != SEED
            )
            raise InputError(
                f"{error}. The inputs have the shapes {given}. Fix: feed sizes and values that this node "
                "can take; an axis that the file calls dynamic may have been traced at one size."
            ) from None
        except UndecidedError as error:
            raise _needs_sizes(error.symbols) from None

        graph = Graph(tuple(parameters.values()), tuple(results))
        return Imported(graph, scope, tuple(prober.probes), cutter=prober.cutter)


def _needs_sizes(symbols: Sequence[Symbol]) -> NeedsCallError:
    names = " and ".join(repr(symbol.name) for symbol in symbols)
    return NeedsCallError(
        f"the code for this model depends on the size of the axis {names}. "
        "Fix: pin it with shapes= (--shape NAME=1,576 or --dim NAME=4)."
    )


def _typed_outputs(proto: onnx.ModelProto) -> Sequence[onnx.ValueInfoProto]:
    """The graph's outputs. One that was added by its bare name gets its type from ONNX's inference."""
    if all(value.type.tensor_type.elem_type for value in proto.graph.output):
        return proto.graph.output
    return _inferred_outputs(proto)


def _inferred_outputs(proto: onnx.ModelProto) -> Sequence[onnx.ValueInfoProto]:
    try:
        graph = onnx.shape_inference.infer_shapes(proto).graph
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        RuntimeError,
        ValueError,
    ) as error:
        raise ModelError(f"an output has no type, and none can be inferred ({error}). {REPAIR}") from None
    typed = {
        x.name: x for x in [*graph.input, *graph.value_info, *graph.output] if x.type.tensor_type.elem_type
    }
    return [typed.get(value.name, value) for value in graph.output]


def _describe(value: onnx.ValueInfoProto) -> TensorInfo:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise ModelError(f"{value.name!r} has no element type. Fix: declare it in the model's signature.")
    # Some exporters write -1 for a dynamic axis.
    shape = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
        for axis in tensor.shape.dim
    )
    if any(isinstance(text, bytes) for text in (value.name, *shape)):
        raise ModelError(f"{value.name!r} or one of its axes has a name that is not UTF-8. {REPAIR}")
    return TensorInfo(value.name, numpy_dtype(tensor.elem_type), shape if tensor.HasField("shape") else None)
