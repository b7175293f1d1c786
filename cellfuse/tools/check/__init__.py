"""`check`: runs a model on one of our targets and on something else, and compares the outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cellfuse.tools.check.oracle import Oracle
from cellfuse.tools.check.report import Comparison, Difference, Report

if TYPE_CHECKING:
    from cellfuse.dispatch.signature import Shapes
    from cellfuse.model import ModelLike
    from cellfuse.tools.check.other_side import Against

__all__ = ["Comparison", "Difference", "Report", "check"]


def check(
    source: ModelLike,
    against: Against = "onnxruntime",
    *,
    inputs: Mapping[str, Any] | None = None,
    target: str = "auto",
    threads: int | None = None,
    precision: str | None = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
) -> Report:
    """Compares a model's outputs with onnxruntime's. Raises `BackendError` if nothing could be compared.

    Args:
        source: as for `compile`, or a saved folder.
        against: "onnxruntime", another .onnx file for onnxruntime to run, a file or folder of expected
            outputs, or a function or PyTorch module that takes the inputs and gives the outputs.
        inputs: values for some or all inputs. The others are guessed from their uses, and drawn from `seed`,
            as is the noise of a model with random operators.
        state: maps state outputs to their inputs, as for `Model.stream`.
        atol, rtol: 1e-4 by default, and looser for half-precision and quantised models, and with `precision`.

    The other arguments are those of `compile`.
    """
    with Oracle(threads) as oracle:  # onnxruntime loads while the compiler does
        from cellfuse.model import compile
        from cellfuse.tools.check.checker import Settings, checked

        settings = Settings(against, seed, atol, rtol, state)
        model = compile(source, target, threads, shapes, constants, precision=precision)
        return checked(model, {} if inputs is None else inputs, oracle, settings)
