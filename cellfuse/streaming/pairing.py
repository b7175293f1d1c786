"""Which outputs feed which inputs. A pair needs evidence from the graph's structure or from the names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from cellfuse.batching.forms import Pairs
from cellfuse.errors import as_flag
from cellfuse.frontend.probes import Imported
from cellfuse.ir.graph import reachable
from cellfuse.streaming.cells import Cell
from cellfuse.streaming.finding import Finding, declared, may_feed
from cellfuse.streaming.names import Pair, named_pairs, sounds_like_state
from cellfuse.streaming.structure import Structure


class Pairing:
    """Weighs the evidence in one import of a model.

    `inputs` and `outputs` name its parameters and results. `defaults` has the file's values for those
    inputs that need not be fed. Unless `is_whole`, other calls may take branches that this import lacks.
    """

    def __init__(
        self,
        imported: Imported,
        inputs: Sequence[str],
        outputs: Sequence[str],
        defaults: Mapping[str, np.ndarray],
        is_whole: bool,
    ) -> None:
        self.structure, self.defaults = Structure(imported), defaults
        self.inputs = dict(zip(inputs, imported.graph.parameters, strict=True))
        self.outputs = dict(zip(outputs, imported.graph.results, strict=True))
        self.first = next((name for name in inputs if name not in defaults), None)
        self.possible = [
            (y, x)
            for y, result in self.outputs.items()
            for x, parameter in self.inputs.items()
            # An input with a default would restart unnoticed, so it also counts if its sizes only may agree.
            if result.type == parameter.type
            or (x in defaults and may_feed(declared(result), declared(parameter)))
            if not (is_whole and self.structure.are_same(result, parameter))
        ]

    def finding(self) -> Finding:
        named = named_pairs(self.possible)
        built = self._built(named)
        named = [(y, x) for y, x in named if x != self.first]
        outputs, inputs = {y for y, _ in built}, {x for _, x in built}
        # Names that are merely swapped among the ends of cells do not outweigh them.
        pairs = built + [(y, x) for y, x in named if y not in outputs or x not in inputs]
        pairs = self._without_twins(pairs, named)
        if doubtful := self._doubtful(pairs, built, named):
            ys, xs = (", ".join(map(repr, dict.fromkeys(side))) for side in zip(*doubtful, strict=True))
            guess = self._one_to_one([*pairs, *doubtful], named)
            example = {y: x for y, x in guess.items() if x in {name for _, name in pairs}} or guess
            rest = {y: x for y, x in guess.items() if y not in example}
            return Finding(
                guess,
                f"cannot tell which of the outputs {ys} feed the inputs {xs}: they are alike in shape, and "
                "the model's structure and names do not settle it. Fix: map the outputs that are state, "
                f"and only those, to their inputs, as in {_spelt(example)}."
                + f" Add {rest} only if that is state too."
                * bool(rest),
            )
        found = self._one_to_one(pairs, named)
        if found and (cell := self._forgetful(found)):
            return Finding(
                found,
                f"only a part of the model's state comes back as outputs, so {cell.origin} would restart at "
                "each frame. Fix: export all of its state as inputs and outputs. "
                f"If it is meant to restart, pass {_spelt(found)}.",
            )
        return self._sure(found)

    def _built(self, named: Sequence[Pair]) -> list[Pair]:
        """The pairs that the structure supports. Where it supports rivals, names choose among them."""
        built = [(y, x) for y, x in self.possible if self.structure.succeeds(self.outputs[y], self.inputs[x])]
        # An LSTM of plain nodes treats its input and its h alike, and a model's data comes first.
        built = [x for x in built if x[1] != self.first or x in named or not _rivals(x, built)]
        both = [x for x in built if x in named]
        return [x for x in built if x in both or not _rivals(x, both)]

    def _are_twins(self, a: str, b: str) -> bool:
        return self.structure.are_same(self.outputs[a], self.outputs[b])

    def _likeliest_first(self, pairs: Sequence[Pair], named: Sequence[Pair]) -> list[Pair]:
        """Names come first, then a loop's last state before its record. Exporters list the state last."""
        places = {name: (self.structure.is_record(y), -n) for n, (name, y) in enumerate(self.outputs.items())}
        later = {name: -n for n, name in enumerate(self.inputs)}
        return sorted(pairs, key=lambda pair: (pair not in named, places[pair[0]], later[pair[1]]))

    def _one_to_one(self, pairs: Sequence[Pair], named: Sequence[Pair]) -> Pairs:
        chosen: Pairs = {}
        for y, x in self._likeliest_first(pairs, named):
            if y not in chosen and x not in chosen.values():
                chosen[y] = x
        return {y: chosen[y] for y in self.outputs if y in chosen}

    def _without_twins(self, pairs: Sequence[Pair], named: Sequence[Pair]) -> list[Pair]:
        """Of two outputs with one value, either will do."""
        kept: list[Pair] = []
        for y, x in self._likeliest_first(pairs, named):
            if not any(x == name and self._are_twins(y, output) for output, name in kept):
                kept.append((y, x))
        return kept

    def _doubtful(self, pairs: Sequence[Pair], built: Sequence[Pair], named: Sequence[Pair]) -> list[Pair]:
        """The pairs that the evidence neither establishes nor rules out."""
        structure, paired = self.structure, {x for _, x in pairs}
        spare = {y for y, _ in self.possible if not any(self._are_twins(y, output) for output, _ in pairs)}
        doubtful = []
        for y, x in self.possible:
            parameter = self.inputs[x]
            follows = parameter in structure.inputs_behind(self.outputs[y])
            if (y, x) in pairs:
                is_denied = (y, x) not in built and not follows and structure.starts_a_cell(parameter)
                is_doubtful = x == self.first or is_denied or bool(_rivals((y, x), pairs))
            elif x in paired:  # a cell's state may be changed again on its way out
                is_named = any(pair in named for pair in pairs if pair[1] == x)
                has_a_claim = not is_named or sounds_like_state(y) or bool(named_pairs([(y, x)]))
                is_doubtful = y in spare and follows and has_a_claim
            else:
                is_doubtful = y in spare and self._may_be_state(x)
            doubtful += [(y, x)] * is_doubtful
        return doubtful

    def _may_be_state(self, name: str) -> bool:
        """Whether an input without a pair is not plainly data, a weight or the target of a loss."""
        parameter = self.inputs[name]
        if name in self.defaults:
            is_cell = self.structure.starts_a_cell(parameter)
            return is_cell or sounds_like_state(name) or not self.defaults[name].any()
        wide = reachable(y for y in self.outputs.values() if y.rank)
        return name != self.first and (parameter.node in wide or not parameter.rank)

    def _unfed(self, pairs: Pairs) -> list[Cell]:
        """The cells with memory that starts from neither the state nor the frame's first input."""
        kept = {self.inputs[name] for name in (*pairs.values(), self.first) if name is not None}
        return self.structure.restarting(set(self.inputs.values()) - kept)

    def _sure(self, pairs: Pairs) -> Finding:
        cells = {cell.origin: cell for cell in self._unfed(pairs)}
        constant = {cell.origin: cell for cell in self.structure.restarting()}
        return Finding(pairs, None, list(cells), [x for x in constant if self._is_over_time(constant[x])])

    def _is_over_time(self, cell: Cell) -> bool:
        is_two_way = any(x.is_reversed and x.origin == cell.origin for x in self.structure.cells)
        return not is_two_way and not isinstance(cell.steps, int | None)

    def _forgetful(self, pairs: Pairs) -> Cell | None:
        """A cell whose memory is evidently meant to last from frame to frame, but has no pair."""
        state = {self.inputs[name] for name in pairs.values()}
        for cell in self._unfed(pairs):
            is_partly_fed = any(state & self.structure.inputs_behind(x) for x in cell.memory)
            if cell.steps == 1 or self._is_over_time(cell) or is_partly_fed:
                return cell
        return None


def _rivals(pair: Pair, among: Sequence[Pair]) -> list[Pair]:
    return [other for other in among if other != pair and (other[0] == pair[0] or other[1] == pair[1])]


def _spelt(pairs: Pairs) -> str:
    return f"state={pairs} ({' '.join(as_flag('--state', *pair) for pair in pairs.items())})"
