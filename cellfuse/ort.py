"""onnxruntime's Python interface over cellfuse: `import cellfuse.ort as ort`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from itertools import zip_longest
from numbers import Integral
from typing import Any, NoReturn

from cellfuse.base.concurrency import cached_property
from cellfuse.errors import BackendError, InputError, ModelError, UnsupportedError
from cellfuse.model import Model, ModelLike, compile

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_seed",
]
__version__ = "1.30.0"  # of the interface, which programs compare with the version that they need

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TARGETS = {CUDA: "cuda", CPU: "cpu"}
_NO_VERSION = 2**63 - 1  # as onnxruntime reports a model without one

_ON_THE_GPU = "pass CuPy arrays or PyTorch tensors to run(), which uses them in place and answers in kind"
_PROFILE = "run `cellfuse bench MODEL`, which times every kernel"
_SAVE = "use cellfuse.compile(path).save(folder), and open that folder as the model"
_IN_THE_FILE = "put the weights into the file, or beside it as external data, and pass its path"
_INSTEAD = {
    **dict.fromkeys(["io_binding", "run_with_iobinding", "IOBinding", "OrtValue", "OrtDevice"], _ON_THE_GPU),
    **dict.fromkeys(["run_with_ort_values", "user_compute_stream"], _ON_THE_GPU),
    **dict.fromkeys(["enable_profiling", "end_profiling", "get_profiling_start_time_ns"], _PROFILE),
    **dict.fromkeys(["add_initializer", "add_external_initializers"], _IN_THE_FILE),
    "optimized_model_filepath": _SAVE,
    "register_custom_ops_library": "export the model with standard operators",
    "capi": "catch cellfuse.CellfuseError in place of onnxruntime's exceptions",
    "run_async": "call run() in a thread of your own, as many may at once",
    "terminate": "stop between calls, since a call runs to its end",
    "quantization": "use onnxruntime's own, whose files cellfuse runs, or cellfuse.compile(precision='int8')",
}


class MissingError(UnsupportedError, AttributeError):
    """A part of onnxruntime that cellfuse lacks. `hasattr` takes it for a no."""


def _refuse(name: str) -> NoReturn:
    fix = _INSTEAD.get(name, "check the spelling, leave it out, or use onnxruntime itself for this part")
    raise MissingError(f"cellfuse.ort has no {name}. Fix: {fix}.")


def __getattr__(name: str) -> Any:
    _refuse(name)


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_LAYOUT, ORT_ENABLE_ALL = 0, 1, 2, 3, 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL, ORT_PARALLEL = 0, 1


class ExecutionOrder(IntEnum):
    DEFAULT, PRIORITY_BASED, MEMORY_EFFICIENT = 0, 1, 2


@dataclass(eq=False)
class _Settings:
    """Only its fields can be set. Those that ask for a thing that cellfuse would not do must stay off."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        _refuse(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__ or (value and name in _INSTEAD):
            _refuse(name)
        super().__setattr__(name, value)


@dataclass(eq=False)
class RunOptions(_Settings):
    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass(eq=False)
