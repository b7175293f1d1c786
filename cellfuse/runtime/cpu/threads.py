"""The process's helper threads, as generated code. They spin during a call and sleep between calls.

One call at a time has them. It posts each part of a step to one helper's mailbox, so that a helper keeps
the same weights in its cache, and takes back any part that has not been begun when its own is done.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cellfuse.base.concurrency import once
from cellfuse.codegen.cpu.emit.builder import NULL, Function, Val, constant
from cellfuse.codegen.cpu.emit.convention import flushing_denormals
from cellfuse.runtime import capacity
from cellfuse.runtime.cpu import jit

MAX_THREADS = 64
_NAMES = ("cellfuse_open", "cellfuse_share", "cellfuse_close")

# The pool is a row of boxes of words, two cache lines each. Box 0 is the pool's own; box n is helper n's.
_BOX = 16
_OWNED, _STARTED, _INVITED = range(3)
_STATE, _FUNCTION, _ARGUMENTS, _PART, _PARTS, _LOCK, _THREAD = range(7)
_DISMISSED, _ASLEEP, _IDLE, _POSTED, _TAKEN = range(5)
_SPINS = 2000  # before a waiting thread offers its core to others, or a dismissed one sleeps
_MASK_BYTES = 128
_POOL = Val("@pool", "ptr")


def allowed(threads: int | None) -> int:
    """How many threads a call may use: the user's limit, or else the cores that the process may use."""
    if threads is None:
        threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = min(threads, capacity.cores_in_quota())
    return min(threads, MAX_THREADS)


@once
def functions() -> dict[str, int]:
    library = jit.load(jit.object_code(source(), jit.host(), effort=1), [*_NAMES, "pool"])
    jit.keep_forever(library)
    if hasattr(os, "register_at_fork"):
        # A child has none of its parent's threads, and starts its own when it needs them.
        os.register_at_fork(after_in_child=lambda: ctypes.memset(library["pool"], 0, MAX_THREADS * _BOX * 8))
    return {name: library[name] for name in _NAMES}


def source() -> str:
    declarations: dict[str, str] = {}
    parts = [f"{_POOL.name} = global [{MAX_THREADS * _BOX} x i64] zeroinitializer, align {_BOX * 8}"]
    for signature, emit in {
        "internal void @helper(ptr %box)": _helper,
        "ptr @cellfuse_open(i64 %threads)": _open,
        "void @cellfuse_share(ptr %held, ptr %function, ptr %arguments, i64 %parts)": _share,
        "void @cellfuse_close(ptr %held)": _close,
    }.items():
        f = Function(declarations)
        emit(f)
        parts.append(f.text(f"{signature} nounwind"))
    return "\n".join([*parts, *declarations.values()])


def _read(f: Function, word: Val) -> Val:
    return f.here(f"load atomic i64, {word} acquire, align 8", "i64")


def _publish(f: Function, word: Val, value: int) -> None:
    f.line(f"store atomic i64 {value}, {word} release, align 8")


def _swap(f: Function, word: Val, old: int, new: int) -> Val:
    """Replaces `old` with `new` atomically, and gives whether the word held `old`."""
    pair = f.here(f"cmpxchg {word}, i64 {old}, i64 {new} acq_rel acquire", "{i64, i1}")
    return f.here(f"extractvalue {pair}, 1", "i1")


def _wait_while(f: Function, word: Val, value: int, briefly: bool = False) -> None:
    with f.repeat([constant(0)]) as waiting:
        (spins,) = waiting.values
        waiting.again, waiting.values = f.op("icmp eq", _read(f, word), value), [f.op("add", spins, 1)]
        if briefly:
            waiting.again = f.op("and", waiting.again, f.op("icmp slt", spins, _SPINS))
        with f.when(waiting.again):
            if jit.host().is_x86:
                f.call("llvm.x86.sse2.pause", "void")
            with f.when(f.op("icmp sgt", spins, _SPINS)):
                f.call("SwitchToThread" if sys.platform == "win32" else "sched_yield", "i32")


@contextmanager
def _helpers(f: Function, start: Val | int, stop: Val) -> Iterator[tuple[Val, Val]]:
    with f.loop(start, stop) as each:
        yield each.index, f.at(_POOL, f.op("mul", each.index, _BOX))


