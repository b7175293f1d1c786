"""Files that save compiling again. Whatever goes wrong with them only costs that time.

They hold machine code, so only a folder that belongs to the user, and that nobody else can write, is used.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from cellfuse.base.files import DRAFT_NAME, write_atomically

MAX_BYTES = 1 << 30
_LEAST_BYTES = 32 << 10  # that a file counts for, which bounds their number too
_SLOW_BYTES = 64 << 20  # which take a noticeable time to write
_SUFFIX = ".cellfuse"
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.cellfuse")
_DIGEST = hashlib.sha256().digest_size

_unpruned: dict[Path, int] = {}  # bytes that this process has written since it last pruned each folder
_writers: WeakValueDictionary[str, threading.Thread] = WeakValueDictionary()


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def key_of(*parts: bytes | str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return digest.hexdigest()


@cache
def own_code() -> str:
    """A key that changes with cellfuse's source."""
    return key_of(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


@cache
def software() -> str:
    """A key that also changes with the libraries that take part in importing a model."""
    spec = importlib.util.find_spec("onnx")  # its version is known only by importing it
    installed = os.stat(spec.origin).st_mtime_ns if spec and spec.origin else None
    return key_of(own_code(), np.__version__, f"{spec and spec.origin} {installed}")


def folder() -> Path | None:
    """CELLFUSE_CACHE names it, or turns the cache off if it is empty."""
    name = os.environ.get("CELLFUSE_CACHE")
    if name is None:
        import platformdirs

        name = platformdirs.user_cache_dir("cellfuse")
    if not name:
        return None
    try:
        Path(name).mkdir(0o700, parents=True, exist_ok=True)
        return Path(name) if is_private(os.stat(name)) else None
    except OSError:
        return None


def is_private(status: os.stat_result) -> bool:
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _checksum(key: str, *pieces: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(key.encode())
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def read(key: str) -> bytes | None:
    if (where := folder()) is None:
        return None
    if (writer := _writers.get(key)) and writer.is_alive():
        writer.join()
    path = where / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            if not is_private(os.fstat(file.fileno())):
                return None
            checksum, data = file.read(_DIGEST), file.read()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # the least recently used go first
    return data if checksum == _checksum(key, data) else None


def write(key: str, *pieces: bytes | memoryview) -> None:
    """Writes one entry, whose data is the pieces in a row. They must not change afterwards.

    A very large one is written while the program goes on, and Python waits for that before it ends.
    """
    size = sum(map(len, pieces))
    if (where := folder()) is None or size > MAX_BYTES // 2:
        return
    if size >= _SLOW_BYTES:
        writer = _writers[key] = threading.Thread(
            target=_write, args=(where, key, pieces, size), daemon=False
        )
        with suppress(RuntimeError):  # the system has no thread to spare, or Python is shutting down
            return writer.start()
    _write(where, key, pieces, size)


def _write(where: Path, key: str, pieces: Sequence[bytes | memoryview], size: int) -> None:
    with suppress(OSError):
        _unpruned[where] = _unpruned.get(where, MAX_BYTES) + max(size, _LEAST_BYTES)
        if _unpruned[where] > MAX_BYTES // 16:
            _prune(where, MAX_BYTES - MAX_BYTES // 16 - size)
            _unpruned[where] = 0
        files = {where / (key + _SUFFIX): lambda file: file.writelines([_checksum(key, *pieces), *pieces])}
        write_atomically(files, private=True, durable=False)  # the checksum shows a torn file


def _prune(where: Path, room: int) -> None:
    """Leaves alone whatever else the folder holds."""
    files = []
    for entry in os.scandir(where):
        if _ENTRY_NAME.fullmatch(entry.name) or DRAFT_NAME.fullmatch(entry.name):
            with suppress(OSError):  # another process got there first
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        room -= max(size, _LEAST_BYTES)
        if room < 0:
            Path(path).unlink(missing_ok=True)
