"""What it means for two engines' outputs to match."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.base.options import Options
from cellfuse.frontend.onnx import OnnxModel, load
from cellfuse.frontend.onnx.reading import graphs
from cellfuse.frontend.tensors import DTYPES
from cellfuse.ir.graph import BFLOAT16, FLOAT16, is_float
from cellfuse.model import Model
from cellfuse.tools.check.report import Comparison

TOLERANCE = 1e-4
HALF_TOLERANCES = {FLOAT16: 1e-2, BFLOAT16: 5e-2}
QUANTISED_TOLERANCE = 2e-2  # a value that rounds the other way moves by a whole step of its scale
PRECISION_TOLERANCES = {"int8": QUANTISED_TOLERANCE} | {x.name: n for x, n in HALF_TOLERANCES.items()}

ALLOWED_RATIO = 4
# The float64 reference shares our importer. An engine that is this much further from it than float32
# rounding puts us is computing something else, and that must not pass as our being the more exact.
MAX_ROUNDING_RATIO = 1000
# Saved outputs and another file may differ on purpose, so they get less benefit of the doubt.
MAX_FOREIGN_RATIO = 32
_UNDECIDED_RATIO = 100  # once rounding errors grow at every step, their ratio is a matter of luck
_LEAST_SLICE = 16  # elements, so that a slice is not accurate by chance
_SPREAD = 32  # times the median of an output's magnitudes: the most that counts as its usual range
_PEER_RATIO = 1000  # times the largest element that differs: beyond it, an element is of another kind
_ROUNDED_PEER_RATIO = 100  # less under a precision, since far more elements then differ
_EPSILON = float(np.finfo(np.float32).eps)

_DIVERGES = "float32 itself diverges from float64 here,"
_KEEPS_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def _op_types(model: OnnxModel) -> set[str]:
    return {node.op_type for graph in graphs(model.proto.graph) for node in graph.node}


def is_quantised(model: OnnxModel) -> bool:
    return any("Quantize" in kind or kind.startswith(("QLinear", "QGemm")) for kind in _op_types(model))


def default_tolerance(model: OnnxModel, precision: str | None = None) -> float:
    """The tolerance for the types that the model computes in. Weights only stored as halves are exact."""
    nodes = [node for graph in graphs(model.proto.graph) for node in graph.node]
    casts = [node for node in nodes if node.op_type == "Cast"]
    used = {name for node in nodes if node.op_type != "Cast" for name in node.input}
    dtypes = [x.dtype for x in model.inputs + model.outputs]
    dtypes += [x.dtype for name, x in model.body.initializers.items() if name in used]
    dtypes += [DTYPES[a.i] for node in casts for a in node.attribute if a.name == "to" and a.i in DTYPES]
    loose = [tolerance for dtype, tolerance in HALF_TOLERANCES.items() if dtype in dtypes]
    if is_quantised(model):
        loose.append(QUANTISED_TOLERANCE)
    return max([PRECISION_TOLERANCES[precision] if precision else TOLERANCE, *loose])


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The absolute difference. It is 0 for equal infinities or two NaNs, and infinite for one NaN."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gap = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))


def _magnitudes(array: np.ndarray) -> np.ndarray:
    """The absolute values, with 0 for those that are not finite."""
    return np.nan_to_num(np.abs(array.astype(np.float64)), posinf=0)


def _peak(array: np.ndarray) -> float:
    return float(_magnitudes(array).max(initial=0))


def peers_of_differing(values: np.ndarray, agree: np.ndarray, ratio: int = _PEER_RATIO) -> np.ndarray:
    """Marks the elements whose rounding tells about that of the differing ones. A mask's -1e9 does not."""
    sizes = _magnitudes(values)
    return np.asarray((sizes / ratio <= sizes.max(initial=1, where=~agree)) | agree.all())


