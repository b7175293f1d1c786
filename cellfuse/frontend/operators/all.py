"""Importing this module fills the table."""

from cellfuse.frontend.operators import (  # noqa: F401
    branches,
    gradient,
    indexing,
    loops,
    losses,
    norms,
    pointwise,
    products,
    quantised,
    random,
    recurrent,
    reductions,
    resize,
    scatters,
    sequences,
    shapes,
    signal,
    slicing,
    windows,
)
