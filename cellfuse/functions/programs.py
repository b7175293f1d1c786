"""The compiled code of a function: a program for each nest and type of arguments, each with its variants."""

from __future__ import annotations

import random
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from cellfuse import runtime
from cellfuse.arrays import to_torch
from cellfuse.calling import Caller, Plan
from cellfuse.concurrency import Recent
from cellfuse.errors import InputError
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.trace import StartAgain, captured_name
from cellfuse.functions.arguments import Arguments, Packed, Static, is_static, packed
from cellfuse.functions.closures import is_small, snapshot
from cellfuse.functions.tracing import SEED, Arrangement, Traced, trace
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import Dim
from cellfuse.options import Options
from cellfuse.patterns import Free
from cellfuse.runtime.capacity import explained
from cellfuse.runtime.executable import BoundCall, Sizes
from cellfuse.signature import Call, check_devices
from cellfuse.variants import HostCopies, Variant, VariantTable

MAX_PROGRAMS = 64  # for one function
MAX_READINGS = 32

_seeds = random.SystemRandom()  # which a fork does not repeat


class _Invocation(HostCopies):
    """A call's arrays, with all that is needed to trace the function on them."""

    def __init__(
        self, call: Call, arguments: Arguments, arrangement: Arrangement, identity: Hashable
    ) -> None:
        super().__init__(call)
        self.call, self.arguments, self.arrangement, self.identity = call, arguments, arrangement, identity

    def trace(
        self, scope: Scope, shapes: Mapping[str, Sequence[Dim]], exact: bool, discovering: bool = False
    ) -> tuple[Traced, list[Any]]:
        return trace(
            self.arguments, self.arrangement, self.call.arrays, self, scope, shapes, exact, discovering
        )


class _Program(VariantTable):
    """An axis is a number until a call shows it with another size. Weights thus stay fixed."""

    def __init__(self, owner: Programs, names: Sequence[str], arguments: Arguments) -> None:
        super().__init__(owner.options)
        self.owner, self.names, self.caller = weakref.proxy(owner), names, Caller(self, owner.target)
        pairs = list(zip(names, arguments.arrays, strict=True))
        self.on_gpu = tuple(name for name, array in pairs if type(array) is not np.ndarray)
        if self.on_gpu:
            check_devices(dict(pairs))
        self._fixed: dict[str, list[int | None]] = {name: list(array.shape) for name, array in pairs}
        self.is_plain = not arguments.tensors and not self.on_gpu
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
            size if size in (0, known) else Free(f"{name}.shape[{axis}]", size)
            for axis, (size, known) in enumerate(zip(shape, fixed, strict=True))
        )

    def _import(self, scope: Scope, shapes: Mapping[str, Sequence[Dim]], values: Any, run: Any) -> Traced:
        try:
            return values.trace(scope, shapes, not self.compilations)[0]
        except InputError as error:
            if not scope.symbols:
                raise
            fault = error
        # The same fault reads better in numbers than in symbols.
        values.trace(Scope(), {name: tuple(x.shape) for name, x in values.call.arrays.items()}, True)
        raise fault

    def _compile(self, call: Call, values: HostCopies, target: str, exact: bool) -> Variant:
        variant = super()._compile(call, values, target, exact)
        self.owner.compilations += 1
        if values.identity is None:
            return variant
        fitted, first, translation = variant.sizes, values.identity, variant.translation
        assert translation is not None

        def sizes(call: Call, values: Any) -> Sizes | None:
            """The function may have changed, so it must also still give this graph."""
            if (found := fitted(call, values)) is None or values.identity == first:
                return found
            scope = Scope()
            symbols = {
                x: scope.symbol(x.name, found[symbol]).expr for x, symbol in translation.symbols.items()
            }
            shapes = {name: [symbols.get(x, x) for x in shape] for name, shape in translation.pattern.items()}  # type: ignore[arg-type]
            known = traced_by(variant)
            return found if values.trace(scope, shapes, known.exact)[0].identity == known.identity else None

        variant.sizes = sizes
        return variant

    def run(self, arguments: Arguments, arrangement: Arrangement, identity: Hashable) -> Any:
        feed = dict(zip(self.names, arguments.arrays, strict=True))
        plan, results = self.caller.repeated, None
        if plan is not None and plan.bound is not None and identity is None:
            results = plan.bound(feed)
        if plan is None or results is None:
            call = Call(feed, self.on_gpu, bool(arguments.tensors))
            plan = self.caller.plan(call, _Invocation(call, arguments, arrangement, identity))
            results = plan.run(call)
        traced = traced_by(plan.variant)
        if arguments.tensors:
            results = [to_torch(x) if type(x) is np.ndarray else x for x in results]
        if traced.backward is not None:
            from cellfuse.functions.autograd import joined

            results = joined(traced.backward, self._backward_of(plan), arguments, results)
        return traced.nested(results)

    def _backward_of(self, plan: Plan) -> Callable[[Sequence[Any]], list[Any]]:
        def run(arrays: Sequence[Any]) -> list[Any]:
            traced = traced_by(plan.variant)
            assert traced.backward is not None
            with self._lock:
                if not traced.backward.code:
                    target = self.caller.target_for(Call({}, self.on_gpu, True))
                    traced.backward.code.append(
                        runtime.build(traced.backward.graph, traced.scope.symbols, target, self.options)
                    )
            return traced.backward.code[0].run(arrays, plan.sizes)

        return run


