"""`compile`, and the model that it gives."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from sys import modules
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from cellfuse import runtime
from cellfuse.base.concurrency import cached_property
from cellfuse.base.dynamo import DYNAMO, is_watched, unwatched
from cellfuse.base.options import Options
from cellfuse.base.tensor_info import TensorInfo
from cellfuse.dispatch.calling import Caller, check_options
from cellfuse.dispatch.signature import Shapes, Signature, unknown_name, with_sizes
from cellfuse.dispatch.stored import StoredModel, open_model
from cellfuse.dispatch.variants import Precompiled, Variants
from cellfuse.errors import InputError
from cellfuse.model import packing
from cellfuse.model.saving.folder import is_folder, listed_files, read, write
from cellfuse.model.saving.manifest import CODE, Description
from cellfuse.model.saving.sealing import user_secret
from cellfuse.runtime.arrays.torch import to_torch
from cellfuse.runtime.capacity import explained

if TYPE_CHECKING:
    import onnx

    from cellfuse.base.memory_report import MemoryReport
    from cellfuse.batching.requests import Batcher
    from cellfuse.frontend.onnx import OnnxModel
    from cellfuse.streaming import Pool, Stream
    from cellfuse.streaming.stateful import Stateful

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as onnxruntime describes it."""

    name: str
    shape: list[int | str | None]
    type: str


