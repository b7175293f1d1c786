"""`cellfuse compile`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cellfuse.cli import flags, output
from cellfuse.errors import InputError


def compile_command(
    model: flags.ModelPath,
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new, empty or earlier folder.")],
    target: Annotated[str | None, Option(metavar="T", help="cpu or cuda. Both by default.")] = None,
    threads: flags.Threads = None,
    precision: flags.Precision = None,
    shape: flags.ShapeFlags = None,
    dim: flags.DimFlags = None,
    values: flags.InputFlags = None,
    seed: flags.OptionalSeed = None,
    dump: flags.Dump = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Saves a model with its pins, its readable source and its compiled code. Needs no GPU."""
    with output.reporting_errors(as_json, debug):
        from cellfuse.base.options import Options
        from cellfuse.model import Model, save_model
        from cellfuse.model.file import open_file
        from cellfuse.model.saving.folder import is_folder, listed_files, model_and_pins, read

        if target not in (None, "auto", "cpu", "cuda", "cuda-emulated"):
            raise InputError(f"the target {target!r} has no source code. Fix: use 'cpu' or 'cuda'.")
        if not listed_files(folder) and dump and dump.resolve().is_relative_to(folder.resolve()):
            raise InputError("the dump would leave the folder no longer empty. Fix: give --dump another one.")
        data, shapes, constants = model_and_pins(model, flags.parse_shapes(shape, dim))
        source = open_file(data)
        constants |= flags.parse_inputs(source.onnx, values)
        opens_on, options = "auto", Options(threads, dump=dump, precision=precision)
        if is_folder(model):
            saved, _ = read(model)
            opens_on = saved.target if target in (None, saved.target) else "auto"
            options, seed = options.over(saved.options), saved.seed if seed is None else seed
        # Never a GPU's target, which would need one here.
        compiled = Model(
            source, "numpy" if opens_on == "numpy" else "auto", options, shapes, constants, seed=seed
        )
        names = save_model(compiled, folder, opens_on, target or opens_on, strict=True)
        output.say_written([folder / name for name in names], as_json)
