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
from abc import ABC
from argparse import Namespace
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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

from cellfuse.frontend.python.array import TracedArray
from cellfuse.frontend.python.steps import TracedSteps
from cellfuse.functions.bytecode import names_in
from cellfuse.functions.libraries import is_installed, is_pure

MAX_BYTES = 16 << 20  # of arrays to compare in each call
MAX_OBJECTS = 4096

_CONSTANTS = {
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    object,
    *map(type, [None, ..., NotImplemented, np.s_]),
}
_CONTAINERS = (tuple, list, dict, set, frozenset)
# Library classes whose instances hold nothing but their items and attributes.
_PLAIN_BASES = {object, *_CONTAINERS, OrderedDict, defaultdict, int, float, str, ABC, Generic}
_RECORDS = {SimpleNamespace, *Namespace.__mro__[:-1]}  # whose own methods read every attribute
_DUCK_METHODS = {*dir(np.ndarray), *dir(dict)}  # which NumPy and Python call on whatever they are given
_LIBRARIES = ("cellfuse", "numpy", "scipy")  # whose modules nobody changes, and which load members lazily
# Ways to reach an attribute without naming it in the code.
_ATTRIBUTE_READERS = (vars, operator.attrgetter, operator.methodcaller)
_ALL_ATTRIBUTES = {"__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"}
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
_MISSING = object()


@dataclass
class _Namespace:
    """The attributes of a module, a class or an object. They are followed once some code names them."""

    owner: Any
    members: Mapping[str, Any]
    unvisited: set[str]
    is_read_whole: bool = False


