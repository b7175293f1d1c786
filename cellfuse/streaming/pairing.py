"""Which outputs feed which inputs. A pair needs evidence from the graph's structure or from the names."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from cellfuse.batching.forms import Pairs
from cellfuse.errors import as_flag
from cellfuse.frontend.probes import Imported
from cellfuse.ir.graph import reachable
from cellfuse.ir.symbolic import leaves, substitute
from cellfuse.streaming.copies import is_copy_of_inputs
from cellfuse.streaming.names import Pair, describes_the_input, named_pairs, sounds_like_state
from cellfuse.streaming.pairs import Finding, declared, may_feed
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
        alike = [
            (y, x)
            for y, result in self.outputs.items()
            for x, parameter in self.inputs.items()
            if may_feed(declared(result), declared(parameter))
        ]
        # Names that agree may also pair state that grows, or is expanded.
        changing = [(y, x) for y, x in named_pairs(alike) if not is_whole or self._may_grow(y, x)]
        self.possible = [
            (y, x)
            for y, result in self.outputs.items()
            for x, parameter in self.inputs.items()
            # An input with a default would restart unnoticed, so it also counts if its sizes only may agree.
            if result.type == parameter.type
            or ((y, x) in alike and x in defaults)
            or ((y, x) in changing and x != self.first and self._depends(y, x))
            if not (is_whole and self.structure.are_same(result, parameter))
        ]

    def along(self, timed: Collection[str]) -> Finding:
        """The finding for a stream along time, in which the inputs `timed` are data and no cell restarts."""
        self.possible = [(y, x) for y, x in self.possible if x not in timed]
        self.first = self.first if self.first in timed else None
        return self._paired()

    def finding(self) -> Finding:
        found = self._paired()
        return found if found.doubt else self._with_restarting_cells(found.pairs)

    def _paired(self) -> Finding:
        named = named_pairs(self.possible)
        built = self._built(named)
        named = [(y, x) for y, x in named if x != self.first]
        outputs, inputs = {y for y, _ in built}, {x for _, x in built}
        # Where the structure pairs both the output and the input otherwise, it overrules their names.
        pairs = built + [(y, x) for y, x in named if y not in outputs or x not in inputs]
        pairs = self._without_twins(pairs, named)
        if doubtful := self._doubtful(pairs, built, named):
            ys, xs = (", ".join(map(repr, dict.fromkeys(side))) for side in zip(*doubtful, strict=True))
            guess = self._one_to_one([*pairs, *doubtful], named)
            sure = {x for y, x in pairs if (y, x) in built or self._names_suffice(y, x)}
            example = {y: x for y, x in guess.items() if x in sure} or guess
            rest = {y: x for y, x in guess.items() if y not in example}
            return Finding(
                guess,
                f"cannot tell which of the outputs {ys} feed the inputs {xs}: they are alike in shape, and "
                "the model's structure and names do not settle it. Fix: map the outputs that are state, "
                f"and only those, to their inputs, as in {_spelt(example)}."
                + f" Add {rest} only if that is state too."
                * bool(rest),
            )
        return Finding(self._one_to_one(pairs, named))

    def _built(self, named: Sequence[Pair]) -> list[Pair]:
        """The pairs that the structure supports. Where it supports rivals, names choose among them."""
        built = [(y, x) for y, x in self.possible if self.structure.succeeds(self.outputs[y], self.inputs[x])]
        # An LSTM of plain nodes treats its data and its h alike. The model's first input is the data.
        built = [x for x in built if x[1] != self.first or x in named or not _rivals(x, built)]
        both = [x for x in built if x in named]
        return [x for x in built if x in both or not _rivals(x, both)]

    def _are_twins(self, a: str, b: str) -> bool:
        return self.structure.are_same(self.outputs[a], self.outputs[b])

    def _likeliest_first(self, pairs: Sequence[Pair], named: Sequence[Pair]) -> list[Pair]:
        """Sorts named pairs first, then final states before records of steps, then later ports first."""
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
        """Where several outputs with one value could feed an input, keeps only the likeliest."""
        kept: list[Pair] = []
        for y, x in self._likeliest_first(pairs, named):
            if not any(x == name and self._are_twins(y, output) for output, name in kept):
                kept.append((y, x))
        return kept

    def _doubtful(self, pairs: Sequence[Pair], built: Sequence[Pair], named: Sequence[Pair]) -> list[Pair]:
        """The pairs that the evidence neither establishes nor rules out."""
        feeding = {x: y for y, x in pairs}
        spare = {y for y, _ in self.possible if not any(self._are_twins(y, output) for output, _ in pairs)}

        def is_doubtful(y: str, x: str) -> bool:
            if (y, x) in pairs:
                has_evidence = (y, x) in built or self._names_suffice(y, x)
                return x == self.first or not has_evidence or bool(_rivals((y, x), pairs))
            if y not in spare or x not in feeding:
                return y in spare and self._may_be_state(y, x)
            # The spare output may be the real state, changed again on its way out.
            pair = feeding[x], x
            has_a_claim = pair not in named or (pair not in built and sounds_like_state(y))
            return self._depends(y, x) and (has_a_claim or bool(named_pairs([(y, x)])))

        return [pair for pair in self.possible if is_doubtful(*pair)]

    def _may_grow(self, y: str, x: str) -> bool:
        """Whether each size that changes is dynamic, and would not stay at 0 as a resampled one does."""
        # A size that another input shares may be the frame's, to which the state is expanded.
        shared = {n for name, other in self.inputs.items() if name != x for n in other.shape}
        for old, new in zip(self.inputs[x].shape, self.outputs[y].shape, strict=True):
            from_none = substitute(new, dict.fromkeys(leaves(old), 0))
            stays_empty = old not in shared and isinstance(from_none, int) and from_none <= 0
            if old != new and (isinstance(old, int) or stays_empty):
                return False
        return True

    def _depends(self, y: str, x: str) -> bool:
        return self.inputs[x] in self.structure.inputs_behind(self.outputs[y])

    def _names_suffice(self, y: str, x: str) -> bool:
        """Whether agreeing names establish a pair that is neither a cell's nor a cache's."""
        if self._depends(y, x):
            return not (x in self.defaults and describes_the_input(x))
        # Only a delay, which keeps something of this frame for the next, ignores its old value.
        is_delay = sounds_like_state(x) or (x not in self.defaults and is_copy_of_inputs(self.outputs[y]))
        return is_delay and not self.structure.starts_a_cell(self.inputs[x])

    def _may_be_state(self, y: str, x: str) -> bool:
        """Whether an unpaired input of the output's shape is not plainly data, a weight or a label."""
        parameter = self.inputs[x]
        if x not in self.defaults:
            wide = reachable(result for result in self.outputs.values() if result.rank)
            return x != self.first and (parameter.node in wide or not parameter.rank)
        sizes = zip(parameter.shape, self.outputs[y].shape, strict=True)
        is_weight = any(isinstance(a, int) and a not in (1, b) for a, b in sizes)  # the output's is dynamic
        is_like_state = self.structure.starts_a_cell(parameter) or sounds_like_state(x)
        return not is_weight or is_like_state or not self.defaults[x].any()

    def _with_restarting_cells(self, pairs: Pairs) -> Finding:
        """The finding for these pairs. It is in doubt if a cell that they leave out may need a memory."""
        structure, state = self.structure, {self.inputs[x] for x in pairs.values()}
        unfed = structure.restarting({x for n, x in self.inputs.items() if n != self.first} - state)
        two_way = {cell.origin for cell in structure.cells if cell.is_reversed}
        for cell in unfed if pairs else ():
            is_partly_fed = any(state & structure.inputs_behind(x) for x in cell.memory)
            if cell.steps == 1 or is_partly_fed or cell.origin not in two_way:
                return Finding(
                    pairs,
                    f"only a part of the model's state is fed back, so {cell.origin} would restart at "
                    "each frame. Fix: export all of its state as inputs and outputs. "
                    f"If it is meant to restart, pass {_spelt(pairs)}.",
                )
        over_time = {x.origin: x for x in structure.restarting() if not isinstance(x.steps, int | None)}
        origins = list(dict.fromkeys(cell.origin for cell in unfed))
        return Finding(pairs, None, origins, [x for x in over_time if x not in two_way])


def _rivals(pair: Pair, among: Sequence[Pair]) -> list[Pair]:
    return [other for other in among if other != pair and (other[0] == pair[0] or other[1] == pair[1])]


def _spelt(pairs: Pairs) -> str:
    return f"state={pairs} ({' '.join(as_flag('--state', *pair) for pair in pairs.items())})"
