"""The command line. Each command imports what it needs, so that `--help` is instant."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cellfuse.cli import flags, output
from cellfuse.errors import InputError

app = typer.Typer(
    help="Compiles recurrent ONNX models to fused CUDA and CPU kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    app(prog_name="cellfuse")


@app.command("compile")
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


@app.command("run")
def run_command(
    model: flags.ModelPath,
    values: flags.InputFlags = None,
    archive: flags.InputsFile = None,
    random: Annotated[bool, Option("--random", help="Draws the inputs that are not given.")] = False,
    destination: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.npz", help="Saves outputs.")
    ] = None,
    target: flags.Target = "auto",
    threads: flags.Threads = None,
    shape: flags.ShapeFlags = None,
    dim: flags.DimFlags = None,
    seed: flags.Seed = 0,
    dump: flags.Dump = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Runs a model once, and describes or saves its outputs."""
    with output.reporting_errors(as_json, debug):
        from cellfuse import npz
        from cellfuse.checking.guessing import random_feed
        from cellfuse.checking.report import describe_array
        from cellfuse.frontend import load
        from cellfuse.model import Model
        from cellfuse.options import Options

        if destination:
            output.check_destination(destination, ".npz", [model, archive])
        source = load(model)
        compiled = Model(source, target, Options(threads, dump=dump), flags.parse_shapes(shape, dim))
        feed = flags.parse_inputs(source, values, archive)
        missing = [name for name in compiled.signature.inputs if name not in feed]
        if random:
            feed = random_feed(source, compiled.signature, feed, seed)
        elif missing and feed.keys() <= compiled.signature.accepted.keys():
            wanted = " ".join(f"-i {name}=FILE.npy" for name in missing)
            raise InputError(f"inputs are missing. Fix: pass {wanted}, or --inputs FILE.npz, or --random.")
        results = compiled(feed)
        if destination:
            output.write_files({destination: npz.archive(results)})
        if as_json:
            records = {name: _array_record(array, destination is None) for name, array in results.items()}
            output.say_json({"ok": True, "outputs": records})
            return
        for name in missing:
            output.say(f"input  {name!r}: random {describe_array(feed[name])}")
        for name, array in results.items():
            output.say(f"output {name!r}: {describe_array(array)}")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as strings."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _array_record(array: Any, with_values: bool = False) -> dict[str, Any]:
    record = {"dtype": str(array.dtype), "shape": list(array.shape)}
    return record | {"values": _finite(array.tolist())} if with_values else record


@app.command("check")
def check_command(
    models: Annotated[list[Path], Argument(metavar="MODEL...", help=".onnx files.", readable=False)],
    against: Annotated[
        str, Option(metavar="WHAT", help="onnxruntime, OTHER.onnx or GOLDEN.npz.")
    ] = "onnxruntime",
    atol: Annotated[float | None, Option(help="Absolute tolerance. 1e-4 for float32.")] = None,
    rtol: Annotated[float | None, Option(help="Relative tolerance. 1e-4 for float32.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE.xml", help="Writes a JUnit report.")] = None,
    values: flags.InputFlags = None,
    archive: flags.InputsFile = None,
    target: flags.Target = "auto",
    threads: flags.Threads = None,
    shape: flags.ShapeFlags = None,
    dim: flags.DimFlags = None,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Compares models with onnxruntime. Exits 1 on a difference."""
    with output.reporting_errors(as_json, debug):
        from cellfuse.checking import check
        from cellfuse.frontend import load

        if junit:
            output.check_destination(junit, ".xml", [*models, archive, against])
        settings: dict[str, Any] = {
            "target": target,
            "threads": threads,
            "seed": seed,
            "atol": atol,
            "rtol": rtol,
        }
        shapes = flags.parse_shapes(shape, dim)
        records: list[dict[str, Any]] = []
        for path in models:
            try:
                source = load(path)
                inputs = flags.parse_inputs(source, values, archive)
                record = _report_record(
                    check(source.proto, against, inputs=inputs, shapes=shapes, **settings)
                )
            except Exception as error:
                record = output.error_record(output.explain(error, debug))
            records.append({"model": str(path)} | record)
            if "error" in record:
                output.say(f"{path}: error: {record['message']}", error=True)
            elif not as_json:
                output.say(f"{path}: {record['message']}")
        if junit:
            output.write_files({junit: output.junit(records)})
        if as_json:
            output.say_json({"ok": all(record["ok"] for record in records), "models": records})
    raise typer.Exit(max(record["exit_code"] for record in records))


def _report_record(report: Any) -> dict[str, Any]:
    return {
        "ok": report.ok,
        "message": str(report),
        "exit_code": int(not report.ok),
        "inputs": {name: _array_record(array) for name, array in report.inputs.items()},
        "outputs": [{key: _finite(x) for key, x in asdict(each).items()} for each in report.comparisons],
    }
