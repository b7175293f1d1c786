"""Calls of a function that may depend on more than its arguments.

Each call is traced, and finds its code by its graph. The arrays that the function takes from outside become
parameters, so new contents compile nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellfuse import runtime
from cellfuse.base.concurrency import Recent, fork_safe_lock
from cellfuse.base.options import Options
from cellfuse.dispatch.calling import never
from cellfuse.dispatch.signature import Call
from cellfuse.dispatch.variants import MAX_VARIANTS, fingerprint, forced_sizes
from cellfuse.errors import InputError, UnsupportedError, compiling
from cellfuse.frontend.python import trees
from cellfuse.functions.arguments import SEED, Arguments
from cellfuse.functions.axes import Axes
from cellfuse.functions.results import returned, with_backward
from cellfuse.functions.surroundings import Surroundings
from cellfuse.functions.tracing import Invocation, Traced, may_need_real_numbers
from cellfuse.ir.graph import all_nodes
from cellfuse.ir.primitives import Const
from cellfuse.ir.printer import format_graph
from cellfuse.ir.scope import Scope
from cellfuse.ir.substitution import with_sizes
from cellfuse.runtime.executable import BoundCall, Executable, ExpectedInput, Sizes

MAX_REPEATS = 32


@dataclass(eq=False)
class _Code:
    identity: Hashable
    traced: Traced
    target: str
    executable: Executable


@dataclass(eq=False)
class _Repeat:
    """What one trace found. It serves later calls of its shapes while the surroundings stay the same."""

    code: _Code
    sizes: Sizes
    captured: dict[str, Any]
    decisive: dict[int, bytes]  # the arguments whose contents the function decided on, by position
    bound: BoundCall = never


class Retracer:
    """Serves the calls of one nest and type of arguments."""

    def __init__(
        self, axes: Axes, options: Options, target_for: Callable[[Call], str], compiled: Callable[[int], None]
    ) -> None:
        self._axes, self._options, self._target_for, self._compiled = axes, options, target_for, compiled
        self._codes: tuple[_Code, ...] = ()
        self._count, self._lock = 0, fork_safe_lock()
        self._repeats: tuple[Surroundings | None, Recent[_Repeat]] = None, Recent(MAX_REPEATS)
        self.has_real_sizes = False  # whether the function needs Python's own integers for them

    def call(
        self, arguments: Arguments, packed: frozenset[trees.Path], surroundings: Surroundings | None
    ) -> Any:
        """Without `surroundings`, or with opaque ones, the function is traced whatever came before."""
        key, (known, repeats) = (
            (*(x.shape for x in arguments.arrays), *arguments.plain_numbers),
            self._repeats,
        )
        if surroundings is not known:
            self._repeats = _, repeats = surroundings, Recent(MAX_REPEATS)
        repeat = repeats.get(key)
        if repeat and all(fingerprint(arguments.arrays[n]) == x for n, x in repeat.decisive.items()):
            seed = {SEED: arguments.new_seed(())} if SEED in repeat.captured else {}
            arguments.extend((repeat.captured | seed).values())
            return self._run(repeat, arguments, binds=True)
        names = arguments.names()
        invocation = Invocation(arguments.as_call(names), arguments, packed)
        traced = self._trace(invocation, surroundings)
        decisive = {n: arguments.arrays[n] for n, name in enumerate(names) if name in traced.read_inputs}
        given = len(arguments.roles)
        arguments.extend(invocation.captured.values())
        target = self._target_for(arguments.as_call([*names, *invocation.captured]))
        code, sizes = self._code_for(traced, arguments, (target, *arguments.roles[given:]), target)
        repeat = _Repeat(code, sizes, invocation.captured, {})
        is_settled = not traced.depends_on_data and SEED not in traced.read_inputs
        if (
            surroundings
            and not surroundings.opaque
            and is_settled
            and all(type(x) is np.ndarray for x in decisive.values())
        ):
            repeat.decisive = {n: fingerprint(x) for n, x in decisive.items()}
            repeats.put(key, repeat)
        return self._run(repeat, arguments, binds=False)

    def _run(self, repeat: _Repeat, arguments: Arguments, binds: bool) -> Any:
        code, feed = repeat.code, {str(n): array for n, array in enumerate(arguments.arrays)}
        if binds and repeat.bound is never:
            expected = [
                ExpectedInput(name, x.dtype, tuple(x.shape), int(name), None) for name, x in feed.items()
            ]
            repeat.bound = code.executable.bind(expected, repeat.sizes)
        results = repeat.bound(feed) or code.executable.run(arguments.arrays, repeat.sizes)
        return returned(code.traced, results, arguments, repeat.sizes, code.target, self._options)

    def _trace(self, invocation: Invocation, surroundings: Surroundings | None) -> Traced:
        states = surroundings and surroundings.random_states()
        scope, exact = Scope(), self._axes.has_fixed_batches(invocation.arguments)

        def shape_of(name: str, array: Any) -> list[Any]:
            pattern = array.shape if self.has_real_sizes else self._axes.pattern(name, array.shape)
            return [x if isinstance(x, int) else scope.symbol(x.name, x.hint).expr for x in pattern]

        try:
            traced = invocation.trace(scope, shape_of, exact or self.has_real_sizes, capturing=True)
        except (InputError, UnsupportedError, TypeError) as error:
            if not scope.symbols or not may_need_real_numbers(error):
                raise
            traced = invocation.trace(Scope(), lambda _, array: array.shape, True, capturing=True)
            self.has_real_sizes = True
        if surroundings and surroundings.random_states() != states:
            raise InputError(
                "a function under jit draws from a generator of random numbers, which compiled code cannot "
                "follow. Fix: use cellfuse.nn.dropout, or draw outside the function and pass the numbers in."
            )
        return traced

    def _code_for(
        self, traced: Traced, arguments: Arguments, kinds: Hashable, target: str
    ) -> tuple[_Code, Sizes]:
        identity, values = (kinds, _identity(traced)), [traced.scope.hints[x] for x in traced.scope.symbols]
        if found := self._find(identity, values):
            return found
        with self._lock:
            if found := self._find(identity, values):
                return found
            scope = traced.scope
            with compiling():
                # Sizes that the algebra knows to be equal simplify and fuse. Those that a guard ties do not.
                known = forced_sizes(scope.guards, scope.symbols)
                traced = replace(traced, graph=with_sizes(traced.graph, known)) if known else traced
            traced = with_backward(traced, arguments)
            code = _Code(
                identity, traced, target, runtime.build(traced.graph, scope.symbols, target, self._options)
            )
            self._codes, self._count = (code, *self._codes[: MAX_VARIANTS - 1]), self._count + 1
        self._compiled(self._count)
        return code, dict(zip(scope.symbols, values, strict=True))

    def _find(self, identity: Hashable, values: list[int]) -> tuple[_Code, Sizes] | None:
        for code in self._codes:
            if code.identity == identity:
                sizes = dict(zip(code.traced.scope.symbols, values, strict=True))
                if all(guard.holds(sizes) for guard in code.traced.scope.guards):
                    return code, sizes
        return None


def _identity(traced: Traced) -> Hashable:
    """Equal for traces that compute the same for the same sizes. The text abridges constants."""
    constants = tuple(node.op for node in all_nodes(traced.graph) if isinstance(node.op, Const))
    symbols = tuple((x.name, x.low, x.high) for x in traced.scope.symbols)
    return (
        format_graph(traced.graph, origins=False),
        constants,
        symbols,
        repr(traced.structure),
        traced.leaves,
    )
