"""The command line, run in this process."""

from typer.testing import CliRunner

from cellfuse.cli import app


def cellfuse(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert "Traceback" not in result.output
    return result
