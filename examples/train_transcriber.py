"""Trains a cell of its own with CTC, writes it as .onnx, checks the file, and streams it frame by frame.

    python examples/train_transcriber.py OUT.onnx [--steps 300]

The task is made up: each letter sounds for two to four noisy frames, and a pause follows it. The loss is told
the letters, but not when they sound. For your own data, replace `make_batch`.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import cellfuse
from cellfuse import nn

LETTERS = "-abcde"  # the first is CTC's blank, and sounds like a pause
FEATURES, HIDDEN, BATCH, WORD = 8, 32, 16, 5
RATE, MEAN_DECAY, SQUARE_DECAY = 0.02, 0.9, 0.99

Arrays = dict[str, Any]


def make_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Frames as [time, batch, features], the number of frames in each row, and each row's letters."""
    words = rng.integers(1, len(LETTERS), (BATCH, WORD))
    sounds, lengths = np.zeros((5 * WORD, BATCH), int), np.zeros(BATCH, int)
    for row, word in enumerate(words):
        spoken = [sound for letter in word for sound in [letter] * rng.integers(2, 5) + [0]]
        sounds[: len(spoken), row], lengths[row] = spoken, len(spoken)
    frames = np.eye(FEATURES)[sounds] + rng.normal(0, 0.1, (*sounds.shape, FEATURES))
    return frames.astype(np.float32), lengths, words


def network(w: Arrays, frames: Any, h: Any) -> Arrays:
    """A gated cell with a layer norm, which ONNX has no operator for."""

    def cell(h: Any, x: Any) -> tuple[Any, Any]:
        gate, candidate = np.split(nn.layer_norm(x @ w["input"] + h @ w["state"]), 2, axis=1)
        h = h + nn.sigmoid(gate) * (np.tanh(candidate) - h)
        return h, h

    last, states = cellfuse.scan(cell, h, frames)
    return {"log_probs": nn.log_softmax(states @ w["output"]), "next_h": last}


def loss(w: Arrays, frames: Any, lengths: Any, words: Any) -> Any:
    log_probs = network(w, frames, np.zeros((BATCH, HIDDEN), np.float32))["log_probs"]
    return nn.ctc_loss(log_probs, words, lengths, np.full(BATCH, WORD))


@cellfuse.jit
def adam_step(w: Arrays, means: Arrays, squares: Arrays, count: int, batch: Any) -> Any:
    value, gradients = cellfuse.value_and_grad(loss)(w, *batch)
    means = {name: MEAN_DECAY * means[name] + (1 - MEAN_DECAY) * gradients[name] for name in w}
    squares = {name: SQUARE_DECAY * squares[name] + (1 - SQUARE_DECAY) * gradients[name] ** 2 for name in w}
    rate = RATE * (1 - SQUARE_DECAY**count) ** 0.5 / (1 - MEAN_DECAY**count)
    w = {name: w[name] - rate * means[name] / (np.sqrt(squares[name]) + 1e-8) for name in w}
    return w, means, squares, value


def train(steps: int) -> Arrays:
    rng = np.random.default_rng(0)
    shapes = {
        "input": (FEATURES, 2 * HIDDEN),
        "state": (HIDDEN, 2 * HIDDEN),
        "output": (HIDDEN, len(LETTERS)),
    }
    w = {name: rng.standard_normal(shape, np.float32) / shape[0] for name, shape in shapes.items()}
    means = squares = {name: np.zeros_like(x) for name, x in w.items()}
    for count in range(1, steps + 1):
        w, means, squares, value = adam_step(w, means, squares, count, make_batch(rng))
        if count % 100 == 0:
            print(f"step {count}: loss {value:.3f}")
    return w


def transcribe(stream: cellfuse.Stream, frames: np.ndarray) -> str:
    """Takes one frame at a time. Repeats of a letter count once, unless a blank parts them."""
    stream.reset()
    best = [stream.step({"frames": frame[None, None]})["log_probs"].argmax() for frame in frames]
    return "".join(LETTERS[n] for n, _ in itertools.groupby(best) if n)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    w = train(arguments.steps)

    def transcriber(frames: Any, h: Any) -> Arrays:
        return network(w, frames, h)

    frames, lengths, words = make_batch(np.random.default_rng(1))
    example = frames[:, :1], np.zeros((1, HIDDEN), np.float32)
    onnx.save(cellfuse.to_onnx(transcriber, *example, dynamic_axes={"frames": {0: "T"}}), arguments.output)
    cellfuse.check(arguments.output).raise_for_failure()

    stream = cellfuse.compile(arguments.output).stream()
    heard = [transcribe(stream, frames[:length, row]) for row, length in enumerate(lengths)]
    said = ["".join(LETTERS[n] for n in word) for word in words]
    print(f"said  {' '.join(said)}\nheard {' '.join(heard)}")


if __name__ == "__main__":
    main()
