"""Text-to-speech models, whose sizes come from data: python -m benchmarks.voices FILE...

Each file is a Piper voice (rhasspy/piper-voices) or Kokoro (onnx-community/Kokoro-82M-v1.0-ONNX), both on the
Hugging Face hub. A fresh process with an empty cache speaks five sentences of different lengths on one
thread, and then races onnxruntime on each. Without a file, this times decoding loops that are cut short.

Kokoro's waveform is ill-conditioned, so its difference is large. The quantised one may differ in length too.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

import cellfuse
from benchmarks.cpu import print_row
from benchmarks.engines import Feed, onnxruntime_session, open_cellfuse, race
from cases.building import make_model, node

LENGTHS = 41, 23, 67, 95, 131  # tokens
NOISE, NO_NOISE = np.float32([0.667, 1, 0.8]), np.float32([0, 1, 0])


def sentence(model: cellfuse.Model, length: int, scales: np.ndarray) -> Feed:
    """Random phonemes. Kokoro's voices are separate files, so its style is random too."""
    rng = np.random.default_rng(length)
    if "style" in [x.name for x in model.get_inputs()]:
        style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
        tokens = np.r_[0, rng.integers(43, 69, length - 2), 0]
        return {"input_ids": tokens[None], "style": style, "speed": np.ones(1, np.float32)}
    tokens = np.where(np.arange(length) % 2, 0, rng.integers(14, 39, length))
    tokens[0], tokens[-1] = 1, 2
    return {"input": tokens[None], "input_lengths": np.array([length]), "scales": scales}


def speak(path: Path) -> None:
    with tempfile.TemporaryDirectory() as os.environ["CELLFUSE_CACHE"]:
        start, ends = time.perf_counter(), []
        model = cellfuse.compile(path, "cpu", threads=1)
        for length in LENGTHS:
            model.run(None, sentence(model, length, NOISE))
            ends.append(
                (time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
            )
        print(f"\n{path.name}: the first sentence after {ends[0][0]:.1f} s and {ends[0][1]:.2f} GB,", end=" ")
        print(f"all five after {ends[-1][0]:.1f} s and {ends[-1][1]:.2f} GB\n")
        session = onnxruntime_session(path.read_bytes(), 1)
        print_row("tokens", ["samples", "difference", "cellfuse ms", "onnxruntime", "speed-up"])
        print_row("-", ["-:"] * 5)
        for length in LENGTHS:
            feed = sentence(model, length, NO_NOISE)
            runs = {"ours": partial(model.run, None, feed), "theirs": partial(session.run, None, feed)}
            ours, theirs = (run()[0] for run in runs.values())
            difference = f"{np.abs(ours - theirs).max():.1e}" if ours.shape == theirs.shape else "in length"
            ours_ms, theirs_ms = (x / 1000 for x in race(runs, bursts=2).values())
            times = [f"{ours_ms:.0f}", f"{theirs_ms:.0f}", f"{theirs_ms / ours_ms:.2f}"]
            print_row(str(length), [f"{ours.size:,}", difference, *times])


def decoder(is_cut: bool, hidden: int, steps: int = 100) -> ModelProto:
    """A loop that feeds on its own output. The cut keeps as many steps as have a positive first element."""
    declare = helper.make_tensor_value_info
    step = [node("MatMul", "h w", "product"), node("Tanh", "product", "new"), node("Neg", "new", "y")]
    flags = declare("i", TensorProto.INT64, []), declare("go", TensorProto.BOOL, [])
    h, new, y = (declare(name, TensorProto.FLOAT, [1, hidden]) for name in ("h", "new", "y"))
    body = helper.make_graph(step, "step", [*flags, h], [flags[1], new, y])
    nodes = [node("Loop", "steps yes start", "last out", body=body)]
    cut = [
        node("Slice", "out zero one two", "firsts"),
        node("Greater", "firsts level", "is_kept"),
        node("Cast", "is_kept", "kept", to=TensorProto.INT64),
        node("ReduceSum", "kept", "count", keepdims=0),
        node("Reshape", "count one", "n"),
        node("Slice", "out zero n zero", "cut"),
    ]
    w = np.random.default_rng(0).normal(0, 2 / hidden**0.5, (hidden, hidden)).astype(np.float32)
    constants = {"w": w, "steps": np.int64(steps), "yes": True, "level": np.float32(0)}
    constants |= {"zero": [0], "one": [1], "two": [2]}
    inputs = {"start": (np.float32, [1, hidden])}
    return make_model(nodes + cut * is_cut, inputs, ["cut" if is_cut else "out"], constants)


def cut_short(hidden: int) -> None:
    feed = {"start": np.ones((1, hidden), np.float32)}
    runs = {
        str(is_cut): open_cellfuse(decoder(is_cut, hidden).SerializeToString(), feed, 1)
        for is_cut in (False, True)
    }
    whole, cut = race(runs, bursts=100, seconds=0.001).values()
    print(f"100 steps of {hidden} units take {whole:.1f} us, and {cut:.1f} us if cut: {cut / whole - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    files = parser.parse_args().files
    for file in files:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(speak, file).result()
    for hidden in () if files else (128, 256, 512):
        cut_short(hidden)
