"""A built-in Python function, generated once, that takes a feed and runs a compiled model on it.

It checks the arrays, allocates the outputs and borrows an arena, all as a table of words tells it to.
A streaming model computes for a few microseconds, which is what Python would spend on this alone.
"""

from __future__ import annotations

import ctypes
import sys
from array import array as word_array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from cellfuse.base.concurrency import once
from cellfuse.codegen.cpu.emit import convention
from cellfuse.codegen.cpu.emit.builder import NULL, Function, Val, constant
from cellfuse.errors import BackendError
from cellfuse.runtime.cpu import jit
from cellfuse.runtime.executable import BoundCall, ExpectedInput

# A binding is a table of words. Each input and output has a record; they follow the header.
_RUN, _WORDS, _WORD_COUNT, _INPUTS, _OUTPUTS, _ARENA_BYTES, _ARENAS, _TAKE, _MAKE, _FAIL = range(10)
_RELEASES_GIL, _HEADER = range(10, 12)
_NAME, _DTYPE, _RANK, _SHAPE, _SLOT, _CONTENTS, _CONTENT_BYTES, _RECORD = range(8)

# NumPy's array object, in bytes after the header that all objects have, and its C functions.
_TYPE, _DATA, _ND, _DIMENSIONS, _DESCR, _FLAGS = (object.__basicsize__ + 8 * n for n in (-1, 0, 1, 2, 5, 6))
_CONTIGUOUS_AND_ALIGNED = 0x101
_ABI_VERSION, _ARRAY_TYPE, _NEW_FROM_DESCR, _EQUIVALENT_TYPES = 0, 2, 94, 182
_KNOWN_ABI = 2  # the top byte of that version, within which the functions keep their numbers
_METH_O = 8

NO_MEMORY = 0  # in place of the number of a failed check: an output could not be allocated


@dataclass(frozen=True)
class Binding:
    """All that stays the same from one call of a compiled model to the next."""

    owner: object  # of the code, the constants and any state
    run: int  # the model's address
    words: Sequence[int]  # its argument, before the arrays are filled in
    inputs: Sequence[ExpectedInput]
    outputs: Sequence[tuple[int, np.dtype, tuple[int, ...]]]  # to allocate, each with its place in `words`
    arena_bytes: int
    arenas: list[np.ndarray]  # those not in use
    make_arena: Callable[[], np.ndarray]
    fail: Callable[[int, int], None]  # raises the error for the two error words
    releases_gil: bool


def bind(binding: Binding) -> BoundCall:
    """Makes a bound call. That gives None unless the feed has the expected arrays, contiguous and aligned."""
    kept: list[Any] = [binding]

    def address(item: Any) -> int:
        kept.append(item)
        return id(item)

    def words(numbers: Sequence[int]) -> int:
        kept.append(word_array("q", numbers))
        return int(kept[-1].buffer_info()[0])

    table = [binding.run, words(binding.words), len(binding.words), len(binding.inputs), len(binding.outputs)]
    objects = binding.arenas, binding.arenas.pop, binding.make_arena, binding.fail
    table += [binding.arena_bytes, *map(address, objects), binding.releases_gil]
    for x in binding.inputs:
        slot = convention.FIRST_ARRAY + x.parameter
        contents = ctypes.cast(ctypes.c_char_p(x.contents), ctypes.c_void_p).value or 0
        table += [
            id(x.name),
            id(x.dtype),
            len(x.shape),
            words(x.shape),
            slot,
            contents,
            len(x.contents or b""),
        ]
    for slot, dtype, shape in binding.outputs:
        table += [0, address(dtype), len(shape), words(shape), slot, 0, 0]
    return _new_function()(_definition(), (np.array(table, np.int64), kept), None)


@cache
def _new_function() -> Callable[..., BoundCall]:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))


@once
def _definition() -> int:
    """Compiles the entry function, and gives the address of its PyMethodDef."""
    if not _has_known_layouts():
        raise BackendError(
            f"Python {sys.version.split()[0]} with NumPy {np.__version__} lays out its objects in a way that "
            "the CPU target does not know. Fix: use NumPy 2, or target='numpy'."
        )
    addresses = {"numpy": _numpy_api(), "dict": id(dict), "none": id(None)}
    library = jit.load(jit.object_code(source(), jit.host(), effort=1), ["enter", *addresses])
    for variable, address in addresses.items():
        ctypes.c_void_p.from_address(library[variable]).value = address
    name = ctypes.create_string_buffer(b"run")
    definition = (ctypes.c_int64 * 4)(ctypes.addressof(name), library["enter"], _METH_O, 0)
    jit.keep_forever((library, name, definition))
    return ctypes.addressof(definition)


