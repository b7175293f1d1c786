"""Proof that machine code in a saved folder is the user's own. Anyone could forge a plain checksum."""

from __future__ import annotations

import hmac
import os
import tempfile
from contextlib import suppress

from cellfuse.runtime.cache import is_private

_BYTES = 32


def user_secret(create: bool = False) -> bytes:
    """CELLFUSE_SECRET, or the user's secret file. Where there can be none, one that matches nothing."""
    if given := os.environ.get("CELLFUSE_SECRET"):
        return os.fsencode(given)
    import platformdirs

    path = platformdirs.user_state_path("cellfuse") / "secret"
    with suppress(OSError):
        if create and not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(os.urandom(_BYTES))
                os.link(draft.name, path)  # fails if another process was first
    with suppress(OSError):
        if is_private(path.stat()) and len(secret := path.read_bytes()) == _BYTES:
            return secret
    return os.urandom(_BYTES)


def _seal(secret: bytes, purpose: str, data: bytes | memoryview) -> bytes:
    seal = hmac.new(secret, purpose.encode(), "sha256")
    seal.update(data)
    return seal.digest()


def sealed(secret: bytes, purpose: str, data: bytes) -> bytes:
    return _seal(secret, purpose, data) + data


def unsealed(secret: bytes, purpose: str, data: bytes) -> memoryview | None:
    contents = memoryview(data)[_BYTES:]
    return contents if hmac.compare_digest(data[:_BYTES], _seal(secret, purpose, contents)) else None
