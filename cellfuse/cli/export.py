"""`cellfuse export`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from cellfuse.base.files import write_atomically
from cellfuse.cli import flags, output
from cellfuse.errors import InputError


def export_command(
    model: flags.ModelPath,
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Receives NAME.o and NAME.h.")],
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="A C identifier. The model's file name by default.")
    ] = None,
    triple: Annotated[
        str | None,
        Option(
            "--triple",
            metavar="TRIPLE",
            help="Such as aarch64-linux-gnu or wasm32. This machine's by default.",
        ),
    ] = None,
    isa: Annotated[
        str | None,
        Option(
            "--isa",
            metavar="ISA",
            help="avx2 (default), avx512, avx512vnni, avx512bf16, sse2; neon, dotprod; simd128.",
        ),
    ] = None,
    stream: Annotated[
        bool, Option("--stream", help="Adds NAME_reset and NAME_step, which feed the state back.")
    ] = False,
    along: flags.Along = None,
    state: flags.StateFlags = None,
    shape: flags.ShapeFlags = None,
    dim: flags.DimFlags = None,
    values: flags.InputFlags = None,
    # Common to all commands, though an object is for one CPU thread and nothing here is random.
    target: Annotated[str, Option(hidden=True)] = "cpu",
    precision: flags.Precision = None,
    threads: Annotated[int, Option(hidden=True)] = 1,
    seed: Annotated[int, Option(hidden=True)] = 0,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Writes an object file and a header for C programs, for fixed shapes."""
    with output.reporting_errors(as_json, debug):
        from cellfuse.base.options import Options
        from cellfuse.model import Model
        from cellfuse.model import export as exporting
        from cellfuse.model.file import open_file
        from cellfuse.model.saving.folder import is_folder, model_and_pins, read
        from cellfuse.streaming.along.stateful import stateful_of

        if target not in ("cpu", "auto") or threads != 1:
            raise InputError("an exported model runs on one CPU thread. Fix: drop --target and --threads.")
        if state and not stream and along is None:
            raise InputError("--state has no effect on an object that does not stream. Fix: add --stream.")
        if name is None:
            name = exporting.default_name(model.resolve().name if is_folder(model) else model.stem)
        data, shapes, constants = model_and_pins(model, flags.parse_shapes(shape, dim))
        source, options = open_file(data), Options(1, precision=precision)
        if is_folder(model):
            options = options.over(Options(precision=read(model)[0].options.precision))
        compiled = Model(
            source,
            "cpu",
            options,
            shapes,
            constants | flags.parse_inputs(source.onnx, values),
            pins_a_block=along is not None,
        )
        stateful, pairs = None, flags.parse_state(state)
        if stream or along is not None:
            stateful = stateful_of(compiled.dispatcher, pairs, along, keeps_pins=True)
        dispatcher = stateful.model if stateful else compiled.dispatcher
        exported, warnings = exporting.export(dispatcher, name, triple, isa, stateful)
        files = {folder / file: contents for file, contents in exported.items()}
        for path in filter(os.path.lexists, files):
            if not exporting.is_replaceable(path):
                raise InputError(
                    f"{str(path)!r} was not written by cellfuse, or has been edited since. "
                    "Fix: move it away, or give another --name or folder."
                )
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(files)
        output.say_written(files, as_json, warnings=warnings)
        for warning in () if as_json else warnings:
            output.say(f"warning: {warning}", error=True)
