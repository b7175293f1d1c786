"""Fine-tunes a tagger's weights with Adam, and writes it back as .onnx.

    python examples/finetune_tagger.py OUT.onnx [--model MODEL.onnx] [--steps 200]

The task is made up: a word's tag is whether the word before it is odd, and the word after it, modulo 3.
So both directions of the GRU have to learn. For your own data, replace `make_batch`.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import cellfuse

VOCABULARY, PADDING_LABEL = 50, -100
BATCH, LONGEST = 32, 16
RATE, MEAN_DECAY, SQUARE_DECAY = 0.02, 0.9, 0.999

Arrays = dict[str, np.ndarray]


def make_batch(rng: np.random.Generator) -> Arrays:
    lengths = rng.integers(1, LONGEST + 1, BATCH, dtype=np.int32)
    is_word = np.arange(LONGEST) < lengths[:, None]
    tokens = rng.integers(1, VOCABULARY, is_word.shape) * is_word
    around = np.pad(tokens, [(0, 0), (1, 1)])
    tags = around[:, :-2] % 2 * 3 + around[:, 2:] % 3
    return {"tokens": tokens, "lengths": lengths, "labels": np.where(is_word, tags, PADDING_LABEL)}


def held_out_batch() -> Arrays:
    return make_batch(np.random.default_rng(1))


def finetune(proto: onnx.ModelProto, steps: int) -> None:
    """Changes the model's float initializers in place."""
    tensors = {x.name: x for x in proto.graph.initializer if x.data_type == onnx.TensorProto.FLOAT}
    weights = {name: numpy_helper.to_array(tensor).copy() for name, tensor in tensors.items()}
    means, squares = ({name: np.zeros_like(w) for name, w in weights.items()} for _ in range(2))
    trainer = cellfuse.compile(proto).grad(of="loss", wrt=list(weights))
    rng, held_out = np.random.default_rng(0), held_out_batch()
    print(f"loss before: {trainer(held_out | weights)['loss']:.6f}")
    for step in range(1, steps + 1):
        results = trainer(make_batch(rng) | weights)  # the weights are fed, so nothing is compiled again
        rate = RATE * (1 - SQUARE_DECAY**step) ** 0.5 / (1 - MEAN_DECAY**step)
        for name in weights:
            gradient = results[f"{name}_grad"]
            means[name] += (1 - MEAN_DECAY) * (gradient - means[name])
            squares[name] += (1 - SQUARE_DECAY) * (gradient**2 - squares[name])
            weights[name] -= rate * means[name] / (np.sqrt(squares[name]) + 1e-8)
    print(f"loss after: {trainer(held_out | weights)['loss']:.6f}")
    for name, tensor in tensors.items():
        tensor.CopyFrom(numpy_helper.from_array(weights[name], name))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", type=Path, default=Path(__file__).with_name("tagger.onnx"))
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    model = onnx.load(arguments.model)
    finetune(model, arguments.steps)
    onnx.save(model, arguments.output)
    print(f"wrote {arguments.output}")
