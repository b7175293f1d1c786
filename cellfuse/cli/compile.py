"""`cellfuse compile`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cellfuse.cli import flags, output


def compile_command(
    model: flags.ModelPath,
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new, empty or earlier folder.")],
    target: Annotated[str | None, Option(metavar="T", help="cpu or cuda. Both by default.")] = None,
    threads: flags.Threads = None,
    shape: flags.ShapeFlags = None,
    dim: flags.DimFlags = None,
    values: flags.InputFlags = None,
    seed: Annotated[int, Option(hidden=True)] = 0,  # common to all commands, though nothing here is random
    dump: flags.Dump = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Writes the generated CUDA and LLVM source. Needs no GPU."""
    with output.reporting_errors(as_json, debug):
        from cellfuse.frontend import load
        from cellfuse.model import Model
        from cellfuse.options import Options

        output.own_files(folder)
        source = load(model)
        pins = flags.parse_shapes(shape, dim), flags.parse_inputs(source, values)
        compiled = Model(source, "auto", Options(threads, dump=dump), *pins)
        sources: dict[str, str] = {}
        for each in ("cuda", "cpu") if target in (None, "auto") else (target,):
            sources |= compiled.sources(each)
        output.write_sources(folder, sources)
        files = [str(folder / name) for name in sources]
        if as_json:
            output.say_json({"ok": True, "files": files})
        else:
            output.say("\n".join(f"wrote {file}" for file in files))
