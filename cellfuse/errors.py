"""The exceptions that users see, with the command line's exit code for each."""

import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CellfuseError(Exception):
    """Base of every error that cellfuse raises on purpose."""

    exit_code = 5


class InputError(CellfuseError):
    """Bad flags or input values."""

    exit_code = 2


class ModelError(CellfuseError):
    """The model is unreadable or invalid."""

    exit_code = 3


class UnsupportedError(CellfuseError):
    """The model is valid, but uses something that cellfuse does not implement."""

    exit_code = 4


class BackendError(CellfuseError):
    """No GPU, out of memory, or nothing meaningful could be compared."""


class InternalError(CellfuseError):
    """A broken invariant: a fault in cellfuse itself."""


_FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@contextmanager
def compiling() -> Iterator[None]:
    """Around the compiler's own work, so that whatever goes wrong there is a `CellfuseError`."""
    try:
        yield
    except MemoryError:
        raise BackendError("out of memory while compiling. Fix: free some, or pin smaller sizes.") from None
    except _FAULTS as error:
        raise InternalError(f"a fault in cellfuse: {error!r}. Fix: report it, with the model.") from error


def as_flag(flag: str, name: str, value: str) -> str:
    """Advice that is safe to paste into a shell, whatever the model calls things."""
    text = f"{name}={value}"
    return f"{flag} {as_command([text if text.isprintable() else ascii(text)[1:-1]])}"


def as_command(words: Iterable[str]) -> str:
    """The words, quoted for this system's shell. On Windows that is PowerShell."""
    if sys.platform != "win32":
        return shlex.join(words)
    doubled = (re.sub("(['\u2018-\u201b])", r"\1\1", word) for word in words)  # it takes curly quotes too
    return " ".join(x if re.fullmatch(r"[\w=:./\\-]+", x, re.ASCII) else f"'{x}'" for x in doubled)
