"""The compiled variants of one source, and the choice among them.

The first call gets code for its exact shapes. Other shapes get code with symbolic sizes, valid wherever
its conditions hold. Variants are tried oldest first, so a shape keeps the one that first served it.
A large model that computes sizes from data gets general code from the start.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from cellfuse.base.concurrency import fork_safe_lock
from cellfuse.base.long_work import long_work
from cellfuse.dispatch.call import HostCopies
from cellfuse.dispatch.conditions import Conditions, Free, Pattern, free_axes, hinted, without_hints
from cellfuse.dispatch.plans import Plan, Progress, Record, Variant
from cellfuse.dispatch.source import Source, Translation
from cellfuse.errors import InternalError, UnsupportedError
from cellfuse.ir.destination import tracing_for
from cellfuse.ir.scope import Guard, Scope
from cellfuse.runtime.executable import Sizes
from cellfuse.runtime.frozen import freeze, thaw
from cellfuse.runtime.notes import Address, tuning_for
from cellfuse.runtime.store import Code, Store

if TYPE_CHECKING:
    from cellfuse.frontend.segments import Segment

MAX_VARIANTS = 16


class _WorthGeneralCodeError(Exception):
    """The model takes long to compile, and its sizes from data leave little for exact code to gain."""


class Variants:
    """Calls read the variants without a lock. Only making a new one takes it."""

    def __init__(self, source: Source, store: Store) -> None:
        self.source, self.store = source, store
        self.made = 0  # how many have been added, by compiling or otherwise
        self.read_inputs: frozenset[str] = frozenset()  # those whose values some variant depends on
        self.spare: Translation | None = None  # a trace that the first call may be able to use
        self._by_target: dict[str, tuple[Variant, ...]] = {}
        self._clock, self._lock = itertools.count(1), fork_safe_lock()

    def of(self, target: str) -> tuple[Variant, ...]:
        """The variants for a target, oldest first. They begin with those that the model was saved with."""
        if target not in self._by_target:
            with self._lock:
                saved = self.store.read_own(self._list_address()) if self._is_noted(target) else None
                variants = tuple(map(_noted, _records(saved)))
                self.read_inputs = self.read_inputs.union(*(x.conditions.read_inputs for x in variants))
                self._by_target.setdefault(target, variants)
        return self._by_target[target]

    def select(self, inputs: HostCopies, target: str, progress: Progress) -> tuple[Variant, Sizes]:
        """The variant that serves a call, which is made if there is none, and the sizes for its code.

        All its segments but the last are run. A call that has run one keeps to that variant's pattern,
        since only variants of one pattern share segments.
        """
        tried = self.of(target)
        if found := self._first_valid(tried, inputs, target, progress):
            return found
        with self._lock:
            known = self.of(target)
            if found := self._first_valid([x for x in known if x not in tried], inputs, target, progress):
                return found
            # A noted variant lacks its probes, so it may refuse a call that its code would suit.
            noted = [x.conditions.pattern for x in known if x.imported is None]
            exact = not known or self._pattern(inputs, exact=True) in noted
            begun = _begun(progress)
            pattern = hinted(begun, inputs.call.arrays) if begun else self._pattern(inputs, exact)
            with long_work("tracing"):
                variant = self._new(inputs, target, progress, pattern)
            if variant not in known:
                self._add(variant, target)
        if found := self._serving(variant, inputs, target, progress):
            return found
        shapes = {name: tuple(array.shape) for name, array in inputs.call.arrays.items()}
        raise InternalError(f"a variant's conditions refuse the call that made it: {shapes}")

    def compile_first(self, translation: Translation) -> None:
        """Makes CPU code of a trace that no call has asked for, unless there is CPU code already."""
        with self._lock:
            if not self.of("cpu"):
                self._add(self._compiled(translation, "cpu", {}, {}), "cpu")

    def _first_valid(
        self, variants: Sequence[Variant], inputs: HostCopies, target: str, progress: Progress
    ) -> tuple[Variant, Sizes] | None:
        for variant in variants:
            begun = _begun(progress)
            is_in_reach = not begun or without_hints(begun) == without_hints(variant.conditions.pattern)
            if is_in_reach and (found := self._serving(variant, inputs, target, progress)):
                return found
        return None

    def _serving(
        self, variant: Variant, inputs: HostCopies, target: str, progress: Progress
    ) -> tuple[Variant, Sizes] | None:
        def run(segment: Segment, sizes: Sizes) -> np.ndarray:
            assert variant.imported
            codes, scope = variant.earlier_codes, variant.imported.scope
            return self._run_segment(codes, variant, target, progress, segment, scope, sizes)

        if (values := variant.conditions.sizes(inputs, run)) is None:
            return None
        if not variant.code and variant.record:
            variant.code = self.store.find(variant.record.code)
        if not variant.code:
            return None
        variant.last_used = next(self._clock)
        return variant, variant.code.sizes(values)

    def _run_segment(
        self,
        codes: dict[Segment, Code],
        variant: Variant | None,
        target: str,
        progress: Progress,
        segment: Segment,
        scope: Scope,
        sizes: Sizes,
    ) -> np.ndarray:
        """Computes sizes that depend on data, on the variant's own target."""
        if (code := codes.get(segment)) is None:
            so_far = replace(scope, symbols=scope.symbols[: len(sizes)])
            code = codes[segment] = self.store.code(segment.graph, so_far, target, segment=segment.position)
        return progress.numbers(Plan(code, code.sizes(list(sizes.values())), variant, segment))

    def _add(self, variant: Variant, target: str) -> None:
        known = self.of(target)
        if len(known) >= MAX_VARIANTS:
            idle = min(known[1:], key=lambda x: x.last_used)
            known, idle.is_dropped = tuple(x for x in known if x is not idle), True
        self.read_inputs = self.read_inputs.union(variant.conditions.read_inputs)
        self._by_target[target], self.made = (*known, variant), self.made + 1
        if self._is_noted(target):
            records = [x.record for x in (*known, variant) if x.record]
            self.store.write_own(self._list_address(), freeze(records))

    def _pattern(self, inputs: HostCopies, exact: bool) -> Pattern:
        return {name: self.source.axes(name, tuple(x.shape), exact) for name, x in inputs.call.arrays.items()}

    def _new(self, inputs: HostCopies, target: str, progress: Progress, pattern: Pattern) -> Variant:
        """Makes a variant for this call, unless the disk has an earlier process's for the same pattern."""
        address = self._pattern_address(pattern) if self._is_noted(target) else None
        records = _records(self.store.read_disk(address) if address else None)
        if found := self._first_valid(list(map(_noted, records)), inputs, target, progress):
            return found[0]
        codes: dict[Segment, Code] = {}
        translation, self.spare = self.spare, None
        if translation is None or translation.pattern != pattern:
            general = self._pattern(inputs, exact=False)
            translation = self._traced(inputs, target, progress, pattern, codes, general != pattern)
            if translation is None:
                progress.go_back(0)
                others = [x for x in self.of(target) if free_axes(x.conditions.pattern)]
                found = self._first_valid(others, inputs, target, progress)
                return found[0] if found else self._new(inputs, target, progress, general)
        variant = self._compiled(translation, target, inputs, codes)
        if address and variant.record and not variant.record.conditions.depends_on_data:
            self.store.write_disk(address, freeze([variant.record, *records[: MAX_VARIANTS - 1]]))
        return variant

    def _traced(
        self,
        inputs: HostCopies,
        target: str,
        progress: Progress,
        pattern: Pattern,
        codes: dict[Segment, Code],
        is_exact: bool,
    ) -> Translation | None:
        """Traces the source, and runs its segments on the way. None asks for general code instead."""

        def run(segment: Segment, scope: Scope, sizes: Sizes) -> np.ndarray:
            if is_exact and self.source.is_large:
                raise _WorthGeneralCodeError
            return self._run_segment(codes, None, target, progress, segment, scope, sizes)

        if is_exact and self.source.has_segments and self.source.is_large:
            return None
        try:
            with tracing_for(target):
                return self.source.translate_tightly(pattern, inputs, run)
        except (UnsupportedError, _WorthGeneralCodeError):
            if not is_exact:
                raise
            return None  # limits on fixed sizes do not bind general code, for which only the memory decides

    def _compiled(
        self,
        translation: Translation,
        target: str,
        inputs: Mapping[str, np.ndarray],
        codes: dict[Segment, Code],
    ) -> Variant:
        imported, scope = translation.imported, translation.imported.scope
        segment = imported.last_segment()
        code = self.store.code((segment or imported).graph, scope, target, is_variant=True)
        conditions = Conditions(
            translation.pattern,
            scope.symbols,
            scope.guards,
            sorted(imported.read_inputs),
            imported.depends_on_data,
            imported.probes,
        )
        record = Record(conditions.storable(inputs), code.address) if self._is_noted(target) else None
        return Variant(conditions, record, code, imported, segment, codes)

    def _is_noted(self, target: str) -> bool:
        """Only the CPU's code can be loaded without its graph."""
        return target == "cpu" and self.source.key is not None

    def _list_address(self) -> Address:
        return Address(self.store.key("cpu", "variants", self.source.key or ""))

    def _pattern_address(self, pattern: Pattern) -> Address:
        named = without_hints(pattern)
        tuning = tuning_for([axis.hint for axis in free_axes(pattern)])
        return Address(self.store.key("cpu", "pattern", self.source.key or "", repr(named)), tuning)


def _begun(progress: Progress) -> Pattern | None:
    """The pattern of the variant whose first segment a call has run."""
    variant = progress.done[0][0].variant if progress.done else None
    return variant.conditions.pattern if variant else None


def _records(data: bytes | None) -> Sequence[Record]:
    return thaw(data, Address, Conditions, Free, Guard, Record) if data else ()


def _noted(record: Record) -> Variant:
    return Variant(record.conditions, record)