def _numpy_api() -> int:
    """The address of NumPy's table of C functions."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None))


def _has_known_layouts() -> bool:
    """Whether a sample's fields lie where the entry reads them. A pointer is followed only if the rest do."""

    def word(address: int, kind: Any = ctypes.c_uint64) -> int:
        return int(kind.from_address(address).value)

    if np.ndarray.__basicsize__ < _FLAGS + 4:
        return False
    sample, feed, api = np.zeros((3, 5), np.float32), dict[str, Any](), _numpy_api()
    array = id(sample)
    return (
        ctypes.PYFUNCTYPE(ctypes.c_uint)(word(api + 8 * _ABI_VERSION))() >> 24 == _KNOWN_ABI
        and word(id(feed) + _TYPE) == id(dict)
        and word(array + _TYPE) == word(api + 8 * _ARRAY_TYPE) == id(np.ndarray)
        and (word(array + _DATA), word(array + _DESCR)) == (sample.ctypes.data, id(sample.dtype))
        and [word(array + field, ctypes.c_int) for field in (_ND, _FLAGS)] == [2, sample.flags.num]
        and [word(word(array + _DIMENSIONS) + 8 * axis) for axis in (0, 1)] == [3, 5]
    )


def source() -> str:
    f = Function({})
    _Entry(f).emit()
    lines = [f"@{name} = global ptr null" for name in ("numpy", "dict", "none")]
    lines += [
        '@two_integers = private constant [3 x i8] c"LL\\00"',
        "declare ptr @PyObject_CallFunction(ptr, ptr, ...)",
    ]
    return "\n".join([*lines, f.text("ptr @enter(ptr %self, ptr %feed) nounwind"), *f.declarations.values()])


