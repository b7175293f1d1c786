"""What a `torch.nn.LSTM`, `GRU` or `RNN` computes, as a function of traced arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse.frontend.operators.recurrent import Cell, Weights
from cellfuse.frontend.python.array import TracedArray, value_of, widened
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import FLOAT32, FLOAT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim
from cellfuse.nn.dropping import dropping
from cellfuse.nn.operation import floats, named
from cellfuse.nn.ragged import Ragged
from cellfuse.nn.stacks import GATE_ORDERS, cell_of, run_stack


@dataclass(frozen=True)
class Layer:
    """The fields are the module's attributes, and whether autocast is on."""

    mode: str  # LSTM, GRU, RNN_TANH or RNN_RELU
    input_size: int
    hidden_size: int
    proj_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    bidirectional: bool
    autocast: bool

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def output_size(self) -> int:
        return self.proj_size or self.hidden_size

    def __call__(
        self,
        input: Any,
        hx: Any,
        weights: Any,
        dropout: Any,
        batch_sizes: Any = None,
        sorted_indices: Any = None,
        unsorted_indices: Any = None,
    ) -> tuple[Any, Any]:
        """Gives the output and the final state. The last three arguments are a packed input's."""
        with named(self.mode.partition("_")[0], "cellfuse.torch"):
            dtype = floats(value_of(weights[0]), "the first weight").dtype
            x, ragged = self._read(input, "input", dtype), None
            ranks = (2, 3) if batch_sizes is None else (2,)
            fits = x.rank in ranks and scope.equal(x.shape[-1], self.input_size, assume=True)
            require(
                fits,
                f"input is {list(x.shape)}, but must have {' or '.join(map(str, ranks))} axes, "
                f"with input_size, {self.input_size}, as the last",
            )
            is_batched, time = x.rank == 3 or batch_sizes is not None, int(self.batch_first and x.rank == 3)
            require(x.shape[time] != 0, "input has no steps")
            if batch_sizes is None:
                x = ops.move_axis(x, time, 0) if is_batched else ops.unsqueeze(x, 1)
                rows = x.shape[1]
            else:
                (rows,) = value_of(sorted_indices).shape
                ragged = Ragged(_counts(value_of(batch_sizes), x.shape[0]), x.shape[0], rows, "input")
            initial = self._initial(hx, rows, is_batched, dtype)
            if ragged and hx is not None:
                initial = [
                    ops.gather(state, [_order(sorted_indices, "sorted_indices", rows)], 1)
                    for state in initial
                ]
            cells = list(self._cells(iter(weights), dtype))
            y, finals = run_stack(cells, self.directions, x, initial, _dropping(dropout), ragged)
            if ragged:
                places = _order(unsorted_indices, "unsorted_indices", rows)
                finals = [ops.gather(state, [places], 1) for state in finals]
            elif is_batched:
                y = ops.move_axis(y, 0, time)
            else:
                y, *finals = (ops.squeeze(value, 1) for value in (y, *finals))
            output, *state = (TracedArray(ops.cast(value, dtype)) for value in (y, *finals))
            return output, tuple(state) if self.mode == "LSTM" else state[0]

    def _read(self, array: Any, name: str, dtype: np.dtype, shape: Sequence[Dim] | None = None) -> Value:
        """An argument in the type of the arithmetic. Under autocast, earlier layers give narrower types."""
        require(type(array) is TracedArray, f"{name} must be a tensor")
        x = floats(value_of(array), name)
        is_convertible = self.autocast and FLOAT64 not in (x.dtype, dtype)
        require(x.dtype == dtype or is_convertible, f"{name} is {x.dtype}, but the weights are {dtype}")
        if shape is not None:
            require(scope.same_shape(x.shape, shape), f"{name} is {list(x.shape)}, but must be {list(shape)}")
        return widened(x)

    def _initial(self, hx: Any, rows: Dim, is_batched: bool, dtype: np.dtype) -> list[Value]:
        count, is_lstm = self.num_layers * self.directions, self.mode == "LSTM"
        sizes = (
            {"hx[0]": self.output_size, "hx[1]": self.hidden_size} if is_lstm else {"hx": self.hidden_size}
        )
        if hx is None:
            wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
            return [ops.full((count, rows, size), 0, wide) for size in sizes.values()]
        is_pair = isinstance(hx, tuple | list | TracedArray) and len(hx) == 2 if is_lstm else True
        require(is_pair, "hx must be a pair of tensors, (h_0, c_0)")
        return [
            ops.reshape(self._read(x, name, dtype, (count, *[rows] * is_batched, size)), (count, rows, size))
            for (name, size), x in zip(sizes.items(), hx if is_lstm else [hx], strict=True)
        ]

    def _cells(self, weights: Iterator[Any], dtype: np.dtype) -> Iterator[Cell]:
        kind, _, activation = self.mode.lower().partition("_")
        width = len(GATE_ORDERS[kind]) * self.hidden_size

        def weight(name: str, *shape: int) -> Value:
            layer, is_reversed = divmod(index, self.directions)
            name += f"_l{layer}" + "_reverse" * is_reversed
            return ops.move_axis(self._read(next(weights), name, dtype, shape), 0, -1)

        for index in range(self.num_layers * self.directions):
            features = self.input_size if index < self.directions else self.directions * self.output_size
            w = Weights(
                weight("weight_ih", width, features),
                weight("weight_hh", width, self.output_size),
                weight("bias_ih", width) if self.bias else None,
                weight("bias_hh", width) if self.bias else None,
            )
            projection = weight("weight_hr", self.proj_size, self.hidden_size) if self.proj_size else None
            yield cell_of(kind, w, activation, projection)


_REPACK = "make the input with pack_padded_sequence or pack_sequence"


def _order(indices: Any, name: str, rows: Dim) -> Value:
    return ops.bounded(value_of(indices), 0, rows - 1, f"one of input.{name}", _REPACK)


def _counts(batch_sizes: Value, total: Dim) -> Value:
    """The rows of each step, with a check that they are those of the data."""
    counts = ops.bounded(batch_sizes, 1, total, "one of input.batch_sizes", _REPACK)
    return counts + (
        ops.bounded(ops.sum(counts), total, total, "the sum of input.batch_sizes", _REPACK) - total
    )


def _dropping(ratio: Any) -> Callable[[Value, int], Value]:
    if ratio == 1:  # which PyTorch allows
        return lambda x, _: x * 0
    return dropping(0 if ratio is None else ratio, "dropout", None, True)