def traced_by(variant: Any) -> Traced:
    return variant.translation.imported


class Programs:
    """With `rereading`, what the function closes over is looked at in every call."""

    def __init__(
        self, target: str, options: Options, rereading: bool = False, packed: Sequence[trees.Path] = ()
    ) -> None:
        self.target, self.options, self._any_object = target, options, rereading
        self._arrangement = Arrangement(frozenset(packed), rereading=rereading)
        self._programs = Recent[_Program](MAX_PROGRAMS)
        self._readings = Recent[tuple[Any, Hashable, list[Any], dict[int, bytes]]](MAX_READINGS)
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
        identity = self._reread(arguments, arrangement) if arrangement.rereading else None
        key = arguments.structure, arrangement.seeded, arrangement.rereading, *arguments.roles
        if (program := self._programs.get(key)) is None:
            with self._lock:
                program = self._programs.get(key) or self._programs.put(
                    key, _Program(self, _names(arguments, arrangement), arguments)
                )
        self._last = program
        return program.run(arguments, arrangement, identity)

    def _reread(self, arguments: Arguments, arrangement: Arrangement) -> Hashable:
        """Adds the arrays that the function closes over now, and gives the identity of what it computes.

        That takes a trace, unless all that the function can reach is as it was for these shapes before.
        """
        key = arguments.structure, arrangement, *arguments.roles, *(x.shape for x in arguments.arrays)
        others = [
            leaf for leaf, role in zip(arguments.leaves, arguments.roles, strict=False) if is_static(role)
        ]
        state = snapshot([arguments.function, *(x.value if isinstance(x, Static) else x for x in others)])
        before, identity, captures, read = self._readings.get(key) or (None, None, [], {})
        if (
            state is None
            or state != before
            or any(arguments.arrays[n].tobytes() != x for n, x in read.items())
        ):
            feed = dict(zip(_names(arguments, arrangement), arguments.arrays, strict=True))
            invocation = _Invocation(Call(feed, (), False), arguments, arrangement, None)
            traced, captures = invocation.trace(
                Scope(), {name: x.shape for name, x in feed.items()}, True, True
            )
            identity = traced.identity
            read = {
                n: invocation[name].tobytes() for n, name in enumerate(feed) if name in traced.read_inputs
            }
            if (
                state is not None
                and is_small(captures)
                and all(type(arguments.arrays[n]) is np.ndarray for n in read)
            ):
                self._readings.put(key, (state, identity, captures, read))
        arguments.extend(captures)
        return identity


def _names(arguments: Arguments, arrangement: Arrangement) -> list[str]:
    names = arguments.array_names() + [SEED] * arrangement.seeded
    return names + [captured_name(n) for n in range(len(arguments.arrays) - len(names))]
