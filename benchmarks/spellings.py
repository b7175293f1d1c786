"""One GRU written three ways: as a GRU node, as a Scan, and as the Loop that Keras exports.

    python -m benchmarks.spellings [--target cpu] [--threads 1]

Outputs are checked against onnxruntime first. It exits with 1 if the slowest spelling of any size takes
more than 1.2 times as long as the fastest.
"""

from __future__ import annotations

import argparse
import sys
from functools import partial

import numpy as np

import cellfuse
from benchmarks.engines import race
from cases.comparing import assert_matches, run_onnxruntime
from cases.spellings import FEATURES, spellings

SIZES = [(32, 1, 100), (128, 1, 100), (128, 16, 50), (256, 4, 100)]  # hidden, batch, steps
LIMIT = 1.2


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    flags = parser.parse_args()
    worst = 1.0
    for hidden, batch, steps in SIZES:
        feed = {"x": np.random.default_rng(1).standard_normal((batch, steps, FEATURES), np.float32)}
        protos = spellings(hidden)
        expected = run_onnxruntime(protos["node"], feed)
        models = {
            name: cellfuse.compile(proto, flags.target, flags.threads) for name, proto in protos.items()
        }
        for model in models.values():
            assert_matches(model(feed), expected)
        times = race({name: partial(model.run, None, feed) for name, model in models.items()})
        spread = max(times.values()) / min(times.values())
        worst = max(worst, spread)
        listed = "  ".join(f"{name} {time:8.1f} us" for name, time in times.items())
        print(f"hidden {hidden:3}  batch {batch:2}  steps {steps:3}:  {listed}  slowest/fastest {spread:.2f}")
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
