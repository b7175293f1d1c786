"""`bench`: compile time and latencies beside onnxruntime's, once the outputs are seen to match."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from cellfuse.base.options import Options
from cellfuse.model import Model
from cellfuse.runtime.arrays import HOST
from cellfuse.runtime.capacity import room_for
from cellfuse.streaming import find_state
from cellfuse.streaming.stateful import Stateful
from cellfuse.tools.check.checker import Checker, Settings
from cellfuse.tools.check.guessing import Guess, Guesser
from cellfuse.tools.check.matching import Matcher
from cellfuse.tools.check.oracle import Oracle
from cellfuse.tools.check.oracle_process import latencies
from cellfuse.tools.check.second_opinion import reconsidered
from cellfuse.tools.inspect.kernels import Compilation, KernelRow

OURS, THEIRS = "cellfuse", "onnxruntime"
ROUNDS = 8  # the engines take turns, so that a busy moment of the machine falls on both
_LEAST_ROUNDS = 3
_DISTINCT_FRAMES = 4  # among a pool's streams
_CHECKED_STEPS = 2

Feed = dict[str, np.ndarray]


class MismatchError(Exception):
    """The engines disagree, so their times would compare different work."""


@dataclass(frozen=True)
class Race:
    """The times of one kind of call. Both tables are by engine, and in seconds."""

    streams: int | None
    compile_seconds: dict[str, float]  # up to the first result
    latencies: dict[str, np.ndarray] = field(repr=False)

    @property
    def title(self) -> str:
        return (
            "one call"
            if self.streams is None
            else f"one step of {self.streams:,} stream{'s' * (self.streams > 1)}"
        )

    def summary(self, engine: str) -> dict[str, float]:
        times = self.latencies[engine]
        p50, p99 = np.percentile(times, [50, 99], method="inverted_cdf").tolist()
        compiling = self.compile_seconds[engine]
        return {"compile": compiling, "p50": p50, "p99": p99, "max": float(times.max()), "calls": len(times)}

    @property
    def speedup(self) -> float | None:
        return self.summary(THEIRS)["p50"] / self.summary(OURS)["p50"] if THEIRS in self.latencies else None


class Benchmark:
    """Times one model. Without an `oracle`, cellfuse is timed alone and nothing is checked."""

    def __init__(
        self, opened: Model, given: Mapping[str, Any], oracle: Oracle | None, settings: Settings
    ) -> None:
        self.source, self.signature = opened.file.onnx, opened.signature
        self.target = "cpu" if opened.target == "auto" else opened.target
        self.oracle, self.settings = oracle, settings
        self.guesser = Guesser(self.source, self.signature, given, settings.seed)
        guess = self.guesser.typical(self.guesser.first())
        options = Options(opened.threads, precision=opened.precision)
        start = time.perf_counter()  # a model of its own, since a saved folder has its code already
        self.model = Model(self.source, self.target, options, self.signature.shapes, self.signature.constants)
        self.model.run(None, guess.feed)
        self.compile_seconds = {OURS: time.perf_counter() - start}
        self.guess: Guess = self.guesser.within_domain(self.model, guess)
        if oracle:
            if not (report := Checker(self.model, self.guess.inputs, oracle, settings).run()).ok:
                raise MismatchError(str(report))
            if self.signature.is_random:  # a copy was checked, and the model itself is timed
                oracle.load(self.source.proto)
                oracle.run(self.guess.feed | self.signature.constants)
            self.compile_seconds[THEIRS] = oracle.first_result_seconds()

    def calls(self, seconds: float) -> Race:
        call = partial(self.model.run, None, self.guess.inputs)
        return Race(None, self.compile_seconds, self._race(call, self.guess.feed, seconds, 0, {}))

    def streams(self, count: int, seconds: float) -> Race:
        """Times a pool's step against a call of onnxruntime for each stream."""
        pairs = find_state(self.model.dispatcher, self.settings.state, self.guess.feed).sure_pairs()
        attempt, feed = self.guess.attempt, self.guess.inputs
        feeds = [
            self.guesser.draw(attempt, self.guess.span).inputs if attempt else feed
            for _ in range(_DISTINCT_FRAMES)
        ]
        stateful = Stateful.of(self.model.dispatcher, pairs)
        frame = {name: x for name, x in feed.items() if name not in stateful.state}
        state = stateful.initial(stateful.frame.check(frame), HOST)
        shared = {name: x for name, x in feed.items() if x.ndim == 0 and name not in state}
        feeds = [each | state | shared for each in feeds]
        stacked = [name for name in feed if name not in state | shared]
        with room_for(count * sum(feed[name].nbytes for name in stacked)):
            which = np.arange(count) % len(feeds)
            frames = {name: np.stack([each[name] for each in feeds])[which] for name in stacked} | shared
        start, pool = time.perf_counter(), self.model.pool(pairs)
        step = partial(pool.step, [pool.open() for _ in range(count)], frames)
        results = [step()]
        compile_seconds = self.compile_seconds | {OURS: time.perf_counter() - start}
        results += [step() for _ in range(_CHECKED_STEPS - 1)]
        is_comparable = self.oracle and not self.signature.is_random
        for stream in sorted({0, count // 2, count - 1}) if is_comparable else ():
            self._check_stream(stream, feeds[which[stream]], pairs, results)
        return Race(count, compile_seconds, self._race(step, feeds[0], seconds, count, pairs))

    def _check_stream(self, stream: int, feed: Feed, pairs: Mapping[str, str], results: list[Feed]) -> None:
        assert self.oracle
        atol, rtol = self.settings.tolerances(self.source, self.model.precision)
        for number, ours in enumerate(results):
            given, is_rounded = feed | self.signature.constants, bool(self.model.precision)
            matcher = Matcher(self.source, given, atol, rtol, is_rounded=is_rounded)
            theirs = self.oracle.run(matcher.feed)
            own = {name: x[stream, ...] for name, x in ours.items()}
            comparisons = [matcher.compare(name, x, theirs[name]) for name, x in own.items()]
            for found in reconsidered(comparisons, matcher, own, theirs, self.oracle.threads):
                if found.verdict == "differs":
                    raise MismatchError(
                        f"in step {number}, stream {stream} DIFFERS from onnxruntime in {found}"
                    )
            feed = feed | {name: theirs[output] for output, name in pairs.items()}

    def _race(
        self, call: Callable[[], Any], feed: Feed, seconds: float, streams: int, pairs: Mapping[str, str]
    ) -> dict[str, np.ndarray]:
        bursts: dict[str, Callable[[float], np.ndarray]] = {OURS: partial(latencies, call)}
        if self.oracle:
            bursts[THEIRS] = partial(
                self.oracle.time, feed | self.signature.constants, streams=streams, pairs=pairs
            )
        call()  # the second call of a shape is the one that binds it
        rounds: list[dict[str, np.ndarray]] = []
        deadline = time.perf_counter() + seconds
        while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < deadline:
            rounds.append({engine: burst(seconds / ROUNDS / len(bursts)) for engine, burst in bursts.items()})
        return {engine: np.concatenate([each[engine] for each in rounds]) for engine in bursts}

    def kernels(self, seconds: float) -> list[KernelRow]:
        if self.target == "numpy":
            return []
        return Compilation(self.model, self.guess.feed, self.target).timed(seconds)
