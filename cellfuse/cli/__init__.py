"""The command line: a module for each command, which imports what it needs so that `--help` is instant."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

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


class _Command(TyperCommand):
    """Refuses a second file of arrays, which would silently take the place of the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = [flag for option in self.make_parser(ctx).parse_args(list(args))[2] for flag in option.opts]
        for flag in ("--inputs", "--against"):
            if given.count(flag) > 1:
                raise _UsageError(f"{flag} is given twice, but takes only one file or folder.", ctx)
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_Commands,
    help="Compiles recurrent ONNX models to fused CUDA and CPU kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("compile", cls=_Command)(compile_command)
app.command("run", cls=_Command)(run_command)
app.command("check", cls=_Command)(check_command)
app.command("bench", cls=_Command)(bench_command)
app.command("inspect", cls=_Command)(inspect_command)
app.command("export", cls=_Command)(export_command)


def main() -> None:
    app(prog_name="cellfuse")
