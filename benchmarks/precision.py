"""What each precision does to streaming models, on one thread: python -m benchmarks.precision [NAME...].

Times are microseconds a step, each with its speed-up over float32. The models come from CELLFUSE_SHARED.
"""

from __future__ import annotations

import sys
from functools import partial

import numpy as np

import cellfuse
from benchmarks.engines import race
from benchmarks.heavy import print_row
from cases.real_models import model_case, speech_marks
from cellfuse.base.options import PRECISIONS

SILERO = "silero_vad_v62"
STREAMS = ("dtln_1", "dtln_2", "b2w_policy", SILERO)


def step_times(name: str) -> list[str]:
    case, steps = model_case(name), {}
    frame = {key: x for key, x in case.feed.items() if key not in case.state.values()}
    for precision in (None, *PRECISIONS):
        stream = cellfuse.compile(case.path, "cpu", 1, precision=precision).stream(state=case.state)
        steps[precision or "float32"] = partial(stream.step, frame)
    times = race(steps, bursts=15)
    return [f"{x:.1f} ({times['float32'] / x:.2f}x)" for x in times.values()]


def main() -> None:
    print_row("model", ["float32", *PRECISIONS])
    print_row("-", ["-:"] * 4)
    for name in sys.argv[1:] or STREAMS:
        print_row(name, step_times(name))
    path = model_case(SILERO).path
    wide, *narrow = (speech_marks(cellfuse.compile(path, "cpu", 1, precision=x)) for x in (None, *PRECISIONS))
    print(f"\nof the {len(wide)} frames of speech.wav, Silero marks differently than in float32:")
    for precision, marks in zip(PRECISIONS, narrow, strict=True):
        print(f"  {np.not_equal(marks, wide).sum()} in {precision}")


if __name__ == "__main__":
    main()
