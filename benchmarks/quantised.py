"""Races onnxruntime on dynamically quantised models, on one thread: python -m benchmarks.quantised.

Times are microseconds a call. A value that rounds to another level grows through a recurrence, so each row
shows our largest difference from onnxruntime, and how far onnxruntime is from the unquantised model.
"""

from __future__ import annotations

import argparse
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.cpu import print_row
from benchmarks.engines import Feed, Run, open_cellfuse, open_onnxruntime, race
from cases.building import single_node_model
from cases.real_models import model_case

NAMES = ("dtln_1", "dtln_2", "b2w_policy", "silero_vad_seq", "pyannote_seg3", "tashkeel", "nnsplit")


def cases() -> Iterator[tuple[str, bytes, bytes, Feed]]:
    """Each as its name, the quantised model, the original and a feed."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    rng = np.random.default_rng(0)
    for rows in (1, 100):
        feed = {"a": rng.integers(256, size=(rows, 512), dtype=np.uint8)}
        constants = {"b": rng.integers(-128, 128, (512, 512), np.int8), "zero": np.uint8(7)}
        product = single_node_model("MatMulInteger", feed, initializers=constants).SerializeToString()
        yield f"MatMulInteger {rows}x512x512", product, product, feed
    for name in NAMES if os.environ.get("CELLFUSE_SHARED") else ():
        case = model_case(name)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(case.path.read_bytes())  # the quantiser writes beside its input
            quantize_dynamic(path, path, op_types_to_quantize=["MatMul", "LSTM"])
            yield name, path.read_bytes(), case.path.read_bytes(), case.feed


def distance(first: Run, second: Run) -> str:
    return f"{max(np.abs(a - b).max() for a, b in zip(first(), second(), strict=True)):.1e}"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    header = ["cellfuse", "onnxruntime", "speed-up", "difference", "quantising"]
    print_row("case", header)
    print_row("-", ["-:"] * len(header))
    for name, model, original, feed in cases():
        ours, theirs = open_cellfuse(model, feed, 1), open_onnxruntime(model, feed, 1)
        distances = distance(ours, theirs), distance(theirs, open_onnxruntime(original, feed, 1))
        our_time, their_time = race({"ours": ours, "theirs": theirs}).values()
        print_row(
            name, [f"{our_time:,.1f}", f"{their_time:,.1f}", f"{their_time / our_time:.2f}", *distances]
        )
