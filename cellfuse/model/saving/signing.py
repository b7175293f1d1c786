"""An HMAC proves that stored machine code is the user's own. Anyone could forge a plain checksum."""

from __future__ import annotations

import hmac
import os
from contextlib import suppress

from cellfuse.base.files import write_atomically
from cellfuse.runtime.cache import is_private

_BYTES = 32


def user_secret(create: bool = False) -> bytes:
    """Gives the HMAC's key: CELLFUSE_SECRET, the user's secret file, or else one that matches nothing."""
    if given := os.environ.get("CELLFUSE_SECRET"):
        return os.fsencode(given)
    import platformdirs

    path = platformdirs.user_state_path("cellfuse") / "secret"
    with suppress(OSError):
        if create and not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # Another process may be first, and then both use its secret.
            write_atomically({path: os.urandom(_BYTES)}, private=True, overwrite=False)
    with suppress(OSError):
        if is_private(path.stat()) and len(secret := path.read_bytes()) == _BYTES:
            return secret
    return os.urandom(_BYTES)


def _hmac(secret: bytes, purpose: str, data: bytes | memoryview) -> bytes:
    code = hmac.new(secret, purpose.encode(), "sha256")
    code.update(data)
    return code.digest()


def signed(secret: bytes, purpose: str, data: bytes) -> bytes:
    return _hmac(secret, purpose, data) + data


def verified(secret: bytes, purpose: str, data: bytes) -> memoryview | None:
    """Gives what was signed, or None unless it was signed with this secret and for this purpose."""
    contents = memoryview(data)[_BYTES:]
    return contents if hmac.compare_digest(data[:_BYTES], _hmac(secret, purpose, contents)) else None
