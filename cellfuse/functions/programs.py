"""The compiled code of a function: a program for each nest and type of arguments, each with its variants."""

from __future__ import annotations

import random
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from cellfuse import runtime
from cellfuse.calling import MAX_PLANS, Caller, Plan
from cellfuse.concurrency import Recent
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.trace import StartAgain
from cellfuse.functions.arguments import Arguments, Packed, packed
from cellfuse.functions.readings import Reader
from cellfuse.functions.tensors import as_tensor
from cellfuse.functions.tracing import Arrangement, Invocation, Reading, Traced, parameter_names_of
from cellfuse.ir.scope import Scope, specialise
from cellfuse.ir.symbolic import Dim
from cellfuse.options import Options
from cellfuse.patterns import Free
from cellfuse.runtime.capacity import explained
from cellfuse.runtime.executable import BoundCall, Executable, ExpectedInput, Sizes
from cellfuse.signature import Call, check_devices
from cellfuse.variants import MAX_VARIANTS, Variant, VariantTable

MAX_PROGRAMS = 64  # for one function
_RECOMPILING = (
    "cellfuse keeps compiling one function, because its Python code depends on sizes or numbers that keep "
    "changing. Fix: join a list of steps with np.concatenate rather than going through it, loop with "
    "cellfuse.scan, and write x.shape[0] for len(x) and np.zeros(shape, like=x) for np.zeros(shape)."
)

_seeds = random.SystemRandom()  # which a fork does not repeat


class _Program(VariantTable):
    """An axis is a number until a call shows it with another size. Weights thus stay fixed.

    Code that is made for a size of 1 would be slow for others, so it serves no other.
    """

    def __init__(self, owner: Programs, names: Sequence[str], arguments: Arguments) -> None:
        super().__init__(owner.options)
        self.owner, self.names, self.caller = weakref.proxy(owner), names, Caller(self, owner.target)
        pairs = list(zip(names, arguments.arrays, strict=True))
        self.on_gpu = tuple(name for name, array in pairs if type(array) is not np.ndarray)
        if self.on_gpu:
            # What a function makes with NumPy is a constant to its author, and goes wherever it is needed.
            given = len(arguments.array_names())
            check_devices({name: x for n, (name, x) in enumerate(pairs) if n < given or name in self.on_gpu})
        self._fixed: dict[str, list[int | None]] = {name: list(array.shape) for name, array in pairs}
        self._lengths: set[tuple[int, ...]] = set()
        self._backward_code = weakref.WeakKeyDictionary[Variant, Executable]()
        self._backward_calls = Recent[BoundCall](MAX_PLANS)
        self.is_plain = not arguments.needing_gradients and not self.on_gpu
        # Lengths are free from the start: they nearly always change.
        timed = {id(leaf.counts) for leaf in arguments.leaves if isinstance(leaf, Packed)}
        for position, (name, array) in enumerate(pairs):
            if id(array) in timed:
                self._fixed[name][0] = self._fixed[names[position - 1]][0] = None

    def _axes(self, name: str, shape: tuple[int, ...], exact: bool) -> tuple[int | Free, ...]:
        fixed = self._fixed[name] = [
            a if a == b else None for a, b in zip(self._fixed[name], shape, strict=True)
        ]
        return tuple(
            size if size in (0, 1, known) else Free(f"{name}.shape[{axis}]", size)
            for axis, (size, known) in enumerate(zip(shape, fixed, strict=True))
        )

    def _import(self, scope: Scope, shapes: Mapping[str, Sequence[Dim]], values: Any, run: Any) -> Traced:
        # Where Python goes through a list's steps, their batch sizes are fixed until that length comes again.
        exact = _list_lengths(values.arguments) not in self._lengths
        symbols, values.run_probe = list(scope.symbols), run
        with suppress(Exception) if symbols else nullcontext():
            return values.trace(scope, shapes, exact)
        # The function may need real integers. If the fault is its own, it also reads better in numbers.
        scope.symbols[:], scope.guards[:] = symbols, []
        for symbol in symbols:
            specialise(symbol.expr)
        return values.trace(scope, values.shapes, True)

    def _compile(self, call: Call, values: Any, target: str, exact: bool) -> Variant:
        variant = super()._compile(call, values, target, exact)
        self.owner.compilations += 1
        self._lengths.add(_list_lengths(values.arguments))
        if self.compilations == MAX_VARIANTS + 1 and self.owner.warns:
            warnings.warn(_RECOMPILING, RuntimeWarning, stacklevel=1)
        if values.identity is not None:
            variant.sizes = _while_unchanged(variant, values.identity)
        return variant

    def run(self, arguments: Arguments, arrangement: Arrangement, reading: Reading | None) -> Any:
        feed = dict(zip(self.names, arguments.arrays, strict=True))
        plan, results = self.caller.repeated, None
        if plan is not None and plan.bound is not None and reading is None:
            results = plan.bound(feed)
        if plan is None or results is None:
            call = Call(feed, self.on_gpu, bool(arguments.tensors))
            plan = self.caller.plan(call, Invocation(call, arguments, arrangement, reading))
            results = plan.run(call)
        traced = traced_by(plan.variant)
        if arguments.tensors:
            results = list(map(as_tensor, results))
        if traced.backward is not None:
            from cellfuse.functions.autograd import joined

            results = joined(traced.backward, partial(self._run_backward, plan), arguments, results)
        return traced.nested(results)

    def _run_backward(self, plan: Plan, arrays: Sequence[Any]) -> list[Any]:
        traced, feed = traced_by(plan.variant), {str(n): array for n, array in enumerate(arrays)}
        assert traced.backward is not None
        with self._lock:
            if (code := self._backward_code.get(plan.variant)) is None:
                target = self.caller.target_for(Call(feed, self.on_gpu, True))
                code = runtime.build(traced.backward.graph, traced.scope.symbols, target, self.options)
                self._backward_code[plan.variant] = code
        if (bound := self._backward_calls.get(plan)) is None:
            expected = [
                ExpectedInput(name, x.dtype, tuple(x.shape), int(name), None) for name, x in feed.items()
            ]
            bound = self._backward_calls.put(plan, code.bind(expected, plan.sizes))
        return bound(feed) or code.run(arrays, plan.sizes)


