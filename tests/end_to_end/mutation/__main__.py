"""Tries mutated models under a cap on time and memory: python -m tests.end_to_end.mutation --help

A seed passes if it ends in a result, or in a CellfuseError other than InternalError.
"""

import argparse
import faulthandler
import json
import math
import os
import random
import resource
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import cellfuse
from tests.end_to_end.mutation import originals
from tests.end_to_end.mutation.mutations import mutated

CPU_SECONDS, MEMORY_BYTES = 20, 4 << 30  # for one seed
MAX_FED = 1 << 20  # elements of an input whose declared shape has grown


def feed_for(model, original):
    """The original values, in whatever names, types and shapes the model now takes."""
    feed = {}
    for name, info in model.signature.fed.items():
        array = original.get(name, np.ones(1))
        sizes = [*array.shape, *[2] * 64]
        shape = array.shape if info.shape is None else info.shape
        shape = [x if isinstance(x, int) else sizes[axis] for axis, x in enumerate(shape)]
        fits = math.prod(max(size, 1) for size in shape) <= MAX_FED and array.dtype.kind in "biuf"
        with np.errstate(all="ignore"):
            feed[name] = np.resize(array, shape).astype(info.dtype) if fits else array
    return feed


def attempt(seed, models, keep):
    rng = random.Random(seed)
    name, original, feed = rng.choice(models)
    data, mutations = mutated(original, rng)
    if keep:
        (keep / f"{seed}.onnx").write_bytes(data)
    way = rng.choice(["numpy", "cpu", "cpu", "source"])
    try:
        model = cellfuse.compile(data, "cpu" if way == "source" else way, threads=1)
        if way == "source":
            model.sources("cuda"), model.sources("cpu")
        else:
            model(feed_for(model, feed))
    except Exception as error:
        if isinstance(error, cellfuse.CellfuseError) and not isinstance(error, cellfuse.InternalError):
            return type(error).__name__
        print(f"seed {seed}: {name}, {mutations}, {way}", file=sys.stderr)
        traceback.print_exception(error.__cause__ or error, limit=-4, chain=False)
        return "fault"
    return "result"


def attempt_in_child(seeds, models, deadline, keep):
    """The outcome of each seed, as far as the first that kills the process."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        faulthandler.enable()
        faulthandler.register(signal.SIGPROF, chain=True)
        for seed in seeds:
            if time.monotonic() < deadline:
                signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # it ends native code too
                os.write(writing, f"{attempt(seed, models, keep)}\n".encode())
        os._exit(0)
    os.close(writing)
    with open(reading) as lines:
        outcomes = lines.read().split()
    if status := os.waitpid(child, 0)[1]:
        print(f"seed {seeds[len(outcomes)]}: the process ended with status {status}", file=sys.stderr)
        outcomes.append("fault")
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", choices=["own", "operators", "real"], default="own")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=sys.maxsize // 2)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--keep", type=Path, help="a folder that receives every mutated model")
    options = parser.parse_args()
    models, deadline = getattr(originals, options.models)(), time.monotonic() + options.seconds
    seeds, outcomes = range(options.first, options.first + options.count), []
    while len(outcomes) < len(seeds) and time.monotonic() < deadline:
        outcomes += attempt_in_child(seeds[len(outcomes) :][:1000], models, deadline, options.keep)
    print(json.dumps(Counter(outcomes)))
    sys.exit("fault" in outcomes)


if __name__ == "__main__":
    main()
