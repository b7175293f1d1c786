"""The target that a graph is being traced for. It only chooses between graphs that give the same results."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_for_gpu: ContextVar[bool] = ContextVar("is_for_gpu", default=False)


@contextmanager
def tracing_for(target: str) -> Iterator[None]:
    token = is_for_gpu.set(target.startswith("cuda"))
    try:
        yield
    finally:
        is_for_gpu.reset(token)
