"""The one way from a frontend's graph to a verified program of kernels, with each target's own passes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cellfuse.base.long_work import report_stage
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.precision import Narrowing
from cellfuse.codegen.cpu.quantised import byte_products
from cellfuse.codegen.cuda.library import is_large_product
from cellfuse.codegen.fusion import Policy
from cellfuse.codegen.kernels import Program
from cellfuse.codegen.lower import lower
from cellfuse.codegen.printer import format_program
from cellfuse.codegen.roundable import MarkRoundable
from cellfuse.codegen.verify import verify_program
from cellfuse.ir import passes
from cellfuse.ir.graph import Graph
from cellfuse.ir.symbolic import Symbol


class Lowered(NamedTuple):
    graph: Graph  # after the last pass
    program: Program


def for_cpu(
    graph: Graph,
    symbols: Sequence[Symbol],
    machine: Machine,
    dump: Path | None = None,
    precision: str | None = None,
) -> Lowered:
    own = [("byte-products", byte_products(machine.byte_levels))] if machine.multiplies_bytes else []
    own.append(("round-operands", Narrowing(machine, precision)))
    return _lowered(passes.optimise(graph, dump, own), symbols, Policy(channels_last=True), dump)


def for_cuda(
    graph: Graph, symbols: Sequence[Symbol], dump: Path | None = None, precision: str | None = None
) -> Lowered:
    own = [("mark-roundable", MarkRoundable(precision))]
    return _lowered(passes.optimise(graph, dump, own), symbols, Policy(stands_alone=is_large_product), dump)


def _lowered(graph: Graph, symbols: Sequence[Symbol], policy: Policy, dump: Path | None) -> Lowered:
    report_stage("fusing")
    program = lower(graph, symbols, policy)
    if dump:  # before the verifier, so that a broken program can be read
        (dump / "kernels.ir").write_text(format_program(program), encoding="utf-8")
    verify_program(program)
    report_stage("generating code")
    return Lowered(graph, program)
