"""Timing beside PyTorch, and spreading the compilation of many cases over processes."""

from __future__ import annotations

import logging
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from cellfuse.runtime.cuda import open_device, tuning
from cellfuse.runtime.cuda.trial import Trial

Row = dict[str, Any]
Prepare = Callable[[Any], Callable[[], Row]]  # compiles a case, and gives the function that measures it


def torch_device(target: str) -> str:
    return "cuda" if target == "cuda" else "cpu"


def as_input(tensor: Any, target: str) -> Any:
    return tensor if target == "cuda" else tensor.numpy()


def microseconds(
    runs: Mapping[str, Callable[[], Any]], target: str, seconds: float = 0.02
) -> dict[str, float]:
    """The median wall time of one call, until the GPU is idle again. The engines take turns, three times."""
    import torch

    wait = torch.cuda.synchronize if target == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(3):
        for name, run in runs.items():
            wait()
            start = now = time.perf_counter()
            while now - start < seconds / 3:
                before = now
                run()
                wait()
                times[name].append((now := time.perf_counter()) - before)
    return {name: 1e6 * statistics.median(values) for name, values in times.items()}


@contextmanager
def tuner_records() -> Iterator[list[Any]]:
    records: list[Any] = []
    handler = logging.Handler()
    handler.emit = records.append  # type: ignore[method-assign, assignment]
    tuning.log.setLevel(logging.DEBUG)
    tuning.log.addHandler(handler)
    try:
        yield records
    finally:
        tuning.log.removeHandler(handler)


def _release(target: str) -> None:
    if target == "cuda":
        import cupy
        import torch

        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()


def _work(prepare: Prepare, cases: Sequence[Any], target: str, gpu: Any, barrier: Any, rows: Any) -> None:
    times = Trial.times

    def alone(*args: Any, **keywords: Any) -> Any:
        with gpu:
            return times(*args, **keywords)

    Trial.times = alone  # type: ignore[method-assign]
    try:
        open_device(target).tunes = True
        for case in cases:
            measure = case and prepare(case)
            _release(target)
            barrier.wait()
            if measure:
                with gpu:
                    rows.put((case, measure()))
                    measure = None
                    _release(target)
            barrier.wait()
    except BaseException:
        barrier.abort()
        rows.put(None)
        raise


def measure_all(prepare: Prepare, cases: Sequence[Any], target: str, workers: int) -> Iterator[Row]:
    """Workers compile a case each at the same time. Then they measure in turn, while the others sleep."""
    workers = min(workers, len(cases))
    padded = [*cases, *[None] * (-len(cases) % workers)]
    context = multiprocessing.get_context("spawn")
    gpu, barrier, rows = context.Lock(), context.Barrier(workers), context.Queue()
    processes = [
        context.Process(
            target=_work, args=(prepare, padded[n::workers], target, gpu, barrier, rows), daemon=True
        )
        for n in range(workers)
    ]
    for process in processes:
        process.start()
    done = {}
    for case in cases:
        while case not in done:
            if (result := rows.get()) is None:
                time.sleep(1)  # for its traceback
                raise RuntimeError("a worker failed")
            done[result[0]] = result[1]
        yield done[case]
    for process in processes:
        process.join()
