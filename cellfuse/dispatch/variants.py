"""The compiled forms of one model, and the choice among them.

The first call gets code for its exact shapes. Other shapes get code with symbolic sizes, valid wherever
its guards hold. Variants are tried oldest first, so a shape keeps the one that first served it.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.base.concurrency import fork_safe_lock
from cellfuse.base.options import Options
from cellfuse.base.tensor_info import dtype_named
from cellfuse.dispatch.frozen import Conditions, freeze, thaw
from cellfuse.dispatch.patterns import Free, Pattern, fit, guess_hints
from cellfuse.dispatch.signature import Call, Signature
from cellfuse.dispatch.stored import StoredCode, StoredModel
from cellfuse.errors import InputError, InternalError, UnsupportedError
from cellfuse.ir.scope import Guard, Scope
from cellfuse.ir.symbolic import Atom, Dim, Symbol, leaves, substitute, terms
from cellfuse.runtime import build, sources
from cellfuse.runtime.arrays import to_numpy
from cellfuse.runtime.cache import key_of
from cellfuse.runtime.executable import Executable, Sizes

if TYPE_CHECKING:
    from cellfuse.frontend.probes import Imported
    from cellfuse.ir.graph import Graph

MAX_VARIANTS = 16
MAX_FACTS = 64  # that are saved with a model
MAX_KEPT_BYTES = 4096  # of an input whose values are remembered from call to call


def are_short(values: Mapping[str, np.ndarray], names: Iterable[str]) -> bool:
    """Whether copies of these inputs, where the call has them, are small enough to keep."""
    return all(values[name].nbytes <= MAX_KEPT_BYTES for name in names if name in values)


def fingerprint(array: np.ndarray) -> bytes:
    """A few bytes that differ between arrays of one shape and type whenever their elements do."""
    data = array.tobytes()
    return data if len(data) <= MAX_KEPT_BYTES else hashlib.sha256(data).digest()


def forced_sizes(guards: Iterable[Guard], symbols: Collection[Atom]) -> dict[Atom, Dim]:
    """Those of `symbols` that the guards tie to a number, or to another of them."""
    known: dict[Atom, Dim] = {}
    for guard in guards:
        solved: dict[Atom, Dim] = {}
        match terms(substitute(guard.value, known)) if guard.relation == "==" else ():
            case [((kept,), a), ((merged,), b)] if a == -b and kept in symbols and merged in symbols:
                solved = {merged: kept.expr}
            case [((symbol,), a), ((), b)] if symbol in symbols and b % a == 0 and -b // a > 0:
                solved = {symbol: -b // a}
        known = {symbol: substitute(value, solved) for symbol, value in known.items()} | solved
    return known


@dataclass(frozen=True)
class Translation:
    """An import of the model, for every shape that fits `pattern`."""

    pattern: Pattern
    symbols: dict[Free, Symbol]
    imported: Imported

    def fit(self, call: Call) -> dict[Symbol, int] | None:
        """The sizes that the call's shapes give, if they fit the pattern."""
        return fit(self.pattern, self.symbols, call.arrays)

    def conditions(self, values: Mapping[str, np.ndarray]) -> Conditions | None:
        """Those of the call that it was made for. None if other calls can be told only by running probes."""
        from cellfuse.ir.folding import mentions

        imported, free = self.imported, self.symbols.values()
        if imported.depends_on_data or any(mentions(x.graph, size) for x in imported.probes for size in free):
            return None
        if not are_short(values, imported.read_inputs):
            return None
        return Conditions(
            self.pattern,
            list(self.symbols.items()),
            imported.scope.guards,
            {name: np.array(values[name]) for name in sorted(imported.read_inputs)},
            [(symbol, size) for symbol, size in imported.scope.hints.items() if symbol not in free],
            [x.dtype.name for x in imported.graph.parameters],
        )

    def tightened(self) -> Pattern:
        """The pattern, with what the guards force: that two sizes are equal, or that one is a number."""
        axes: dict[Atom, Free] = {symbol: axis for axis, symbol in self.symbols.items()}
        known = forced_sizes(self.imported.scope.guards, axes)
        images = {axes[s]: v if isinstance(v, int) else axes[min(leaves(v))] for s, v in known.items()}
        return {
            name: tuple(axis if isinstance(axis, int) else images.get(axis, axis) for axis in shape)
            for name, shape in self.pattern.items()
        }


