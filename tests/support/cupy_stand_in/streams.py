"""CuPy's devices, streams, events and graphs."""

import threading
import time

from tests.support.cupy_stand_in.machine import CARDS, PER_THREAD, CUDARuntimeError, machine


class Device:
    """Leaving the block always sets the earlier device, and so gives it a context."""

    __hash__ = None

    def __init__(self, device=None):
        self.id = machine.current_gpu() if device is None else int(device)

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __int__(self):
        return self.id

    def __enter__(self):
        current.devices.append(machine.current_gpu())
        if self.id != machine.current_gpu():
            machine.set_gpu(self.id)
        return self

    def __exit__(self, *error):
        machine.set_gpu(current.devices.pop())

    def use(self):
        machine.set_gpu(self.id)
        return self

    def synchronize(self):
        with self:
            machine.synchronize_gpu()


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.gpu, self.mark, self.time = machine.ensure_context(), None, None
        machine.counts["event"] += 1

    def __del__(self):
        machine.ensure_context()

    def record(self, stream=None):
        handle = (stream or get_current_stream()).ptr
        if machine.queue(handle).gpu != self.gpu:
            raise CUDARuntimeError(400)
        self.mark = machine.submit(handle, lambda: setattr(self, "time", time.perf_counter()))

    def synchronize(self):
        machine.counts["wait"] += 1
        machine.reach(self.mark)


def get_elapsed_time(start, end):
    return 1000 * (end.time - start.time)


class Graph:
    def __init__(self, work):
        self.gpu, self.work = machine.current_gpu(), work

    def __del__(self):
        machine.ensure_context()

    def launch(self, stream=None):
        assert self.gpu == machine.current_gpu()
        machine.counts["graph"] += 1
        for work in self.work:
            machine.submit((stream or get_current_stream()).ptr, work)


class Stream:
    """`use` sets the current stream. The end of a `with` goes back to the enclosing `with`, never to that."""

    def __init__(self, null=False, non_blocking=False, ptds=False):
        if null or ptds:
            self.ptr, self.device_id = PER_THREAD if ptds else 0, -1
        else:
            self.owner = machine.create_stream(blocking=not non_blocking)
            self.ptr, self.device_id = self.owner.handle, machine.current_gpu()

    @classmethod
    def from_external(cls, foreign):
        stream = cls(null=True)
        _, stream.ptr = foreign.__cuda_stream__()
        return stream

    def __eq__(self, other):
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def use(self):
        if self.device_id not in (-1, machine.current_gpu()):
            raise RuntimeError(f"the stream is on GPU {self.device_id}, which is not the current one")
        current.streams[machine.current_gpu()] = self
        return self

    def __enter__(self):
        current.entered.append((machine.current_gpu(), self.use()))
        return self

    def __exit__(self, *error):
        gpu, _ = current.entered.pop()
        current.streams[gpu] = next((x for n, x in reversed(current.entered) if n == gpu), Stream.null)

    @property
    def done(self):
        return not machine.queue(self.ptr).pending

    def synchronize(self):
        machine.synchronize_stream(self.ptr)

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        machine.submit(self.ptr, after=[event.mark])

    def begin_capture(self):
        if self.ptr == 0:
            raise RuntimeError("the null stream cannot be captured")
        machine.queue(self.ptr).captured = []

    def end_capture(self):
        queue = machine.queue(self.ptr)
        work, invalidated, queue.captured, queue.invalidated = queue.captured, queue.invalidated, None, False
        if invalidated:
            raise CUDARuntimeError(901)
        return Graph(work)


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


class _Current(threading.local):
    """Each thread has its own current stream for each GPU."""

    def __init__(self):
        self.streams, self.entered, self.devices = [Stream.null] * len(CARDS), [], []


current = _Current()


def get_current_stream(device_id=-1):
    return current.streams[machine.current_gpu() if device_id == -1 else device_id]
