"""The program that runs onnxruntime for `Oracle`, and what both ends of its pipes share.

It imports nothing of cellfuse, so it runs as a script. A message is a line of JSON and then raw arrays.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np

Arrays = dict[str, np.ndarray]

MAX_TIMED_CALLS = 20_000  # in one burst


def send(pipe: IO[bytes], header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    attempt = [(name, x.dtype.str, x.shape) for name, x in arrays.items()]
    pipe.write(json.dumps([header, attempt]).encode() + b"\n")
    for array in arrays.values():
        pipe.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    pipe.flush()


def receive(pipe: Any) -> tuple[dict[str, Any], Arrays]:
    """Reads one message. Raises `EOFError` if the other end has gone."""
    if not (line := pipe.readline()).endswith(b"\n"):
        raise EOFError
    header, attempt = json.loads(line)
    arrays = {name: np.empty(shape, dtype) for name, dtype, shape in attempt}
    for array in arrays.values():
        if pipe.readinto(array.reshape(-1).view(np.uint8)) < array.nbytes:
            raise EOFError
    return header, arrays


def latencies(call: Callable[[], Any], seconds: float) -> np.ndarray:
    """The seconds that each call of a burst takes. The first, which refills the caches, is not counted."""
    call()
    clock, times = time.perf_counter, list[float]()
    deadline = clock() + seconds
    while len(times) < MAX_TIMED_CALLS:
        start = clock()
        call()
        times.append((end := clock()) - start)
        if end > deadline:
            break
    return np.array(times)


class _Server:
    """Each public method answers the request of its name."""

    def __init__(self) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        self.library = onnxruntime
        self.session: Any = None

    def load(self, arrays: Arrays, threads: int | None, rewrites: bool) -> Arrays:
        options, self.session = self.library.SessionOptions(), None
        options.log_severity_level, options.intra_op_num_threads = 4, threads or 0
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows whoever runs next
        if not rewrites:
            options.graph_optimization_level = self.library.GraphOptimizationLevel.ORT_DISABLE_ALL
        model, start = arrays["model"].tobytes(), time.perf_counter()
        self.session = self.library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self.durations = [time.perf_counter() - start]
        self.outputs = [output.name for output in self.session.get_outputs()]
        return {}

    def first_result(self, _: Arrays) -> Arrays:
        return {"seconds": np.array(sum(self.durations[:2]))}

    def run(self, feed: Arrays) -> Arrays:
        start = time.perf_counter()
        results = dict(zip(self.outputs, self.session.run(None, feed), strict=True))
        self.durations.append(time.perf_counter() - start)
        return {
            name: x for name, x in results.items() if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"
        }

    def time(self, feed: Arrays, seconds: float, streams: int, pairs: Mapping[str, str]) -> Arrays:
        """Times calls. With `streams`, a call steps so many in turn, and feeds each one's state back."""
        run, feeds = self.session.run, [dict(feed) for _ in range(streams)]
        slots = [(self.outputs.index(output), name) for output, name in pairs.items()]

        def step_all() -> None:
            for each in feeds:
                results = run(None, each)
                for position, name in slots:
                    each[name] = results[position]

        return {"seconds": latencies(step_all if streams else lambda: run(None, feed), seconds)}


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the library prints must not pass for a reply
    server = _Server()
    while True:
        request, arrays = receive(sys.stdin.buffer)
        try:
            header, results = {}, getattr(server, request.pop("method"))(arrays, **request)
        except Exception as error:  # onnxruntime's exceptions share no other base
            header, results = {"error": str(error)}, {}
        send(replies, header, results)


if __name__ == "__main__":
    with suppress(EOFError):
        _serve()
