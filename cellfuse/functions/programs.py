"""The compiled code of a function: a program for each nest and type of arguments, each with its variants."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cellfuse.base.concurrency import Recent, fork_safe_lock
from cellfuse.base.options import Options
from cellfuse.dispatch.calling import Caller
from cellfuse.dispatch.patterns import Free
from cellfuse.dispatch.signature import Call
from cellfuse.dispatch.variants import MAX_VARIANTS, Variant, VariantTable
from cellfuse.errors import InputError, UnsupportedError
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.trace import StartAgain
from cellfuse.functions.arguments import SEED, Arguments, packed
from cellfuse.functions.axes import Axes
from cellfuse.functions.results import returned, with_backward
from cellfuse.functions.retracing import Retracer
from cellfuse.functions.surroundings import Surroundings
from cellfuse.functions.tracing import Invocation, Traced, may_need_real_numbers
from cellfuse.ir.scope import Scope, specialise
from cellfuse.ir.symbolic import Dim
from cellfuse.runtime.capacity import explained
from cellfuse.runtime.executable import BoundCall

MAX_PROGRAMS = 64  # for one function
_RECOMPILING = (
    "cellfuse keeps compiling one function, because its Python code depends on sizes or numbers that keep "
    "changing. Fix: join a list of steps with np.concatenate rather than going through it, loop with "
    "cellfuse.scan, and write x.shape[0] for len(x) and np.zeros(shape, like=x) for np.zeros(shape)."
)


class _Variants(VariantTable):
    """The code of a function of its arguments alone. Guards choose among its variants, with no trace."""

    def __init__(self, owner: Programs, axes: Axes, arguments: Arguments, seeded: bool) -> None:
        super().__init__(owner.options)
        self.owner, self.axes, self.seeded = weakref.proxy(owner), axes, seeded
        self.names, self.caller = arguments.names() + [SEED] * seeded, Caller(self, owner.target)
        call = arguments.as_call(arguments.names())
        self.on_gpu, self.target = call.on_gpu, self.caller.target_for(call)
        self.is_plain = not (arguments.needing_gradients or self.on_gpu or seeded)

    def _axes(self, name: str, shape: tuple[int, ...], exact: bool) -> tuple[int | Free, ...]:
        return self.axes.pattern(name, shape)

    def _import(self, scope: Scope, shapes: Mapping[str, Sequence[Dim]], values: Any, run: Any) -> Traced:
        symbols, exact = list(scope.symbols), self.axes.has_fixed_batches(values.arguments)
        try:
            traced = values.trace(scope, lambda name, _: shapes[name], exact, run)
        except (InputError, UnsupportedError, TypeError) as error:
            if not symbols or not may_need_real_numbers(error):
                raise
            traced = None
        if traced is None:  # If the fault is the function's own, it also reads better in numbers.
            scope.symbols[:], scope.guards[:] = symbols, []
            for symbol in symbols:
                specialise(symbol.expr)
            traced = values.trace(scope, lambda _, array: array.shape, True, run)
        return with_backward(traced, values.arguments)

    def _compile(self, call: Call, values: Any, target: str, exact: bool) -> Variant:
        variant = super()._compile(call, values, target, exact)
        self.owner.note_compilation(self.compilations)
        return variant

    def run(self, arguments: Arguments) -> Any:
        if self.seeded:
            arguments.extend([arguments.new_seed(())])
        feed = dict(zip(self.names, arguments.arrays, strict=True))
        plan, results = self.caller.repeated, None
        if plan is not None and plan.bound is not None:
            results = plan.bound(feed)
        if plan is None or results is None:
            call = Call(feed, self.on_gpu, bool(arguments.tensors))
            plan = self.caller.plan(call, Invocation(call, arguments, self.owner.packed))
            results = plan.run(call)
        traced: Any = plan.variant.translation.imported  # type: ignore[union-attr]
        if not arguments.tensors:
            return traced.nested(results)
        return returned(traced, results, arguments, plan.sizes, self.target, self.options)


class _Program:
    """Serves one nest and type of arguments: from `variants` while the function depends on nothing else."""

    def __init__(self, owner: Programs, arguments: Arguments) -> None:
        self.axes = Axes(arguments.names(), arguments)
        self.variants: _Variants | None = _Variants(owner, self.axes, arguments, seeded=False)
        compiled = weakref.WeakMethod(owner.note_compilation)
        self.retracer = Retracer(
            self.axes,
            owner.options,
            self.variants.caller.target_for,
            lambda count: compiled()(count),  # type: ignore[misc]
        )
        self.has_plain_numbers = False
        self.surroundings: Surroundings | None = None
        if owner.kind != "library":
            self.look(arguments)
        if owner.kind == "unjitted":
            self.surroundings = self.variants = None

    def look(self, arguments: Arguments) -> None:
        found = Surroundings(arguments.roots)
        if found.compares_array_types:
            raise InputError(
                "the function compares type(x) with an array class, but a traced array is only a stand-in. "
                "Fix: write isinstance(x, np.ndarray)."
            )
        if found.asks_types:  # which no stand-in can answer as a number does
            self.retracer.has_real_sizes = self.has_plain_numbers = True
        if found.opaque or found.asks_types or self.surroundings:
            self.variants = None
        self.surroundings = found


class Programs:
    """The programs of one function.

    Under `jit`, each call first looks whether the function's surroundings have changed. An "unjitted"
    function is traced in every call, and one of the "library" depends on its arguments alone.
    """

    def __init__(self, target: str, options: Options, kind: str, packed: Sequence[trees.Path] = ()) -> None:
        self.target, self.options, self.kind, self.packed = target, options, kind, frozenset(packed)
        self._programs = Recent[_Program](MAX_PROGRAMS)
        self.compilations, self._lock = 0, fork_safe_lock()
        self._last: _Program | None = None

    def note_compilation(self, count: int) -> None:
        """`count` is that of the program that has compiled."""
        self.compilations += 1
        if count == MAX_VARIANTS + 1 and self.kind != "library":  # only a function's author can mend it
            warnings.warn(_RECOMPILING, RuntimeWarning, stacklevel=1)

    def repeat(self) -> BoundCall | None:
        """For a feed of NumPy arrays, by name, that is just like a recent call's. Gives the flat results."""
        variants = self._last and self._last.variants
        return variants.caller.repeat if variants and variants.is_plain else None

    @property
    def opaque(self) -> str | None:
        """What made the last call need a trace, although nothing was seen to change."""
        return self._last and self._last.surroundings and self._last.surroundings.opaque  # type: ignore[return-value]

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        plain_numbers = False
        while True:
            tree = arguments, keywords
            for path in self.packed:
                tree = trees.replaced(tree, path, packed)
            given = Arguments(function, tree, self.kind == "unjitted")
            key = given.structure, *given.roles
            program = self._last = self._programs.get(key) or self._new_program(key, given)
            try:
                surroundings = program.surroundings
                if surroundings and not surroundings.are_unchanged(given.roots):
                    program.look(given)
                if (variants := program.variants) and not plain_numbers:
                    return variants.run(given)
                if plain_numbers or program.has_plain_numbers:
                    given = Arguments(function, tree, given.any_object, plain_numbers=True)
                result = program.retracer.call(given, self.packed, program.surroundings)
            except StartAgain as wish:
                plain_numbers |= wish.plain_numbers
                self._rearrange(program, Arguments(function, tree, given.any_object), wish)
            except (UnsupportedError, TypeError) as error:
                if not given.has_numbers or self.kind == "library" or not may_need_real_numbers(error):
                    raise
                plain_numbers = True
            except MemoryError as error:
                raise explained(error, None) from None
            else:
                if plain_numbers:
                    program.has_plain_numbers, program.variants = True, None
                return result

    def _new_program(self, key: Any, arguments: Arguments) -> _Program:
        with self._lock:
            return self._programs.get(key) or self._programs.put(key, _Program(self, arguments))

    def _rearrange(self, program: _Program, arguments: Arguments, wish: StartAgain) -> None:
        with self._lock:
            if wish.packed:
                self.packed |= {wish.packed}
            if wish.retraced:
                program.variants = None
            if wish.seeded and program.variants and not program.variants.seeded:
                program.variants = _Variants(self, program.axes, arguments, seeded=True)
