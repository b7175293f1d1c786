"""What the commands print and write. Text from a model is never taken for control characters or markup."""

from __future__ import annotations

import json
import math
import os
import sys
import traceback
import xml.etree.ElementTree as xml
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from cellfuse.errors import BackendError, CellfuseError, InputError, InternalError


def printable(text: str) -> str:
    """Escapes control characters, which could drive a terminal or break XML."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str, *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say_json(record: Any) -> None:
    print(json.dumps(finite(record), indent=2, allow_nan=False))


def say_written(paths: Iterable[Path], as_json: bool, **more: Any) -> None:
    if as_json:
        say_json({"ok": True, "files": list(map(str, paths)), **more})
    else:
        say("\n".join(f"wrote {path}" for path in paths))


def finite(value: Any) -> Any:
    """Turns NaN and infinities into strings, since JSON has none."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def array_record(array: Any, with_values: bool = False) -> dict[str, Any]:
    record = {"dtype": str(array.dtype), "shape": list(array.shape)}
    return record | {"values": array.tolist()} if with_values else record


def explain(error: Exception, debug: bool) -> CellfuseError:
    """Gives any failure as a `CellfuseError`, so that it has a message and an exit code."""
    if debug:
        traceback.print_exception(error)
    if isinstance(error, CellfuseError):
        return error
    if isinstance(error, MemoryError):
        return BackendError("out of memory. Fix: use smaller inputs.")
    if isinstance(error, OSError) and error.filename:
        return InputError(
            f"cannot use {error.filename!r}: {error.strerror}. Fix: check the path and the free space."
        )
    return InternalError(f"a fault in cellfuse: {error!r}. Fix: report it, with the output of --debug.")


def error_record(error: CellfuseError) -> dict[str, Any]:
    public = next(kind for kind in type(error).__mro__ if kind.__module__ == CellfuseError.__module__)
    return {"ok": False, "error": public.__name__, "message": str(error), "exit_code": error.exit_code}


@contextmanager
def reporting_errors(as_json: bool, debug: bool) -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, typer.Exit):
        raise  # typer ends quietly if the reader has gone
    except Exception as raised:
        error = explain(raised, debug)
        if as_json:
            say_json(error_record(error))
        say(f"error: {error}", error=True)
        raise typer.Exit(error.exit_code) from None


def check_destination(path: Path, suffix: str, sources: Iterable[str | Path | None]) -> None:
    """Refuses, before any work is done, a path that is probably a slip or that the command reads."""
    if path.exists() and path.suffix.lower() != suffix:
        raise InputError(
            f"will not replace {str(path)!r}. Fix: give a new name, or one that ends in {suffix}."
        )
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {str(path.parent)!r}. Fix: create it, or write elsewhere.")
    for source in filter(None, sources):
        if path.exists() and os.path.exists(source) and path.samefile(source):
            raise InputError(f"{str(path)!r} is also an input of this command. Fix: write to another file.")


def junit(records: Sequence[Mapping[str, Any]]) -> bytes:
    """Gives a JUnit report with a test case for each model that was checked."""
    errors = sum("error" in record for record in records)
    failures = sum(not record["ok"] for record in records) - errors
    counts = {"tests": str(len(records)), "failures": str(failures), "errors": str(errors)}
    suite = xml.Element("testsuite", {"name": "cellfuse check", **counts})
    for record in records:
        case = xml.SubElement(suite, "testcase", classname="cellfuse.check", name=printable(record["model"]))
        case.set("time", f"{record['seconds']:.3f}")
        if not record["ok"]:
            text = printable(record["message"])
            xml.SubElement(
                case, "error" if "error" in record else "failure", message=printable(record["headline"])
            ).text = text
    return bytes(xml.tostring(suite, encoding="utf-8", xml_declaration=True))
