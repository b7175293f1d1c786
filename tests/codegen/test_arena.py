"""How tightly temporaries are laid out, against a count of live bytes that owes nothing to the planner."""

import itertools

import numpy as np
import pytest

import cellfuse
from cellfuse.base.options import Options
from cellfuse.codegen.arena import Arena, Block
from cellfuse.codegen.cpu.emit.steps import Emitter
from cellfuse.codegen.cpu.schedule.program import Schedule
from cellfuse.codegen.cuda.grouping import steps_of
from cellfuse.codegen.cuda.plan import LaunchPlan
from cellfuse.codegen.kernels import Loop, all_steps, nested, touched
from cellfuse.dispatch.call import HostCopies
from cellfuse.ir import closure, ops
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import evaluate
from cellfuse.runtime.targets import build
from tests.support import COMPILED_TARGETS, MODELS, model_case
from tests.support.cuda_graphs import check_graph, graph_of, normal

# Dynamic axes, other than the manifest's. The first makes the general variant, and is far from the rest.
OTHER_SIZES = {
    "silero_vad_v62": [{"input": [b, 576], "state": [2, b, 128]} for b in (2, 37, 1000)],
    "silero_vad_v63": [{"input": [b, 576], "state": [2, b, 128]} for b in (2, 37, 1000)],
    "silero_vad_seq": [{"input": [n, 576]} for n in (4, 100, 3000)],
    "dfn3_enc": [{"feat_erb": [1, 1, n, 32], "feat_spec": [1, 2, n, 96]} for n in (4, 100, 3000)],
    "dfn3_erb_dec": [
        {"emb": [1, n, 512]} | {f"e{i}": [1, 64, n, size] for i, size in enumerate([32, 16, 8, 8])}
        for n in (4, 100, 700)
    ],
    "aecmos": [{"input": [1, 3, n, 160]} for n in (35, 200, 2000)],
    "pyannote_seg3": [{"input_values": [b, 1, n]} for b, n in [(2, 4000), (1, 16000), (8, 80000)]],
    "tashkeel": [
        {"char_inputs": [b, n], "diac_inputs": [b, n], "input_lengths": [b]}
        for b, n in [(2, 9), (1, 60), (16, 40), (1, 2000)]
    ],
    "nnsplit": [{"input": [b, n]} for b, n in [(3, 6), (1, 100), (64, 40), (2, 5000)]],
    "turbofan_rul": [{"input_layer": [b, 30, 17]} for b in (2, 33, 1000)],
}


def moments(steps):
    """The buffers that each kernel touches, those in loops too."""
    for step in steps:
        if not nested(step):
            yield set().union(*touched([step]))
            continue
        yield from moments(nested(step))
        if isinstance(step, Loop):  # what a step reads before writing it must last until the next step
            written, carried = set(), set()
            for reads, writes in (touched([x]) for x in all_steps(step.body) if not nested(x)):
                carried |= reads.keys() - written
                written |= writes.keys()
            yield carried


def most_live(uses, sizes):
    """In bytes, with no padding: a temporary is live from the first moment that touches it to the last."""
    before = list(itertools.accumulate(uses, set.union))
    after = list(itertools.accumulate(reversed(uses), set.union))[::-1]
    return max(
        sum(evaluate(x.size, sizes) * x.dtype.itemsize for x in early & late if x.kind == "temporary")
        for early, late in zip(before, after, strict=True)
    )


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["cpu", "cuda-emulated"])
@pytest.mark.parametrize("name", MODELS)
def test_the_arena_is_within_a_fifth_of_the_live_bytes(target, name, monkeypatch):
    uses = []

    # These take the place of making code. All that one CUDA launch touches is live together.
    def on_cpu(self, steps, planned=Schedule.uses):
        uses[:] = moments(steps)
        return planned(self, steps)

    def on_cuda(self, module, units, enclosing):
        uses[:] = [set().union(*touched(steps_of(unit))) for unit in units]

    monkeypatch.setattr(Schedule, "uses", on_cpu)
    monkeypatch.setattr(Emitter, "call_each", lambda self, frame, steps: None)
    monkeypatch.setattr(LaunchPlan, "_actions", on_cuda)
    model = cellfuse.compile(model_case(name).path, target, threads=1)
    for shapes in [None, *OTHER_SIZES.get(name, [])]:
        feed = model_case(name, shapes=shapes).feed
        report, call = model.memory(feed), model.signature.check(feed)
        sizes = model.dispatcher.select(HostCopies(call), target).sizes
        live = most_live(uses, sizes)
        assert live <= report.arena_bytes <= 1.2 * live, shapes
    assert model.compilations == 1 + (name in OTHER_SIZES)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_that_are_live_together_never_overlap(seed):
    rng, size = np.random.default_rng(seed), Scope().symbol("size")
    blocks = []
    for first in rng.integers(30, size=40).tolist():
        fixed, linear, square = (rng.integers(500, size=3) * rng.integers(2, size=3)).tolist()
        count = fixed + size.expr * (linear + size.expr * square)
        blocks.append(Block(count, first, first + int(rng.geometric(0.3)) - 1, "", "uint8"))
    arena = Arena(tuple(blocks), (), 64)
    for sizes in ({size: n} for n in (1, 9, 1000, 9)):
        layout = arena.layout(sizes)
        spans = [(at, at + evaluate(x.size, sizes), x) for at, x in zip(layout.offsets, blocks, strict=True)]
        assert all(start % 64 == 0 and end <= layout.size for start, end, _ in spans)
        for time in range(40):
            live = sorted(
                (start, end) for start, end, x in spans if x.first <= time <= x.last and start < end
            )
            assert all(lower[1] <= upper[0] for lower, upper in itertools.pairwise(live))


@pytest.mark.parametrize("target", COMPILED_TARGETS)
def test_the_sides_of_a_branch_share_memory(target):
    def layers(x, weights, activation):
        for _ in range(5):
            x = activation(x @ weights)
        return x

    def either(x, weights, flag):
        kept = ops.tanh(x @ weights)
        (chosen,) = closure.cond(
            flag, lambda: [layers(kept, weights, ops.tanh)], lambda: [layers(x, weights, ops.sigmoid) + kept]
        )
        return chosen @ weights

    arrays = [normal(64, 64), normal(64, 64) / 8]
    graph = graph_of(either, *arrays, np.array(True))
    for flag in (True, False):
        check_graph(graph, [*arrays, np.array(flag)], target)
    report = build(graph, [], target, Options()).memory({})
    assert report.arena_bytes < 6.1 * arrays[0].nbytes < 10 * arrays[0].nbytes <= report.unplanned_bytes
