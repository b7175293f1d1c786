"""DeepFilterNet, one frame at a time: streamed as published, with state ports added by hand, and by tract.

    CELLFUSE_SHARED=... python -m benchmarks.along [--hour]

With --hour, it also streams an hour of frames, and prints the peak memory after every ten minutes of them.
"""

from __future__ import annotations

import argparse
import resource
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import cellfuse
from benchmarks.engines import Feed, race
from cases.real_models import model_case

MODELS = ("dfn3_enc", "dfn3_erb_dec")
FRAMES_A_MINUTE = 6000
CHECKED_FRAMES = 8


def with_ports(
    model: onnx.ModelProto, widths: dict[str, tuple[int, ...]]
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The surgery that a user would do: a port for each GRU, and a cache in place of each Pad of an input."""
    graph, pairs, nodes = model.graph, {}, []

    def port(name: str, output: str, shape: list[int]) -> str:
        graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, shape))
        pairs[output] = name
        return name

    numbers = {"minus_two": -2, "far": 2**40, "two": 2}
    graph.initializer.extend(numpy_helper.from_array(np.array([n]), name) for name, n in numbers.items())
    for n, node in enumerate(graph.node):
        if node.op_type == "Pad":
            x, (joined,) = node.input[0], node.output
            cache = port(f"cache{n}", f"cache{n}_out", [*widths[x][:2], 2, widths[x][3]])
            nodes.append(helper.make_node("Concat", [cache, x], [joined], axis=2))
            nodes.append(helper.make_node("Slice", [joined, *numbers], [f"{cache}_out"]))
            continue
        if node.op_type == "GRU":
            hidden = helper.get_node_attr_value(node, "hidden_size")
            node.input[5] = port(f"h{n}", node.output[1], [1, 1, hidden])
        nodes.append(node)
    rebuilt = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    return helper.make_model(rebuilt, opset_imports=model.opset_import, ir_version=model.ir_version), pairs


def pulsed_by_tract(path: str) -> Callable[[Feed], Any]:
    import tract

    graph = tract.onnx().load(path)
    for n in range(graph.output_count()):
        graph.set_output_fact(n, None)
    model = graph.into_model()
    model.transform(tract.Pulse("1", symbol="S"))
    state = model.into_runnable().spawn_state()
    return lambda frame: dict(enumerate(y.to_numpy() for y in state.run(list(frame.values()))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hour", action="store_true")
    is_long = parser.parse_args().hour
    print(f"{'us a frame':<14}{'along':>8}{'by hand':>9}{'tract':>8}{'along/hand':>12}{'tract/along':>13}")
    for name in MODELS:
        case = model_case(name)
        frames = [
            {x: array.take([n], 2 if array.ndim == 4 else 1) for x, array in case.feed.items()}
            for n in range(CHECKED_FRAMES)
        ]
        ported, pairs = with_ports(onnx.load(case.path), {x: array.shape for x, array in frames[0].items()})
        steps = {
            "along": cellfuse.compile(case.path, "cpu", threads=1).stream(along="S").step,
            "hand": cellfuse.compile(ported, "cpu", threads=1).stream(pairs).step,
            "tract": pulsed_by_tract(str(case.path)),
        }
        for frame in frames:
            ours, *others = (list(step(frame).values()) for step in steps.values())
            for theirs in others:
                for a, b in zip(ours, theirs, strict=True):
                    np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3)
        along, hand, peer = race({k: partial(step, frames[0]) for k, step in steps.items()}, 25).values()
        print(f"{name:<14}{along:8.1f}{hand:9.1f}{peer:8.1f}{along / hand:12.2f}{peer / along:13.2f}")
        for minutes in range(10, 61, 10) if is_long else ():
            for n in range(10 * FRAMES_A_MINUTE):
                steps["along"](frames[n % CHECKED_FRAMES])
            print(f"  after {minutes} minutes: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss} kB")


if __name__ == "__main__":
    main()
