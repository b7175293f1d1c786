"""`compile`, and the model that it gives."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from sys import modules
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from cellfuse.base.long_work import long_work
from cellfuse.base.options import Options
from cellfuse.base.tensor_info import TensorInfo
from cellfuse.dispatch.dispatcher import Dispatcher
from cellfuse.dispatch.signature import Shapes, Signature, unknown_name, with_sizes
from cellfuse.errors import InputError
from cellfuse.model.calling import acts_as_function
from cellfuse.model.file import OnnxFile, open_file
from cellfuse.model.saving import contents
from cellfuse.model.saving.folder import is_folder, listed_files, read, write
from cellfuse.model.saving.manifest import CODE, Description
from cellfuse.model.saving.signing import user_secret
from cellfuse.model.source import FileSource
from cellfuse.runtime import targets
from cellfuse.runtime.arrays.dynamo import DYNAMO, is_watched, unwatched
from cellfuse.runtime.arrays.torch import host_views, to_torch
from cellfuse.runtime.capacity import explained
from cellfuse.runtime.store import Store

if TYPE_CHECKING:
    import onnx

    from cellfuse.base.memory_report import MemoryReport
    from cellfuse.frontend.onnx import OnnxModel
    from cellfuse.streaming import Pool, Stream
    from cellfuse.streaming.along.axes import Along

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as onnxruntime describes it."""

    name: str
    shape: list[int | str | None]
    type: str


def compile(
    source: ModelLike,
    target: str = "auto",
    threads: int | None = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    *,
    precision: str | None = None,
    seed: int | None = None,
    float64: bool = False,
    dump: str | os.PathLike[str] | None = None,
) -> Model:
    """Reads and checks an ONNX model. Its code is made at the first call, when the shapes are known.

    Args:
        source: a path, the file's bytes, a `ModelProto`, or a saved folder.
        target: "cpu", "cuda", "cuda-emulated", "numpy", or "auto", which goes where the inputs are.
        threads: the most CPU threads that a call may use.
        shapes: pins sizes, by input (`{"x": (1, None, 40)}`) or by dynamic axis (`{"batch": 1}`).
        constants: pins inputs to values, and removes them from the model's inputs.
        precision: "float16", "bfloat16" or "int8" lets products round their operands to that type.
        seed: makes the draws of random operators repeat, for the same sequence of calls.
        float64: makes the numpy target compute and return every float in float64.
        dump: a folder that receives the IR after every pass, and the generated source.
    """
    options = Options(threads, float64, None if dump is None else Path(dump), precision)
    if not is_folder(source):
        return Model(open_file(source), target, options, shapes, constants, seed=seed)
    saved, code = read(Path(cast(str, source)))  # these settings go on top of the folder's own
    saved = saved if seed is None else replace(saved, seed=seed)
    if constants or options.dump:
        saved, code = replace(saved, constants={**saved.constants, **(constants or {})}), None
    return _restored(saved, code, user_secret(), None if target == "auto" else target, options, shapes)


def load(folder: str | os.PathLike[str], target: str | None = None, threads: int | None = None) -> Model:
    """Opens a folder from `Model.save` or `cellfuse compile`, by default with its target and threads."""
    return _restored(*read(_folder_path(folder)), user_secret(), target, Options(threads))


