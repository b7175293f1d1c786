"""onnxruntime, in a process of its own: it aborts on some valid models."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError

from cellfuse.errors import BackendError
from cellfuse.tools.check import oracle_process
from cellfuse.tools.check.oracle_process import Arrays

_MESSAGE_LENGTH = 600


class OracleError(BackendError):
    """onnxruntime refused the model or its inputs, or died."""

    def with_fix(self, fix: str) -> OracleError:
        return OracleError(f"{str(self).rpartition(' Fix: ')[0]} Fix: {fix}.")


class Oracle:
    """Holds one model at a time. The process starts on entry, and again after a model has killed it."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads
        self.process: Any = None
        self._is_loading = False

    def __enter__(self) -> Oracle:
        if find_spec("onnxruntime"):
            self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        if process := self.process:
            process.kill()
            process.wait()
            self.process = None
            for file in (process.stdin, process.stdout, self._log):
                with suppress(OSError):
                    file.close()

    def _start(self) -> None:
        if not find_spec("onnxruntime"):
            raise BackendError(
                "onnxruntime is not installed, so there is nothing to compare with. Fix: pip install "
                "'cellfuse[check]' or any build of onnxruntime, or give --against something else."
            )
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        self.process = subprocess.Popen(
            [sys.executable, "-P", oracle_process.__file__],  # -P keeps the script's folder off the path
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        )

    def load(self, proto: Any, is_plain: bool = False) -> None:
        """Sends the model without waiting for its session, so a fault in it shows in the first call.

        A session that `is_plain` has one thread, and runs the nodes as they stand.
        """
        with suppress(OracleError):
            self._await_session()  # of a model that was never run
        if not self.process:
            self._start()
        try:
            model = np.frombuffer(proto.SerializeToString(), np.uint8)
        except EncodeError:
            raise _failure("cannot be handed a model of over 2 GiB") from None
        self._inputs, self._is_loading = {value.name for value in proto.graph.input}, True
        self._send("load", {"model": model}, threads=1 if is_plain else self.threads, rewrites=not is_plain)

    def _await_session(self) -> None:
        if self._is_loading:
            self._is_loading = False
            self._receive()

    def run(self, feed: Mapping[str, np.ndarray]) -> Arrays:
        """Runs the model, leaving out any input that it lacks."""
        return self._ask("run", self._taken(feed))

    def time(
        self, feed: Mapping[str, np.ndarray], seconds: float, streams: int, pairs: Mapping[str, str]
    ) -> np.ndarray:
        return self._ask("time", self._taken(feed), seconds=seconds, streams=streams, pairs=pairs)["seconds"]

    def first_result_seconds(self) -> float:
        """The seconds that the session and its first call took."""
        return float(self._ask("first_result", {})["seconds"])

    def _taken(self, feed: Mapping[str, np.ndarray]) -> Arrays:
        return {name: array for name, array in feed.items() if name in self._inputs}

    def _ask(self, method: str, arrays: Mapping[str, np.ndarray], **settings: Any) -> Arrays:
        self._await_session()
        self._send(method, arrays, **settings)
        return self._receive()

    def _send(self, method: str, arrays: Mapping[str, np.ndarray], **settings: Any) -> None:
        with suppress(OSError):  # a broken pipe, which the missing reply shows too
            oracle_process.send(self.process.stdin, {"method": method, **settings}, arrays)

    def _receive(self) -> Arrays:
        try:
            reply, results = oracle_process.receive(self.process.stdout)
        except EOFError:
            raise _failure(self._describe_exit()) from None
        if "error" in reply:
            raise _failure(f"cannot run the model: {reply['error'].strip()[:_MESSAGE_LENGTH]}")
        return results

    def _describe_exit(self) -> str:
        status = self.process.wait()
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip()[-_MESSAGE_LENGTH:]
        self.__exit__()
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return f"aborted ({how}){': ' * bool(last)}{last}"


def _failure(what: str) -> OracleError:
    return OracleError(
        f"onnxruntime {' '.join(what.split()).rstrip('.')}. So nothing was compared. "
        "Fix: compare with your framework's own outputs, with --against GOLDEN.npz."
    )
