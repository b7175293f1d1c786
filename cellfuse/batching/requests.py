"""Independent requests, run in as few calls as gives each the result that it would have alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from cellfuse.batching.forms import LENGTHS, Form, grouped
from cellfuse.batching.frames import kind_of
from cellfuse.batching.stacker import Stacker
from cellfuse.dispatch.call import Call
from cellfuse.dispatch.dispatcher import Dispatcher
from cellfuse.dispatch.source import ModelSource
from cellfuse.errors import InputError
from cellfuse.runtime.arrays import copy_of, device_key, device_of, dtype_of, to_numpy

Axis = tuple[str, int]  # of an input

MAX_PADDED = 1.25  # work, over the useful part of it
CALL_SHARE = 1 / 64  # of a full call's work: about what making another call costs

_DTYPE = attrgetter("dtype")


class _Request:
    def __init__(self, number: int, call: Call) -> None:
        self.number, self.call = number, call
        self.shapes = tuple([x.shape for x in call.arrays.values()])
        self.results: list[Any] | None = None

    def size(self, axis: Axis) -> int:
        return int(self.call.arrays[axis[0]].shape[axis[1]])


class Batcher:
    """Groups the requests of `run_batch`, and runs each group as one call."""

    def __init__(self, model: Dispatcher[ModelSource]) -> None:
        self.model, self.signature, self.stacker = model, model.source.signature, Stacker(model, "requests")

    def run(self, feeds: Iterable[Mapping[str, Any]]) -> list[list[Any]]:
        if isinstance(feeds, Mapping | str) or not isinstance(feeds, Iterable):
            raise InputError(
                f"run_batch got a {type(feeds).__name__}. Fix: give a list of feeds, one a request."
            )
        requests = [_Request(n, _naming(n, self.signature.check, feed)) for n, feed in enumerate(feeds)]
        for alike in grouped(requests, _types):
            self._pad(alike)
        return [x.call.for_caller(x.results or []) for x in requests]

    def _pad(self, requests: list[_Request]) -> None:
        time = _time_axes(requests)
        if not time:
            return self._stack(requests)
        purpose = f"requests padded in {sorted(time)}"
        padder, axis = self.model.shared(purpose, partial(Stacker, self.model, purpose)), min(time)
        empty = [x for x in requests if not x.size(axis)]
        by_length = sorted((x for x in requests if x.size(axis)), key=lambda x: -x.size(axis))
        self._stack(empty)
        padder.attempt(
            lambda: self._in_groups(padder, by_length, time),
            lambda: self._stack(by_length),
            partial(_kinds, by_length),
        )

    def _stack(self, requests: list[_Request]) -> None:
        def singly() -> None:
            for request in requests:
                self._alone(request)

        self.stacker.attempt(
            lambda: self._in_groups(self.stacker, requests, frozenset()), singly, partial(_kinds, requests)
        )

    def _alone(self, request: _Request) -> None:
        request.results = request.results or _naming(request.number, self.model.dispatch, request.call)

    def _in_groups(self, stacker: Stacker, requests: list[_Request], time: frozenset[Axis]) -> None:
        """Runs the requests that agree in all but the axes `time`. With those, the longest comes first."""
        key = partial(_sizes_and_values, time=time, reads=stacker.reads)
        for group in grouped([x for x in requests if x.results is None], key):
            shared = stacker.reads.intersection(group[0].call.arrays)
            form, start = Form(shared, padded=time), 0
            while start < len(group):
                start += self._next_call(stacker, form, group, start)

    def _next_call(self, stacker: Stacker, form: Form, group: list[_Request], start: int) -> int:
        """Runs as many requests from `start` on as suit one call, and says how many."""
        first, count = group[start], 1
        stackable = start + 1 < len(group) and not form.shared >= first.call.arrays.keys()
        if stackable and not any(name in form.shared for name, _ in form.padded):
            try:
                count = _count_for_one_call(
                    group, start, form, *stacker[form].bytes_for(_one_item(first, form))
                )
            except InputError:
                count = 1  # alone, it gets an error in its own terms
        some = group[start : start + count]
        self._together(stacker, form, some)
        return len(some)

    def _together(self, stacker: Stacker, form: Form, requests: list[_Request]) -> None:
        if len(requests) == 1:
            return self._alone(requests[0])
        try:
            results = stacker[form](_stacked(requests, form))
        except InputError:  # some request is at fault, or has a length that needs other code
            for half in (requests[: len(requests) // 2], requests[len(requests) // 2 :]):
                self._together(stacker, form, half)
            return
        ends = to_numpy(results.pop())[:, 1:].tolist() if form.padded else []
        first, columns = 0, []
        for x in results:
            if ends:
                spans = (sizes[first : first + x.ndim - 1] for sizes in ends)
                parts = [x[(n, *map(slice, sizes), ...)] for n, sizes in enumerate(spans)]
            else:
                parts = [x[n, ...] for n in range(len(requests))]
            columns.append(map(copy_of, parts))
            first += x.ndim - 1
        for request, *own in zip(requests, *columns, strict=True):
            request.results = own


def _naming(number: int, function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except InputError as error:
        raise InputError(f"request {number}: {error}") from None


def _types(request: _Request) -> Hashable:
    """A key that is equal for requests with the same inputs, ranks, dtypes and devices."""
    call = request.call
    devices = tuple(device_key(call.arrays[name]) for name in call.on_gpu) if call.on_gpu else ()
    return *call.arrays, *map(len, request.shapes), *map(_DTYPE, call.arrays.values()), call.on_gpu, devices


def _kinds(requests: Sequence[_Request], reads: Collection[str]) -> Hashable:
    return frozenset(kind_of(request.call, reads) for request in requests)


def _sizes_and_values(request: _Request, time: Collection[Axis], reads: Collection[str]) -> Hashable:
    arrays = request.call.arrays
    values = [to_numpy(arrays[name]).tobytes() for name in reads if name in arrays]
    if not time:
        return request.shapes, *values
    return *[
        n for name, x in arrays.items() for axis, n in enumerate(x.shape) if (name, axis) not in time
    ], *values


def _time_axes(requests: Sequence[_Request]) -> frozenset[Axis]:
    """The axes that go together and take the most sizes. Requests are grouped by any others that vary."""
    together: dict[tuple[int, ...], list[Axis]] = defaultdict(list)
    for name, *shapes in zip(requests[0].call.arrays, *(x.shapes for x in requests), strict=True):
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            together[sizes].append((name, axis))
    sizes = max(together, key=lambda sizes: (len(set(sizes)), max(sizes)), default=())
    return frozenset(together[sizes] if len(set(sizes)) > 1 else ())


def _count_for_one_call(group: Sequence[_Request], start: int, form: Form, each: float, room: int) -> int:
    """Counts the requests that fit in `room` bytes at `each`, with no more padding than a call is worth."""
    most = min(max(int(room / each), 1), len(group) - start)
    if not form.padded:
        return most
    axis, useful = min(form.padded), 0.0
    step_bytes = each / group[start].size(axis)
    for count in range(most):
        useful += group[start + count].size(axis) * step_bytes
        if (count + 1) * each > useful * MAX_PADDED + room * CALL_SHARE:
            return count
    return most


def _one_item(request: _Request, form: Form) -> Call:
    lengths = {LENGTHS: np.array(request.size(min(form.padded)))} if form.padded else {}
    return Call(request.call.arrays | lengths, request.call.on_gpu, False)


def _stacked(requests: Sequence[_Request], form: Form) -> Call:
    """The requests as one call, padded with zeros to the first one's size. The last is the shortest."""
    first = requests[0].call
    arrays = dict(first.arrays)
    for name in arrays.keys() - form.shared:
        example = arrays[name]
        if name not in first.on_gpu and requests[-1].call.arrays[name].shape == example.shape:
            arrays[name] = np.array([request.call.arrays[name] for request in requests])
            continue
        device = device_of(example)
        arrays[name] = device.zeros((len(requests), *example.shape), dtype_of(example))
        with device.entered():
            for n, request in enumerate(requests):
                array = request.call.arrays[name]
                arrays[name][(n, *map(slice, array.shape), ...)] = array
    if form.padded:
        arrays[LENGTHS] = np.array([x.size(min(form.padded)) for x in requests], np.int64)
    return Call(arrays, first.on_gpu, False)
