"""onnxruntime, in a process of its own: it aborts on some valid models."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np


class OracleError(Exception):
    """onnxruntime refused the model or its inputs, or died."""


def run_onnxruntime(model: bytes, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory(prefix="cellfuse-") as name:
        folder = Path(name)
        (folder / "model.onnx").write_bytes(model)
        _save(folder / "inputs", feed)
        # This file imports nothing of cellfuse, so it runs as a script. -P keeps its folder off the path.
        done = subprocess.run([sys.executable, "-P", __file__, name], capture_output=True, check=False)
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip()[-600:]
            raise OracleError(
                last if done.returncode == 1 else f"it died with status {done.returncode}: {last}"
            )
        return _load(folder / "outputs")


def _save(stem: Path, arrays: Mapping[str, np.ndarray]) -> None:
    stem.with_suffix(".json").write_text(json.dumps(list(arrays)), encoding="utf-8")
    np.savez(stem.with_suffix(".npz"), *arrays.values())


def _load(stem: Path) -> dict[str, np.ndarray]:
    names = json.loads(stem.with_suffix(".json").read_text(encoding="utf-8"))
    with np.load(stem.with_suffix(".npz")) as saved:
        return {name: saved[f"arr_{n}"] for n, name in enumerate(names)}


def _serve(folder: Path) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    _save(folder / "outputs", dict(zip(names, session.run(None, _load(folder / "inputs")), strict=True)))


if __name__ == "__main__":
    try:
        _serve(Path(sys.argv[1]))
    except Exception as error:  # onnxruntime's exceptions share no other base
        sys.exit(str(error))
