"""`cellfuse check`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cellfuse.cli import flags, output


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
        "inputs": {name: output.array_record(array) for name, array in report.inputs.items()},
        "outputs": [
            {key: output.finite(x) for key, x in asdict(each).items()} for each in report.comparisons
        ],
    }
