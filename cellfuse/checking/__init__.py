"""`check`: runs a model on one of our targets and on something else, and compares the outputs."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cellfuse.checking.guessing import random_feed
from cellfuse.checking.matching import Matcher, default_tolerance
from cellfuse.checking.oracle import OracleError, run_onnxruntime
from cellfuse.checking.report import Comparison, Report
from cellfuse.errors import BackendError, InputError
from cellfuse.frontend import OnnxModel, load
from cellfuse.model import Model, Source
from cellfuse.npz import read_arrays
from cellfuse.options import Options
from cellfuse.signature import Shapes

__all__ = ["Comparison", "Report", "check"]


def check(
    source: Source,
    against: str | os.PathLike[str] = "onnxruntime",
    *,
    inputs: Mapping[str, Any] | None = None,
    target: str = "auto",
    threads: int | None = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
) -> Report:
    """Compares a model's outputs with onnxruntime's. Raises `BackendError` if nothing could be compared.

    Args:
        against: "onnxruntime", another .onnx file for onnxruntime to run, or a .npz of expected outputs.
        inputs: values for some or all inputs. The others are drawn at random, from `seed`.
        atol, rtol: 1e-4 by default, and looser for half-precision and quantised models.

    The other arguments are those of `compile`.
    """
    onnx_model = load(source)
    atol, rtol = (default_tolerance(onnx_model) if x is None else x for x in (atol, rtol))
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf) or seed < 0:
        raise InputError("a tolerance or the seed is out of range. Fix: give finite numbers from 0 up.")
    model = Model(onnx_model, target, Options(threads), shapes, constants)
    given, saved = dict(inputs or {}), None
    if Path(against).suffix.lower() == ".npz":
        given, saved = _golden(against, model, given)

    guessed = tuple(name for name in model.signature.inputs if name not in given)
    for positive in (False, True):  # a model that takes logarithms or roots gets a second try
        feed = random_feed(onnx_model, model.signature, given, seed, positive)
        ours, whole_feed = model(feed), feed | model.signature.constants
        theirs = _run_other(onnx_model, against, whole_feed) if saved is None else saved
        matcher = Matcher(onnx_model, whole_feed, atol, rtol)
        comparisons = [
            matcher.compare(name, ours[name], array)
            if name in ours
            else Comparison(name, False, "is expected, but the model has no such output")
            for name, array in theirs.items()
        ]
        ok = all(comparison.ok for comparison in comparisons)
        if not ok or not guessed or all(np.isfinite(x).all() for x in theirs.values()):
            break
    if ok and not any(np.isfinite(x).any() for x in theirs.values()):
        raise BackendError(
            "nothing meaningful was compared: every output is empty, NaN or infinite. "
            "Fix: pass inputs that suit the model, with -i NAME=FILE.npy or --inputs FILE.npz."
        )
    ran_on = "cpu" if target == "auto" else target
    return Report(ran_on, os.fspath(against), atol, rtol, tuple(comparisons), feed, guessed)


def _golden(
    path: str | os.PathLike[str], model: Model, given: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Saved outputs mean something only with the very inputs that gave them."""
    saved, expected = read_arrays(path, [output.name for output in model.get_outputs()])
    given = {name: x for name, x in saved.items() if name not in model.signature.constants} | given
    if not expected:
        raise BackendError(f"{os.fspath(path)!r} holds no output. Fix: save each under the key out:NAME.")
    if missing := [name for name in model.signature.inputs if name not in given]:
        raise InputError(
            f"{os.fspath(path)!r} lacks the input {missing[0]!r} that gave its outputs. "
            f"Fix: save it under the key in:{missing[0]}, or pass it with -i or --inputs."
        )
    return given, expected


def _run_other(
    model: OnnxModel, against: str | os.PathLike[str], feed: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    if against != "onnxruntime":
        if not Path(against).exists():
            raise InputError(
                f"there is nothing named {os.fspath(against)!r} to compare with. "
                "Fix: give onnxruntime, or the path of an .onnx or .npz file."
            )
        model = load(against)
        taken = {info.name for info in (*model.inputs, *model.overridable)}
        feed = {name: array for name, array in feed.items() if name in taken}
    try:
        return run_onnxruntime(model.proto.SerializeToString(), feed)
    except OracleError as error:
        raise BackendError(
            f"onnxruntime cannot run the model, so nothing was compared: {error} "
            "Fix: compare with your framework's own outputs, with --against GOLDEN.npz."
        ) from None