class Surroundings:
    """All that `roots` can reach. `opaque` names the first thing whose changes could not be seen, if any."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.roots = roots
        self.opaque: str | None = None
        self.asks_types = self.compares_array_types = False
        self._getters: list[Callable[[Any], Any]] = []
        self._keys: list[Any] = []
        self._bound: list[Any] = []
        self._contents: list[tuple[Callable[[], Any], Any]] = []
        self._generators: list[Callable[[], Any]] = []
        _Walk(self).run()

    def are_unchanged(self, roots: Sequence[Any]) -> bool:
        try:
            for read, expected in self._contents:
                if read() != expected:
                    return False
            bound = map(operator.call, self._getters, self._keys)
            return all(map(operator.is_, bound, self._bound)) and all(map(operator.is_, roots, self.roots))
        except (AttributeError, LookupError, ValueError):  # an attribute or a cell that is now empty
            return False

    def random_states(self) -> list[Any]:
        """They differ after the function has drawn from a generator that it can reach."""
        return [repr(read()) for read in self._generators]


class _Walk:
    def __init__(self, found: Surroundings) -> None:
        self.found, self.pending = found, list(found.roots)
        self.seen: dict[int, Any] = {}
        self.namespaces: list[_Namespace] = []
        self.attributes: set[str] = set()
        self.reads_any_attribute = self.reads_whole_objects = False
        self.bytes = 0
        self.own_package: str | None = None

    def run(self) -> None:
        while self.pending:
            while self.pending:
                if type(item := self.pending.pop()) not in _CONSTANTS and id(item) not in self.seen:
                    self.seen[id(item)] = item
                    self.visit(item)
                if len(self.seen) + len(self.found._bound) > MAX_OBJECTS:
                    return self.give_up(f"over {MAX_OBJECTS} objects")
            for namespace in self.namespaces:
                self.follow(namespace)
        if self.reads_any_attribute or any(x is hasattr for x in self.seen.values()):
            for function in (x for x in self.seen.values() if type(x) is FunctionType):
                self.compare(tuple, vars(function))
        if self.attributes & _INTROSPECTION:
            self.give_up("introspection")

    def give_up(self, subject: str) -> None:
        self.found.opaque = self.found.opaque or subject

    def bind(self, getter: Callable[[Any], Any], key: Any) -> None:
        self.pending.append(self.pin(getter, key))

    def pin(self, getter: Callable[[Any], Any], key: Any) -> Any:
        """Gives `getter(key)`, which has to stay the same object."""
        found, value = self.found, getter(key)
        found._getters.append(getter)
        found._keys.append(key)
        found._bound.append(value)
        return value

    def compare(self, function: Callable[[Any], Any], item: Any) -> None:
        self.found._contents.append((partial(function, item), function(item)))

    def visit(self, item: Any) -> None:
        kind = type(item)
        if issubclass(kind, TracedArray | TracedSteps | np.dtype | np.number | np.bool_):
            return
        if kind is np.ndarray:
            self.visit_array(item)
        elif issubclass(kind, ModuleType):
            self.visit_module(item)
        elif kind in _PARTS:
            self.pending += [getattr(item, name) for name in _PARTS[kind]]
        elif kind is BuiltinMethodType and not isinstance(item.__self__, ModuleType | None):
            self.pending.append(item.__self__)
        elif kind.__module__ == "cellfuse.functions":  # what `jit` gives
            self.pending.append(item.__wrapped__)
        elif kind is FunctionType and not self.is_foreign(item.__globals__.get("__name__")):
            self.visit_function(item)
        elif kind is FunctionType and item.__name__ == "__repr__" and hasattr(item, "__wrapped__"):
            self.pending.append(item.__wrapped__)  # a dataclass's
        elif is_pure(item):
            copies = kind is FunctionType and item.__module__ in ("copy", "dataclasses")
            self.reads_any_attribute |= any(item is x for x in _ATTRIBUTE_READERS)
            self.reads_whole_objects |= copies
        elif isinstance(item, type):
            self.visit_class(item)
        elif not self.visit_generator(item):
            self.visit_object(item)

    def is_foreign(self, module: Any) -> bool:
        """The first function that is met is the user's, even if its package is installed."""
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
        names, found = names_in(function.__code__), self.found
        self.attributes |= names.attributes
        found.asks_types |= names.asks_types
        found.compares_array_types |= names.compares_array_types
        if names.imports:
            self.give_up(f"an import in {function.__qualname__}")
        self.pin(function.__getattribute__, "__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.bind(function.__getattribute__, name)
        for cell in function.__closure__ or ():
            try:
                self.bind(cell.__getattribute__, "cell_contents")
            except ValueError:  # still empty
                self.compare(repr, cell)
        for name in names.globals:
            self.bind(function.__globals__.get, name)
            if name not in function.__globals__:
                self.pending.append(vars(builtins).get(name))
        for subject in names.getattr_of:
            if isinstance(module := function.__globals__.get(subject or ""), ModuleType):
                self.namespaces.append(_Namespace(module, vars(module), set(_public(module)), True))
            else:
                self.reads_any_attribute = True
        self.add_namespace(function)

    def visit_module(self, module: ModuleType) -> None:
        if _is_library(module):
            self.namespaces.append(_Namespace(module, vars(module), {*vars(module), *dir(module)}))
        else:
            self.add_namespace(module)
            self.pending.append(None if type(module) is ModuleType else type(module))

    def visit_class(self, kind: type) -> None:
        if kind in _RECORDS:
            return
        if self.is_foreign(kind.__module__):
            return self.give_up(f"{kind.__module__}.{kind.__qualname__}")
        self.add_namespace(kind)
        self.pending += [*kind.__bases__, type(kind)]

    def visit_object(self, item: Any) -> None:
        """Its class decides: a base from a library may hold more than shows in the attributes."""
        kind = type(item)
        if kind.__module__ in ("dataclasses", "typing") or kind is MemberDescriptorType or kind is _FIELD:
            return  # markers, and the accessors of slots and named tuples
        for base in kind.__mro__:
            if base in _PLAIN_BASES or base in _RECORDS or base.__module__ == "enum":
                continue
            if self.is_foreign(base.__module__):
                self.give_up(getattr(item, "__qualname__", None) or f"a {kind.__qualname__}")
            elif "__slots__" in vars(base):
                for member in (x for x in vars(base).values() if type(x) is MemberDescriptorType):
                    self.bind(partial(_slot, item), member)
        self.pending.append(None if kind in _PLAIN_BASES else kind)
        if isinstance(item, enum.Enum):
            self.pending.append(item.value)
        if isinstance(item, _CONTAINERS):
            self.visit_container(item)
        if hasattr(item, "__dict__") and self.pin(partial(getattr, item), "__dict__") is not None:
            self.add_namespace(item, is_read_whole=not _RECORDS.isdisjoint(kind.__mro__))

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

    def add_namespace(self, owner: Any, is_read_whole: bool = False) -> None:
        members = vars(owner)
        self.namespaces.append(_Namespace(owner, members, set(members), is_read_whole))
        if type(owner) is not FunctionType:
            self.compare(tuple, members)  # a new name may hide another, or answer `hasattr`

    def follow(self, namespace: _Namespace) -> None:
        owner, members = namespace.owner, namespace.members
        reads_any = self.reads_any_attribute or not self.attributes.isdisjoint(_ALL_ATTRIBUTES)
        if _is_library(owner):
            if reads_any and owner.__name__ != "cellfuse.nn":
                self.give_up(f"getattr, beside the module {owner.__name__}")
            named = (
                set(namespace.unvisited) if namespace.is_read_whole else namespace.unvisited & self.attributes
            )
            namespace.unvisited -= named
            self.pending += [getattr(owner, name, None) for name in sorted(named)]
            return
        is_whole = reads_any or namespace.is_read_whole
        if not isinstance(owner, type | ModuleType):
            is_whole |= self.reads_whole_objects or not self.attributes.isdisjoint(_FORMATTING)
        for name in list(namespace.unvisited):
            is_code = isinstance(members.get(name), FunctionType | staticmethod | classmethod | property)
            is_special = name.startswith("__") and name.endswith("__")
            is_implied = is_code and (is_special or (isinstance(owner, type) and name in _DUCK_METHODS))
            if is_implied or name in self.attributes or (is_whole and not is_special):
                namespace.unvisited.remove(name)
                self.bind(members.get, name)


def _is_library(owner: Any) -> bool:
    return isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] in _LIBRARIES


def _public(module: ModuleType) -> list[str]:
    return list(getattr(module, "__all__", vars(module)))


def _slot(item: Any, member: MemberDescriptorType) -> Any:
    return getattr(item, member.__name__, _MISSING)