def _list_lengths(arguments: Arguments) -> tuple[int, ...]:
    return tuple(len(leaf.counts) for leaf in arguments.leaves if isinstance(leaf, Packed))


def _while_unchanged(variant: Variant, identity: Hashable) -> Callable[[Call, Any], Sizes | None]:
    """A further guard, for a function that is read afresh: that it still gives the variant's graph."""
    fitted, translation, known = variant.sizes, variant.translation, traced_by(variant)
    assert translation is not None
    accepted = deque([identity], MAX_PLANS)

    def sizes(call: Call, values: Invocation) -> Sizes | None:
        if (found := fitted(call, values)) is None or values.identity in tuple(accepted):
            return found
        scope = Scope()
        axes: dict[Any, Dim] = {
            x: scope.symbol(x.name, found[old]).expr for x, old in translation.symbols.items()
        }
        shapes = {name: [axes.get(x, x) for x in shape] for name, shape in translation.pattern.items()}
        if values.trace(scope, shapes, known.exact).identity != known.identity:  # type: ignore[arg-type]
            return None
        accepted.append(values.identity)
        return found

    return sizes


def traced_by(variant: Any) -> Traced:
    return variant.translation.imported


class Programs:
    """With `rereading`, what the function closes over is looked at in every call."""

    def __init__(
        self,
        target: str,
        options: Options,
        rereading: bool = False,
        packed: Sequence[trees.Path] = (),
        warns: bool = True,
    ) -> None:
        self.target, self.options, self._any_object = target, options, rereading
        self.warns = warns  # about endless compiling, which only the function's author can mend
        self._arrangement = Arrangement(frozenset(packed), rereading=rereading)
        self._programs = Recent[_Program](MAX_PROGRAMS)
        self._reader = Reader()
        self.compilations, self._lock = 0, threading.Lock()
        self._last: _Program | None = None

    def repeat(self) -> BoundCall | None:
        """For a feed of NumPy arrays, by name, that is just like a recent call's. Gives the flat results."""
        program = self._last
        return program.caller.repeat if program and program.is_plain else None

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        while True:
            try:
                return self._call(function, (arguments, keywords), self._arrangement)
            except StartAgain as wish:
                known = self._arrangement
                self._arrangement = Arrangement(
                    known.packed | {wish.packed} if wish.packed else known.packed,
                    known.seeded or wish.seeded,
                    known.rereading or wish.rereading,
                )
            except MemoryError as error:
                raise explained(error, None) from None

    def _call(self, function: Callable[..., Any], tree: Any, arrangement: Arrangement) -> Any:
        for path in arrangement.packed:
            tree = trees.replaced(tree, path, packed)
        arguments = Arguments(function, tree, self._any_object)
        if arrangement.seeded:
            arguments.extend([_seeds.getrandbits(62)])
        reading = self._reader.read(arguments, arrangement) if arrangement.rereading else None
        if reading:
            arguments.extend(reading.captures)
        key = arguments.structure, arrangement.seeded, arrangement.rereading, *arguments.roles
        if (program := self._programs.get(key)) is None:
            with self._lock:
                program = self._programs.get(key) or self._programs.put(
                    key, _Program(self, parameter_names_of(arguments, arrangement), arguments)
                )
        self._last = program
        return program.run(arguments, arrangement, reading)