class HostCopies(Mapping[str, np.ndarray]):
    """A call's arrays in NumPy. Those on a GPU are fetched only if they are read, and then once."""

    def __init__(self, call: Call) -> None:
        self.arrays = dict(call.arrays)

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.arrays[name] = to_numpy(self.arrays[name])
        return array

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)


@dataclass
class ProbeRunner:
    """Computes the sizes that depend on data, on the variant's own target."""

    target: str
    options: Options
    executables: dict[Graph, Executable] = field(default_factory=dict)

    def run(self, call: Call, graph: Graph, sizes: Sizes) -> np.ndarray:
        if graph not in self.executables:
            self.executables[graph] = build(graph, list(sizes), self.target, self.options)
        return to_numpy(self.executables[graph].run(list(call.arrays.values()), sizes)[0])


@dataclass(eq=False)
class Variant:
    executable: Executable
    sizes: Callable[[Call, HostCopies], Sizes | None]  # every symbol's value, or None if it does not apply
    dtypes: Sequence[np.dtype]  # of its parameters
    read_inputs: frozenset[str]
    depends_on_data: bool = False
    translation: Translation | None = None  # unless it came from disk
    conditions: Conditions | None = None  # if it can be stored
    last_used: int = 0
    is_dropped: bool = False  # from its table, though a plan may still hold it


def _fitted(translation: Translation, probes: ProbeRunner, call: Call, values: HostCopies) -> Sizes | None:
    sizes = translation.fit(call)
    return None if sizes is None else translation.imported.bind(sizes, values, partial(probes.run, call))


@dataclass(frozen=True)
class Precompiled:
    """What a saved or pickled model brings with it."""

    variants: Sequence[memoryview]  # frozen
    facts: Mapping[str, Any]


def _thawed(frozen: bytes | memoryview) -> Variant:
    conditions, executable = thaw(frozen)
    return Variant(
        executable,
        lambda call, values: conditions.sizes(call.arrays, values),
        [dtype_named(name) for name in conditions.dtypes],
        frozenset(conditions.values),
        conditions=conditions,
    )


