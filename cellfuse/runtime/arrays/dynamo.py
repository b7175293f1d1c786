"""Keeps `torch.compile` out of cellfuse. It runs a call as it is, between the graphs that it compiles.

Public calls begin with `if DYNAMO in sys.modules and is_watched()`, which costs little without PyTorch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

DYNAMO = "torch._dynamo"

_tests: list[Callable[[], Any]] = []  # looked up once, since that takes longer than calling them


def is_watched() -> bool:
    """Whether Dynamo is tracing the caller, or would trace what it calls next."""
    if not _tests:
        torch = sys.modules["torch"]
        _tests.extend(
            [torch.compiler.is_dynamo_compiling, torch._C._dynamo.eval_frame.get_eval_frame_callback]
        )
    return _tests[0]() or bool(_tests[1]())


def _call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


def unwatched(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls the function where Dynamo does not look."""
    return sys.modules["torch"].compiler.disable(_call)(function, *arguments, **keywords)