def _helper(f: Function) -> None:
    box = Val("%box", "ptr")
    if sys.platform == "linux":
        f.store(f.call("pthread_self", "i64"), f.at(box, _THREAD))
    with flushing_denormals(f, jit.host()), f.repeat() as life:
        _wait_while(f, box, _IDLE)
        with f.when(_swap(f, box, _POSTED, _TAKEN)):
            arguments = f.word(box, _ARGUMENTS, "ptr"), f.word(box, _PART), f.word(box, _PARTS)
            f.call_pointer(f.word(box, _FUNCTION, "ptr"), "void", *arguments)
            _publish(f, box, _IDLE)
        with f.when(f.op("icmp eq", _read(f, box), _DISMISSED)):
            _wait_while(f, box, _DISMISSED, briefly=True)
            with f.when(_swap(f, box, _DISMISSED, _ASLEEP)):
                f.call("PyThread_acquire_lock", "i32", f.word(box, _LOCK, "ptr"), constant(1, "i32"))
        life.again = constant(True, "i1")
    f.line("ret void")


def _keep_off_this_core(f: Function, thread: Val) -> None:
    """Keeps a helper off the caller's core, where Linux in a virtual machine would leave it for a while."""
    cores, size = f.stack("i64", _MASK_BYTES // 8), constant(_MASK_BYTES)
    with f.when(f.op("icmp eq", f.call("sched_getaffinity", "i32", constant(0, "i32"), size, cores), 0)):
        here = f.op("and", f.convert("zext", f.call("sched_getcpu", "i32"), "i64"), _MASK_BYTES * 8 - 1)
        word = f.at(cores, f.op("lshr", here, 6))
        others = f.op("xor", f.op("shl", 1, f.op("and", here, 63)), -1)
        f.store(f.op("and", f.load(word, "i64"), others), word)
        f.call("pthread_setaffinity_np", "i32", thread, size, cores)  # refused if no core is left


def _open(f: Function) -> None:
    """Gives the pool, with its helpers awake, or null if another call has it."""
    threads = Val("%threads", "i64")
    with f.when(f.op("icmp sgt", threads, 1)), f.when(_swap(f, f.at(_POOL, _OWNED), 0, 1)):
        f.store(threads, f.at(_POOL, _INVITED))
        started = f.intrinsic("smax", f.word(_POOL, _STARTED), 1)
        # The parts of a helper that the system refuses to start are simply all taken back.
        with _helpers(f, started, threads) as (_, box):
            lock = f.call("PyThread_allocate_lock", "ptr")
            with f.when(f.op("icmp ne", lock, NULL)):
                f.call("PyThread_acquire_lock", "i32", lock, constant(1, "i32"))
                f.store(lock, f.at(box, _LOCK))
                f.call("PyThread_start_new_thread", "i64", Val("@helper", "ptr"), box)
        f.store(f.intrinsic("smax", started, threads), f.at(_POOL, _STARTED))
        with _helpers(f, 1, threads) as (_, box), f.when(f.op("xor", _swap(f, box, _DISMISSED, _IDLE), True)):
            _publish(f, box, _IDLE)
            if sys.platform == "linux":
                _keep_off_this_core(f, f.word(box, _THREAD))
            f.call("PyThread_release_lock", "void", f.word(box, _LOCK, "ptr"))
        f.line(f"ret {_POOL}")
    f.line(f"ret {NULL}")


def _share(f: Function) -> None:
    """Runs `function(arguments, part, parts)` for every part. Results do not depend on who runs which."""
    function, arguments, parts = Val("%function", "ptr"), Val("%arguments", "ptr"), Val("%parts", "i64")
    with f.when(f.op("icmp eq", Val("%held", "ptr"), NULL)):
        with f.loop(0, parts) as each:
            f.call_pointer(function, "void", arguments, each.index, parts)
        f.line("ret void")
    with _helpers(f, 1, parts) as (part, box):
        for position, word in {
            _FUNCTION: function,
            _ARGUMENTS: arguments,
            _PART: part,
            _PARTS: parts,
        }.items():
            f.store(word, f.at(box, position))
        _publish(f, box, _POSTED)
    f.call_pointer(function, "void", arguments, constant(0), parts)
    with _helpers(f, 1, parts) as (part, box):
        waits = f.op("icmp eq", _read(f, box), _POSTED)  # looking first leaves the line shared
        with f.when(waits), f.when(_swap(f, box, _POSTED, _IDLE)):
            f.call_pointer(function, "void", arguments, part, parts)
    with _helpers(f, 1, parts) as (_, box):
        _wait_while(f, box, _TAKEN)
    f.line("ret void")


def _close(f: Function) -> None:
    with f.when(f.op("icmp ne", Val("%held", "ptr"), NULL)):
        with _helpers(f, 1, f.word(_POOL, _INVITED)) as (_, box):
            _publish(f, box, _DISMISSED)
        _publish(f, f.at(_POOL, _OWNED), 0)
    f.line("ret void")
