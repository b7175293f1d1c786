"""Tells whether a call of a function depends on its arguments alone, so that it need not be traced again.

That is so while every name that the function can follow is bound as it was. Only what is known to hold
nothing unseen is accepted. Anything else, such as a file, a tensor, an iterator or a library that is not
listed, makes the function opaque, and an opaque function is traced in every call.
"""

from __future__ import annotations

import builtins
import enum
import operator
import random
import sys
import weakref
from abc import ABC
from argparse import Namespace
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic

import numpy as np

from cellfuse.errors import InputError
from cellfuse.frontend.python.array import TracedArray
from cellfuse.frontend.python.steps import TracedSteps
from cellfuse.functions.bytecode import names_in
from cellfuse.functions.libraries import is_installed, is_pure, is_unrepeatable

MAX_BYTES = 16 << 20  # of arrays to compare in each call
MAX_OBJECTS = 4096

_CONSTANTS = {*map(type, [None, ..., NotImplemented, np.s_, True, 0, 0.0, 0j, b"", range(0), object()])}
_CONTAINERS = (tuple, list, dict, set, frozenset)
# Library classes whose instances hold nothing but their items and attributes.
_PLAIN_BASES = {object, *_CONTAINERS, OrderedDict, defaultdict, int, float, str, ABC, Generic}
_RECORDS = {SimpleNamespace, *Namespace.__mro__[:-1]}  # whose own methods read every attribute
_DUCK_METHODS = {*dir(np.ndarray), "keys", "items", "values", "get"}  # which libraries call on any object
_LIBRARIES = ("cellfuse", "numpy", "scipy")  # whose modules nobody changes, and which load members lazily
# Ways to reach an attribute without naming it in the code.
_ATTRIBUTE_READERS = (getattr, hasattr, vars, operator.attrgetter, operator.methodcaller)
_ALL_ATTRIBUTES = {"__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__", "__init_subclass__", "__setstate__", "__del__"}
_FORMATTING = {"format", "format_map"}
_INTROSPECTION = {"__globals__", "__closure__", "__subclasses__", "__builtins__", "f_globals", "f_back"}
_PARTS: dict[type, tuple[str, ...]] = {
    partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    slice: ("start", "stop", "step"),
}
_FIELD = type(namedtuple("Example", "field").field)  # type: ignore[attr-defined]
_NATIVE_CLASS = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no class that is written in Python has
_MISSING = object()


class Surroundings:
    """All that `roots` can reach, with a quick test of whether any of it has changed.

    `owner` is a root that must be free to die. No test may be made after it has.
    """

    def __init__(self, roots: Sequence[Any], owner: Any = None) -> None:
        self._roots = [x for x in roots if x is not owner]  # so that no other object takes their ids
        self._root_ids = list(map(id, roots))
        self.opaque: str | None = None  # the first thing whose changes could not be seen
        self.unrepeatable: str | None = None  # the first iterator, clock or source of entropy
        self.asks_types = self.compares_array_types = False
        self._getters: list[Callable[[Any], Any]] = []
        self._keys: list[Any] = []
        self._bound: list[Any] = []
        self._contents: list[tuple[Callable[[], Any], Any]] = []
        self._generators: list[Callable[[], Any]] = []
        _Walk(self, roots, owner).run()

    def are_unchanged(self, roots: Sequence[Any]) -> bool:
        try:
            for read, expected in self._contents:
                if read() != expected:
                    return False
            bound = map(operator.call, self._getters, self._keys)
            return all(map(operator.is_, bound, self._bound)) and all(
                map(operator.eq, map(id, roots), self._root_ids)
            )
        except (AttributeError, LookupError, ValueError):  # an attribute or a cell that is now empty
            return False

    def check_array_types(self) -> None:
        if self.compares_array_types:
            raise InputError(
                "the function compares type(x) with an array class, but a traced array is only a stand-in. "
                "Fix: write isinstance(x, np.ndarray)."
            )

    def has_rebound(self) -> bool:
        """Whether a variable, an attribute or an item that held one number now holds another."""
        numbers = [
            x
            for x in zip(self._getters, self._keys, self._bound, strict=True)
            if type(x[2]) in (int, float, bool)
        ]
        try:
            return any(getter(key) != bound for getter, key, bound in numbers)
        except (AttributeError, LookupError, ValueError):
            return True

    def random_states(self) -> list[Any]:
        """The states of the random generators that the function can reach. A draw changes them."""
        return [repr(read()) for read in self._generators]


