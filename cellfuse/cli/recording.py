"""`run --stream` and `run --along`: a recording through a stream, a piece at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from cellfuse.cli.flags import require_inputs
from cellfuse.errors import InputError
from cellfuse.ir.scope import estimate
from cellfuse.model import Model
from cellfuse.runtime.capacity import room_for
from cellfuse.streaming import Stream
from cellfuse.streaming.along.axes import block_length
from cellfuse.streaming.along.stateful import StatefulAlong
from cellfuse.tools.npz import Spooled
from cellfuse.tools.reading import read_array

PIECE_FRAMES, PIECE_BYTES = 2048, 8 << 20
BLOCK_BYTES = 256 << 10  # of inputs. The layers of a model make many times as much of them


def run_recording(
    model: Model, feed: dict[str, Any], pairs: Mapping[str, str] | None
) -> dict[str, np.ndarray]:
    """Runs a recording. Inputs that are state give its start, and the others hold frames or are scalars."""
    stream = model.stream(pairs)
    possible = stream.stateful.possible_state
    state = {name: feed[name] for name in possible if name in feed and _is_start(stream, name, feed[name])}
    frames = {name: x for name, x in feed.items() if name not in state}
    require_inputs(model, feed, stacked=True, spared=possible)
    if state:
        stream.state = state
    stacked = {name: x for name, x in frames.items() if isinstance(x, np.ndarray) and x.ndim}
    count = max(map(len, stacked.values()), default=0)
    frame_bytes = sum(x[:1].nbytes for x in stacked.values())
    size = min(PIECE_FRAMES, max(PIECE_BYTES // max(frame_bytes, 1), 1))
    if count <= size or any(len(x) != count for x in stacked.values()) or list in map(type, frames.values()):
        return stream.run(frames)
    outputs: dict[str, np.ndarray] = {}
    for start in _with_progress(range(0, count, size), count):
        try:
            results = stream.run(frames | {name: _piece(x, start, size) for name, x in stacked.items()})
        except InputError as error:
            if not start:
                stream.run(frames)  # fails alike, and at once, but quotes the shapes of the whole files
            last = min(start + size, count) - 1
            raise InputError(f"in frames {start} to {last} of {count}: {error}") from None
        for name, piece in results.items():
            if name not in outputs:
                with room_for(piece[:1].nbytes * count):
                    outputs[name] = np.empty((count, *piece.shape[1:]), piece.dtype)
            if piece.shape[1:] != outputs[name].shape[1:]:
                raise InputError(
                    f"output {name!r} changes its shape from frame to frame, so it cannot be stacked. "
                    "Fix: call stream.step from Python."
                )
            outputs[name][start : start + size] = piece
    return outputs


def run_along(
    model: Model,
    feed: dict[str, Any],
    along: str,
    pairs: Mapping[str, str] | None,
    new_file: Callable[[], IO[bytes]],
) -> dict[str, np.ndarray | Spooled]:
    """Gives the outputs of one call on the whole recording, but for state. Sequences go to new files."""
    stream = model.stream(pairs, along=along)
    stateful, ports = stream.stateful, stream.pairs.values()
    assert isinstance(stateful, StatefulAlong)
    require_inputs(model, feed, stacked=False, spared=list(ports))
    if state := {name: x for name, x in feed.items() if name in ports}:
        stream.state = state
    given = {name: x for name, x in feed.items() if name not in ports}
    checked, axes = stateful.frame.check(given, is_run=False).arrays, stateful.source.outline.axes
    given |= {name: checked[name] for name in axes if not isinstance(given[name], np.memmap)}
    count = estimate(block_length({name: x.shape for name, x in checked.items()}, axes))
    hop_bytes = sum(checked[name].nbytes for name in axes) * stream.hop // max(count, 1)
    size = stream.hop * min(PIECE_FRAMES, max(BLOCK_BYTES // max(hop_bytes, 1), 1))

    def parts() -> Iterator[dict[str, np.ndarray]]:
        for start in _with_progress(range(0, max(count, 1), size), count):
            block = given | {name: _piece(given[name], start, size, axis) for name, axis in axes.items()}
            yield stream.step(block) if start + size < count else stream.flush(block)

    outputs: dict[str, np.ndarray | Spooled] = {}
    late, spools = stream.delay, dict[str, Spooled]()
    for part in parts():
        for name, axis in stateful.source.outline.output_axes.items():
            zeros, piece = np.split(part[name], [late[name]], axis)
            late[name] -= zeros.shape[axis]
            spools[name] = spools.get(name) or Spooled(new_file(), axis, piece)
            spools[name].append(piece)
        outputs = {**part, **spools}
    return outputs


def _is_start(stream: Stream, name: str, value: Any) -> bool:
    """Whether an input gives the first state: it is in a known pair, or has no axis over frames."""
    declared = stream.stateful.signature.accepted[name].shape
    return name in stream.pairs.values() or 0 < len(declared or ()) == np.ndim(value)


def _piece(frames: np.ndarray, start: int, size: int, axis: int = 0) -> np.ndarray:
    """Reads some frames. A file is mapped anew, since the pages of a kept mapping would pile up."""
    if isinstance(frames, np.memmap):
        frames = read_array(str(frames.filename), mapped=True)
    return np.asarray(frames[(slice(None),) * axis + (slice(start, start + size),)])


def _with_progress(starts: range, count: int) -> Iterable[int]:
    if not sys.stderr.isatty():
        return starts
    from rich.console import Console
    from rich.progress import track

    return track(starts, f"{count:,} frames", console=Console(stderr=True), transient=True)