class SessionOptions(_Settings):
    """`intra_op_num_threads` and overridden dimensions count. The others only tune onnxruntime."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _sizes: dict[str, int] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        self._sizes[dim_name] = dim_value


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


Shape = list[int | str | None]


class NodeArg:
    """An input or output. Its shape is found only when asked for, since most programs want just the name."""

    def __init__(self, name: str, type: str, find_shape: Callable[[], Shape]) -> None:
        self.name, self.type, self._find_shape = name, type, find_shape

    @property
    def shape(self) -> Shape:
        return self._find_shape()

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None
ProviderOptions = Sequence[Mapping[str, Any] | None] | None


class InferenceSession:
    """A model that runs on the first of the providers that cellfuse can serve.

    Published wrappers read onnxruntime's private attributes, such as `_model_path`, so those have its names.
    """

    def __init__(
        self,
        path_or_bytes: ModelLike,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **tuning: Any,
    ) -> None:
        """`tuning` takes onnxruntime's other keywords, such as `disabled_optimizers`, and has no effect."""
        self._sess_options = options = SessionOptions() if sess_options is None else sess_options
        threads = getattr(options, "intra_op_num_threads", None)
        if not isinstance(threads, Integral):
            raise InputError(
                f"sess_options is a {type(sess_options).__name__} whose intra_op_num_threads is {threads!r}. "
                "Fix: give a SessionOptions with a whole number there. Providers go in providers=."
            )
        provider, settings = _chosen(providers, provider_options)
        opened = partial(compile, path_or_bytes, _TARGETS[provider], max(int(threads), 0) or None, seed=_seed)
        model = opened()
        axes = {axis for x in model.get_inputs() for axis in x.shape}
        if sizes := {k: size for k, size in getattr(options, "_sizes", {}).items() if k in axes}:
            model = opened(sizes)
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self.__use(model, provider, settings)

    def __use(self, model: Model, provider: str, settings: Mapping[str, Any]) -> None:
        self.__model, self.__gpu = model, int(settings.get("device_id", 0)) if provider == CUDA else None
        self._providers = list(dict.fromkeys([provider, CPU]))
        texts = {key: str(x) for key, x in settings.items()}
        self._provider_options = {name: texts if name == provider else {} for name in self._providers}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if self.__gpu is None:
            return self.__model.run(output_names, input_feed)
        from cellfuse.runtime.arrays.current import on_gpu

        with on_gpu(self.__gpu):
            return self.__model.run(output_names, input_feed)

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(x.name, x.type, x.shape.copy) for x in self.__model.get_inputs()]

    def get_outputs(self) -> list[NodeArg]:
        return [
            NodeArg(x.name, x.type, partial(self.__output_shape, n))
            for n, x in enumerate(self.__model.get_outputs())
        ]

    def __output_shape(self, position: int) -> Shape:
        """The declared shape, with the sizes that the graph fixes filled in, as onnxruntime fills them in."""
        declared = self.__model.get_outputs()[position].shape
        if (declared and all(isinstance(size, int) for size in declared)) or not self._traced_shapes:
            return declared
        traced = self._traced_shapes[position]
        if len(traced) != len(declared):
            return list(traced) or declared
        return [
            given if isinstance(given, int) or (given and not isinstance(found, int)) else found
            for given, found in zip(declared, traced, strict=True)
        ]

    @cached_property
    def _traced_shapes(self) -> list[Shape]:
        """Empty if they depend on a call."""
        source = self.__model.dispatcher.source
        named = {axis for x in self.__model.get_inputs() for axis in x.shape}
        try:
            imported = source.translate(source.declared_pattern()).imported
            if imported.scope.has_guessed:  # so the trace's sizes do not hold for every call
                shapes = self.__model.file.onnx.inferred_output_shapes()
                return [[n if isinstance(n, int) or n in named else None for n in shape] for shape in shapes]
        except (InputError, ModelError):
            return []
        names = {symbol.expr: symbol.name for symbol in imported.scope.symbols if symbol.name in named}
        return [[n if isinstance(n, int) else names.get(n) for n in x.shape] for x in imported.graph.results]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg(x.name, x.type, x.shape.copy) for x in self.__model.get_overridable_initializers()]

    def get_modelmeta(self) -> ModelMetadata:
        proto = self.__model.file.onnx.proto
        version = proto.model_version if proto.HasField("model_version") else _NO_VERSION
        texts = proto.producer_name, proto.graph.name, proto.domain, proto.doc_string, proto.graph.doc_string
        return ModelMetadata(*texts, version, {x.key: x.value for x in proto.metadata_props})

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return deepcopy(self._provider_options)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        provider, settings = _chosen(providers, provider_options)
        model, pins, target = self.__model, self.__model.signature, _TARGETS[provider]
        if target != model.target:
            options = model.dispatcher.store.options
            model = Model(model.file, target, options, pins.shapes, pins.constants, seed=pins.seeds.seed)
        self.__use(model, provider, settings)

    def disable_fallback(self) -> None:
        """Has no effect, since a session never changes its provider by itself."""

    enable_fallback = disable_fallback

    @property
    def _model_bytes(self) -> bytes | None:
        return None if self._model_path else self.__model.file.contents()

    def __getattr__(self, name: str) -> Any:
        # No attribute, since subclasses that were written for onnxruntime may have a `model` of their own.
        return self.__model if name == "model" else _refuse(name)


def _chosen(providers: Providers, options: ProviderOptions) -> tuple[str, Mapping[str, Any]]:
    """The first provider that works here, with its options. Passing one over is never silent."""
    reasons = []
    for name, settings in _listed(providers, options):
        if reason := _why_not(name):
            reasons.append(f"{name} is not available. {reason}")
            continue
        if "user_compute_stream" in settings:
            _refuse("user_compute_stream")
        if reasons:
            warnings.warn(f"cellfuse uses {name}. {' '.join(reasons)}", stacklevel=3)
        return name, settings
    raise BackendError(f"{' '.join(reasons)} To run on the CPU, add {CPU!r} to the providers.")


def _listed(providers: Providers, options: ProviderOptions) -> list[tuple[str, Mapping[str, Any]]]:
    entries = [providers] if isinstance(providers, str) else list(providers or [CPU])
    listed: list[tuple[str, Mapping[str, Any]]] = []
    for entry, shared in zip_longest(entries, options or ()):
        match (entry, shared) if isinstance(entry, str) else entry:
            case (str(name), Mapping() | None as settings) if not options or len(options) == len(entries):
                listed.append((name, settings or {}))
            case _:
                raise InputError(
                    f"cannot use providers={providers!r:.200} with provider_options={options!r:.200}. Fix: "
                    "give a list of names or of (name, dict) pairs, or names and a list with a dict for each."
                )
    return listed


def _why_not(provider: str) -> str | None:
    if provider not in _TARGETS:
        return f"Fix: use {' or '.join(_TARGETS)}."
    if provider == CUDA:
        from cellfuse.runtime.cuda import open_device

        try:
            open_device("cuda")
        except BackendError as error:
            return str(error)
    return None


def get_all_providers() -> list[str]:
    return list(_TARGETS)


def get_available_providers() -> list[str]:
    return [name for name in _TARGETS if not _why_not(name)]


def get_device() -> str:
    return "CPU" if _why_not(CUDA) else "GPU"


_seed: int | None = None


def set_seed(seed: int) -> None:
    """Makes the random draws of later sessions repeat. They are not onnxruntime's draws."""
    global _seed
    _seed = seed


def _without_effect(*arguments: Any, **keywords: Any) -> None:
    """cellfuse has no such log, sends no telemetry, and finds its libraries itself."""


set_default_logger_severity = set_default_logger_verbosity = _without_effect
disable_telemetry_events = preload_dlls = _without_effect
