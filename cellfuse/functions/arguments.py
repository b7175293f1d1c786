"""A call's nest of arguments, as arrays for the compiled code and a key that says which code."""

from __future__ import annotations

import enum
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, is_dataclass
from types import FunctionType
from typing import Any

import numpy as np

from cellfuse.base.seeds import fresh_seed
from cellfuse.base.tensor_info import is_torch
from cellfuse.dispatch.call import Call
from cellfuse.dispatch.signature import check_devices
from cellfuse.errors import InputError
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.array import TracedArray
from cellfuse.frontend.python.steps import TracedSteps
from cellfuse.frontend.python.trace import SMALLEST_NORMAL, checked_dtype, escaped
from cellfuse.runtime.arrays import concatenated, device_key, gpu_of, to_numpy
from cellfuse.runtime.arrays.torch import is_recorded, readable, unseen

DENORMAL = "denormal"  # the role of a Python float that float32 data would flush to zero

_EXACT = {type(None), bool, int, str, bytes}  # whose equal values are alike in every way
_UNCHANGING = (type(None), bool, str, bytes, type, np.dtype, np.ufunc, enum.Enum, FunctionType, range)


@dataclass(frozen=True)
class Static:
    """An argument that the function gets as it is."""

    value: Any


@dataclass(frozen=True, eq=False)
class JoinedList:
    """A list of arrays, joined along their first axis, and the number of rows in each."""

    rows: Any
    counts: np.ndarray


def joined_list(arrays: Any) -> Any:
    """Joins a list of arrays. Anything else stays as it is, for the trace to judge."""
    if not isinstance(arrays, list | tuple) or (rows := concatenated(arrays)) is None:
        return arrays
    return JoinedList(rows, np.array([x.shape[0] for x in arrays], np.int64))


