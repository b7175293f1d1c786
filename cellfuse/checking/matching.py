"""What it means for two engines' outputs to match."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cellfuse.checking.report import Comparison
from cellfuse.frontend import OnnxModel, load
from cellfuse.ir.graph import BFLOAT16, FLOAT16, is_float
from cellfuse.model import Model
from cellfuse.options import Options

TOLERANCE = 1e-4
HALF_TOLERANCES = {FLOAT16: 1e-2, BFLOAT16: 5e-2}
QUANTISED_TOLERANCE = 2e-2  # a value that rounds the other way moves by a whole step of its scale

ALLOWED_RATIO = 4
# The float64 reference shares our importer. An engine that is this much further from it than float32
# rounding puts us is computing something else, and that must not pass as our being the more exact.
MAX_ROUNDING_RATIO = 1000

_KEEPS_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def default_tolerance(model: OnnxModel) -> float:
    dtypes = [x.dtype for x in model.inputs + model.outputs] + [
        x.dtype for x in model.body.initializers.values()
    ]
    loose = [tolerance for dtype, tolerance in HALF_TOLERANCES.items() if dtype in dtypes]
    if any("Quantize" in node.op_type for node in _nodes(model.proto.graph)):
        loose.append(QUANTISED_TOLERANCE)
    return max([TOLERANCE, *loose])


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Equal infinities, or two NaNs, are no distance apart. A NaN is infinitely far from a number."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gap = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))


@dataclass
class Matcher:
    """Compares the outputs of one model on one feed. The references are run only if they are needed."""

    model: OnnxModel
    feed: Mapping[str, np.ndarray]
    atol: float
    rtol: float

    def _reference(self, model: OnnxModel, float64: bool) -> dict[str, np.ndarray]:
        return Model(model, "numpy", Options(float64=float64))(self.feed)

    @cached_property
    def exact(self) -> dict[str, np.ndarray]:
        return self._reference(self.model, float64=True)

    @cached_property
    def rounded(self) -> dict[str, np.ndarray]:
        return self._reference(self.model, float64=False)

    def _close(self, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        size = np.nan_to_num(np.abs(theirs.astype(np.float64)), posinf=0)
        return np.asarray(_distance(ours, theirs) <= self.atol + self.rtol * size)

    def compare(self, name: str, ours: np.ndarray, theirs: np.ndarray) -> Comparison:
        if ours.shape != theirs.shape or (is_float(ours.dtype), is_float(theirs.dtype)).count(True) == 1:
            found, wanted = (f"{x.dtype} {list(x.shape)}" for x in (ours, theirs))
            return Comparison(name, False, f"is {found}, where {wanted} is expected")
        largest = float(_distance(ours, theirs).max(initial=0))
        agree = self._close(ours, theirs) if is_float(ours.dtype) else np.asarray(ours == theirs)
        if agree.all():
            return Comparison(name, True, f"largest difference {largest:.2g}", largest)
        if is_float(ours.dtype):
            ok, remark = self._by_float64(name, ours, theirs)
        else:
            agree = agree | self._near_ties(name, ours, theirs)
            ok, remark = bool(agree.all()), "only at near-ties" if agree.all() else "integers must be equal"
        if ok:
            return Comparison(name, True, f"largest difference {largest:.2g}, {remark}", largest)
        index = tuple(int(i) for i in np.unravel_index(agree.argmin(), agree.shape))
        summary = (
            f"{agree.size - agree.sum()} of {agree.size} elements differ, by up to {largest:.3g}; "
            f"at {list(index)} it is {ours[index]!s}, not {theirs[index]!s}; {remark}"
        )
        return Comparison(name, False, summary, largest, index)

    def _by_float64(self, name: str, ours: np.ndarray, theirs: np.ndarray) -> tuple[bool, str]:
        """Long recurrences amplify rounding, so that no two float32 engines agree to a fixed tolerance."""
        exact = self.exact[name]
        if exact.shape != ours.shape:
            return False, "its shape depends on rounding"
        own, other, plain = (float(_distance(x, exact).max()) for x in (ours, theirs, self.rounded[name]))
        ok = (
            np.isfinite(other)
            and own <= ALLOWED_RATIO * other
            and other <= MAX_ROUNDING_RATIO * max(own, plain)
        )
        return bool(ok), f"from float64 cellfuse is {own:.2g} and the other side {other:.2g}"

    def _near_ties(self, name: str, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """Where two choices of an ArgMax, ArgMin or TopK have scores that match."""
        producers = {output: node for node in self.model.proto.graph.node for output in node.output}
        while (node := producers.get(name)) and node.op_type in _KEEPS_VALUES:
            name = node.input[0]
        if node is None or node.op_type not in ("ArgMax", "ArgMin", "TopK") or name != node.output[-1]:
            return np.zeros(ours.shape, bool)
        exposed = copy.deepcopy(self.model.proto)
        del exposed.graph.output[:]
        exposed.graph.output.add(name=node.input[0]).type.tensor_type.elem_type = 1  # only a hint
        scores = self._reference(load(exposed), float64=True)[node.input[0]]
        axis = next((a.i for a in node.attribute if a.name == "axis"), -1 if node.op_type == "TopK" else 0)
        shape = list(scores.shape)
        shape[axis] = -1
        picks = [x.astype(np.int64).reshape(shape) for x in (ours, theirs)]
        if any(x.min() < 0 or x.max() >= scores.shape[axis] for x in picks):
            return np.zeros(ours.shape, bool)
        return self._close(*(np.take_along_axis(scores, x, axis) for x in picks)).reshape(ours.shape)
