"""A model as an object file and a header, for C programs."""

from __future__ import annotations

import multiprocessing
import re
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

import numpy as np

from cellfuse.base.seeds import SEED
from cellfuse.codegen import pipeline
from cellfuse.codegen.cpu.emit.standalone import Carried, standalone
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.dispatch.call import Call
from cellfuse.dispatch.dispatcher import Dispatcher
from cellfuse.dispatch.source import ModelSource
from cellfuse.errors import BackendError, InputError, as_flag, compiling
from cellfuse.frontend.probes import Imported
from cellfuse.ir.graph import Graph, TensorType
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Expr
from cellfuse.model.export.header import LABEL, MAX_IDENTIFIER, header, identifier, is_unedited
from cellfuse.model.export.platforms import instruction_set
from cellfuse.runtime.arrays import HOST
from cellfuse.runtime.cpu import jit
from cellfuse.streaming.finding import declared_finding, repeated
from cellfuse.streaming.stateful import Stateful
from cellfuse.streaming.structure import forgetful_cells

__all__ = ["default_name", "export", "is_replaceable"]


def default_name(stem: str) -> str:
    name = identifier(stem)
    return name if name[:1].isalpha() else identifier(f"model_{name}")


def is_replaceable(path: Path) -> bool:
    """Whether this is an object or a header as `export` made it."""
    if not path.is_file():
        return False
    return is_unedited(path.read_bytes()) if path.suffix == ".h" else LABEL.encode() in path.read_bytes()


def _check_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or len(name) > MAX_IDENTIFIER:
        raise InputError(
            f"the name {name!r} is no C identifier of up to {MAX_IDENTIFIER} characters. "
            f"Fix: pass --name {default_name(name)}."
        )


@compiling()
def export(
    compiled: Dispatcher[ModelSource],
    name: str,
    triple: str | None = None,
    isa: str | None = None,
    stateful: Stateful | None = None,
) -> tuple[dict[str, bytes], list[str]]:
    """NAME.o and NAME.h for the pinned shapes, and warnings. `triple` is this machine's by default.

    With `stateful`, which is `compiled` with its state pairs, the object also streams.
    """
    _check_name(name)
    own = jit.host().triple.removesuffix(jit.IN_PROCESS_FORMAT)
    platform = instruction_set(own if triple is None else triple, isa)
    model = compiled.source
    if stateful:
        _require_whole_hops(stateful)
    # State with a default is a parameter too, or it would restart in every call.
    pairs = stateful.pairs if stateful else declared_finding(compiled).pairs
    with_default = [x for x in pairs.values() if x in model.signature.optional]
    model = model.requiring(with_default)
    imported, carried = model.declared(), None
    if stateful:
        imported, carried = _streamed(model, imported, stateful)
    graph, warnings = imported.graph, forgetful_cells(imported)
    inputs = list(zip(model.signature.inputs, (x.type for x in graph.parameters), strict=True))
    if model.signature.is_random:
        graph, inputs = _without_idle_seed(graph, inputs)
    outputs = [(info.name, x.type) for info, x in zip(model.outputs, graph.results, strict=True)]
    _require_fixed([(text, type_.shape) for text, type_ in inputs])
    options = compiled.store.options
    program = pipeline.for_cpu(graph, [], platform.machine, options.dump, options.precision).program
    code = standalone(program, platform.machine, name, LABEL.encode(), carried)
    defaults = {
        x: repeated(x, model.default(x), [estimate(n) for n in type_.shape])
        for x, type_ in inputs
        if x in with_default
    }
    text = header(name, platform, code, inputs, outputs, program.checks, defaults, warnings, carried)
    return {f"{name}.o": _object_code(code.source, platform.machine), f"{name}.h": text.encode()}, warnings


def _object_code(source: str, machine: Machine) -> bytes:
    """LLVM ends its process where it fails, so for the machines that run less of our code it gets its own."""
    if machine.pointer_bits == 64:
        return jit.object_code(source, machine)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(jit.object_code, source, machine).result()
    except BrokenProcessPool:
        raise BackendError(
            f"LLVM could not make this model's code for {machine.triple}. "
            "Fix: export for x86_64 or aarch64, and report this."
        ) from None


def _require_whole_hops(stateful: Stateful) -> None:
    for name, axis in (stateful.along or {}).items():
        steps = stateful.signature.inputs[name].labels(axis + 1)[axis]
        if isinstance(steps, int) and steps % stateful.hop:
            raise InputError(
                f"input {name!r} has {steps} steps, which is no multiple of the hop, {stateful.hop}. "
                "Fix: give a multiple of the hop to --dim."
            )


def _streamed(model: ModelSource, declared: Imported, stateful: Stateful) -> tuple[Imported, Carried]:
    """The model with its state at the shapes that go with a frame, and what a step carries."""
    if not stateful.is_final:
        raise InputError(
            "the model's state shows only in a call. Fix: pass --state OUTPUT=INPUT for each pair."
        )
    names = list(model.signature.inputs)
    types = {name: x.type for name, x in zip(names, declared.graph.parameters, strict=True)}
    _require_fixed([(name, x.shape) for name, x in types.items() if name not in stateful.state])
    frame = {
        name: np.zeros([estimate(n) for n in x.shape], x.dtype)
        for name, x in types.items()
        if name not in stateful.state
    }
    if stateful.grows(Call.of(frame)):
        raise InputError(
            "the model's cache grows, but an exported model has fixed shapes. Fix: stream it from Python."
        )
    state = stateful.initial(Call.of(frame), HOST)
    imported = model.translate({name: (frame | state)[name].shape for name in names}).imported
    feeding = {names.index(name): output for name, output in stateful.state.items()}
    parameters, results = imported.graph.parameters, imported.graph.results
    for position, output in feeding.items():
        if results[output].type != parameters[position].type:
            raise InputError(
                f"the state {names[position]!r} goes in as {parameters[position].type} and comes out as "
                f"{results[output].type}, but an object has fixed shapes. "
                "Fix: export the model with a state of one size, and a mask for the part in use."
            )
    initial = {position: state[names[position]] for position in feeding}
    return imported, Carried(feeding, initial, list(stateful.shown.values()))


def _without_idle_seed(
    graph: Graph, inputs: list[tuple[str, TensorType]]
) -> tuple[Graph, list[tuple[str, TensorType]]]:
    """Drops the seed if nothing draws after all, as when a Dropout's training mode is pinned to false."""
    kept = [n for n, x in enumerate(graph.parameters) if inputs[n][0] != SEED or x.node in graph.nodes]
    return Graph(tuple(graph.parameters[n] for n in kept), graph.results), [inputs[n] for n in kept]


def _require_fixed(shapes: Sequence[tuple[str, Sequence[int | Expr]]]) -> None:
    if loose := [(name, shape) for name, shape in shapes if any(isinstance(x, Expr) for x in shape)]:
        listed = ", ".join(f"{name!r} is {list(shape)}" for name, shape in loose)
        flags = " ".join(
            as_flag("--shape", name, ",".join("N" if isinstance(x, Expr) else str(x) for x in shape))
            for name, shape in loose
        )
        raise InputError(
            f"an exported model has fixed shapes, but {listed}. "
            f"Fix: pass {flags} with a size for each N, or --dim AXIS=N."
        )
