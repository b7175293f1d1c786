"""The compiled variants of one source, and the choice among them.

The first call gets code for its exact shapes. Other shapes get code with symbolic sizes, valid wherever
its conditions hold. Variants are tried oldest first, so a shape keeps the one that first served it.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cellfuse.base.concurrency import fork_safe_lock
from cellfuse.dispatch.call import HostCopies
from cellfuse.dispatch.conditions import Conditions, Free, Pattern, free_axes
from cellfuse.dispatch.source import Source, Translation
from cellfuse.errors import InternalError, UnsupportedError
from cellfuse.ir.scope import Guard, Scope
from cellfuse.runtime.arrays import to_numpy
from cellfuse.runtime.executable import Sizes
from cellfuse.runtime.frozen import freeze, thaw
from cellfuse.runtime.notes import Address, tuning_for
from cellfuse.runtime.store import Code, Store

if TYPE_CHECKING:
    from cellfuse.frontend.probes import Imported
    from cellfuse.ir.graph import Graph

MAX_VARIANTS = 16


@dataclass(frozen=True)
class Record:
    """A variant as the store notes it. With it, a later process finds the code without tracing the source."""

    conditions: Conditions
    code: Address


@dataclass(eq=False)
class Variant:
    conditions: Conditions
    record: Record | None  # if it can be noted
    code: Code | None = None  # a noted variant's is loaded when a call first needs it
    imported: Imported | None = None  # if this process has traced it
    probes: dict[Graph, Code] = field(default_factory=dict)
    last_used: int = 0
    is_dropped: bool = False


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

    def select(self, inputs: HostCopies, target: str) -> tuple[Variant, Sizes]:
        """The variant that serves a call, which is made if there is none, and the sizes for its code."""
        tried = self.of(target)
        if found := self._first_valid(tried, inputs, target):
            return found
        with self._lock:
            known = self.of(target)
            if found := self._first_valid([x for x in known if x not in tried], inputs, target):
                return found
            # A noted variant lacks its probes, so it may refuse a call that its code would suit.
            noted = [x.conditions.pattern for x in known if x.imported is None]
            exact = not known or self._pattern(inputs, exact=True) in noted
            self._add(variant := self._new(inputs, target, exact), target)
        if found := self._first_valid([variant], inputs, target):
            return found
        shapes = {name: tuple(array.shape) for name, array in inputs.call.arrays.items()}
        raise InternalError(f"a variant's conditions refuse the call that made it: {shapes}")

    def compile_first(self, translation: Translation) -> None:
        """Makes CPU code of a trace that no call has asked for, unless there is CPU code already."""
        with self._lock:
            if not self.of("cpu"):
                self._add(self._compiled(translation, "cpu", {}, {}), "cpu")

    def _first_valid(
        self, variants: Sequence[Variant], inputs: HostCopies, target: str
    ) -> tuple[Variant, Sizes] | None:
        for variant in variants:
            values = variant.conditions.sizes(
                inputs, partial(self._run_probe, variant.probes, inputs, target)
            )
            if values is not None:
                if not variant.code and variant.record:
                    variant.code = self.store.find(variant.record.code)
                if variant.code:
                    variant.last_used = next(self._clock)
                    return variant, variant.code.sizes(values)
        return None

    def _run_probe(
        self, codes: dict[Graph, Code], inputs: HostCopies, target: str, graph: Graph, sizes: Sizes
    ) -> np.ndarray:
        """Computes sizes that depend on data, on the variant's own target."""
        if (code := codes.get(graph)) is None:
            scope = next(iter(sizes)).scope if sizes else Scope()
            code = codes[graph] = self.store.code(graph, scope, target)
        arrays = list(inputs.call.arrays.values())
        return to_numpy(code.executable.run(arrays, code.sizes(list(sizes.values())))[0])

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

    def _new(self, inputs: HostCopies, target: str, exact: bool) -> Variant:
        """Makes a variant for this call, unless the disk has an earlier process's for the same pattern."""
        pattern = self._pattern(inputs, exact)
        address = self._pattern_address(pattern) if self._is_noted(target) else None
        records = _records(self.store.read_disk(address) if address else None)
        if found := self._first_valid(list(map(_noted, records)), inputs, target):
            return found[0]
        probes: dict[Graph, Code] = {}
        translation, self.spare = self.spare, None
        if translation is None or translation.pattern != pattern:
            try:
                translation = self.source.translate_tightly(
                    pattern, inputs, partial(self._run_probe, probes, inputs, target)
                )
            except UnsupportedError:
                if not exact:
                    raise
                # Limits on fixed sizes do not bind general code, for which only the memory decides.
                return self._new(inputs, target, exact=False)
        variant = self._compiled(translation, target, inputs, probes)
        if address and variant.record and not variant.record.conditions.depends_on_data:
            self.store.write_disk(address, freeze([variant.record, *records[: MAX_VARIANTS - 1]]))
        return variant

    def _compiled(
        self,
        translation: Translation,
        target: str,
        inputs: Mapping[str, np.ndarray],
        probes: dict[Graph, Code],
    ) -> Variant:
        imported, scope = translation.imported, translation.imported.scope
        code = self.store.code(imported.graph, scope, target, is_variant=True)
        conditions = Conditions(
            translation.pattern,
            scope.symbols,
            scope.guards,
            sorted(imported.read_inputs),
            imported.depends_on_data,
            imported.probes,
        )
        record = Record(conditions.storable(inputs), code.address) if self._is_noted(target) else None
        return Variant(conditions, record, code, imported, probes)

    def _is_noted(self, target: str) -> bool:
        """Only the CPU's code can be loaded without its graph."""
        return target == "cpu" and self.source.key is not None

    def _list_address(self) -> Address:
        return Address(self.store.key("cpu", "variants", self.source.key or ""))

    def _pattern_address(self, pattern: Pattern) -> Address:
        named = {name: [getattr(axis, "name", axis) for axis in shape] for name, shape in pattern.items()}
        tuning = tuning_for([axis.hint for axis in free_axes(pattern)])
        return Address(self.store.key("cpu", "pattern", self.source.key or "", repr(named)), tuning)


def _records(data: bytes | None) -> Sequence[Record]:
    return thaw(data, Address, Conditions, Free, Guard, Record) if data else ()


def _noted(record: Record) -> Variant:
    return Variant(record.conditions, record)