def with_error(comparison: Comparison, ours: np.ndarray, theirs: np.ndarray) -> Comparison:
    """Adds the root mean square of the differences, as a share of that of the expected values."""
    if ours.shape != theirs.shape or not is_float(ours.dtype):
        return comparison
    gap, sizes = distance(ours, theirs), _magnitudes(theirs)
    peers = peers_of_differing(theirs, gap <= TOLERANCE * sizes)
    error = float(np.linalg.norm(gap[peers]) / (np.linalg.norm(sizes[peers]) or 1))
    return replace(comparison, summary=f"error {error:.2g}, {comparison.summary}", error=error)


def slices(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yields, for each axis that may be time, the arrays with a row for each of its positions."""
    shape = arrays[0].shape
    for axis, size in enumerate(shape):
        if size > 1 and arrays[0].size // size >= _LEAST_SLICE:
            yield [np.moveaxis(x, axis, 0).reshape(size, -1) for x in arrays]


@dataclass
class Matcher:
    """Compares the outputs of one model on one feed. The references are run only if they are needed."""

    model: OnnxModel
    feed: Mapping[str, np.ndarray]
    atol: float
    rtol: float
    max_ratio: float = MAX_ROUNDING_RATIO
    is_rounded: bool = False  # our side has a precision

    def _reference(self, model: OnnxModel, float64: bool) -> dict[str, np.ndarray]:
        return Model(model, "numpy", Options(float64=float64))(self.feed)

    @cached_property
    def exact(self) -> dict[str, np.ndarray]:
        return self._reference(self.model, float64=True)

    @cached_property
    def rounded(self) -> dict[str, np.ndarray]:
        return self._reference(self.model, float64=False)

    @cached_property
    def _usual_tolerance(self) -> float:
        return default_tolerance(self.model)

    def _close(self, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        gap, size = distance(ours, theirs), _magnitudes(theirs)
        agree = np.asarray(gap <= self.atol + self.rtol * size)
        if (
            self.is_rounded
            and (usual := size[peers_of_differing(theirs, agree, _ROUNDED_PEER_RATIO) & (size > 0)]).size
        ):
            # A sum of rounded terms is no more exact for being small.
            agree |= gap <= self.atol + self.rtol * min(usual.max(), _SPREAD * np.median(usual))
        return agree

    def agreeing(self, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        return self._close(ours, theirs) if is_float(ours.dtype) else np.asarray(ours == theirs)

    def is_telling(self, expected: np.ndarray) -> bool:
        """Whether a model that computes nothing would fail. A few integers may well be 0, as a class is."""
        if is_float(expected.dtype):
            return _peak(expected) > min(self.atol, self._usual_tolerance)
        return bool(expected.any()) or 0 < expected.size < _LEAST_SLICE

    def compare(self, name: str, ours: np.ndarray, theirs: np.ndarray) -> Comparison:
        if ours.shape != theirs.shape or is_float(ours.dtype) != is_float(theirs.dtype):
            found, wanted = (f"{x.dtype} {list(x.shape)}" for x in (ours, theirs))
            return Comparison(name, "differs", f"is {found}, where {wanted} is expected")
        largest, agree = float(distance(ours, theirs).max(initial=0)), self.agreeing(ours, theirs)
        found_so_far = Comparison(
            name, "matches", f"largest difference {largest:.2g}", largest, telling=self.is_telling(theirs)
        )
        if agree.all():
            return found_so_far
        if not is_float(ours.dtype) and (agree := agree | self._near_ties(name, ours, theirs)).all():
            judged = replace(found_so_far, summary="only at near-ties")
        elif not self.exact[name].shape == self.rounded[name].shape == ours.shape:
            judged = replace(found_so_far, verdict="differs", summary="its shape depends on rounding")
        elif is_float(ours.dtype):
            judged = self._by_float64(found_so_far, ours, theirs, agree)
        else:
            judged = self._as_integers(found_so_far, ours, theirs)
        if judged.verdict != "differs":
            return replace(judged, summary=f"{found_so_far.summary}; {judged.summary}")
        index = tuple(int(i) for i in np.unravel_index(agree.argmin(), agree.shape))
        summary = (
            f"{agree.size - agree.sum()} of {agree.size} elements differ, by up to {largest:.3g}; "
            f"at {list(index)} it is {ours[index]!s}, not {theirs[index]!s}; {judged.summary}"
        )
        return replace(judged, summary=summary, index=index)

    def _as_integers(self, found: Comparison, ours: np.ndarray, theirs: np.ndarray) -> Comparison:
        exact, rounded = self.exact[found.output], self.rounded[found.output]
        own, other, plain = (int((x != exact).sum()) for x in (ours, theirs, rounded))
        if max(own, other) <= ALLOWED_RATIO * plain:
            return replace(
                found,
                verdict="undecided",
                summary=f"{_DIVERGES} in {plain} elements",
                telling=False,
                diverges=True,
            )
        return _blamed(found, own, other, "wrong elements")

    def _by_float64(
        self, found: Comparison, ours: np.ndarray, theirs: np.ndarray, agree: np.ndarray
    ) -> Comparison:
        """Judges floats that differ by their distance from float64, since recurrences amplify rounding."""
        exact, rounded = self.exact[found.output], self.rounded[found.output]
        # An FFT spreads the rounding of its loudest bin over all. Only a negative value may then be a mask.
        has_fft = not _op_types(self.model).isdisjoint(("DFT", "STFT"))
        peers = peers_of_differing(exact, agree & (exact < 0) if has_fft else agree)
        errors, sizes = (np.where(peers, x, 0) for x in (distance(rounded, exact), _magnitudes(exact)))
        own, other, plain = (float(distance(x, exact)[peers].max()) for x in (ours, theirs, rounded))
        sizes = np.full_like(sizes, sizes.max()) if has_fft else sizes
        # What diverges late in a sequence, or in a larger channel, is no excuse for a difference elsewhere.
        gaps = np.where(agree, 0, distance(ours, theirs))
        worst = [[x.max(1) for x in rows] for rows in slices(gaps, errors, sizes)]
        if not np.isfinite(own + other) or any(
            (gap > MAX_ROUNDING_RATIO * np.maximum(noise, _EPSILON * size)).any()
            for gap, noise, size in worst
        ):
            return _blamed(found, own, other)
        found = replace(found, is_near_rounding=max(own, other) <= MAX_FOREIGN_RATIO * plain)
        matches = own <= ALLOWED_RATIO * other and other <= self.max_ratio * max(own, plain)
        distances = f"from float64, cellfuse is {own:.2g} and the other side {other:.2g}"
        if self._close(rounded, exact).all():
            return replace(found, summary=distances) if matches else _blamed(found, own, other)
        if not matches and max(own, other) > _UNDECIDED_RATIO * plain:
            return _blamed(found, own, other)
        is_sharp = _UNDECIDED_RATIO * plain < sizes.max() or any(
            (noise <= self.atol).any() for _, noise, _ in worst
        )
        return replace(
            found,
            verdict="matches" if matches else "undecided",
            summary=f"{_DIVERGES} by {plain:.2g}, so neither side is at fault; {distances}",
            telling=found.telling and matches and is_sharp,
            diverges=True,
        )

    def _near_ties(self, name: str, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """Marks the indices from an ArgMax, ArgMin or TopK that differ although their scores match."""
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


def _blamed(found: Comparison, own: float, other: float, measure: str = "error") -> Comparison:
    nearer = "cellfuse" if own < other else "other" if other < own else None
    who = {"cellfuse": "cellfuse is", "other": "the other side is", None: "neither side is"}[nearer]
    summary = (
        f"{who} nearer the float64 reference ({measure}: {own:.2g} for cellfuse, {other:.2g} for the other)"
    )
    return replace(found, verdict="differs", summary=summary, nearer=nearer)