def split_list(rows: Any, counts: Any) -> list[Any]:
    sizes = to_numpy(counts).tolist()
    if is_torch(rows):
        return list(rows.split(sizes))
    return [rows[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """The names of the parameters that can be given by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def leaf_names(function: Callable[..., Any], structure: trees.Structure) -> list[str]:
    """The leaves' names, as an author would write them. `structure` is that of `(arguments, keywords)`."""
    known = dict(enumerate(parameter_names(function)))
    return [
        trees.spelt(key if is_keyword else known.get(key, f"argument {key}"), tuple(rest))
        for is_keyword, key, *rest in trees.paths(structure)
    ]


class Arguments:
    """The flattened arguments of one call.

    `arrays` are NumPy's on the host and the caller's own on a GPU. `roles` says what each leaf is.
    With `any_object`, as without `jit`, a leaf that is no array is passed on, whatever it is.
    With `plain_numbers`, so is a Python number.
    """

    has_numbers = False  # that are traced
    owner: Any = None  # the object whose method the function is, if it can be referred to weakly

    def __init__(
        self, function: Callable[..., Any], tree: Any, any_object: bool, plain_numbers: bool = False
    ) -> None:
        self.function, self.any_object, self._keeps_numbers = function, any_object, plain_numbers
        self.plain_numbers: tuple[str, ...] = ()
        self.roots: list[Any] = [function]  # the objects through which the function may reach more
        self.leaves, self.structure = trees.flatten(tree, self.roots)
        self.arrays: list[Any] = []
        self.tensors: dict[int, Any] = {}  # PyTorch's, by position in `arrays`
        self.needing_gradients: list[int] = []
        self.roles: list[Hashable] = []
        self.extend(self.leaves)

    def extend(self, leaves: Iterable[Any]) -> None:
        arrays, roles = self.arrays, self.roles
        for leaf in leaves:
            if type(leaf) is np.ndarray and leaf.dtype.isnative:
                arrays.append(leaf)
                roles.append((leaf.dtype, leaf.ndim))
            else:
                roles.append(self._role(leaf))

    def _role(self, leaf: Any) -> Any:
        kind = type(leaf)
        if is_torch(leaf):
            return self._tensor(leaf)
        if kind is JoinedList:
            rows = self._role(leaf.rows)
            self.arrays.append(leaf.counts)
            return JoinedList, rows
        if kind is int or kind is float:
            if self._keeps_numbers:
                self.plain_numbers += (repr(leaf),)
                return Static
            if kind is int and not -(2**63) <= leaf < 2**63:
                return Static, leaf
            self.arrays.append(np.array(leaf))
            self.has_numbers = True
            return DENORMAL if 0 < abs(leaf) < SMALLEST_NORMAL else kind
        if isinstance(leaf, TracedArray | TracedSteps):
            raise escaped()
        if (
            kind is not Static
            and not isinstance(leaf, _UNCHANGING)
            and (hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__"))
        ):
            return self._array(leaf)
        value = leaf.value if kind is Static else leaf
        if self.any_object:
            self.roots.append(value)
            return Static
        if (kind is not Static and not isinstance(leaf, _UNCHANGING)) or not _is_hashable(value):
            if self._is_reading_self():
                self.roots.append(value)
                self.owner = value if type(value).__weakrefoffset__ else None
                return Static, id(value)
            raise InputError(
                f"{self._name()} is a {type(value).__name__}. Fix: give arrays and numbers in lists, tuples "
                "and dicts; anything else must be hashable, and listed in static_argnums."
            )
        return Static, self._key(value)

    def _is_reading_self(self) -> bool:
        """Whether the leaf that is being read is the object whose method the function is."""
        function = inspect.unwrap(self.function)
        is_method = type(function) is FunctionType and function.__code__.co_varnames[:1] == ("self",)
        is_method = is_method and not inspect.ismethod(self.function)  # which has its object already
        return is_method and not self.roles and trees.paths(self.structure)[0] == (0, 0)

    def _key(self, value: Any) -> Any:
        """A static value's key, which tells even 1 from 1.0. An object that can change becomes a root."""
        kind = type(value)
        if kind is str:  # it may name an attribute
            self.roots.append(sys.intern(value))
        if kind in _EXACT:
            return kind, value
        if kind in (float, complex, range) or isinstance(value, np.generic):
            return kind, repr(value)
        if kind is tuple:
            return kind, *map(self._key, value)
        if isinstance(value, tuple) and not hasattr(value, "__dict__"):
            self.roots.append(kind)
            return kind, *map(self._key, value)
        if (
            is_dataclass(value)
            and kind is not type
            and kind.__dataclass_params__.frozen
            and hasattr(value, "__dict__")
            and _is_hashable(tuple(vars(value).values()))
        ):
            self.roots.append(kind)
            return kind, self._key(tuple(vars(value).items()))
        self.roots.append(value)
        return kind, value

    def _array(self, array: Any) -> Hashable:
        is_scalar = isinstance(array, np.generic)
        if not is_scalar and gpu_of("", array) is None:
            if np.ma.isMaskedArray(array) or isinstance(array, np.matrix):
                checked_dtype(array, self._name())
            array = np.asarray(array)
            array = array.astype(array.dtype.newbyteorder("="), copy=False)
        elif is_scalar:
            array = np.asarray(array)
        self.arrays.append(array)
        if type(array) is not np.ndarray:
            return array.dtype, array.ndim, device_key(array)
        return (array.dtype, 0, np.generic) if is_scalar else (array.dtype, array.ndim)

    def _tensor(self, tensor: Any) -> Hashable:
        torch = sys.modules["torch"]
        if not self.tensors and is_recorded():
            raise unseen(self._name())
        if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout != torch.strided:
            raise InputError(
                f"{self._name()} is a {tensor.layout} tensor on {tensor.device}. "
                "Fix: give a dense one, on the host or a CUDA GPU."
            )
        if needs_gradient := tensor.requires_grad and torch.is_grad_enabled():
            self.needing_gradients.append(len(self.arrays))
        self.tensors[len(self.arrays)] = tensor
        try:
            self.arrays.append(readable(tensor))
        except TypeError:
            checked_dtype(tensor, self._name())
            raise
        except RuntimeError as error:
            if type(tensor) in (torch.Tensor, torch.nn.Parameter):
                raise
            raise unseen(self._name()) from error  # a stand-in with no storage
        return (
            tensor.dtype,
            tensor.ndim,
            tensor.device,
            needs_gradient,
            len(self.tensors) > 1 or torch.get_default_dtype(),
        )

    def _name(self) -> str:
        """The name of the leaf that is being read."""
        names = leaf_names(self.function, self.structure)
        return names[len(self.roles)] if len(self.roles) < len(names) else "an array in the function"

    def new_seed(self, others: Iterable[Any]) -> np.ndarray:
        """Draws a seed. With tensors, here or in `others`, it is PyTorch's draw."""
        return np.array(fresh_seed(bool(self.tensors) or any(map(is_torch, others))))

    def as_call(self, names: Sequence[str]) -> Call:
        arrays = dict(zip(names, self.arrays, strict=True))
        on_gpu = tuple(name for name, array in arrays.items() if type(array) is not np.ndarray)
        if on_gpu:
            # What a function makes with NumPy is a constant to its author, and goes wherever it is needed.
            check_devices({name: arrays[name] for name in (*self.names(), *on_gpu)})
        return Call(arrays, on_gpu, bool(self.tensors))

    def names(self) -> list[str]:
        """The names of the arrays that come from the leaves."""
        names: list[str] = []
        for name, leaf, role in zip(
            leaf_names(self.function, self.structure), self.leaves, self.roles, strict=False
        ):
            names += (
                []
                if is_static(role)
                else [name, f"the batch sizes of {name}"][: 1 + isinstance(leaf, JoinedList)]
            )
        return names


def is_static(role: Any) -> bool:
    return role is Static or (type(role) is tuple and role[0] is Static)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
