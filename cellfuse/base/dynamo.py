"""Keeps `torch.compile` out of cellfuse. It runs a call as it is, between the graphs that it compiles.

Public calls begin with `if DYNAMO in sys.modules and is_watched()`, which costs little without PyTorch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

DYNAMO = "torch._dynamo"


def is_watched() -> bool:
    """Whether Dynamo is tracing the caller, or would trace what it calls next."""
    torch = sys.modules["torch"]
    return torch.compiler.is_dynamo_compiling() or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def _call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


def unwatched(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls the function where Dynamo does not look."""
    return sys.modules["torch"].compiler.disable(_call)(function, *arguments, **keywords)
