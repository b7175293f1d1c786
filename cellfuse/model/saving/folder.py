"""A saved model's files on disk.

New files are written as drafts, named after their contents. Replacing the manifest then switches the
folder from the old model to the new in one step, and until a draft has been moved, it is read in its place.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cellfuse.base.files import DRAFT_NAME, write_atomically
from cellfuse.errors import InputError, ModelError, UnsupportedError
from cellfuse.model.saving.manifest import CODE, MANIFEST, Description, digest, parse


def is_folder(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def model_and_pins(source: Any, shapes: Mapping[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Gives a saved folder's ONNX model, and its pins with `shapes` on top. Any other source is passed on."""
    if not is_folder(source):
        return source, dict(shapes), {}
    saved, _ = read(Path(source))
    return saved.onnx, {**saved.shapes, **shapes}, dict(saved.constants)


def read(folder: Path) -> tuple[Description, bytes | None]:
    """Gives a saved model's description, and its compiled code, whose HMAC is still to be verified."""
    try:
        with _locked(folder, exclusive=False):
            digests = parse(_contents(folder / MANIFEST))["sha256"]

            def file(name: str) -> bytes | None:
                draft = _contents(_draft(folder, name, digests.get(name, "")))
                return _contents(folder / name) if draft is None else draft

            saved, code = Description.read(file), None
            with suppress(OSError):
                code = file(CODE)
            return saved, code
    except OSError as error:
        raise ModelError(
            f"cannot read the saved model {str(folder)!r}: {error.strerror}. "
            "Fix: give a folder from `cellfuse compile` or `save`; an .onnx file goes to `cellfuse.compile`."
        ) from None
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"cannot open the saved model {str(folder)!r}: {error}") from None


def listed_files(folder: Path) -> dict[str, str]:
    """Gives the digest of each saved file, by name. Refuses a folder that cellfuse did not write."""
    try:
        if not os.path.lexists(folder) or all(DRAFT_NAME.fullmatch(name) for name in os.listdir(folder)):
            return {}
        return dict(parse(_contents(folder / MANIFEST))["sha256"])
    except (OSError, ModelError, UnsupportedError):
        raise InputError(
            f"{str(folder)!r} exists and was not written by cellfuse, or not by this version. "
            "Fix: give a new or empty folder."
        ) from None


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replaces the saved model, but never a file that is not cellfuse's or that was edited."""
    listed_files(folder)
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder, exclusive=True):
            _replace(folder, files)
    except OSError as error:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise InputError(
            f"cannot save to {str(folder)!r}: {error.strerror}. Fix: make room, or choose another place."
        ) from None


def _replace(folder: Path, files: Mapping[str, bytes]) -> None:
    _resolve_drafts(folder)
    listed = listed_files(folder)
    # Names come from the listing, so that no manifest can point outside the folder.
    present = {
        name: _contents(folder / name) for name in os.listdir(folder) if name in listed or name in files
    }
    replaceable = {MANIFEST} | ({CODE} & listed.keys())  # whatever they hold now
    ours = {
        name
        for name, data in present.items()
        if data is not None
        and (name in replaceable or digest(data) == listed.get(name) or data == files.get(name))
    }
    for name in sorted((present.keys() & files.keys()) - ours):
        raise InputError(
            f"{str(folder / name)!r} is not as cellfuse wrote it. Fix: move it away, or give another folder."
        )
    try:
        write_atomically({_draft(folder, name, digest(data)): data for name, data in files.items()})
        _draft(folder, MANIFEST, digest(files[MANIFEST])).replace(folder / MANIFEST)
        for stale in ours - files.keys():
            (folder / stale).unlink()
    finally:
        _resolve_drafts(folder)


def _resolve_drafts(folder: Path) -> None:
    """Moves into place the drafts that the manifest lists, and deletes the others."""
    destinations = {
        _draft(folder, name, checksum): folder / name
        for name, checksum in listed_files(folder).items()
        if name == Path(name).name
    }
    for path in [path for path in folder.iterdir() if DRAFT_NAME.fullmatch(path.name)]:
        if path in destinations:
            path.replace(destinations[path])
        else:
            path.unlink()


def _draft(folder: Path, name: str, checksum: str) -> Path:
    return folder / f".cellfuse-{digest(ascii((name, checksum)).encode())}"


def _contents(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


@contextmanager
def _locked(folder: Path, exclusive: bool) -> Iterator[None]:
    """Keeps a writer apart from readers and other writers, where the file system has locks."""
    if sys.platform == "win32":  # which cannot lock a folder, so one file of the user's stands for them all
        from filelock import FileLock

        with FileLock(Path(tempfile.gettempdir(), "cellfuse-folders.lock")):
            yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_UN)  # closing does not unlock while a forked child has the handle
        os.close(handle)
