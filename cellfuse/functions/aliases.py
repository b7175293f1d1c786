"""Refuses a call that updates an argument whose elements another argument shares.

Python would change both. Compiled code has a parameter for each, and would change one.
"""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import is_torch
from cellfuse.errors import InputError
from cellfuse.frontend.python.array import is_array
from cellfuse.functions.arguments import Arguments, leaf_names


def check_unshared(arguments: Arguments, updated: Collection[int]) -> None:
    """`updated` are the positions, among the leaves, of the arrays that the function updates in place."""
    layouts = {n: _layout(x) for n, x in enumerate(arguments.leaves) if is_array(x)}
    open_spans: list[tuple[int, int]] = []
    for (start, end), n in sorted((np.lib.array_utils.byte_bounds(x), n) for n, x in layouts.items()):
        open_spans = [span for span in open_spans if span[0] > start]
        for _, other in open_spans:
            if (n in updated or other in updated) and np.shares_memory(layouts[n], layouts[other]):
                names = leaf_names(arguments.function, arguments.structure)
                raise InputError(
                    f"{names[other]} and {names[n]} share their elements, and the function updates one in "
                    "place. Fix: pass tied weights once, or pass a copy, or write a = a + b for a += b."
                )
        open_spans.append((end, n))


def _layout(x: Any) -> np.ndarray:
    """A NumPy array with the addresses of the elements of `x`. It is never read: they may be on a GPU."""
    if is_torch(x):
        size, address = x.element_size(), x.data_ptr()
        strides = tuple(size * stride for stride in x.stride())
    elif interface := getattr(x, "__cuda_array_interface__", None):
        size, address, strides = x.dtype.itemsize, interface["data"][0], interface.get("strides")
    else:
        return np.asarray(x)
    layout = {
        "shape": tuple(x.shape),
        "typestr": f"|V{size}",
        "data": (address or 1, True),
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))
