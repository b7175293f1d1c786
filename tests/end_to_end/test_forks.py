"""A child that is forked while another thread is at work in cellfuse."""

import os
import subprocess
import sys

import onnx
import pytest

from tests.support import single_node_model

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

START = """
import os, signal, sys, threading, time
import numpy as np
import cellfuse

path, reached, forked = sys.argv[1], threading.Event(), threading.Event()

def pause(seconds):
    if threading.current_thread() is not threading.main_thread() and not reached.is_set():
        reached.set()
        forked.wait(seconds)

def call(model):
    assert model(x=np.full((2, 4), -3, "f"))["y"].sum() == 24

def fork_during(work, in_child):
    thread = threading.Thread(target=work)
    thread.start()
    assert reached.wait(60)
    if not (child := os.fork()):
        signal.alarm(60)
        in_child()
        os._exit(0)
    forked.set()
    status = os.waitpid(child, 0)[1]
    thread.join()
    print(status)
"""

CASES = {
    "a variant is compiled": """
from cellfuse.dispatch.variants import Variants
model, compiled = cellfuse.compile(path), Variants._compiled
Variants._compiled = lambda *arguments: pause(60) or compiled(*arguments)
fork_during(lambda: call(model), lambda: call(model))
""",
    "LLVM is called": """
from llvmlite.binding import ffi
model = cellfuse.compile(path)
import cellfuse.runtime.cpu.executable
ffi.register_lock_callback(lambda: pause(0.2), lambda: None)
fork_during(lambda: call(model), lambda: call(model))
""",
    "a library is imported": """
import logging
sys.addaudithook(
    lambda event, details: event == "import" and details[0] == "onnx.helper"
    and (pause(0.2) or logging.getLogger("paused"))
)
fork_during(*[lambda: call(cellfuse.compile(path))] * 2)
""",
    "a folder is locked": """
import fcntl
from cellfuse.model.saving import folder
where = os.path.dirname(path)

def work():
    with folder._locked(where, True):
        pause(60)

fork_during(work, lambda: fcntl.flock(os.open(where, os.O_RDONLY), fcntl.LOCK_EX))
""",
    "the forking thread holds a lock": """
from cellfuse.base.concurrency import fork_safe_lock
with fork_safe_lock():
    child = os.fork()
if not child:
    os._exit(0)
print(os.waitpid(child, 0)[1])
""",
}


@pytest.mark.parametrize("case", CASES)
def test_a_child_goes_on_if_it_is_forked_while(case, tmp_path):
    onnx.save(single_node_model("Abs", {"x": ("float32", ["rows", 4])}), tmp_path / "model.onnx")
    command = [sys.executable, "-W", "ignore", "-c", START + CASES[case], tmp_path / "model.onnx"]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=os.environ | {"CELLFUSE_CACHE": ""}
    )
    assert (done.stdout, done.stderr) == ("0\n", "")
