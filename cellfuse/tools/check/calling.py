"""A Python function or a PyTorch module as the other side of a check."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from cellfuse.errors import BackendError
from cellfuse.runtime.arrays import to_numpy
from cellfuse.runtime.arrays.torch import to_torch


class Callee:
    """Gets a copy of each input, by name if it has parameters of those names, and otherwise in order."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.function, self.inputs, self.outputs = function, inputs, outputs
        self.name = getattr(function, "__name__", type(function).__name__)
        torch = sys.modules.get("torch")
        self.module: Any = function if torch and isinstance(function, torch.nn.Module) else None
        try:
            parameters = inspect.signature(
                function if self.module is None else self.module.forward
            ).parameters
            named = {
                name for name, x in parameters.items() if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
            }
        except ValueError:  # it is written in C
            named = set()
        self.parameters, self.by_name = named, named >= set(inputs)

    def __call__(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        # The feed may also hold inputs that have defaults. Only a parameter of that name can take one.
        optional = [name for name in feed if name in self.parameters and name not in self.inputs]
        arrays: dict[str, Any] = {name: np.array(feed[name]) for name in (*self.inputs, *optional)}
        if self.module is not None:
            device = next((x.device for x in (*self.module.parameters(), *self.module.buffers())), "cpu")
            arrays = {name: to_torch(x).to(device) for name, x in arrays.items()}
        in_order = [] if self.by_name else self.inputs
        keywords = {name: x for name, x in arrays.items() if name not in in_order}
        try:
            with nullcontext() if self.module is None else _evaluating(self.module):
                results = self.function(*(arrays[name] for name in in_order), **keywords)
        except Exception as error:
            kind = "NumPy arrays" if self.module is None else "tensors"
            raise BackendError(
                f"{self.name} raised {error!r} when it was given {', '.join(map(repr, arrays))} as {kind}. "
                "So nothing was compared. Fix: wrap it in a function that takes those as NumPy arrays, "
                "or pass values that suit it with inputs=."
            ) from error
        return {name: self._numbers(name, x) for name, x in self._named(results).items()}

    def _named(self, results: Any) -> Mapping[str, Any]:
        """By name where a dict has the outputs' names, and in order wherever that does not contradict it."""
        given = results if isinstance(results, Mapping) else {}
        named = {name: given[name] for name in self.outputs if name in given and given[name] is not None}
        if len(leaves := list(_leaves(results))) == len(self.outputs):
            ordered = dict(zip(self.outputs, leaves, strict=True))
            if all(ordered[name] is value for name, value in named.items()):
                return ordered
        if not named:
            raise BackendError(
                f"{self.name} gives {len(leaves)} arrays, and the model has the outputs "
                f"{', '.join(map(repr, self.outputs))}. Fix: return one for each, or a dict by their names."
            )
        return named

    def _numbers(self, name: str, value: Any) -> np.ndarray:
        array = to_numpy(value)
        array = array.astype(np.float32) if array.dtype.name == "bfloat16" else array.copy()
        if array.dtype.kind not in "biuf":
            raise BackendError(
                f"{self.name} gives a {type(value).__name__} for {name!r}. Fix: return an array."
            )
        return array


def _leaves(tree: Any) -> Iterator[Any]:
    """In the order in which PyTorch's exporters list outputs."""
    if isinstance(tree, Mapping | list | tuple):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _leaves(branch)
    elif tree is not None:
        yield tree


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """In training mode, a call would drop values at random and change the statistics of batch norms."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        with sys.modules["torch"].no_grad():
            yield
    finally:
        for part, was_training in modes:  # parents come first
            if part.training != was_training:
                part.train(was_training)  # which may do more than set the flag, such as unmerge weights
