"""A model as named files, and back. Folders and pickles both hold these."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cellfuse.runtime.cache import key_of
from cellfuse.saving.folder import listed_files, write
from cellfuse.saving.manifest import CODE, Description
from cellfuse.saving.sealing import sealed, unsealed, user_secret
from cellfuse.stored import StoredModel, machine_name, open_model, own_code
from cellfuse.variants import Variants


def save(
    variants: Variants, target: str, folder: Path, source_targets: Sequence[str], strict: bool
) -> list[str]:
    """Gives the files' names. Unless `strict`, a model whose code needs a call is saved without any."""
    from cellfuse.frontend import NeedsCallError

    listed_files(folder)  # to refuse before the work
    sources: dict[str, str] = {}
    excused = () if strict else (NeedsCallError,)
    if "cpu" in source_targets:
        with suppress(*excused):
            variants.compile_declared()
    with suppress(*excused):
        for each in source_targets:
            sources |= variants.sources(each)
    files = pack(variants, target, sources, user_secret(create=True))
    write(folder, files)
    return list(files)


def pack(variants: Variants, target: str, sources: Mapping[str, str], secret: bytes) -> dict[str, bytes]:
    """With the CPU code that has been compiled so far."""
    model, signature, options = variants.model, variants.signature, variants.options
    saved = Description(
        model.file(), signature.shapes, signature.constants, target, options.threads, options.float64
    )
    derived = {name: text.encode() for name, text in sources.items()}
    if frozen := variants.frozen():
        header = json.dumps([model.interface, [len(x) for x in frozen]]).encode()
        contents = b"".join([len(header).to_bytes(8), header, *frozen])
        derived[CODE] = sealed(secret, _purpose(saved), contents)
    return saved.files(derived)


def unpack(saved: Description, code: bytes | None, secret: bytes) -> tuple[StoredModel, Sequence[bytes]]:
    """The model, and its frozen variants if they are intact, ours, and made for this machine and version."""
    contents = unsealed(secret, _purpose(saved), code) if code else None
    if contents is None:
        return open_model(saved.onnx), ()
    start, frozen = 8 + int.from_bytes(contents[:8]), []
    interface, lengths = json.loads(bytes(contents[8:start]))
    for length in lengths:
        frozen.append(bytes(contents[start : start + length]))
        start += length
    return StoredModel.known(interface, saved.onnx), frozen


def _purpose(saved: Description) -> str:
    """All that compiled code depends on. Pinned shapes are left out, since every variant checks its own."""
    constants = [
        part for name, x in saved.constants.items() for part in (name, f"{x.dtype}{x.shape}", x.tobytes())
    ]
    return key_of(own_code(), machine_name(saved.threads), saved.onnx, *constants)
