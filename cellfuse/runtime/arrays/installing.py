"""Which build of CuPy suits this machine, for errors that say what to install."""

from __future__ import annotations

import ctypes
import sys

SUPPORTED = (12, 13)  # versions of CUDA. Each has an extra


def driver_version() -> int | None:
    """The newest major version of CUDA that the driver runs, if there is a driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def what_to_install() -> str:
    """The first part of a fix. PyTorch's CUDA comes first, since both use one copy of NVIDIA's packages."""
    newest = driver_version()
    of_torch = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)
    wanted = [int(of_torch.partition(".")[0])] if of_torch else []
    fitting = [n for n in (*wanted, *reversed(SUPPORTED)) if n in SUPPORTED and n <= (newest or 0)]
    if not fitting:
        found = f"this one is for CUDA {newest}" if newest else "none was found"
        extras = " or ".join(f"'cellfuse[cuda{n}]'" for n in SUPPORTED)
        return (
            f"install an NVIDIA driver for CUDA {SUPPORTED[0]} or later ({found}), then pip install {extras}"
        )
    builds = " ".join(f"cupy-cuda{n}x" for n in SUPPORTED)  # all, since removing one takes the other's files
    return f"pip uninstall {builds}, then pip install 'cellfuse[cuda{fitting[0]}]'"
