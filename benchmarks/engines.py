"""Each CPU engine as a function of no arguments that runs one model on one feed."""

from __future__ import annotations

import logging
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import cellfuse
from cellfuse.codegen.cpu.machine import AVX2
from cellfuse.runtime.cpu import jit

Feed = dict[str, np.ndarray]
Run = Callable[[], Sequence[np.ndarray]]


def hold_to_avx2() -> None:
    """Makes cellfuse and OpenVINO use nothing newer than AVX2, if neither has compiled a model yet."""
    if not jit.host().has("avx2"):
        raise SystemExit("This processor has no AVX2.")
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    machine = replace(jit.host(), cpu=AVX2.cpu, features=AVX2.features)
    jit.host = cache(lambda: machine)


def open_cellfuse(model: bytes, feed: Feed, threads: int, **options: Any) -> Run:
    compiled = cellfuse.compile(model, target="cpu", threads=threads, **options)
    return lambda: compiled.run(None, feed)


def onnxruntime_session(model: bytes, threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows whoever runs next
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def open_onnxruntime(model: bytes, feed: Feed, threads: int) -> Run:
    session = onnxruntime_session(model, threads)
    return lambda: session.run(None, feed)


def open_quantised_onnxruntime(model: bytes, feed: Feed, threads: int) -> Run:
    """Runs the model that onnxruntime's `quantize_dynamic` makes."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(model)
        logging.disable(logging.WARNING)  # it has advice on nearly every tensor
        try:
            quantize_dynamic(path, quantised := Path(folder, "quantised.onnx"))
        finally:
            logging.disable(logging.NOTSET)
        return open_onnxruntime(quantised.read_bytes(), feed, threads)


def open_openvino(model: bytes, feed: Feed, threads: int, float32: bool = True) -> Run:
    """Without `float32`, OpenVINO computes in bfloat16 where the processor has it."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: openvino.PartialShape(list(array.shape)) for name, array in feed.items()})
    settings = {
        **({"INFERENCE_PRECISION_HINT": "f32"} if float32 else {}),
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True).to_tuple()


def open_tract(model: bytes, feed: Feed, threads: int) -> Run:
    """It has no setting for threads in Python, so it runs on one."""
    import tract

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(model)
        graph = tract.onnx().load(str(path))
    arrays = [feed[graph.input_name(n)] for n in range(graph.input_count())]
    for n, array in enumerate(arrays):
        graph.set_input_fact(n, ",".join([*map(str, array.shape), f"{array.dtype.kind}{array.itemsize * 8}"]))
    for n in range(graph.output_count()):
        graph.set_output_fact(n, None)
    runnable = graph.into_model().into_runnable()
    return lambda: [result.to_numpy() for result in runnable.run(arrays)]


PEERS = {"onnxruntime": open_onnxruntime, "openvino": open_openvino, "tract": open_tract}


def _run_once(peer: str, model: bytes, feed: Feed, threads: int) -> None:
    PEERS[peer](model, feed, threads)()


def try_in_a_child(peer: str, model: bytes, feed: Feed, threads: int) -> None:
    """Raises an exception if the peer would take this process down with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_run_once, peer, model, feed, threads).result()


def race(runs: Mapping[str, Run], bursts: int = 9, seconds: float = 0.02) -> dict[str, float]:
    """Microseconds a call: the best of several bursts, in which the engines take turns."""

    def burst(run: Run, calls: int) -> float:
        run()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    calls = {name: max(1, int(seconds / burst(run, 1))) for name, run in runs.items()}
    rounds = [{name: burst(run, calls[name]) for name, run in runs.items()} for _ in range(bursts)]
    return {name: min(times[name] for times in rounds) * 1e6 for name in runs}
