"""The example model, with a valid feed."""

from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"
TAGGER = EXAMPLES / "tagger.onnx"


def tagger_feed(lengths=(6, 1, 4), seed=0):
    rng, shape = np.random.default_rng(seed), (len(lengths), max(lengths))
    padding = np.arange(shape[1]) >= np.array(lengths)[:, None]
    return {
        "tokens": rng.integers(50, size=shape),
        "lengths": np.int32(lengths),
        "labels": np.where(padding, -100, rng.integers(7, size=shape)),
    }