def compile(
    source: Source,
    target: str = "auto",
    threads: int | None = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    *,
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
        float64: makes the numpy target compute and return every float in float64.
        dump: a folder that receives the IR after every pass, and the generated source.
    """
    options = Options(threads, float64, None if dump is None else Path(dump))
    return open_any(source, target, options, shapes, constants)


def load(folder: str | os.PathLike[str], target: str | None = None, threads: int | None = None) -> Model:
    """Opens a folder from `Model.save` or `cellfuse compile`, by default with its target and threads."""
    return _restored(*read(_folder_path(folder)), user_secret(), target, Options(threads))


def _folder_path(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in str(folder):
        raise InputError(f"a saved model is a folder, not {folder!r:.60}. Fix: give its path.")
    return Path(folder)


def open_any(
    source: Source,
    target: str,
    options: Options,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Model:
    """An ONNX model, or a saved folder with these settings on top of its own."""
    if not is_folder(source):
        return Model(open_model(source), target, options, shapes, constants)
    saved, code = read(Path(cast(str, source)))
    if constants or options.dump:
        saved, code = replace(saved, constants={**saved.constants, **(constants or {})}), None
    return _restored(saved, code, user_secret(), None if target == "auto" else target, options, shapes)


def _restored(
    saved: Description,
    code: bytes | None,
    secret: bytes,
    target: str | None,
    options: Options,
    shapes: Shapes | None = None,
) -> Model:
    target = saved.target if target is None else target
    threads = saved.threads if options.threads is None else options.threads
    options = replace(options, threads=threads, float64=options.float64 or saved.float64)
    check_options(target, options)
    source, compiled = packing.unpack(replace(saved, threads=threads), code, secret)
    return Model(source, target, options, {**saved.shapes, **(shapes or {})}, saved.constants, compiled)


def _unpickled(files: Mapping[str, bytes]) -> Model:
    return _restored(Description.read(files.get), files.get(CODE), b"", None, Options())


class Model:
    """A compiled model. It keeps no state between calls, and many threads may call it at once."""

    def __init__(
        self,
        source: OnnxModel | StoredModel,
        target: str,
        options: Options,
        shapes: Shapes | None = None,
        constants: Mapping[str, Any] | None = None,
        compiled: Precompiled | None = None,
    ) -> None:
        check_options(target, options)
        source = source if isinstance(source, StoredModel) else StoredModel.of(source)
        self.source, self.target = source, target
        self.signature = Signature(source, shapes, constants, options.float64)
        self._outputs = [with_sizes(info, self.signature.axis_sizes) for info in source.outputs]
        self._positions = {info.name: position for position, info in enumerate(source.outputs)}
        self._variants = Variants(source, self.signature, options)
        if compiled:
            self._variants.adopt(compiled)
        else:
            self._variants.validate()
        if target.startswith("cuda"):
            from cellfuse.runtime.cuda import open_device

            open_device(target)
        self._caller = Caller(self._variants, target)
        self._stateful: dict[Any, Stateful] = {}  # by the `state` that streams and pools were given

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: None = None
    ) -> list[Any]:
        """onnxruntime's call: the named outputs, or all of them for None, as a list."""
        if DYNAMO in modules and is_watched():
            return unwatched(self.run, output_names, input_feed)
        try:
            results = self._caller.repeat(input_feed) or self._run(input_feed)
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
        return self._batcher.run(feeds)

    def stream(self, state: Mapping[str, str] | None = None) -> Stream:
        """A stream that feeds the state back. `state` maps outputs to inputs, if they cannot be found."""
        from cellfuse.streaming import Stream

        return Stream(self, state)

    def pool(self, state: Mapping[str, str] | None = None) -> Pool:
        """Streams that open, idle and close at any time, stepped together. `state` is as for `stream`."""
        from cellfuse.streaming import Pool

        return Pool(self, state)

    def memory(self, feed: Mapping[str, Any]) -> MemoryReport:
        """What a call with this feed needs. It is compiled as that call would be, but not run."""
        return self._caller.memory(self.signature.check(feed))

    def grad(self, of: str, wrt: str | Iterable[str], *, suffix: str = "_grad") -> Model:
        """This model with one more output for each input or initializer in `wrt`, such as "W_grad".

        It is the gradient of the tensor `of`, summed if that is no scalar. Those initializers may be fed.
        """
        from cellfuse.model.gradients import differentiated

        source, options = differentiated(self.source.onnx, of, wrt, suffix), self._variants.options
        options = replace(options, dump=options.dump and options.dump / "grad")
        return Model(source, self.target, options, self.signature.shapes, self.signature.constants)

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self.signature.inputs.values())

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Weights that the file also lists as inputs. They may be fed, and need not be."""
        return _node_args(self.signature.optional.values())

    @property
    def threads(self) -> int | None:
        """The most CPU threads that a call may use, if there is a limit."""
        return self._variants.options.threads

    @property
    def compilations(self) -> int:
        """How many variants have been compiled so far."""
        return self._variants.compilations

    def sources(self, target: str) -> dict[str, str]:
        """The "cpu" or "cuda" source for the declared and pinned shapes, by file name. Needs no GPU."""
        if target not in ("cpu", "cuda", "cuda-emulated"):
            raise InputError(f"the target {target!r} has no source code. Fix: use 'cpu' or 'cuda'.")
        imported = self._variants.declared()
        return runtime.sources(imported.graph, imported.scope.symbols, target, self._variants.options)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model, its pins, its source and its CPU code to a new, empty or earlier folder.

        The code is that of the calls so far. If there was none, it is made now, for the declared shapes.
        """
        self._save(_folder_path(folder), self.target, self.target, strict=False)

    def _save(self, folder: Path, target: str, made_for: str, strict: bool) -> list[str]:
        """Gives the names of the files. The folder opens on `target`, and its source is `made_for` one."""
        from cellfuse.streaming.preparing import prepare

        listed_files(folder)  # to refuse before the work
        source_targets = {"auto": ["cpu", "cuda"], "cpu": ["cpu"], "numpy": []}.get(made_for, ["cuda"])
        sources = packing.compiled_sources(self._variants, source_targets, strict)
        prepare(self)
        files = packing.pack(self._variants, target, sources, user_secret(create=True))
        write(folder, files)
        return list(files)

    def __reduce__(self) -> tuple[Any, ...]:
        """Whoever unpickles already trusts the bytes, so the code needs no secret."""
        return _unpickled, (packing.pack(self._variants, self.target, {}, b""),)

    @cached_property
    def _batcher(self) -> Batcher:
        from cellfuse.batching.requests import Batcher

        return Batcher(self._variants, self._caller)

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
        """Any call that is not just like the last one."""
        call = self.signature.check(feed)
        results = self._caller.dispatch(call)
        return [to_torch(result) for result in results] if call.from_torch else results


def _node_args(infos: Iterable[TensorInfo]) -> list[NodeArg]:
    return [NodeArg(info.name, list(info.shape or ()), info.type) for info in infos]
