"""Races streams, pools and run_batch against a Python loop over onnxruntime that feeds the state by hand.

The real models come from the folder that CELLFUSE_SHARED names. Times are microseconds a frame and stream.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
from collections.abc import Callable, Sequence

import numpy as np

import cellfuse
from benchmarks.cpu import print_row
from benchmarks.engines import onnxruntime_session, race
from cases.by_hand import STREAMING_MODELS, pick, real, stacked
from cases.comparing import assert_matches
from cases.real_models import model_case

COLUMNS = ("step", "run", "pool", "pool, changing")


def by_hand(name: str, threads: int, frames: Sequence[dict], state: dict) -> Callable[[], None]:
    hand = real(name)
    session = onnxruntime_session(hand.source.read_bytes(), threads)
    feeding = [(hand.outputs.index(output), name) for output, name in hand.pairs.items()]

    def loop() -> None:
        feed = dict(state)
        for frame in frames:
            feed.update(frame)
            results = session.run(None, feed)
            for position, name in feeding:
                feed[name] = results[position]

    return loop


def measure(name: str, threads: int, length: int, streams: int) -> dict[str, float]:
    """Prints a row, and gives each column's speed-up."""
    hand, model = real(name), cellfuse.compile(real(name).source, "cpu", threads)
    recording, crowd = hand.frames(length), hand.frames(streams)
    frames = [pick(recording, n) for n in range(length)]
    stream, whole, steady, changing = model.stream(), model.stream(), model.pool(), model.pool()
    everyone = [steady.open() for _ in range(streams)]
    # A fifth of the streams idle in each step, and the others come in a new order.
    rng, more = np.random.default_rng(0), [changing.open() for _ in range(streams * 5 // 4)]
    companies = itertools.cycle([rng.permutation(more)[:streams].tolist() for _ in range(16)])
    expected = hand.run(recording)[0]
    assert_matches(stacked([stream.step(frame) for frame in frames]), expected)
    assert_matches(whole.run(recording), expected)
    expected = stacked([hand.step(pick(crowd, n), hand.zeros)[0] for n in range(streams)])
    assert_matches(steady.step(everyone, crowd), expected)

    def steps() -> None:
        for frame in frames:
            stream.step(frame)

    times = race(
        {
            "onnxruntime": by_hand(name, threads, frames, hand.zeros),
            "step": steps,
            "run": lambda: whole.run(recording),
            "pool": lambda: steady.step(everyone, crowd),
            "pool, changing": lambda: changing.step(next(companies), crowd),
        }
    )
    times = {key: time / (streams if key.startswith("pool") else length) for key, time in times.items()}
    ratios = {key: times["onnxruntime"] / times[key] for key in COLUMNS}
    print_row(name, [f"{times['onnxruntime']:.1f}", *(f"{times[x]:.2f} ({ratios[x]:.1f}x)" for x in COLUMNS)])
    return ratios


def silero_batched_by_hand(name: str, threads: int, streams: int) -> None:
    hand = real(name)
    crowd, pool = hand.frames(streams), cellfuse.compile(hand.source, "cpu", threads).pool()
    everyone = [pool.open() for _ in range(streams)]
    frame, state = crowd | {"input": crowd["input"][:, 0]}, {"state": np.zeros((2, streams, 128), np.float32)}
    assert_matches(pool.step(everyone, crowd)["output"][:, 0], hand.step(frame, state)[0]["output"])
    times = race(
        {"theirs": by_hand(name, threads, [frame], state), "ours": lambda: pool.step(everyone, crowd)}
    )
    report(f"{name}, {streams} streams batched by hand", times, streams)


def requests(threads: int, count: int) -> None:
    rng, path = np.random.default_rng(0), model_case("nnsplit").path
    feeds = [{"input": rng.integers(0, 256, (1, n), np.uint8)} for n in rng.integers(10, 201, count)]
    model, session = cellfuse.compile(path, "cpu", threads), onnxruntime_session(path.read_bytes(), threads)
    for results, feed in zip(model.run_batch(feeds), feeds, strict=True):
        assert_matches(results, session.run(None, feed))
    times = race(
        {"theirs": lambda: [session.run(None, x) for x in feeds], "ours": lambda: model.run_batch(feeds)}
    )
    report(f"nnsplit, {count} requests of 10 to 200 steps", times, count)


def report(work: str, times: dict[str, float], count: int) -> None:
    ours, theirs = times["ours"] / count, times["theirs"] / count
    print(f"{work}: {ours:.2f} each, against {theirs:.2f} in onnxruntime: {theirs / ours:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*STREAMING_MODELS, "nnsplit"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--requests", type=int, default=64)
    given = parser.parse_args()
    if names := [name for name in given.names if name != "nnsplit"]:
        print_row("model", ["onnxruntime", *COLUMNS])
        print_row("-", ["-:"] * (len(COLUMNS) + 1))
        rows = [measure(name, given.threads, given.frames, given.streams) for name in names]
        means = [statistics.geometric_mean(row[key] for row in rows) for key in COLUMNS]
        print_row("geometric mean", ["", *(f"{mean:.2f}x" for mean in means)])
        print()
    for name in names:
        if name.startswith("silero"):
            silero_batched_by_hand(name, given.threads, given.streams)
    if "nnsplit" in given.names:
        requests(given.threads, given.requests)


if __name__ == "__main__":
    main()
