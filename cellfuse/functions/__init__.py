"""`jit`, `value_and_grad` and `scan`: Python functions through the same compiler as models."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache, partial, update_wrapper
from operator import attrgetter
from types import MethodType
from typing import Any

from cellfuse.base.memory_report import MemoryReport
from cellfuse.base.options import Options
from cellfuse.errors import InputError, UnsupportedError
from cellfuse.frontend.python import transforms
from cellfuse.frontend.python.array import NeedsContentsError
from cellfuse.frontend.python.repeating import changing_steps
from cellfuse.frontend.python.trace import running
from cellfuse.functions.arguments import Static, parameter_names
from cellfuse.functions.programs import Programs
from cellfuse.functions.surroundings import Surroundings, torch_random_states
from cellfuse.runtime.arrays.dynamo import DYNAMO, is_watched, unwatched
from cellfuse.runtime.targets import check_options

Function = Callable[..., Any]

MAX_UNJITTED = 64  # functions whose code is kept although `jit` does not hold it


def jit(
    function: Function | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    target: str = "auto",
    threads: int | None = None,
    precision: str | None = None,
) -> Any:
    """Compiles a function of arrays, or of nested lists, tuples and dicts of them. Also a decorator.

    The function is traced at its first call, and again whenever anything that it reads may have changed.

    Args:
        static_argnums, static_argnames: arguments that stay Python values. Each value gets its own code.
        target: as for `compile`. "auto" goes where the arrays are.
        threads: the most CPU threads that a call may use.
        precision: as for `compile`. It holds for the gradients inside the function too.
    """
    options = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    if function is None:
        return partial(jit, **options, target=target, threads=threads, precision=precision)  # type: ignore[arg-type]
    _check_callable(function, "jit")
    check_options(target, Options(threads, precision=precision))
    static = {*_several(static_argnums), *_several(static_argnames)}
    return CompiledFunction(function, static, target, threads, precision)


class CompiledFunction:
    """A function under `jit`. Many threads may call it at once."""

    def __init__(
        self,
        function: Function,
        static: set[Any],
        target: str,
        threads: int | None,
        precision: str | None = None,
    ) -> None:
        update_wrapper(self, function, updated=())
        for position, name in enumerate(parameter_names(function)):
            static |= {position, name} if static & {position, name} else set()
        self._function, self._static, self._options = function, static, (target, threads, precision)
        self._programs = Programs(target, Options(threads, precision=precision), "jit")

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if DYNAMO in sys.modules and is_watched():
            return unwatched(self, *arguments, **keywords)
        if running.get() is not None:
            return self._function(*arguments, **keywords)
        if self._static:
            arguments, keywords = self._with_statics(arguments, keywords)
        return self._programs.call(self._function, arguments, keywords)

    def memory(self, /, *arguments: Any, **keywords: Any) -> MemoryReport:
        """What a call with these arguments needs. It is compiled as that call would be, but not run."""
        return self._programs.call(self._function, *self._with_statics(arguments, keywords), measures=True)

    def _with_statics(self, arguments: Any, keywords: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        static, ends = self._static, enumerate(arguments, -len(arguments))
        marked = tuple(Static(x) if n in static or n + len(arguments) in static else x for n, x in ends)
        return marked, {name: Static(x) if name in static else x for name, x in keywords.items()}

    @property
    def traced_because(self) -> str | None:
        """Names what makes the function need more traces than usual, or is None if nothing does."""
        return self._programs.opaque

    @property
    def compilations(self) -> int:
        """How many variants have been compiled so far."""
        return self._programs.compilations

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        with suppress(AttributeError):  # the name leads nowhere
            if attrgetter(name)(sys.modules.get(self.__module__)) is self:
                return name
        return CompiledFunction, (self._function, self._static, *self._options)


def value_and_grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives `function`'s scalar result and its gradient, nested as the argument is.

    With several `argnums` there is a tuple of gradients. With `has_aux`, `function` returns `(loss, aux)`,
    and that pair takes the result's place.
    """
    _check_callable(function, "value_and_grad")
    if not all(type(number) is int for number in _several(argnums)):
        raise InputError(f"argnums is {argnums!r}. Fix: give an argument's position, or a tuple of them.")
    chosen = argnums if isinstance(argnums, int) else tuple(argnums)
    return update_wrapper(partial(_value_and_grad, function, chosen, bool(has_aux)), function, updated=())


