"""`cellfuse bench`."""

import math
import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from cellfuse.base.files import write_atomically
from cellfuse.cli import flags, output
from cellfuse.cli.tables import duration, kernel_columns, table
from cellfuse.errors import BackendError, InputError

if TYPE_CHECKING:
    from cellfuse.tools.inspect.benchmark import Benchmark, Race
    from cellfuse.tools.inspect.kernels import KernelRow

LISTED_KERNELS = 12
MAX_STREAMS = 1 << 20
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench_command(
    model: flags.ModelPath,
    against: Annotated[str, Option(metavar="WHAT", help="onnxruntime, or none.")] = "onnxruntime",
    streams: Annotated[
        int | None, Option(metavar="N", min=1, max=MAX_STREAMS, help="Also times a pool of so many streams.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draws the times, as .png, .svg or .pdf.")
    ] = None,
    seconds: Annotated[float, Option(metavar="S", help="How long to time each kind of call.")] = 2,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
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
    """Times a model beside onnxruntime, and kernel by kernel. Exits 1 if their outputs differ."""
    from cellfuse.tools.check.oracle import Oracle, OracleError

    with (
        output.reporting_errors(as_json, debug),
        nullcontext() if against == "none" else Oracle(threads) as oracle,
    ):
        from cellfuse.model import compile
        from cellfuse.tools.check.checker import Settings
        from cellfuse.tools.inspect.benchmark import Benchmark, MismatchError

        _check_flags(against, seconds, plot, [model, archive])
        os.environ["CELLFUSE_CACHE"] = ""  # or the compile time would be that of reading the disk
        settings = Settings(seed=seed, atol=atol, rtol=rtol, state=flags.parse_state(state))
        opened = compile(model, target, threads, flags.parse_shapes(shape, dim), precision=precision)
        if oracle:
            oracle.threads = opened.threads  # a saved folder has its own
        given = flags.parse_inputs(opened.file, values, archive)
        try:
            benchmark = Benchmark(opened, given, oracle, settings)
            races = [benchmark.calls(seconds), *([benchmark.streams(streams, seconds)] if streams else [])]
        except OracleError as error:
            raise error.with_fix("time cellfuse alone, with --against none") from None
        except MismatchError as error:
            message = f"{error}\nNothing was timed. To time cellfuse alone, pass --against none."
            if as_json:
                output.say_json({"ok": False, "exit_code": 1, "message": message})
            else:
                output.say(message)
            raise typer.Exit(1) from None
        kernels = benchmark.kernels(seconds / 4)
        if not as_json:
            output.say("\n".join(_lines(benchmark, races, kernels)))
        if plot:
            from cellfuse.cli.plot import draw

            write_atomically({plot: partial(draw, model.name, races, kernels, plot.suffix[1:].lower())})
        if as_json:
            output.say_json({"ok": True, "model": str(model), **_record(benchmark, races, kernels)})


def _check_flags(against: str, seconds: float, plot: Path | None, sources: list[Path | None]) -> None:
    if against not in ("onnxruntime", "none"):
        raise InputError(f"cannot time against {against!r}. Fix: give onnxruntime, or none.")
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds is {seconds}. Fix: give a number above 0.")
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"cannot plot to {str(plot)!r}. Fix: end the name in {', '.join(PLOT_SUFFIXES)}.")
    if plot and not find_spec("matplotlib"):
        raise BackendError("--plot needs matplotlib. Fix: pip install 'cellfuse[plot]'.")
    if plot:
        output.check_destination(plot, plot.suffix.lower(), sources)


def _record(benchmark: "Benchmark", races: list["Race"], kernels: list["KernelRow"]) -> dict[str, Any]:
    call, *pool = (
        {engine: race.summary(engine) for engine in race.latencies} | {"speedup": race.speedup}
        for race in races
    )
    return {
        "target": benchmark.target,
        "threads": benchmark.model.threads,
        "checked": benchmark.oracle is not None,
        "inputs": {name: output.array_record(array) for name, array in benchmark.guess.inputs.items()},
        "notes": benchmark.guesser.remarks(benchmark.guess),
        **call,
        "streams": {"count": races[1].streams, **pool[0]} if pool else None,
        "kernels": [asdict(row) for row in kernels],
    }


def _lines(benchmark: "Benchmark", races: list["Race"], kernels: list["KernelRow"]) -> Iterator[str]:
    from cellfuse.tools.npz import describe_input

    guess, threads = benchmark.guess, benchmark.model.threads
    verdict = (
        "outputs match onnxruntime's, which runs on the CPU" if benchmark.oracle else "outputs not checked"
    )
    yield f"{benchmark.target}, threads: {threads or 'default'}; {verdict}"
    yield from (
        f"  input {describe_input(name, x, guess.reasons.get(name))}" for name, x in guess.inputs.items()
    )
    yield from (f"  note  {note}" for note in benchmark.guesser.remarks(guess))
    for race in races:
        yield f"\n{race.title}"
        rows = [["", "compile", "p50", "p99", "max", "calls"]]
        for engine in race.latencies:
            *times, calls = race.summary(engine).values()
            rows.append([engine, *map(duration, times), f"{calls:,}"])
        yield from table(rows, right=range(1, 6))
        if race.speedup:
            yield f"  cellfuse runs at {race.speedup:.2f}x the speed of onnxruntime, by p50"
    if kernels:
        ranked = sorted(kernels, key=lambda row: -(row.seconds or 0))
        entries = [(x.seconds or 0, kernel_columns(x.schedule, x.nodes)) for x in ranked]
        listed, rest, total = entries[:LISTED_KERNELS], entries[LISTED_KERNELS:], sum(x[0] for x in entries)
        if rest:
            listed.append((sum(x[0] for x in rest), [f"{len(rest)} other kernels", ""]))
        yield "\ntime per kernel, in one call"
        yield from table(
            [[duration(t), f"{t / (total or 1):.0%}", *texts] for t, texts in listed], right=(0, 1)
        )
