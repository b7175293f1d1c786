"""Notes: small results that a later process need not work out, such as state pairs or a tuned schedule."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cellfuse.base.concurrency import Recent
from cellfuse.runtime import cache

MAX_NOTES = 512


@dataclass(frozen=True)
class Address:
    """Where a note or a piece of code is kept.

    Entries that differ only in `tuning` are equally right, but tuned for other sizes. A model keeps one of
    them. The disk keeps each, so that no process inherits the sizes that another happened to begin with.
    """

    key: str
    tuning: str = ""
    is_shared: bool = False  # whether the key says everything, so that any model may use the entry


def tuning_for(sizes: Iterable[int | None]) -> str:
    """The same for sizes that lie between the same powers of two."""
    return repr([size and size.bit_length() for size in sizes])


class Notes:
    """The notes of one model. `name` identifies it on disk, and `saved` are the entries that it came with."""

    def __init__(self, name: str | None = None, saved: Mapping[str, bytes] | None = None) -> None:
        self._name, self._saved = name, dict(saved or {})
        self._notes = Recent[tuple[str, bytes]](MAX_NOTES)

    def entries(self) -> dict[str, bytes]:
        """What a saved folder or a pickle holds."""
        return self._saved | dict(self._notes.values())

    def read(self, address: Address) -> bytes | None:
        """The model's own note, or else the disk's."""
        if (data := self.read_own(address)) is None and (data := self.read_disk(address)) is not None:
            self.write_own(address, data)
        return data

    def write(self, address: Address, data: bytes) -> None:
        self.write_own(address, data)
        self.write_disk(address, data)

    def remembered(self, key: str, compute: Callable[[], Any]) -> Any:
        """A note in JSON's types, which is computed unless it is known."""
        if data := self.read(Address(key)):
            return json.loads(data)
        self.write(Address(key), json.dumps(fact := compute()).encode())
        return fact

    def read_own(self, address: Address) -> bytes | None:
        note = self._notes.get(address.key)
        return note[1] if note else self._saved.get(address.key)

    def write_own(self, address: Address, data: bytes) -> None:
        self._notes.put(address.key, (address.key, data))

    def read_disk(self, address: Address) -> bytes | None:
        return cache.read(key) if (key := self._disk_key(address)) else None

    def write_disk(self, address: Address, *pieces: bytes | memoryview) -> None:
        if key := self._disk_key(address):
            cache.write(key, *pieces)

    def _disk_key(self, address: Address) -> str | None:
        owner = "any" if address.is_shared else self._name
        if owner is None or cache.folder() is None:
            return None
        return cache.key_of(cache.software(), owner, address.key, address.tuning)
