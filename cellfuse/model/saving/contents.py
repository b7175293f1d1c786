"""A model as named files, and back. Folders and pickles both hold these."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from cellfuse.dispatch.call import Call, HostCopies
from cellfuse.dispatch.dispatcher import Dispatcher
from cellfuse.ir.scope import TYPICAL_SIZE, Scope
from cellfuse.ir.symbolic import leaves
from cellfuse.model.file import OnnxFile, open_file
from cellfuse.model.saving.manifest import CODE, Description
from cellfuse.model.saving.signing import signed, verified
from cellfuse.model.source import FileSource
from cellfuse.runtime import targets
from cellfuse.runtime.cache import digest, key_of, own_code
from cellfuse.runtime.frozen import joined, split

if TYPE_CHECKING:
    from cellfuse.frontend.segments import Segment

_LIKELY_BATCH = 4  # code tuned for few rows loses little on many, but not the other way round


def compiled_sources(model: Dispatcher[FileSource], wanted: Sequence[str], strict: bool) -> dict[str, str]:
    """Compiles what is to be saved, and gives its source for each wanted target.

    Unless `strict`, a model whose code needs a call does without.
    """
    from cellfuse.frontend.probes import NeedsCallError

    sources: dict[str, str] = {}
    with suppress(*() if strict else (NeedsCallError,)):
        if "cpu" in wanted and not model.variants.of("cpu"):
            translation = model.source.translate_tightly(model.source.declared_pattern())
            _guess_hints(translation.imported.scope)
            model.variants.compile_first(translation)
        for target in wanted:
            sources |= _sources(model, target)
    return sources


def _guess_hints(scope: Scope) -> None:
    """Picks sizes to tune for, where no call has shown any. An axis of samples is longer than of steps."""
    for symbol in scope.symbols:
        floors = [x for x in scope.guards if x.relation == ">=" and leaves(x.value) == {symbol}]
        least = next((1 << n for n in range(16) if all(x.holds({symbol: 1 << n}) for x in floors)), 1)
        is_batch = "batch" in symbol.name.lower() or symbol.name.lower() in ("b", "n")
        scope.hints.setdefault(symbol, least * (_LIKELY_BATCH if is_batch else TYPICAL_SIZE))


def _sources(model: Dispatcher[FileSource], target: str) -> dict[str, str]:
    """The source of the first variant, on whatever target it was made, or else of the declared shapes."""
    own = model.variants.of(target)
    if own and own[0].code and (texts := own[0].code.executable.sources()):
        for segment, code in own[0].earlier_codes.items():
            texts |= _named_after(segment, code.executable.sources())
        return texts
    first = next((x for each in (target, *targets.TARGETS) for x in model.variants.of(each)), None)
    if first is None:
        imported = model.source.declared()
    else:
        values = HostCopies(Call(dict(first.conditions.values)))
        imported = first.imported or model.source.translate(first.conditions.pattern, values).imported
    symbols, options = imported.scope.symbols, model.store.options
    texts = targets.sources((imported.last_segment() or imported).graph, symbols, target, options)
    for earlier in (probe.segment for probe in imported.probes if probe.segment):
        texts |= _named_after(earlier, targets.sources(earlier.graph, symbols, target, options))
    return texts


def _named_after(segment: Segment, texts: Mapping[str, str]) -> dict[str, str]:
    return {f"segment{segment.position + 1}.{name}": text for name, text in texts.items()}


def files_of(
    model: Dispatcher[FileSource], target: str, sources: Mapping[str, str], secret: bytes
) -> dict[str, bytes]:
    """The model's files by name, with all that its store holds."""
    file, signature = model.source.file, model.source.signature
    data, entries = file.contents(), model.store.entries()
    saved = Description(
        data,
        digest(data),
        signature.shapes,
        signature.constants,
        target,
        model.store.options,
        signature.seeds.seed,
    )
    derived = {name: text.encode() for name, text in sources.items()}
    if target != "numpy":
        header = json.dumps([file.interface, list(entries)]).encode()
        derived[CODE] = signed(secret, _purpose(saved), joined([header, *entries.values()]))
    return saved.files(derived)


def opened(saved: Description, code: bytes | None, secret: bytes) -> tuple[OnnxFile, dict[str, bytes]]:
    """The file, and its store's entries if they are intact, ours, and made for this machine and version."""
    contents = verified(secret, _purpose(saved), code) if code else None
    if contents is None:
        return open_file(saved.onnx), {}
    header, *entries = split(contents)
    interface, keys = json.loads(bytes(header))
    file = OnnxFile.known(interface, saved.onnx, saved.onnx_digest)
    return file, dict(zip(keys, map(bytes, entries), strict=True))


def _purpose(saved: Description) -> str:
    """What all the entries depend on. Each has the rest in its own key."""
    return key_of(own_code(), targets.machine_name(saved.options), saved.onnx_digest)
