"""`cellfuse check`."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cellfuse.base.files import write_atomically
from cellfuse.cli import flags, output
from cellfuse.errors import as_command

if TYPE_CHECKING:
    from cellfuse.tools.check import Report


def check_command(
    models: Annotated[
        list[Path], Argument(metavar="MODEL...", help=".onnx files, or saved folders.", readable=False)
    ],
    against: Annotated[
        str,
        Option(metavar="WHAT", help="onnxruntime, OTHER.onnx, or outputs: .npz, .npy, .json or a folder."),
    ] = "onnxruntime",
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    junit: Annotated[Path | None, Option(metavar="FILE.xml", help="Writes a JUnit report.")] = None,
    save_inputs: Annotated[
        Path, Option(metavar="DIR", help="Receives the inputs that reproduce a difference.")
    ] = Path(),
    values: flags.InputFlags = None,
    archive: flags.InputsFile = None,
    state: flags.StateFlags = None,
    target: flags.Target = "auto",
    threads: flags.Threads = None,
    precision: flags.Precision = None,
    shape: flags.ShapeFlags = None,
    dim: flags.DimFlags = None,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Compares models with onnxruntime. Exits 1 on a difference, and names its node."""
    from cellfuse.tools.check.oracle import Oracle

    with output.reporting_errors(as_json, debug), Oracle(threads) as oracle:
        from cellfuse.model import compile
        from cellfuse.tools.check.checker import Settings, checked

        if junit:
            output.check_destination(junit, ".xml", [*models, archive, against])
        settings = Settings(against, seed, atol, rtol, flags.parse_state(state))
        shapes = flags.parse_shapes(shape, dim)
        # What a run that reproduces a difference must keep.
        kept: dict[str, Any] = {"target": target, "threads": threads}
        kept |= {"precision": precision, "atol": atol, "rtol": rtol, "seed": seed or None}
        repeated = [f"--{flag}={x}" for flag, x in kept.items() if x not in (None, "auto")]
        records: list[dict[str, Any]] = []
        for path in models:
            start = time.perf_counter()
            try:
                model = compile(path, target, threads, shapes, precision=precision)
                given = flags.parse_inputs(model.file, values, archive)
                report = checked(model, given, oracle, settings)
                record = _record(report)
                if not report.ok:
                    record["saved_inputs"], advice = _saved(report, save_inputs, path, repeated)
                    record["message"] += f"\n{advice}"
            except Exception as error:
                record = output.error_record(output.explain(error, debug))
                record["headline"] = record["message"].partition("\n")[0]
            records.append({"model": str(path), **record, "seconds": time.perf_counter() - start})
            if "error" in record:
                output.say(f"{path}: error: {record['message']}", error=True)
            elif not as_json:
                output.say(f"{path}: {record['message']}")
        if junit:
            write_atomically({junit: output.junit(records)})
        if as_json:
            output.say_json({"ok": all(record["ok"] for record in records), "models": records})
        elif len(records) > 1:
            output.say(_tally(records))
    raise typer.Exit(max(record["exit_code"] for record in records))


def _record(report: "Report") -> dict[str, Any]:
    difference = report.first_difference
    return {
        "ok": report.ok,
        "exit_code": int(not report.ok),
        "headline": str(difference or report).partition("\n")[0],
        "message": str(report),
        "inputs": {
            name: output.array_record(array) | {"guessed": report.guessed.get(name)}
            for name, array in report.inputs.items()
        },
        "calls": report.calls,
        "outputs": [asdict(each) | {"ok": each.ok} for each in report.comparisons],
        "notes": report.notes,
        "first_difference": difference and asdict(difference),
        "saved_inputs": None,
    }


def _saved(report: "Report", folder: Path, model: Path, repeated: list[str]) -> tuple[str | None, str]:
    """Saves the inputs, and gives the file and advice. A failure to write must not hide the difference."""
    try:
        saved = str(report.save_inputs(folder, f"{model.stem[:100]}-inputs"))
    except OSError as error:
        return (
            None,
            f"cannot save the inputs in {str(folder)!r}: {error.strerror}. Fix: pass --save-inputs DIR.",
        )
    against = [f"--against={report.against}"] * (report.against != "onnxruntime")
    command = as_command(["cellfuse", "check", str(model), *against, *repeated, "--inputs", saved])
    return saved, f"to reproduce: {command}"


def _tally(records: list[dict[str, Any]]) -> str:
    failed = [record for record in records if not record["ok"]]
    lines = [f"  {'error' if 'error' in x else 'DIFFERS'}: {x['model']}" for x in failed]
    return "\n".join([f"{len(records) - len(failed)} of {len(records)} models match", *lines])
