"""`cellfuse run`."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Any

from typer import Option

from cellfuse.base.files import write_atomically
from cellfuse.cli import flags, output
from cellfuse.errors import InputError


def run_command(
    model: flags.ModelPath,
    values: flags.InputFlags = None,
    archive: flags.InputsFile = None,
    random: Annotated[bool, Option("--random", help="Guesses the inputs that are not given.")] = False,
    stream: Annotated[
        bool, Option("--stream", help="Takes frames, stacked on a new first axis, and feeds the state back.")
    ] = False,
    along: flags.Along = None,
    state: flags.StateFlags = None,
    destination: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.npz", help="Saves outputs.")
    ] = None,
    target: flags.Target = "auto",
    threads: flags.Threads = None,
    precision: flags.Precision = None,
    shape: flags.ShapeFlags = None,
    dim: flags.DimFlags = None,
    seed: flags.OptionalSeed = None,
    dump: flags.Dump = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
) -> None:
    """Runs a model once or over a recording, and describes or saves its outputs."""
    with output.reporting_errors(as_json, debug), ExitStack() as files:
        from cellfuse.model import compile
        from cellfuse.tools import npz

        streams = "--along" if along is not None else "--stream" * stream
        if streams and random:
            raise InputError(f"{streams} needs real frames. Fix: pass -i NAME=FRAMES.npy, not --random.")
        if stream and along is not None:
            raise InputError("--stream takes stacked frames, and --along whole sequences. Fix: drop one.")
        if state and not streams:
            raise InputError("--state has no effect on a single call. Fix: add --stream.")
        if destination:
            output.check_destination(destination, ".npz", [model, archive])
        compiled = compile(
            model, target, threads, flags.parse_shapes(shape, dim), precision=precision, seed=seed, dump=dump
        )
        given = flags.parse_inputs(compiled.file, values, archive, mapped=bool(streams))
        feed, guessed = compiled.signature.without_pinned(given), {}
        results: Mapping[str, Any]
        if along is not None:
            from cellfuse.cli.recording import run_along

            def new_file() -> IO[bytes]:
                # Beside the result, since the system's temporary folder may lie in memory.
                return files.enter_context(tempfile.TemporaryFile(dir=destination and destination.parent))

            results = run_along(compiled, feed, along, flags.parse_state(state), new_file)
        elif stream:
            from cellfuse.cli.recording import run_recording

            results = run_recording(compiled, feed, flags.parse_state(state))
        else:
            if random and not compiled.signature.fed.keys() <= feed.keys():
                from cellfuse.tools.check.guessing import Guesser

                guesser = Guesser(compiled.file.onnx, compiled.signature, feed, seed or 0)
                guess = guesser.within_domain(compiled, guesser.first())
                feed, guessed = guess.inputs, guess.reasons
            flags.require_inputs(compiled, feed, stacked=False)
            results = compiled(feed)
        if destination:
            write_atomically({destination: partial(npz.write_archive, results)})
        if as_json:
            records = {name: output.array_record(x, destination is None) for name, x in results.items()}
            output.say_json({"ok": True, "outputs": records})
            return
        for name, reason in guessed.items():
            output.say(f"input  {npz.describe_input(name, feed[name], reason)}")
        for name, array in results.items():
            output.say(f"output {name!r}: {npz.describe_array(array)}")
