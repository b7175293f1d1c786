"""The stated limits. Each lies well above real models, and keeps a small file from costing much."""

from cellfuse.errors import UnsupportedError

MAX_NODES = 200_000  # with functions expanded
MAX_NESTING = 32  # of subgraphs and function calls
MAX_UNROLLED_NODES = 250_000  # with loops unrolled too
MAX_UNROLLED_STEPS = 1024  # of one loop
MAX_TRACES = 4096  # of one subgraph: each loop around it may try several ways to take its steps
MAX_LOOP_STEPS = 10_000_000  # of loops within one another, unless the inputs account for them
MAX_ITEMS = 4096  # in a sequence that has to be taken apart
MAX_PROBES = 64  # sizes computed from data: each one ends a segment, which is compiled on its own

MAX_SIZE = 2**31 - 1  # elements in a tensor
MAX_RANK = 32
# Past LARGE_SIZE, a tensor may have MAX_GROWTH times the elements of all inputs and weights together.
LARGE_SIZE, MAX_GROWTH = 1 << 27, 1 << 16
MAX_FOLDED_BYTES = 1 << 29  # of constants computed by the import, beyond a few copies of each weight
MAX_SPARSE_ELEMENTS = 1 << 26  # in all sparse tensors, which are stored dense

MAX_OVERHANG = 1 << 16  # elements by which a pooling window exceeds its input
MAX_INDEXED_TAPS = (
    1024  # that a GridSample, or a MaxPool with indices, reads for one result. Both are unrolled
)
MAX_EXPRESSION = 1 << 18  # characters in the canonical form of one size or index


class LimitError(UnsupportedError):
    """The model is past a stated limit, so there is no point in reading on."""


def exceeded(what: str, limit: int | str, fix: str) -> LimitError:
    amount = f"{limit:,}" if isinstance(limit, int) else limit
    return LimitError(f"{what} exceeds the limit of {amount} (see docs/limits.md). Fix: {fix}.")