def torch_random_states() -> list[bytes]:
    if (torch := sys.modules.get("torch")) is None:
        return []
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    return [state.numpy().tobytes() for state in states]


class _Walk:
    """Visits every object that the roots can reach, and records in `found` what has to stay as it is."""

    def __init__(self, found: Surroundings, roots: Sequence[Any], owner: Any) -> None:
        self.found, self.pending, self.owner = found, list(roots), owner
        self.seen: dict[int, Any] = {}
        self.namespaces: dict[int, tuple[Any, set[str]]] = {}  # each with its attributes not yet followed
        self.attributes: set[str] = set()  # that some code names
        self.strings: set[str] = set()  # which `getattr` may be given
        self.computed: set[int] = set()  # the objects of which `getattr` takes a computed attribute
        self.callable_classes: set[type] = set()
        self.reads_any_attribute = self.copies_objects = self.calls_any_class = self.shows_records = False
        self.bytes = 0
        self.own_package: str | None = None

    def run(self) -> None:
        self.visit_pending()
        if self.reads_any_attribute or self.strings & self.attributes:  # a new attribute may answer `getattr`
            for function in (x for x in self.seen.values() if type(x) is FunctionType):
                self.compare(tuple, vars(function))
        if self.attributes & _INTROSPECTION:
            self.give_up("introspection")
        # A record's text and equality read the attributes that no code names. They call nothing of theirs.
        found, self.shows_records = self.found, True
        verdicts = {name: x for name, x in vars(found).items() if not name.startswith("_")}
        generators = list(found._generators)
        self.visit_pending()
        vars(found).update(verdicts, _generators=generators)

    def visit_pending(self) -> None:
        while True:
            while self.pending:
                if type(item := self.pending.pop()) is str:
                    self.strings.add(item)
                elif type(item) not in _CONSTANTS and id(item) not in self.seen:
                    self.seen[id(item)] = item
                    self.visit(item)
                if len(self.seen) + len(self.found._bound) > MAX_OBJECTS:
                    self.pending.clear()
                    return self.give_up(f"over {MAX_OBJECTS} objects")
            for namespace in list(self.namespaces.values()):
                self.follow(*namespace)
            if not self.pending:
                return None

    def give_up(self, subject: str) -> None:
        self.found.opaque = self.found.opaque or subject

    def bind(self, getter: Callable[[Any], Any], key: Any) -> None:
        self.pending.append(self.pin(getter, key))

    def pin(self, getter: Callable[[Any], Any], key: Any) -> Any:
        """Records that `getter(key)` has to stay the same object, and returns it."""
        found, value = self.found, getter(key)
        found._getters.append(getter)
        found._keys.append(key)
        found._bound.append(value)
        return value

    def held(self, item: Any) -> Any:
        return weakref.proxy(item) if item is self.owner else item

    def variables(self, item: Any) -> Any:
        """Like `vars(item)`. Those of the owner may lead back to it, and so are not held."""
        return _Variables(self.held(item)) if item is self.owner else vars(item)

    def compare(self, function: Callable[[Any], Any], item: Any) -> None:
        self.found._contents.append((partial(function, item), function(item)))

    def visit(self, item: Any) -> None:
        kind = type(item)
        if issubclass(kind, TracedArray | TracedSteps | np.dtype | np.number | np.bool_):
            return
        if is_unrepeatable(item) and not self.found.unrepeatable:
            self.found.unrepeatable = getattr(item, "__name__", f"a {kind.__name__}")
        if kind is np.ndarray:
            self.visit_array(item)
        elif issubclass(kind, ModuleType):
            self.add_namespace(item)
            self.pending.append(None if kind is ModuleType or _is_library(item) else kind)
        elif kind in _PARTS:
            self.calls_any_class |= kind is classmethod
            self.pending += [getattr(item, name) for name in _PARTS[kind]]
        elif kind is BuiltinMethodType and not isinstance(item.__self__, ModuleType | None):
            self.pending.append(item.__self__)
        elif kind.__module__ == "cellfuse.functions":  # what `jit` gives
            self.pending.append(item.__wrapped__)
        elif (kind.__module__, kind.__name__) == ("cellfuse.model", "Model"):
            if item.signature.is_random:  # any other model is a pure function
                self.give_up("a model that draws random numbers")
        elif (
            kind is FunctionType
            and item.__module__ == "cellfuse.model"
            and item.__name__ in ("run", "__call__")
        ):
            return
        elif kind is FunctionType and not self.is_foreign(item.__globals__.get("__name__")):
            self.visit_function(item)
        elif kind is FunctionType and item.__name__ == "__repr__" and hasattr(item, "__wrapped__"):
            self.pending.append(item.__wrapped__)  # a dataclass's
        elif is_pure(item):
            self.reads_any_attribute |= any(item is x for x in _ATTRIBUTE_READERS)
            self.copies_objects |= kind is FunctionType and item.__module__ in ("copy", "dataclasses")
        elif isinstance(item, type):
            self.visit_class(item, is_callable=True)
        elif not self.visit_generator(item):
            self.visit_object(item)

    def is_foreign(self, module: Any) -> bool:
        """Whether a module is a library's. The first package that is met is the user's, even if installed."""
        package = str(module).partition(".")[0]
        if self.own_package is None and package not in (*sys.stdlib_module_names, *_LIBRARIES, "torch"):
            self.own_package = package
        return package != self.own_package and is_installed(package)

    def visit_array(self, array: np.ndarray) -> None:
        self.bytes += array.nbytes
        if self.bytes > MAX_BYTES or array.dtype.hasobject:
            return self.give_up(f"over {MAX_BYTES >> 20} MiB of arrays, or an array of objects")
        self.compare(lambda x: (x.shape, x.dtype, x.tobytes()), array)

    def visit_generator(self, item: Any) -> bool:
        numpy_random: Any = sys.modules.get("numpy.random")
        if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            self.found._generators.append(item.getstate)
        elif numpy_random and isinstance(item, numpy_random.RandomState):
            self.found._generators.append(partial(item.get_state, legacy=False))
        elif numpy_random and isinstance(item, numpy_random.Generator):
            self.found._generators.append(lambda: item.bit_generator.state)
        else:
            return False
        self.give_up("a random generator")
        return True

    def visit_function(self, function: FunctionType) -> None:
        names, found, code = names_in(function.__code__), self.found, function.__code__
        self.attributes |= names.attributes
        self.strings |= names.strings
        self.computed.update(id(function.__globals__.get(name)) for name in names.getattr_of)
        self.reads_any_attribute |= names.reads_any_attribute or bool(names.attributes & _ALL_ATTRIBUTES)
        self.calls_any_class |= names.calls_any_class
        found.asks_types |= names.asks_types
        found.compares_array_types |= names.compares_array_types
        if names.imports:
            self.give_up(f"an import in {function.__qualname__}")
        self.pin(function.__getattribute__, "__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.bind(function.__getattribute__, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                if name == "__class__" and "super" in names.globals:
                    self.visit_class(cell.cell_contents, is_callable=False)
                else:
                    self.bind(cell.__getattribute__, "cell_contents")
            except ValueError:  # still empty
                self.compare(repr, cell)
        for name in names.globals:
            self.bind(function.__globals__.get, name)
            if name not in function.__globals__:
                self.pending.append(vars(builtins).get(name))
        if any(not isinstance(function.__globals__.get(name), ModuleType) for name in names.getattr_of):
            self.reads_any_attribute = True
        self.add_namespace(function)

    def visit_class(self, kind: type, is_callable: bool, instance: Any = None) -> None:
        """Visits a class, and an instance's slots. Constructors are followed only if code can call them."""
        for base in kind.__mro__:
            is_stateless = base.__module__ == "enum" or (instance is None and is_pure(base))
            if base in _PLAIN_BASES or base in _RECORDS or is_stateless:
                continue
            if base.__flags__ & _NATIVE_CLASS or self.is_foreign(base.__module__):
                name = f"{base.__module__}.{base.__qualname__}"
                self.give_up(getattr(instance, "__qualname__", None) or name)
                continue
            self.add_namespace(base)
            self.pending.append(type(base))
            if getattr(vars(base).get("__dataclass_params__"), "frozen", False):
                self.namespaces[id(base)][1].difference_update(
                    ["__setattr__", "__delattr__"]
                )  # they only raise
            if is_callable or issubclass(kind, _CONTAINERS):
                self.callable_classes.add(base)
            for name, member in vars(base).items():
                if instance is not None and type(member) is MemberDescriptorType:
                    self.bind(partial(_slot, self.held(instance)), name)

    def visit_object(self, item: Any) -> None:
        """Visits an instance. A library's is opaque, since it may hold more than its attributes."""
        kind = type(item)
        if kind.__module__ in ("dataclasses", "typing") or kind is MemberDescriptorType or kind is _FIELD:
            return  # markers, and the accessors of slots and named tuples
        self.visit_class(kind, is_callable=False, instance=item)
        if isinstance(item, enum.Enum):
            self.pending.append(item.value)
        if isinstance(item, _CONTAINERS):
            self.visit_container(item)
        if not kind.__flags__ & _NATIVE_CLASS:
            self.pin(partial(getattr, self.held(item)), "__class__")
        if getattr(item, "__dict__", None) is not None:
            if item is not self.owner:
                self.pin(partial(getattr, item), "__dict__")
            self.add_namespace(item)

    def visit_container(self, item: Any) -> None:
        if len(item) > MAX_OBJECTS:
            return self.give_up(f"over {MAX_OBJECTS} objects")
        if isinstance(item, dict):
            self.compare(tuple, item)
            self.pending += [*item, getattr(item, "default_factory", None)]
            for key in item:
                self.bind(partial(dict.get, item), key)
        elif isinstance(item, list):
            self.compare(len, item)
            for position in range(len(item)):
                self.bind(partial(list.__getitem__, item), position)
        else:
            self.pending += item
            if isinstance(item, set):
                self.compare(frozenset, item)

    def add_namespace(self, owner: Any) -> None:
        if id(owner) not in self.namespaces:
            self.namespaces[id(owner)] = (
                owner,
                set(dir(owner) if _is_library(owner) else ()) | set(vars(owner)),
            )
            if not _is_library(owner) and type(owner) is not FunctionType:
                self.compare(tuple, self.variables(owner))  # a new name may hide another, or answer `hasattr`

    def follow(self, owner: Any, unvisited: set[str]) -> None:
        """Follows those attributes of a module, a class or an object that the code met so far can read."""
        is_computed = self.reads_any_attribute or id(owner) in self.computed
        if _is_library(owner):  # Its members never change. A computed name is one of the strings in reach.
            named = unvisited & (self.attributes | self.strings if is_computed else self.attributes)
            unvisited -= named
            self.pending += [getattr(owner, name, None) for name in sorted(named)]
            return
        if not isinstance(owner, type | ModuleType):
            is_computed |= self.copies_objects or not self.attributes.isdisjoint(_FORMATTING)
            is_computed |= self.shows_records and not _RECORDS.isdisjoint(type(owner).__mro__)
        for name in sorted(unvisited, key=str):
            is_special = name.startswith("__") and name.endswith("__")
            if (
                name in self.attributes
                or (is_computed and not is_special)
                or self.is_implied(owner, name, is_special)
            ):
                unvisited.remove(name)
                self.bind(self.variables(owner).get, name)

    def is_implied(self, owner: Any, name: str, is_special: bool) -> bool:
        """Whether Python or NumPy may call this method although no code names it."""
        if not isinstance(vars(owner).get(name), FunctionType | staticmethod | classmethod | property):
            return False
        if name in ("__annotate__", "__annotate_func__"):  # which only introspection calls
            return False
        if not isinstance(owner, type):
            return is_special
        if name == "__replace__":
            return self.copies_objects
        if name in _CONSTRUCTORS:
            return owner in self.callable_classes or self.calls_any_class or self.copies_objects
        return is_special or name in _DUCK_METHODS


class _Variables:
    """The `__dict__` that an object has at each moment."""

    def __init__(self, proxy: Any) -> None:
        self._proxy = proxy

    def __iter__(self) -> Iterator[str]:
        return iter(self._proxy.__dict__)

    def get(self, name: str) -> Any:
        return self._proxy.__dict__.get(name)


def _slot(instance: Any, name: str) -> Any:
    return getattr(instance, name, _MISSING)


def _is_library(owner: Any) -> bool:
    return isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] in _LIBRARIES