class VariantTable:
    """The variants of anything that a frontend can translate."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.compilations = 0
        self.read_inputs: frozenset[str] = frozenset()  # those whose values some variant depends on
        self._by_target: dict[str, tuple[Variant, ...]] = {}
        self._static: Translation | None = None
        self._stored: StoredCode | None = None
        self._clock, self._lock = itertools.count(1), fork_safe_lock()

    def _axes(self, name: str, shape: tuple[int, ...], exact: bool) -> tuple[int | Free, ...]:
        """An input's part of the pattern for a new variant."""
        raise NotImplementedError

    def _import(
        self, scope: Scope, shapes: Mapping[str, Sequence[Dim]], values: HostCopies | None, run: Any
    ) -> Imported:
        raise NotImplementedError

    def select(self, call: Call, values: HostCopies, target: str) -> tuple[Variant, Sizes]:
        tried = self._by_target.get(target, ())
        if found := self._first_valid(tried, call, values):
            return found
        with self._lock:
            known = self._by_target.get(target, ())
            if found := self._first_valid([v for v in known if v not in tried], call, values):
                return found
            variant = (
                self._compile(call, values, target, False) if known else self._first(call, values, target)
            )
            if len(known) >= MAX_VARIANTS:
                idle = min(known[1:], key=lambda v: v.last_used)
                known, idle.is_dropped = tuple(v for v in known if v is not idle), True
            self.read_inputs |= variant.read_inputs
            self._by_target[target] = (*known, variant)
        if found := self._first_valid([variant], call, values):
            return found
        shapes = {name: tuple(array.shape) for name, array in call.arrays.items()}
        raise InternalError(f"a variant's guards refuse the call that made it: {shapes}")

    def _first_valid(
        self, variants: Sequence[Variant], call: Call, values: HostCopies
    ) -> tuple[Variant, Sizes] | None:
        for variant in variants:
            if (sizes := variant.sizes(call, values)) is not None:
                variant.last_used = next(self._clock)
                return variant, sizes
        return None

    def _first(self, call: Call, values: HostCopies, target: str) -> Variant:
        """The variant for exactly this call's shapes, which may outlive the process."""
        stored = self._stored if target == "cpu" else None
        if stored and (frozen := stored.find(call, values)):
            variant = _thawed(frozen)
            if variant.sizes(call, values) is not None:
                return variant
        variant = self._compile(call, values, target, exact=True)
        if stored and variant.conditions:
            frozen = freeze(variant.conditions, variant.executable)
            stored.keep(call, values, sorted(variant.read_inputs), frozen)
        return variant

    def _compile(self, call: Call, values: HostCopies, target: str, exact: bool) -> Variant:
        pattern = {name: self._axes(name, tuple(array.shape), exact) for name, array in call.arrays.items()}
        probes = ProbeRunner(target, replace(self.options, dump=None))
        translation, self._static = self._static, None
        if translation is None or translation.pattern != pattern:
            try:
                translation = self._translate_tightly(pattern, values, partial(probes.run, call))
            except UnsupportedError:
                if not exact:
                    raise
                # Limits on fixed sizes do not bind general code, for which only the memory decides.
                return self._compile(call, values, target, exact=False)
        return self._build(translation, target, probes, values)

    def _build(
        self, translation: Translation, target: str, probes: ProbeRunner, values: Mapping[str, np.ndarray]
    ) -> Variant:
        dump = self.options.dump and self.options.dump / f"variant-{self.compilations + 1}"
        imported = translation.imported
        executable = build(imported.graph, imported.scope.symbols, target, replace(self.options, dump=dump))
        self.compilations += 1
        sizes, dtypes = partial(_fitted, translation, probes), [x.dtype for x in imported.graph.parameters]
        conditions = translation.conditions(values) if target == "cpu" else None
        return Variant(
            executable, sizes, dtypes, imported.read_inputs, imported.depends_on_data, translation, conditions
        )

    def _translate(self, pattern: Pattern, values: HostCopies | None = None, run: Any = None) -> Translation:
        scope = Scope()
        free = dict.fromkeys(axis for shape in pattern.values() for axis in shape if isinstance(axis, Free))
        symbols = {axis: scope.symbol(axis.name, axis.hint) for axis in free}
        shapes = {
            name: [axis if isinstance(axis, int) else symbols[axis].expr for axis in shape]
            for name, shape in pattern.items()
        }
        return Translation(pattern, symbols, self._import(scope, shapes, values, run))

    def _translate_tightly(
        self, pattern: Pattern, values: HostCopies | None = None, run: Any = None
    ) -> Translation:
        """Sizes that the algebra knows to be equal simplify and fuse. Those that only a guard ties do not."""
        translation = self._translate(pattern, values, run)
        tighter = translation.tightened()
        return translation if tighter == pattern else self._translate(tighter, values, run)


