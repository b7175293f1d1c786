"""A model as named files, and back. Folders and pickles both hold these."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from cellfuse.dispatch.frozen import joined, split
from cellfuse.dispatch.stored import StoredModel, machine_name, open_model, own_code
from cellfuse.dispatch.variants import Precompiled, Variants
from cellfuse.model.saving.manifest import CODE, Description, digest
from cellfuse.model.saving.sealing import sealed, unsealed
from cellfuse.runtime.cache import key_of


def compiled_sources(variants: Variants, targets: Sequence[str], strict: bool) -> dict[str, str]:
    """Compiles what is to be saved. Unless `strict`, a model whose code needs a call does without."""
    from cellfuse.frontend.probes import NeedsCallError

    sources: dict[str, str] = {}
    excused = () if strict else (NeedsCallError,)
    if "cpu" in targets:
        with suppress(*excused):
            variants.compile_declared()
    with suppress(*excused):
        for each in targets:
            sources |= variants.sources(each)
    return sources


def pack(variants: Variants, target: str, sources: Mapping[str, str], secret: bytes) -> dict[str, bytes]:
    """With the CPU code that has been compiled so far."""
    model, signature, options = variants.model, variants.signature, variants.options
    data = model.file()
    saved = Description(
        data, digest(data), signature.shapes, signature.constants, target, options.threads, options.float64
    )
    derived = {name: text.encode() for name, text in sources.items()}
    if frozen := variants.frozen():
        header = json.dumps([model.interface, variants.facts]).encode()
        derived[CODE] = sealed(secret, _purpose(saved), joined([header, *frozen]))
    return saved.files(derived)


def unpack(saved: Description, code: bytes | None, secret: bytes) -> tuple[StoredModel, Precompiled | None]:
    """The model, and its code if that is intact, ours, and made for this machine and version."""
    contents = unsealed(secret, _purpose(saved), code) if code else None
    if contents is None:
        return open_model(saved.onnx), None
    header, *frozen = split(contents)
    interface, facts = json.loads(bytes(header))
    return StoredModel.known(interface, saved.onnx, saved.onnx_digest), Precompiled(frozen, facts)


def _purpose(saved: Description) -> str:
    """All that compiled code depends on. Pinned shapes are left out, since every variant checks its own."""
    constants = [
        part for name, x in saved.constants.items() for part in (name, f"{x.dtype}{x.shape}", x.tobytes())
    ]
    return key_of(own_code(), machine_name(saved.threads), saved.onnx_digest, *constants)
