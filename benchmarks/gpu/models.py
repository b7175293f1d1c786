"""Whole models on the GPU: a layer-norm LSTM beside a PyTorch loop, and the real models' latency."""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

import cellfuse
from benchmarks.gpu.measuring import Row, as_input, measure_all, microseconds, torch_device
from cases.building import make_model, node
from cases.comparing import assert_matches, run_onnxruntime
from cases.real_models import MODELS, model_case

CHECKED_STEPS = 10  # a normalised cell with random weights is chaotic, so float32 itself drifts after that


def _layer_norm_model(weights: dict[str, np.ndarray], hidden: int) -> Any:
    nodes = [
        node("MatMul", "x_t W", "xw"),
        node("MatMul", "h R", "hr"),
        node("LayerNormalization", "xw x_scale x_bias", "from_x"),
        node("LayerNormalization", "hr h_scale h_bias", "from_h"),
        node("Add", "from_x from_h", "sums"),
        node("Split", "sums", "i f g o", axis=1),
        *(node("Tanh" if gate == "g" else "Sigmoid", gate, f"{gate}_on") for gate in "ifgo"),
        node("Mul", "f_on c", "kept"),
        node("Mul", "i_on g_on", "added"),
        node("Add", "kept added", "c_next"),
        node("LayerNormalization", "c_next c_scale c_bias", "c_normal"),
        node("Tanh", "c_normal", "c_on"),
        node("Mul", "o_on c_on", "h_next"),
        node("Identity", "h_next", "y_t"),
    ]
    ends = [
        [helper.make_tensor_value_info(n, 1, None) for n in names.split()]
        for names in ("h c x_t", "h_next c_next y_t")
    ]
    scan = node(
        "Scan",
        "start start x",
        "h_last c_last y",
        body=helper.make_graph(nodes, "step", *ends),
        num_scan_inputs=1,
    )
    inputs = {"x": (np.float32, ["time", "batch", hidden]), "start": (np.float32, ["batch", hidden])}
    return make_model([scan], inputs, {"y": (np.float32, None)}, weights)


def _torch_loop(w: dict[str, Any], x: Any, start: Any) -> Any:
    """With the input's product and norm taken out of the loop, as a careful user would."""
    import torch

    def normalised(value: Any, name: str) -> Any:
        return torch.nn.functional.layer_norm(value, value.shape[-1:], w[f"{name}_scale"], w[f"{name}_bias"])

    h, c, ys = start, start, []
    for from_x in normalised(x @ w["W"], "x"):
        i, f, g, o = (from_x + normalised(h @ w["R"], "h")).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        ys.append(h := o.sigmoid() * normalised(c, "c").tanh())
    return torch.stack(ys)


def _prepare_layer_norm(target: str, case: tuple[int, int, int]) -> Callable[[], Row]:
    import torch

    (hidden, batch, steps), rng, device = case, np.random.default_rng(0), torch_device(target)
    weights = {name: rng.uniform(-1, 1, (hidden, 4 * hidden)) / np.sqrt(hidden) for name in "WR"}
    for name, size in (("x", 4 * hidden), ("h", 4 * hidden), ("c", hidden)):
        weights |= {f"{name}_scale": rng.uniform(0.5, 1, size), f"{name}_bias": rng.uniform(-0.1, 0.1, size)}
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    on_device = {name: torch.tensor(array, device=device) for name, array in weights.items()}
    x, start = torch.randn(steps, batch, hidden, device=device), torch.zeros(batch, hidden, device=device)
    model = cellfuse.compile(_layer_norm_model(weights, hidden), target=target)
    feed = {"x": as_input(x, target), "start": as_input(start, target)}
    runs = {"cellfuse": lambda: model.run(None, feed)[0], "torch": partial(_torch_loop, on_device, x, start)}
    exact = _torch_loop(
        {k: w.double() for k, w in on_device.items()}, x[:CHECKED_STEPS].double(), start.double()
    )
    errors = {
        f"{k}_error": float((torch.as_tensor(run())[:CHECKED_STEPS] - exact).abs().max())
        for k, run in runs.items()
    }
    row = {"hidden": hidden, "batch": batch, "steps": steps, "ok": errors["cellfuse_error"] < 1e-4}
    return lambda: row | errors | microseconds(runs, target)


def layer_norm(args: argparse.Namespace) -> list[Row]:
    cases = list(itertools.product(args.hidden, args.batch, args.steps[:1]))
    rows = list(measure_all(partial(_prepare_layer_norm, args.target), cases, args.target, args.workers))
    print("hidden batch steps  cellfuse us  PyTorch us  ratio  errors: ours, PyTorch")
    for x in rows:
        times = f"{x['cellfuse']:12.0f} {x['torch']:11.0f} {x['torch'] / x['cellfuse']:6.1f}"
        errors = f"{x['cellfuse_error']:.0e} {x['torch_error']:.0e}"
        print(f"{x['hidden']:6} {x['batch']:5} {x['steps']:5} {times}  {errors}")
    return rows


def _prepare_model(target: str, name: str) -> Callable[[], Row]:
    import torch

    case = model_case(name)
    model = cellfuse.compile(case.path, target=target)

    def exact() -> dict[str, np.ndarray]:
        return cellfuse.compile(case.path, target="numpy", float64=True)(case.feed)

    assert_matches(model(case.feed), run_onnxruntime(case.path, case.feed), exact=exact)
    resident = {
        key: as_input(torch.tensor(array, device=torch_device(target)), target) if array.ndim else array
        for key, array in case.feed.items()
    }
    runs = {"from_gpu": partial(model.run, None, resident), "from_host": partial(model.run, None, case.feed)}
    return lambda: {"model": name, "ok": True} | microseconds(runs, target, seconds=0.1)


def real_models(args: argparse.Namespace) -> list[Row]:
    if not os.environ.get("CELLFUSE_SHARED"):
        print("skipped: CELLFUSE_SHARED does not name the folder of real models")
        return []
    names = ["turbofan_rul"] if args.tiny else MODELS
    rows = list(measure_all(partial(_prepare_model, args.target), names, args.target, args.workers))
    print("model             us, arrays on the GPU  us, NumPy arrays")
    for row in rows:
        print(f"{row['model']:17} {row['from_gpu']:21.0f} {row['from_host']:17.0f}")
    return rows