class Variants(VariantTable):
    """Those of an ONNX model."""

    def __init__(self, model: StoredModel, signature: Signature, options: Options) -> None:
        super().__init__(options)
        self.model, self.signature = model, signature
        self.facts: dict[str, Any] = {}
        self._stored = (
            StoredCode(model.key, signature, options.threads) if model.key and not options.dump else None
        )

    def validate(self) -> None:
        """Reports whatever is wrong with the model or the pins, as far as that shows without a call."""
        if not (self._stored and self._stored.is_valid()):
            self._try_import()
            if self._stored:
                self._stored.note_valid()

    def _try_import(self) -> None:
        from cellfuse.frontend.probes import NeedsCallError

        try:
            trial = self._translate(self._declared_pattern())
        except NeedsCallError:
            return
        except InputError:
            self.model.onnx.validate()  # tells an invalid model from pins that do not suit it
            raise
        if not trial.symbols:
            self._static = trial

    def declared(self) -> Imported:
        """The model at its declared and pinned shapes. The error names what else has to be pinned."""
        return self._translate_tightly(self._declared_pattern()).imported

    def compile_declared(self) -> None:
        """Makes CPU code for those shapes, unless there is CPU code already."""
        with self._lock:
            if not self._by_target.get("cpu"):
                translation = self._translate_tightly(self._declared_pattern())
                guess_hints(translation.imported.scope)
                probes = ProbeRunner("cpu", self.options)
                self._by_target["cpu"] = (self._build(translation, "cpu", probes, {}),)

    def sources(self, target: str) -> dict[str, str]:
        """For the first variant, on whatever target it was made, or else for the declared shapes."""
        tables = [self._by_target.get(target), *self._by_target.values()]
        first = next((table[0] for table in tables if table), None)
        if first and tables[0] and (texts := first.executable.sources()):
            return texts
        if first and first.translation:
            imported = first.translation.imported
        elif first and first.conditions:
            values = HostCopies(Call(dict(first.conditions.values), (), False))
            imported = self._translate(first.conditions.pattern, values).imported
        else:
            imported = self.declared()
        return sources(imported.graph, imported.scope.symbols, target, self.options)

    def frozen(self) -> list[bytes]:
        """The CPU variants that can be stored, in order."""
        return [freeze(x.conditions, x.executable) for x in self._by_target.get("cpu", ()) if x.conditions]

    def storable(self) -> list[Conditions]:
        return [x.conditions for x in self._by_target.get("cpu", ()) if x.conditions]

    def adopt(self, saved: Precompiled) -> None:
        self.facts = dict(saved.facts)
        self._by_target["cpu"] = variants = tuple(map(_thawed, saved.variants))
        self.read_inputs = self.read_inputs.union(*(variant.read_inputs for variant in variants))

    def imported(
        self, scope: Scope, shapes: Mapping[str, Sequence[Dim]], values: Mapping[str, np.ndarray]
    ) -> Imported:
        """The pinned model at these shapes, to be looked at or transformed."""
        return self._import(scope, shapes, values, None)

    def remembered(self, label: str, compute: Callable[[], Any]) -> Any:
        """A fact about the pinned model, in JSON's types, that a later process need not work out again."""
        key = key_of(repr(self.signature.accepted), label)  # a folder may be opened with further pins
        if key in self.facts:
            return self.facts[key]
        fact = self._stored.remembered(label, compute) if self._stored else compute()
        if len(self.facts) < MAX_FACTS:
            self.facts = self.facts | {key: fact}  # anew, since another thread may be saving it
        return fact

    def _axes(self, name: str, shape: tuple[int, ...], exact: bool) -> tuple[int | Free, ...]:
        declared = self.signature.accepted[name].shape or [None] * len(shape)
        return tuple(
            size if exact or size == 0 or isinstance(label, int) else Free(label or f"{name}[{axis}]", size)
            for axis, (size, label) in enumerate(zip(shape, declared, strict=True))
        )

    def _declared_pattern(self) -> Pattern:
        from cellfuse.frontend.probes import NeedsCallError

        pattern: Pattern = {}
        for name, info in self.signature.inputs.items():
            if info.shape is None:
                raise NeedsCallError(
                    f"the file gives no rank for input {name!r}. "
                    "Fix: pin it with shapes= (--shape NAME=1,576)."
                )
            pattern[name] = tuple(
                label if isinstance(label, int) else Free(label or f"{name}[{axis}]", None)
                for axis, label in enumerate(info.shape)
            )
        return pattern

    def _import(
        self,
        scope: Scope,
        shapes: Mapping[str, Sequence[Dim]],
        values: Mapping[str, np.ndarray] | None,
        run: Any,
    ) -> Imported:
        return self.model.onnx.to_graph(scope, shapes, self.signature.constants, values, run)
