"""Calls of a function that may depend on more than its arguments.

Each call is traced, and finds its code by its graph. The arrays that the function takes from outside become
parameters, so new contents compile nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cellfuse import limits
from cellfuse.base.concurrency import Recent, fork_safe_lock
from cellfuse.base.seeds import SEED
from cellfuse.dispatch.call import Call, fingerprint
from cellfuse.dispatch.dispatcher import target_for
from cellfuse.dispatch.plans import Plan, Progress
from cellfuse.dispatch.variants import MAX_VARIANTS
from cellfuse.errors import InputError, UnsupportedError, compiling
from cellfuse.frontend.probes import RunSegment
from cellfuse.frontend.python import trees
from cellfuse.frontend.segments import Segment
from cellfuse.functions.arguments import Arguments
from cellfuse.functions.axes import Axes
from cellfuse.functions.results import returned, with_backward
from cellfuse.functions.surroundings import Surroundings
from cellfuse.functions.tracing import Invocation, Traced, may_need_real_numbers
from cellfuse.ir.destination import tracing_for
from cellfuse.ir.printer import graph_digest
from cellfuse.ir.scope import Scope, forced_sizes
from cellfuse.ir.substitution import with_sizes
from cellfuse.runtime.executable import Sizes
from cellfuse.runtime.store import Code, Store

MAX_REPEATS = 32


@dataclass(eq=False)
class _Repeat:
    """What one trace found. It serves later calls of its shapes while the surroundings stay the same."""

    traced: Traced
    plan: Plan
    captured: dict[str, Any]
    decisive: dict[int, bytes]  # the arguments whose contents the function decided on, by position


class Retracer:
    """Serves the calls of one nest and type of arguments. `compiled` is told the count of its variants."""

    def __init__(self, axes: Axes, store: Store, target: str, compiled: Callable[[int], None]) -> None:
        self._axes, self._store, self._target, self._compiled = axes, store, target, compiled
        self._variants = Recent[tuple[Traced, Code, Segment | None]](
            MAX_VARIANTS
        )  # by what the function computes
        self._earlier_codes = Recent[Code](limits.MAX_PROBES)  # the store holds only code that is in use
        self._count, self._lock = 0, fork_safe_lock()
        self._repeats: tuple[Surroundings | None, Recent[_Repeat]] = None, Recent(MAX_REPEATS)
        self.has_real_sizes = False  # whether the function needs Python's own integers for them

    def call(
        self,
        arguments: Arguments,
        joined: frozenset[trees.Path],
        surroundings: Surroundings | None,
        measures: bool,
    ) -> Any:
        """Without `surroundings`, or with opaque ones, the function is traced whatever came before."""
        key = *(x.shape for x in arguments.arrays), *arguments.plain_numbers
        known, repeats = self._repeats
        if surroundings is not known:
            self._repeats = _, repeats = surroundings, Recent(MAX_REPEATS)
        repeat = None if measures else repeats.get(key)
        if repeat and all(fingerprint(arguments.arrays[n]) == x for n, x in repeat.decisive.items()):
            seed = {SEED: arguments.new_seed(())} if SEED in repeat.captured else {}
            arguments.extend((repeat.captured | seed).values())
            feed = {str(n): array for n, array in enumerate(arguments.arrays)}
            repeat.plan.bind(Call.of(feed))
            return returned(repeat.traced, repeat.plan.run(feed), arguments, repeat.plan, self._store)
        names, roots, given = arguments.names(), list(arguments.roots), len(arguments.roles)
        invocation = Invocation(arguments.as_call(names), arguments, joined)
        progress = Progress(invocation.call.arrays)
        # Without `jit` a function may branch on data at every line, so its probes are only interpreted.
        run = partial(self._run_segment, invocation, progress) if surroundings else None
        with tracing_for(target_for(self._target, invocation.call)):
            traced = self._trace(invocation, surroundings, run)
        arguments.extend(invocation.captured.values())
        call = arguments.as_call([*names, *invocation.captured])
        traced = traced if run else replace(traced, cutter=None)
        compiled, plan = self._plan(traced, arguments, given, target_for(self._target, call))
        decisive = {n: arguments.arrays[n] for n, name in enumerate(names) if name in traced.read_inputs}
        is_decided = not traced.depends_on_data and SEED not in traced.read_inputs
        is_decided = is_decided and all(type(x) is np.ndarray for x in decisive.values())
        # A function that has changed its surroundings has to run again, even if they are put back.
        if is_decided and surroundings and not surroundings.opaque and surroundings.are_unchanged(roots):
            contents = {n: fingerprint(x) for n, x in decisive.items()}
            repeats.put(key, _Repeat(compiled, plan, invocation.captured, contents))
        progress.arrays |= call.arrays
        progress.go_back(plan.segment.position if plan.segment else 0)
        if measures:
            return progress.memory(plan)
        return returned(compiled, progress.finish(plan, call.arrays), arguments, plan, self._store)

    def _run_segment(
        self, invocation: Invocation, progress: Progress, segment: Segment, scope: Scope, sizes: Sizes
    ) -> np.ndarray:
        captured = Arguments(invocation.arguments.function, tuple(invocation.captured.values()), True).arrays
        progress.arrays.update(zip(invocation.captured, captured, strict=True))
        target = target_for(self._target, Call.of(progress.arrays))
        with self._lock:
            code = self._store.code(segment.graph, scope, target)
        self._earlier_codes.put(code, code)
        progress.go_back(segment.position)  # a second trace may have captured other arrays
        return progress.numbers(Plan(code, code.sizes(list(sizes.values())), None, segment))

    def _trace(
        self, invocation: Invocation, surroundings: Surroundings | None, run: RunSegment | None
    ) -> Traced:
        states = surroundings and surroundings.random_states()
        scope, exact = Scope(), self._axes.has_fixed_batches(invocation.arguments)

        def shape_of(name: str, array: Any) -> list[Any]:
            pattern = array.shape if self.has_real_sizes else self._axes.pattern(name, array.shape)
            return [x if isinstance(x, int) else scope.symbol(x.name, x.hint).expr for x in pattern]

        trace = partial(invocation.trace, run=run, capturing=True, first_numbers=self._axes.first_numbers)
        try:
            traced = trace(scope, shape_of, exact or self.has_real_sizes)
        except (InputError, UnsupportedError, TypeError) as error:
            if not scope.symbols or not may_need_real_numbers(error):
                raise
            traced = trace(Scope(), lambda _, array: array.shape, True)
            self.has_real_sizes = True
        if surroundings and surroundings.random_states() != states:
            raise InputError(
                "a function under jit draws from a generator of random numbers, which compiled code cannot "
                "follow. Fix: use cellfuse.nn.dropout, or draw outside the function and pass the numbers in."
            )
        return traced

    def _plan(self, traced: Traced, arguments: Arguments, given: int, target: str) -> tuple[Traced, Plan]:
        """Finds or makes the variant with this graph. The arguments after the first `given` were captured."""
        scope, results = traced.scope, (repr(traced.structure), traced.leaves, traced.updated)
        # What a segment is handed depends on the arrays that Python held, which no graph shows.
        last = traced.last_segment()
        digests = [graph_digest(x.graph, scope) for x in (traced, last) if x]
        key = target, *arguments.roles[given:], *digests, last and last.takes, results
        values = [scope.hints[x] for x in scope.symbols]
        with self._lock:
            found = self._variants.get(key)
            if not found or not all(guard.holds(found[1].sizes(values)) for guard in found[1].guards):
                with compiling():
                    known = forced_sizes(scope.guards, scope.symbols)
                    if known and not last:
                        traced = replace(traced, graph=with_sizes(traced.graph, known))
                with tracing_for(target):
                    traced = with_backward(traced, arguments)
                last = traced.last_segment()
                code = self._store.code((last or traced).graph, scope, target)
                found = self._variants.put(key, (traced, code, last))
                self._count += 1
                self._compiled(self._count)
        return found[0], Plan(found[1], found[1].sizes(values), None, found[2])
