"""The verifier of the kernel IR catches each kind of broken program, and the pipeline runs it."""

from dataclasses import replace

import pytest

from cellfuse.codegen import pipeline
from cellfuse.codegen import scalars as s
from cellfuse.codegen.kernels import Branch, Kernel, Loop, Prefix, Program, Repeat, Sort, Store
from cellfuse.codegen.verify import verify_program
from cellfuse.errors import InternalError
from cellfuse.ir import ops
from cellfuse.ir.graph import BOOL, FLOAT32, INT64, TensorType
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import Var
from tests.support.cuda_graphs import graph_of, normal

X, FLAG, Y = s.Buffer("input", FLOAT32, 4), s.Buffer("input", BOOL, 1), s.Buffer("output", FLOAT32, 4)
SPARE, OTHER, SHORT = (s.Buffer("temporary", FLOAT32, size) for size in (4, 4, 2))
AXIS, INNER, STEP, TIME, REMAINING = (Var(name, 4) for name in ("i", "k", "step", "time", "remaining"))
AT = AXIS.expr
ELEMENT = s.load(X, AT)


def storing(value=ELEMENT, buffer=Y, offset=AT, when=()):
    return Kernel((AXIS,), (Store(buffer, offset, value, when),))


def copy(source, target):
    return storing(s.load(source, AT), target)


def loop(*body, setup=(), swaps=(), row=None):
    return Loop(STEP, TIME, REMAINING, False, setup, body, (), swaps, row, None)


def verify(*steps):
    verify_program(Program((X, FLAG), (Y,), (TensorType(FLOAT32, (4,)),), (), steps))


SUM = s.Fold("add", (INNER,), s.load(X, INNER.expr))
ORDER = s.Buffer("temporary", INT64, 4)
BROKEN = {
    "a temporary that nothing fills": ("read before", [copy(SPARE, Y)]),
    "steps in the wrong order": ("read before", [copy(SPARE, Y), copy(X, SPARE)]),
    "a carry without its first value": ("read before", [loop(copy(SPARE, Y), copy(X, SPARE))]),
    "the other branch's result": ("read before", [Branch(FLAG, (copy(X, SPARE),), (copy(SPARE, Y),))]),
    "a flag that nothing sets": ("read before", [Repeat(s.Buffer("temporary", BOOL, 1), (storing(),))]),
    "a sort without keys": ("read before", [Sort(SPARE, ORDER, 1, 4, False), storing()]),
    "another program's input": ("read before", [copy(replace(X), Y)]),
    "a store to an input": ("an input or a constant is written", [copy(X, X), storing()]),
    "a missing output": ("nothing writes output 0", [copy(X, SPARE)]),
    "a fold's axis outside it": ("nothing binds k", [storing(s.load(X, INNER.expr))]),
    "a time outside its loop": ("nothing binds time", [loop(storing()), storing(when=(-TIME.expr + 1,))]),
    "a time in the setup": ("nothing binds time", [loop(setup=(storing(s.load(X, TIME.expr)),))]),
    "an unknown size": ("nothing binds n", [storing(offset=AT % Scope().symbol("n").expr)]),
    "an axis of one": ("extent 1", [replace(storing(), axes=(AXIS, Var("one", 1)))]),
    "a foreign serial axis": ("serial axis", [replace(storing(), serial=(INNER,))]),
    "a wrong type": ("another type", [storing(s.literal(1, INT64))]),
    "a wrong type in a running sum": (
        "another type",
        [Prefix((), AXIS, Store(Y, AT, s.literal(1, INT64)), "add", False)],
    ),
    "nested folds": ("inside another", [storing(s.Fold("max", (Var("j", 3),), SUM))]),
    "an unlisted check": ("no check 0", [storing(s.cast(s.Checked(s.index_value(AT), 0, 2, 0), FLOAT32))]),
    "a store past the end": ("outside a buffer of 4", [storing(offset=AT + 4)]),
    "a load before the start": ("outside a buffer of 4", [storing(s.load(X, AT - 4))]),
    "a kernel without the row": ("row axis", [loop(storing(), row=INNER)]),
    "an uneven carry": ("differ in type or size", [loop(storing(), swaps=((SPARE, SHORT),))]),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_program_is_refused(name):
    message, steps = BROKEN[name]
    with pytest.raises(InternalError, match=f"invalid kernel IR: .*{message}"):
        verify(*steps)


def test_what_only_resembles_a_fault_passes():
    carrying = loop(copy(SPARE, OTHER), setup=(copy(X, SPARE),), swaps=((SPARE, OTHER),), row=AXIS)
    verify(carrying, copy(OTHER, Y))
    verify(Branch(FLAG, (copy(X, SPARE),), (storing(SUM, SPARE),)), copy(SPARE, Y))
    verify(loop(storing(s.load(X, TIME.expr), when=(-REMAINING.expr,))))
    verify(storing(s.load(X, AT - 2, [AT - 2])))


def test_the_pipeline_verifies_after_it_has_dumped(monkeypatch, tmp_path):
    lower = pipeline.lower

    def backwards(*arguments):
        program = lower(*arguments)
        return replace(program, steps=program.steps[::-1])

    monkeypatch.setattr(pipeline, "lower", backwards)
    graph = graph_of(lambda x: ops.tanh(x) @ x, normal(4, 4))
    with pytest.raises(InternalError, match=r"(?s)read before anything writes it\nkernel .*add of"):
        pipeline.for_cuda(graph, [], tmp_path)
    assert "tanh" in (tmp_path / "kernels.ir").read_text()
