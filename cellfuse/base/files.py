"""The one way in which cellfuse writes a file that is read again: whole, or not at all."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

Contents = bytes | Callable[[IO[bytes]], object]  # the bytes, or a function that writes them

DRAFT_NAME = re.compile(r"\.cellfuse-[0-9a-f]{64}")  # a process that is killed may leave a draft behind


def write_atomically(
    files: Mapping[Path, Contents], *, private: bool = False, durable: bool = True, overwrite: bool = True
) -> None:
    """Writes each file as a draft beside its path, and moves the drafts into place once all are complete.

    Args:
        private: only the user may read or write the files.
        durable: the contents reach the disk before the move, so that a power cut leaves no empty file.
        overwrite: without it, a path that exists raises `FileExistsError`.

    An `OSError` names the path that was asked for, and not its draft.
    """
    drafts = {path: path.with_name(f".cellfuse-{os.urandom(32).hex()}") for path in files}
    mode = 0o600 if private else 0o666
    try:
        for path, contents in files.items():
            with open(drafts[path], "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(contents) if isinstance(contents, bytes) else contents(file)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        for path, draft in drafts.items():
            (os.replace if overwrite else os.link)(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        for draft in filter(os.path.lexists, drafts.values()):
            draft.unlink(missing_ok=True)
