"""`cellfuse run`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cellfuse.cli import flags, output
from cellfuse.errors import InputError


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
            records = {
                name: output.array_record(array, destination is None) for name, array in results.items()
            }
            output.say_json({"ok": True, "outputs": records})
            return
        for name in missing:
            output.say(f"input  {name!r}: random {describe_array(feed[name])}")
        for name, array in results.items():
            output.say(f"output {name!r}: {describe_array(array)}")
