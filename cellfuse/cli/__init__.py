"""The command line: a module for each command, which imports what it needs so that `--help` is instant."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperGroup

from cellfuse.cli import output
from cellfuse.cli.bench import bench_command
from cellfuse.cli.check import check_command
from cellfuse.cli.compile import compile_command
from cellfuse.cli.export import export_command
from cellfuse.cli.inspect import inspect_command
from cellfuse.cli.run import run_command
from cellfuse.errors import InputError

_UsageError: Any = typer.BadParameter.__base__  # which typer does not export


class _Commands(TyperGroup):
    """Under --json, a mistake in the command line is reported as JSON too."""

    def main(self, args: Any = None, *others: Any, **settings: Any) -> Any:
        self.as_json = "--json" in (sys.argv[1:] if args is None else args)
        return super().main(args, *others, **settings)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with self._reporting():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with self._reporting():
            return super().invoke(ctx)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except _UsageError as error:
            if self.as_json:
                message = f"{error.format_message()} Fix: see `cellfuse COMMAND --help`."
                output.say_json(output.error_record(InputError(message)))
            raise


app = typer.Typer(
    cls=_Commands,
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