def _value_and_grad(
    function: Function, argnums: Any, has_aux: bool, /, *arguments: Any, **keywords: Any
) -> Any:
    if DYNAMO in sys.modules and is_watched():
        return unwatched(_value_and_grad, function, argnums, has_aux, *arguments, **keywords)
    count = len(arguments)
    if not all(-count <= number < count for number in _several(argnums)):
        raise InputError(
            f"argnums is {argnums}, but the call has {count} positional argument(s). "
            "Fix: pass those that need a gradient by position."
        )
    positions = [number % count for number in _several(argnums)]
    if running.get() is None:
        whole = update_wrapper(partial(_value_and_grad, function, argnums, has_aux), function, (), ())
        programs = _unjitted(_family(function), argnums, has_aux)
        with suppress(NeedsContentsError, UnsupportedError):
            return programs.call(whole, arguments, keywords)
        # As in JAX, the function may then look into the arguments that have no gradient.
        arguments = tuple(x if n in positions else Static(x) for n, x in enumerate(arguments))
        return programs.call(whole, arguments, {name: Static(x) for name, x in keywords.items()})
    result, gradients = transforms.value_and_grad(function, positions, has_aux, arguments, keywords)
    return result, gradients[0] if isinstance(argnums, int) else gradients


def scan(
    f: Function, init: Any, xs: Any = None, length: Any = None, reverse: bool = False, *, lengths: Any = None
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` along the first axis of `xs`. Gives the last carry and the stacked ys.

    Args:
        init, xs: arrays, or nests of them. So are the carry and `y`, which may be None.
        length: the number of steps, where `xs` is None.
        reverse: goes from the last step to the first. The ys keep the order of `xs`.
        lengths: each row's number of steps, where the carry and `y` have rows on their first axis.
            A row that has ended keeps its carry and gives zeros. In reverse, it starts at its own end.
    """
    _check_callable(f, "scan")
    if DYNAMO in sys.modules and is_watched():
        return unwatched(scan, f, init, xs, length, reverse, lengths=lengths)
    if running.get() is None:
        return _unjitted(_family(f)).call(
            scan, (Static(f), init, xs, length, bool(reverse)), {"lengths": lengths}
        )
    return transforms.scan(f, init, xs, length, reverse, lengths, _watch(f))


def _watch(step: Function) -> Callable[[], bool]:
    """Gives a check for after each run of a scan's function: whether another run might do something else.

    A first run may fill a cache, and draw the seed of `nn.dropout` from PyTorch's generator. A function that
    keeps changing what it can reach is refused.
    """
    surroundings, has_changed = Surroundings([step]), False
    if surroundings.unrepeatable:
        raise changing_steps(f"uses {surroundings.unrepeatable}, which may give something else each time")
    states, torch_state = surroundings.random_states(), None

    def may_change() -> bool:
        nonlocal surroundings, has_changed, torch_state
        before, torch_state = torch_state, torch_random_states() if surroundings.opaque else None
        if surroundings.random_states() != states or before not in (None, torch_state):
            raise changing_steps("draws from a generator of random numbers")
        if surroundings.are_unchanged([step]):
            return surroundings.opaque is not None
        if has_changed:
            raise changing_steps("changes a variable or an object outside it")
        surroundings, has_changed = Surroundings([step]), True
        return True

    return may_change


@lru_cache(MAX_UNJITTED)
def _unjitted(*key: Hashable) -> Programs:
    """The programs for one function's code. Without `jit`, each call often has a new closure of that code."""
    return Programs("auto", Options(), "unjitted")


def _family(function: Any) -> Any:
    while isinstance(function, partial | CompiledFunction):
        function = getattr(function, "__wrapped__", None) or function.func  # type: ignore[union-attr]
    return getattr(function, "__code__", type(function))


def _several(items: Any) -> Sequence[Any]:
    return items if isinstance(items, list | tuple | range) else [items]


def _check_callable(function: Any, name: str) -> None:
    if not callable(function):
        raise InputError(f"{name} was given a {type(function).__name__}. Fix: give it a function, first.")
