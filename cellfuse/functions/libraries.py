"""Which code is the user's, and which library functions are known to depend on their arguments alone."""

from __future__ import annotations

import builtins
import inspect
import os
import random
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np

_PURE_MODULES = {
    *("abc", "cmath", "collections", "collections.abc", "copy", "dataclasses", "enum", "itertools", "math"),
    *("numbers", "operator", "_operator", "reprlib", "types", "typing", "_functools", "ml_dtypes"),
    *("numpy", "numpy.dtypes", "numpy.exceptions", "numpy.fft", "numpy.linalg"),
}
_PURE_PACKAGES = ("cellfuse.errors", "cellfuse.functions", "cellfuse.nn")
_OTHER_PURE = {("functools", "partial"), ("functools", "reduce")}
# What reads a file, the process's state or code that is given as text.
_IMPURE_BUILTINS = {"__import__", "breakpoint", "eval", "exec", "globals", "id", "input", "open"}
_IMPURE_NUMPY = ("fromfile", "fromregex", "genfromtxt", "get", "load", "memmap", "save", "set_", "seterr")
_UNREPEATABLE_MODULES = {"datetime", "random", "secrets", "time", "uuid"}
_UNREPEATABLE_OS = {"getrandom", "times", "urandom"}


def is_pure(item: Any) -> bool:
    """Whether this is a library's function or class that reads nothing but what it is given."""
    if isinstance(item, np.ufunc):
        return not item.__name__.endswith("(vectorized)")  # which calls a Python function
    if not (isinstance(item, type) or inspect.isroutine(item) or type(item) is type(np.sum)):
        return False
    name = getattr(item, "__name__", "")
    module = str(getattr(getattr(item, "__objclass__", item), "__module__", None))
    if inspect.isfunction(item) and hasattr(item, "__wrapped__"):  # a decorator, around who knows what
        return False
    if module == "builtins":
        return name not in _IMPURE_BUILTINS and (
            isinstance(item, type) or vars(builtins).get(name) is item or hasattr(item, "__objclass__")
        )
    if module == "numpy" and name.startswith(_IMPURE_NUMPY):
        return False
    return module in _PURE_MODULES or module.startswith(_PURE_PACKAGES) or (module, name) in _OTHER_PURE


def is_unrepeatable(item: Any) -> bool:
    """Whether this is an iterator, a clock or a source of entropy, whose uses leave no trace to compare."""
    if issubclass(type(item), Iterator | random.SystemRandom):
        return item is not sys.stdout and item is not sys.stderr
    if not (isinstance(item, type) or inspect.isroutine(item)):
        return (type(item).__module__, type(item).__name__) == ("torch._C", "Generator")
    module, name = str(getattr(item, "__module__", None)), getattr(item, "__qualname__", "")
    if "." in name or not isinstance(getattr(item, "__self__", None), ModuleType | None):
        return False  # a method, whose object is judged in its turn
    return (
        module.startswith("numpy.random")
        or module in _UNREPEATABLE_MODULES
        or (module == os.name and name in _UNREPEATABLE_OS)
    )


@lru_cache(256)
def is_installed(package: str) -> bool:
    """Whether a top-level package belongs to Python or was installed, rather than written by the user."""
    if package in sys.stdlib_module_names or package == "cellfuse":
        return True
    folders = PurePath(getattr(sys.modules.get(package), "__file__", None) or "").parts
    return "site-packages" in folders or "dist-packages" in folders
