"""The targets as pytest parameters. Anything marked `gpu` is skipped where there is none."""

from functools import cache

import pytest

from cellfuse.errors import BackendError

COMPILED_TARGETS = ["cpu", "cuda-emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
TARGETS = ["numpy", *COMPILED_TARGETS]


@cache
def why_no_gpu():
    try:
        from cellfuse.runtime.cuda import open_device

        open_device("cuda")
    except (BackendError, ImportError) as error:
        return str(error)
    return None
