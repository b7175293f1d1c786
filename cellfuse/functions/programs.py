"""The compiled code of a function: a program for each nest and type of arguments, each with its variants."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cellfuse.base.concurrency import Recent, fork_safe_lock
from cellfuse.base.options import Options
from cellfuse.base.seeds import SEED
from cellfuse.dispatch.call import Call
from cellfuse.dispatch.conditions import Free
from cellfuse.dispatch.dispatcher import Dispatcher
from cellfuse.dispatch.plans import Progress
from cellfuse.dispatch.source import Shapes, Source
from cellfuse.dispatch.variants import MAX_VARIANTS
from cellfuse.errors import InputError, UnsupportedError
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.trace import StartAgain
from cellfuse.functions.arguments import Arguments, joined_list
from cellfuse.functions.axes import Axes
from cellfuse.functions.results import returned, with_backward
from cellfuse.functions.retracing import Retracer
from cellfuse.functions.surroundings import Surroundings
from cellfuse.functions.tracing import Invocation, Traced, may_need_real_numbers
from cellfuse.ir.scope import Scope, specialise
from cellfuse.runtime.capacity import explained
from cellfuse.runtime.executable import BoundCall, never
from cellfuse.runtime.store import Store

MAX_PROGRAMS = 64  # for one function
_RECOMPILING = (
    "cellfuse keeps compiling one function, because its Python code depends on sizes or numbers that keep "
    "changing. Fix: join a list of steps with np.concatenate rather than going through it, loop with "
    "cellfuse.scan, and write x.shape[0] for len(x) and np.zeros_like(x, shape=s) for np.zeros(s)."
)


class _FunctionSource(Source):
    """A function of its arguments alone. The inputs that it is traced with are an `Invocation`."""

    def __init__(self, axes: Axes) -> None:
        self._axes = axes

    def axes(self, name: str, shape: tuple[int, ...], exact: bool) -> tuple[int | Free, ...]:
        return self._axes.pattern(name, shape)

    def trace(self, scope: Scope, shapes: Shapes, inputs: Any, run: Any = None) -> Traced:
        symbols, exact = list(scope.symbols), self._axes.has_fixed_batches(inputs.arguments)
        try:
            traced = inputs.trace(scope, lambda name, _: shapes[name], exact, run)
        except (InputError, UnsupportedError, TypeError) as error:
            if not symbols or not may_need_real_numbers(error):
                raise
            traced = None
        if traced is None:  # If the fault is the function's own, it also reads better in numbers.
            scope.symbols[:], scope.guards[:] = symbols, []
            for symbol in symbols:
                specialise(symbol.expr)
            traced = inputs.trace(scope, lambda _, array: array.shape, True, run)
        return with_backward(traced, inputs.arguments)


class _Program:
    """Serves one nest and type of arguments, by `dispatcher` while the function depends on nothing else."""

    def __init__(self, owner: Programs, arguments: Arguments) -> None:
        self.owner, self.names = weakref.proxy(owner), arguments.names()
        self.on_gpu, self.axes = arguments.as_call(self.names).on_gpu, Axes(self.names, arguments)
        self.dispatcher: Dispatcher[Source] | None = None
        self.dispatch_with(seed=False)
        self.retracer = Retracer(
            self.axes, owner.store, owner.target, partial(Programs.count_variant, self.owner)
        )
        self.has_plain_numbers, self.is_plain = (
            False,
            owner.kind == "library" and not (arguments.needing_gradients or self.on_gpu),
        )
        self.surroundings: Surroundings | None = None
        self.death: weakref.ref[Any] | None = None  # of a method's object, which ends this program too
        if owner.kind != "library":
            self.look(arguments)
        if owner.kind == "unjitted":
            self.surroundings = self.dispatcher = None

    def dispatch_with(self, seed: bool) -> None:
        """With `seed`, each call has a random number as a further argument."""
        self.dispatcher = Dispatcher(_FunctionSource(self.axes), self.owner.store, self.owner.target)
        self.is_seeded = seed

    def dispatch(self, dispatcher: Dispatcher[Source], arguments: Arguments, measures: bool) -> Any:
        feed = dict(zip(self.names, arguments.arrays, strict=True))
        if self.is_seeded:
            arguments.extend([feed.setdefault(SEED, arguments.new_seed(()))])
        plan = dispatcher.repeated
        if plan is None or measures or (results := plan.bound(feed)) is None:
            made = dispatcher.variants.made
            progress = Progress(feed)
            plan = dispatcher.plan(
                Invocation(Call(feed, self.on_gpu), arguments, self.owner.joined), progress
            )
            if dispatcher.variants.made != made:
                self.owner.count_variant(dispatcher.variants.made)
                if self.surroundings and not self.surroundings.are_unchanged(arguments.roots):
                    self.dispatcher = None  # it changes its surroundings, so every call has to run it
            if measures:
                return progress.memory(plan)
            results = progress.finish(plan, feed)
        if self.is_plain:
            self.owner.repeat = dispatcher.repeat
        traced: Any = plan.variant.imported  # type: ignore[union-attr]
        return (
            returned(traced, results, arguments, plan, dispatcher.store)
            if arguments.tensors
            else traced.nested(results, arguments)
        )

    def look(self, arguments: Arguments) -> None:
        found = Surroundings(arguments.roots, arguments.owner)
        found.check_array_types()
        if found.asks_types:  # which no stand-in can answer as a number does
            self.retracer.has_real_sizes = self.has_plain_numbers = True
        self.has_plain_numbers |= found.unrepeatable is not None  # so that no real number costs a second run
        if found.opaque or found.asks_types or self.surroundings:
            self.dispatcher = None
        self.surroundings = found

    def check_repeatable(self) -> None:
        """Refuses to run the function a second time in one call, if the first run has counted something."""
        if self.surroundings and self.surroundings.has_rebound():
            raise InputError(
                "the function changes a number outside it, and tracing has to run it twice in this call. "
                "Fix: pass that number in as an argument, and return its new value."
            ) from None


class Programs:
    """The programs of one function.

    Under `jit`, each call first looks whether the function's surroundings have changed. An "unjitted"
    function is traced in every call, and one of the "library" depends on its arguments alone.
    """

    def __init__(self, target: str, options: Options, kind: str, joined: Sequence[trees.Path] = ()) -> None:
        self.target, self.store, self.kind, self.joined = target, Store(options), kind, frozenset(joined)
        self._programs = Recent[_Program](MAX_PROGRAMS)
        self.compilations, self._lock = 0, fork_safe_lock()
        self._last: _Program | None = None
        self.repeat: BoundCall = never  # that of the last dispatcher that took plain NumPy arrays

    def count_variant(self, count: int) -> None:
        """Notes that a program has made a variant, and now has made `count`."""
        self.compilations += 1
        if count == MAX_VARIANTS + 1 and self.kind != "library":  # only a function's author can mend it
            warnings.warn(_RECOMPILING, RuntimeWarning, stacklevel=1)

    @property
    def opaque(self) -> str | None:
        """What made the last call need a trace, although nothing was seen to change."""
        found = self._last and self._last.surroundings
        return found.opaque or ("a use of type()" if found.asks_types else None) if found else None

    def call(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        measures: bool = False,
    ) -> Any:
        """Gives the function's result. If it `measures`, it gives a memory report and runs nothing."""
        plain_numbers = False
        while True:
            tree = arguments, keywords
            for path in self.joined:
                tree = trees.replaced(tree, path, joined_list)
            given = Arguments(function, tree, self.kind == "unjitted")
            key = given.structure, *given.roles
            program = self._last = self._programs.get(key) or self._new_program(key, given)
            try:
                surroundings = program.surroundings
                if surroundings and not surroundings.are_unchanged(given.roots):
                    program.look(given)
                if (dispatcher := program.dispatcher) and not plain_numbers:
                    return program.dispatch(dispatcher, given, measures)
                if plain_numbers or program.has_plain_numbers:
                    given = Arguments(function, tree, given.any_object, plain_numbers=True)
                result = program.retracer.call(given, self.joined, program.surroundings, measures)
            except StartAgain as wish:
                program.check_repeatable()
                plain_numbers |= wish.plain_numbers
                self._rearrange(program, wish)
            except (UnsupportedError, TypeError) as error:
                if not given.has_numbers or self.kind == "library" or not may_need_real_numbers(error):
                    raise
                program.check_repeatable()
                plain_numbers = True
            except MemoryError as error:
                raise explained(error, None) from None
            else:
                if plain_numbers:
                    program.has_plain_numbers, program.dispatcher = True, None
                return result

    def _new_program(self, key: Any, arguments: Arguments) -> _Program:
        with self._lock:
            if (program := self._programs.get(key)) is None:
                program = self._programs.put(key, _Program(self, arguments))
                if arguments.owner is not None:
                    program.death = weakref.ref(arguments.owner, partial(_forget, weakref.ref(self), key))
            return program

    def _rearrange(self, program: _Program, wish: StartAgain) -> None:
        with self._lock:
            if wish.joined:
                self.joined |= {wish.joined}
            if wish.retraced:
                program.dispatcher = None
            if wish.seeded and program.dispatcher and not program.is_seeded:
                program.dispatch_with(seed=True)


def _forget(reference: weakref.ref[Programs], key: Any, _: Any) -> None:
    if programs := reference():
        programs._programs.drop(key)
        programs._last = None
