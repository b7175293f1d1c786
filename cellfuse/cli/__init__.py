"""The command line: a module for each command, which imports what it needs so that `--help` is instant."""

import typer

from cellfuse.cli.bench import bench_command
from cellfuse.cli.check import check_command
from cellfuse.cli.compile import compile_command
from cellfuse.cli.export import export_command
from cellfuse.cli.inspect import inspect_command
from cellfuse.cli.run import run_command

app = typer.Typer(
    help="Compiles recurrent ONNX models to fused CUDA and CPU kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("compile")(compile_command)
app.command("run")(run_command)
app.command("check")(check_command)
app.command("bench")(bench_command)
app.command("inspect")(inspect_command)
app.command("export")(export_command)


def main() -> None:
    app(prog_name="cellfuse")