class _Entry:
    def __init__(self, f: Function) -> None:
        self.f, self.feed = f, Val("%feed", "ptr")
        self.table = self.field(f.call("PyTuple_GetItem", "ptr", Val("%self", "ptr"), constant(0)), _DATA)
        self.numpy = f.load(Val("@numpy", "ptr"), "ptr")
        self.none = f.load(Val("@none", "ptr"), "ptr")
        self.array_type = f.word(self.numpy, _ARRAY_TYPE, "ptr")
        count = f.word(self.table, _WORD_COUNT)
        self.words = f.here(f"alloca i64, {count}", "ptr")
        f.call("memcpy", "ptr", self.words, self.object(_WORDS), f.op("mul", count, 8))
        self.inputs = f.word(self.table, _INPUTS)
        self.arrays = f.here(f"alloca ptr, {self.inputs}", "ptr")

    def emit(self) -> None:
        f = self.f
        self.read_feed()
        errors = f.table([constant(0), constant(0)])
        f.store(errors, f.at(self.words, convention.ERROR_WORDS))
        results = self.allocate_outputs()
        arena = self.borrow_arena(results)
        f.store(self.field(arena, _DATA), f.at(self.words, convention.ARENA))
        with f.when(f.op("icmp ne", f.word(self.table, _RELEASES_GIL), 0), [NULL]) as released:
            self.for_each_array("Py_IncRef")  # another thread might empty the feed
            released.values = [f.call("PyEval_SaveThread", "ptr")]
        f.call_pointer(self.object(_RUN), "void", self.words)
        with f.when(f.op("icmp ne", released.values[0], NULL)):
            f.call("PyEval_RestoreThread", "void", released.values[0])
            self.for_each_array("Py_DecRef")
        status = f.call("PyList_Append", "i32", self.object(_ARENAS), arena)
        f.call("Py_DecRef", "void", arena)
        self.raise_if(f.op("icmp ne", status, 0), results)
        with self.leaving_if(f.op("icmp ne", f.word(errors, 0), 0), NULL):
            self.fail(results, f.word(errors, 0), f.word(errors, 1))
        f.line(f"ret {results}")

    def fail(self, owned: Val, check: Val, value: Val) -> None:
        self.f.call("Py_DecRef", "void", owned)
        arguments = f"{self.object(_FAIL)}, ptr @two_integers, {check}, {value}"
        self.f.here(f"call ptr (ptr, ptr, ...) @PyObject_CallFunction({arguments})", "ptr")

    def read_feed(self) -> None:
        f = self.f
        self.expect(f.op("icmp eq", self.field(self.feed, _TYPE), f.load(Val("@dict", "ptr"), "ptr")))
        self.expect(f.op("icmp eq", f.call("PyDict_Size", "i64", self.feed), self.inputs))
        with f.loop(0, self.inputs) as each:
            record = self.record(each.index)
            array = f.call("PyDict_GetItem", "ptr", self.feed, f.word(record, _NAME, "ptr"))
            self.expect(f.op("icmp ne", array, NULL))
            self.expect(f.op("icmp eq", self.field(array, _TYPE), self.array_type))
            flags = f.op("and", self.field(array, _FLAGS, "i32"), _CONTIGUOUS_AND_ALIGNED)
            self.expect(f.op("icmp eq", flags, _CONTIGUOUS_AND_ALIGNED))
            dtypes = self.field(array, _DESCR), f.word(record, _DTYPE, "ptr")
            with f.when(f.op("icmp ne", *dtypes)):
                alike = f.call_pointer(f.word(self.numpy, _EQUIVALENT_TYPES, "ptr"), "i8", *dtypes)
                self.expect(f.op("icmp ne", alike, 0))
            self.expect(f.op("icmp eq", self.field(array, _ND, "i32"), f.word(record, _RANK, "i32")))
            with f.loop(0, f.word(record, _RANK)) as axis:
                shapes = self.field(array, _DIMENSIONS), f.word(record, _SHAPE, "ptr")
                self.expect(f.op("icmp eq", *(f.word(shape, axis.index) for shape in shapes)))
            data, size = self.field(array, _DATA), f.word(record, _CONTENT_BYTES)
            with f.when(f.op("icmp ne", size, 0)):
                self.expect(
                    f.op("icmp eq", f.call("memcmp", "i32", data, f.word(record, _CONTENTS, "ptr"), size), 0)
                )
            f.store(array, f.at(self.arrays, each.index))
            f.store(data, f.at(self.words, f.word(record, _SLOT)))

    def allocate_outputs(self) -> Val:
        f, count = self.f, self.f.word(self.table, _OUTPUTS)
        results = f.call("PyList_New", "ptr", count)
        self.raise_if(f.op("icmp eq", results, NULL), NULL)
        with f.loop(0, count) as each:
            record = self.record(f.op("add", self.inputs, each.index))
            dtype, rank, shape = (
                f.word(record, _DTYPE, "ptr"),
                f.word(record, _RANK, "i32"),
                f.word(record, _SHAPE, "ptr"),
            )
            f.call("Py_IncRef", "void", dtype)
            new = f.word(self.numpy, _NEW_FROM_DESCR, "ptr")
            array = f.call_pointer(
                new, "ptr", self.array_type, dtype, rank, shape, NULL, NULL, constant(0, "i32"), NULL
            )
            with self.leaving_if(f.op("icmp eq", array, NULL), NULL):
                f.call("PyErr_Clear", "void")
                self.fail(results, constant(NO_MEMORY), constant(0))
            f.store(self.field(array, _DATA), f.at(self.words, f.word(record, _SLOT)))
            f.call("PyList_SetItem", "i32", results, each.index, array)
        return results

    def borrow_arena(self, results: Val) -> Val:
        """Takes an idle arena if it is large enough, or else makes a new one in its place."""
        f = self.f
        # Testing the list first would let another thread empty it in between.
        arena = f.call("PyObject_CallNoArgs", "ptr", self.object(_TAKE))
        with f.when(f.op("icmp eq", arena, NULL)):
            f.call("PyErr_Clear", "void")
        with f.when(f.op("icmp ne", arena, NULL), [constant(-1)]) as measuring:
            measuring.values = [f.word(self.field(arena, _DIMENSIONS), 0)]
        with f.when(
            f.op("icmp slt", measuring.values[0], f.word(self.table, _ARENA_BYTES)), [arena]
        ) as making:
            f.call("Py_DecRef", "void", arena)
            making.values = [f.call("PyObject_CallNoArgs", "ptr", self.object(_MAKE))]
            self.raise_if(f.op("icmp eq", making.values[0], NULL), results)
        return making.values[0]

    def for_each_array(self, function: str) -> None:
        with self.f.loop(0, self.inputs) as each:
            self.f.call(function, "void", self.f.word(self.arrays, each.index, "ptr"))

    def object(self, position: int) -> Val:
        return self.f.word(self.table, position, "ptr")

    def record(self, number: Val) -> Val:
        return self.f.at(self.f.at(self.table, self.f.op("mul", number, _RECORD)), _HEADER)

    def field(self, item: Val, offset: int, element: str = "ptr") -> Val:
        return self.f.load(self.f.at(item, offset, "i8"), element)

    @contextmanager
    def leaving_if(self, condition: Val, result: Val) -> Iterator[None]:
        with self.f.when(condition):
            yield
            self.f.line(f"ret {result}")

    def raise_if(self, condition: Val, owned: Val) -> None:
        with self.leaving_if(condition, NULL):
            self.f.call("Py_DecRef", "void", owned)

    def expect(self, condition: Val) -> None:
        with self.leaving_if(self.f.op("xor", condition, True), self.none):
            self.f.call("Py_IncRef", "void", self.none)