def _folder_path(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in str(folder):
        raise InputError(f"a saved model is a folder, not {folder!r:.60}. Fix: give its path.")
    return Path(folder)


def _restored(
    saved: Description,
    code: bytes | None,
    secret: bytes,
    target: str | None,
    options: Options,
    shapes: Shapes | None = None,
) -> Model:
    target = saved.target if target is None else target
    saved = replace(saved, options=options.over(saved.options))
    targets.check_options(target, saved.options)
    file, entries = contents.opened(saved, code, secret)
    shapes = {**saved.shapes, **(shapes or {})}
    return Model(file, target, saved.options, shapes, saved.constants, entries, saved.seed)


def _unpickled(files: Mapping[str, bytes], calls: int = 0) -> Model:
    model = _restored(Description.read(files.get), files.get(CODE), b"", None, Options())
    model.signature.seeds.calls = calls
    return model


class Model:
    """A compiled model. Many threads may call it at once. It keeps no state but its place in its draws."""

    def __init__(
        self,
        file: OnnxModel | OnnxFile,
        target: str,
        options: Options,
        shapes: Shapes | None = None,
        constants: Mapping[str, Any] | None = None,
        saved: Mapping[str, bytes] | None = None,
        seed: int | None = None,
        pins_a_block: bool = False,
    ) -> None:
        """`saved` are the entries of the store that the model was saved with.

        If it `pins_a_block` of a stream, the shapes may be too short for a whole sequence.
        """
        targets.check_options(target, options)
        self.file = file = file if isinstance(file, OnnxFile) else OnnxFile.of(file)
        self.target, self.signature = target, Signature(file, shapes, constants, options.float64, seed)
        self._outputs = [with_sizes(info, self.signature.axis_sizes) for info in file.outputs]
        self._positions = {info.name: position for position, info in enumerate(file.outputs)}
        source, store = FileSource(file, self.signature), Store(options, file.key, saved)
        self.dispatcher = Dispatcher(source, store, target)

        def validate() -> bool:
            with long_work("checking the model"):
                self.dispatcher.variants.spare = source.validate()
            return True

        if pins_a_block:
            file.onnx.validate()
        else:
            store.remembered(source.note_key("valid"), validate)
        if target.startswith("cuda"):
            from cellfuse.runtime.cuda import open_device

            open_device(target)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: None = None
    ) -> list[Any]:
        """onnxruntime's call: the named outputs, or all of them for None, as a list."""
        if DYNAMO in modules and is_watched():
            return unwatched(self.run, output_names, input_feed)
        try:
            results = self.dispatcher.repeat(input_feed) or self._run(input_feed)
        except MemoryError as error:
            raise explained(error, None) from None
        return results if output_names is None else self._select(output_names, results)

    def __call__(self, feed: Mapping[str, Any] | None = None, /, **inputs: Any) -> dict[str, Any]:
        """All outputs by name. Inputs come as one dict, as keywords, or both."""
        if inputs and isinstance(feed, Mapping):
            if twice := inputs.keys() & feed.keys():
                raise InputError(f"input {min(twice)!r} is given twice. Fix: drop the keyword or the entry.")
            feed = {**feed, **inputs}
        results = self.run(None, inputs if feed is None else feed)
        return {name: results[position] for name, position in self._positions.items()}

    def run_batch(self, feeds: Iterable[Mapping[str, Any]]) -> list[list[Any]]:
        """`run(None, feed)` of each request, whatever their sizes. They share calls where they can."""
        if DYNAMO in modules and is_watched():
            return unwatched(self.run_batch, feeds)
        from cellfuse.batching.requests import Batcher

        return self.dispatcher.shared(Batcher, lambda: Batcher(self.dispatcher)).run(feeds)

    def stream(self, state: Mapping[str, str] | None = None, *, along: Along | None = None) -> Stream:
        """A stream that feeds the state back. `state` maps outputs to inputs, if they cannot be found.

        With `along`, a dynamic axis by name or by input, it takes any causal model in blocks of time.
        """
        from cellfuse.streaming import Stream

        return Stream(self, state, along)

    def pool(self, state: Mapping[str, str] | None = None, *, along: Along | None = None) -> Pool:
        """Streams that open, idle and close at any time, stepped together. The rest is as for `stream`."""
        from cellfuse.streaming import Pool

        return Pool(self, state, along)

    def memory(self, feed: Mapping[str, Any]) -> MemoryReport:
        """What a call with this feed needs. It is compiled as that call would be, but not run."""
        return self.dispatcher.memory(self.signature.check(feed, is_run=False))

    def grad(self, of: str, wrt: str | Iterable[str], *, suffix: str = "_grad") -> Model:
        """This model with one more output for each input or initializer in `wrt`, such as "W_grad".

        It is the gradient of the tensor `of`, summed if that is no scalar. Those initializers may be fed.
        """
        from cellfuse.model.gradients import differentiated

        file, options = differentiated(self.file.onnx, of, wrt, suffix), self.dispatcher.store.options
        options = replace(options, dump=options.dump and options.dump / "grad")
        pins = self.signature
        return Model(file, self.target, options, pins.shapes, pins.constants, seed=pins.seeds.seed)

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self.signature.fed.values())

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Weights that the file also lists as inputs. They may be fed, and need not be."""
        return _node_args(self.signature.optional.values())

    @property
    def threads(self) -> int | None:
        """The most CPU threads that a call may use, if there is a limit."""
        return self.dispatcher.store.options.threads

    @property
    def precision(self) -> str | None:
        """The type to which products may round their operands, if there is one."""
        return self.dispatcher.store.options.precision

    @property
    def compilations(self) -> int:
        """How many variants have been compiled so far, those of streams, pools and batches included."""
        return self.dispatcher.store.compilations

    def sources(self, target: str) -> dict[str, str]:
        """The "cpu" or "cuda" source for the declared and pinned shapes, by file name. Needs no GPU."""
        if target not in ("cpu", "cuda", "cuda-emulated"):
            raise InputError(f"the target {target!r} has no source code. Fix: use 'cpu' or 'cuda'.")
        imported = self.dispatcher.source.declared()
        return targets.sources(imported.graph, imported.scope.symbols, target, self.dispatcher.store.options)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model, its pins, its source and its CPU code to a new, empty or earlier folder.

        The code is that of the calls, streams, pools and batches so far. If the model itself has not been
        called, its code is made now, for the declared shapes.
        """
        save_model(self, _folder_path(folder), self.target, self.target, strict=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Whoever unpickles already trusts the bytes, so the code needs no secret."""
        return _unpickled, (
            contents.files_of(self.dispatcher, self.target, {}, b""),
            self.signature.seeds.calls,
        )

    def _select(self, names: Sequence[str], results: list[Any]) -> list[Any]:
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise InputError(f"the output names are {names!r}. Fix: give a list of names, or None for all.")
        selected = []
        for name in names:
            if not isinstance(name, str) or name not in self._positions:
                raise unknown_name(name, self._positions, "output")
            selected.append(results[self._positions[name]])
        return selected or results

    def _run(self, feed: Mapping[str, Any]) -> list[Any]:
        """Runs any call that is not just like the last one. It may be that, but for tensors or a seed."""
        feed = self.signature.with_seed(feed)
        if self.signature.is_random and (results := self.dispatcher.repeat(feed)):
            return results
        if type(feed) is dict and (views := host_views(feed)) and (results := self.dispatcher.repeat(views)):
            return list(map(to_torch, results))
        if acts_as_function(feed, self.signature):
            from cellfuse.model.as_function import call_as_function

            return call_as_function(self.dispatcher, feed)
        call = self.signature.check(feed)
        return call.for_caller(self.dispatcher.dispatch(call))


def save_model(model: Model, folder: Path, target: str, made_for: str, strict: bool) -> list[str]:
    """Gives the names of the files. The folder opens on `target`, and its source is `made_for` one."""
    from cellfuse.streaming.preparing import prepare

    listed_files(folder)  # to refuse before the work
    wanted = {"auto": ["cpu", "cuda"], "cpu": ["cpu"], "numpy": []}.get(made_for, ["cuda"])
    sources = contents.compiled_sources(model.dispatcher, wanted, strict)
    prepare(model.dispatcher)
    write(folder, files := contents.files_of(model.dispatcher, target, sources, user_secret(create=True)))
    return list(files)


def _node_args(infos: Iterable[TensorInfo]) -> list[NodeArg]:
    return [NodeArg(info.name, list(info.shape or ()), info.type) for info in infos]
