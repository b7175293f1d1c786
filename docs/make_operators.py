"""Writes operators.md from the operator table: python docs/make_operators.py"""
# Rows of Markdown tables cannot be wrapped.
# ruff: noqa: E501

from pathlib import Path

import onnx

import cellfuse.frontend.operators.all  # noqa: F401 (fills the table)
from cellfuse.frontend.table import OWN_DOMAIN, TABLE

PAGE = Path(__file__).with_name("operators.md")
FUNCTIONS_HEADING = "## Operators that come by expansion"

FAMILIES = {
    "recurrent": "Recurrent cells",
    "losses": "Losses",
    "gradient": "Gradients",
    "branches": "Control flow",
    "loops": "Control flow",
    "sequences": "Sequences",
    "pointwise": "Arithmetic, logic and activations",
    "reductions": "Reductions and ordering",
    "products": "Products",
    "windows": "Convolution and pooling",
    "norms": "Normalisation",
    "shapes": "Shapes and views",
    "slicing": "Shapes and views",
    "indexing": "Indexing",
    "scatters": "Indexing",
    "resize": "Resizing",
    "signal": "Fourier transforms",
    "sampling": "Resizing",
    "fused": "Fused by onnxruntime",
    "qlinear": "Quantisation",
    "random": "Random numbers",
    "quantised": "Quantisation",
}

INTRODUCTION = """\
# Operators

<!-- Written by docs/make_operators.py. Edit that, or the table, and run it. -->

Each operator below runs on every target, at every opset from 7 on that defines it. Loading a model with any
other operator, element type or attribute value raises one `UnsupportedError` that lists all such nodes.
"""

BEHAVIOUR = """\
## Types

| Types | Support |
|---|---|
| float32, float64, bool, and signed or unsigned integers of 8 to 64 bits | everywhere ONNX allows them |
| float16, bfloat16 | each node computes in float32 and rounds its results, so a cell's state stays in float32 |
| sequences | inside the graph, but not as the model's inputs or outputs |
| strings, complex numbers, optionals, 8-bit floats, types of under 8 bits | not supported |

## Numbers

DFT and STFT compute in float64. Integers wrap, in arithmetic on sizes too, and one that is divided by zero gives 0.
ReduceMean of integers truncates, and never overflows.

Compiled code flushes float32 denormals to zero, except in two places, which it computes in float64 and so more slowly:

- A value that a tiny constant keeps from zero, as in `Log(x + 1e-38)`. A float64 denormal in that role is an `UnsupportedError`.
- Whatever lies between an exponential and a logarithm, as in `Log(ReduceMean(Softmax(x)))`. That does not apply if an ordinary
  constant is added on the way, nor to the usual spellings of a log-softmax, a log-sigmoid or a log-sum-exp, which are exact in float32.

A constant scale or shift after a product is folded into its weights, which changes the last bit. That is never done
before a step function: rounding, a cast to an integer, a comparison, Mod, Sign, ArgMax, TopK or quantisation.

## Files from onnxruntime's tools

Files from `quantize_dynamic`, and from `quantize_static` in either format, run with 8-bit products where the processor has them.
So do files that onnxruntime saved at `ORT_ENABLE_EXTENDED` or below, unless it fused a transformer's attention or embeddings. A file saved at
`ORT_ENABLE_ALL` may hold layouts for one processor, which are refused. [Random numbers](python.md#random-numbers) describes the random operators.

## Control flow

| In the file | Compiled as |
|---|---|
| If on sizes or on small integer inputs, such as a sample rate | the branch taken; the other gets its own variant when a call needs it |
| If on computed data | a branch inside the code; if the branches differ in shape, one variant each |
| Scan, or a Loop whose condition only compares counters with sizes | a scan, fused like a GRU node |
| A counted Loop that appends to a sequence, joins by Concat or assigns `out[t] = y` | the same scan, which writes each step once |
| Loop with a real stopping condition | a while loop; with a gradient it runs twice, and so may one with scan outputs of over 32 MiB, first to count the steps |
| Loop or Scan in which a shape changes from step to step | unrolled, so each length compiles anew |
| A size computed from data, as in a Slice up to the longest length | the end of a segment: the code up to there runs first, and hands its values on to the rest |

## Differences from onnxruntime

cellfuse follows onnxruntime where the standard is silent: a row of length 0 ends in a zero state, `clip`
spares LSTM's cell state, and a Loop obeys its body's condition even if it has no condition input. It differs here:

| Case | onnxruntime | cellfuse |
|---|---|---|
| `layout=1`, float64 cells, empty batches and sequences | refuses or aborts for some cells | computed |
| NaN in a real step of a GRU or LSTM | a finite result | NaN in that row |
| `clip` of 0 or less, `input_forget` above 1, an unknown `reduction` | runs some of them | `ModelError` |
| Affine or ScaledTanh in a cell without its parameters | takes them as 0 | `ModelError` |
| ThresholdedRelu in a cell without alpha | takes alpha as 0 | takes it as 1 |
| A negative label that is not `ignore_index` | wraps around | `InputError` |
| A log-probability or loss near 0 | rounds to 0 | keeps its relative accuracy |
| `Log` of `Sigmoid` or of `1 - Sigmoid`, as PyTorch exports BCEWithLogitsLoss | infinite for large logits | finite, as in PyTorch |
| `Log` of `Softmax` | infinite for logits more than 104 apart | finite, as LogSoftmax is |
| `Log` of `ReduceSum` of `Exp` | infinite if a term is above 88, or all are below -104 | finite, as ReduceLogSumExp is |
| An integer ReduceSum or ReduceProd that its type cannot hold | gives the largest value | wraps, as NumPy does |
| A float Conv or Gemm between DequantizeLinear and QuantizeLinear | may quantise its weights too | computed as the file says |
| DynamicQuantizeLSTM on several threads | gives each thread's rows their own range | as onnxruntime on one thread |
| A chain of float16 nodes | may skip the rounding between them | rounds after each node |
| A dilated AveragePool with `ceil_mode` and `count_include_pad` whose last window overhangs | contradicts ONNX's own test | `UnsupportedError` |

[Limits](limits.md) lists the largest graphs, tensors and loops that are taken.

## ONNX's backend interface

`cellfuse.backend` has `prepare`, `run_model`, `run_node` and `supports_device`, so it can be passed to
`onnx.backend.test.BackendTest`. The device is `"CPU"` or `"CUDA"`, and `target=` picks any other target.

```python
import numpy as np
import onnx

from cellfuse import backend

(y,) = backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [np.float32([-1, 2])])
assert y.tolist() == [0, 2]
```

`pytest tests/frontend/test_node_suite.py` runs ONNX's node tests through it. Of the 2,228 in onnx 1.24,
1,899 pass on `numpy` and on `cpu`, and 316 raise `UnsupportedError`. Ten tests of Bernoulli and Dropout run, but expect
NumPy's own draws. The other three (`test_dft_inverse`, its
`_opset19` twin and `test_attention_4d_causal_fp16_expanded`) miss their tolerance because of rounding error in
their expected values; cellfuse's results are at least as near to float64 as those.
"""


def table() -> str:
    rows: dict[str, list[str]] = {family: [] for family in FAMILIES.values()}
    notes = []
    for (domain, op_type), entries in sorted(TABLE.items()):
        if domain == OWN_DOMAIN:
            continue
        name = f"{domain}.{op_type}" if domain else op_type
        rows[FAMILIES[entries[0].function.__module__.rpartition(".")[2]]].append(name)
        notes += [f"| {name} | {entry.note} |\n" for entry in entries if entry.note]
    families = "".join(f"| {family} | {', '.join(names)} |\n" for family, names in rows.items())
    return f"| Family | Operators |\n|---|---|\n{families}\n| Operator | Note |\n|---|---|\n{''.join(notes)}"


def functions() -> str:
    names = sorted(
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if schema.domain == ""
        and (schema.has_function or schema.has_context_dependent_function)
        and ("", schema.name) not in TABLE
    )
    return (
        f"{FUNCTIONS_HEADING}\n\nA model's own functions are inlined, and so is every other operator that "
        f"ONNX defines as a function.\nWith onnx {onnx.__version__} those are: {', '.join(names)}.\n"
    )


def page() -> str:
    return "\n".join([INTRODUCTION, table(), BEHAVIOUR, functions()])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
