"""`model.memory`, and calls for which there is too little."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import onnx
import pytest

import cellfuse
from cellfuse.runtime import capacity
from cellfuse.runtime.cpu import arenas as cpu_arenas
from cellfuse.runtime.cpu import threads
from tests.support import TARGETS, assert_matches, make_model, node
from tests.support.cuda_graphs import normal

every_target = pytest.mark.parametrize("target", TARGETS)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked what is free")
MIB = 1 << 20
WIDTHS = [16, 256, 64, 32, 48, 16]


def layers(names=("wide", "b", "c", "d", "last")):
    nodes = [node("MatMul", [f"t{n}", f"w{n}"], f"u{n}") for n in range(5)]
    nodes += [node("Tanh", f"u{n}", f"t{n + 1}", name=name) for n, name in enumerate(names)]
    weights = {f"w{n}": normal(*WIDTHS[n : n + 2]) for n in range(5)}
    nodes.sort(key=lambda x: int(x.input[0][1]))
    return make_model(nodes, {"t0": (np.float32, ["rows", 16])}, ["t5"], weights)


def square(reduced):
    """Running sums of an outer product, which take 4 * size**2 bytes, as a temporary or as the output."""
    nodes = [
        node("Unsqueeze", "x one", "column"),
        node("Mul", "column x", "outer"),
        node("CumSum", "outer axis", "sums", name="sums"),
        node("ReduceMax", "sums", "y", axes=[0], keepdims=0) if reduced else node("Identity", "sums", "y"),
    ]
    return make_model(
        nodes, {"x": (np.float32, ["size"])}, ["y"], {"one": np.int64([1]), "axis": np.int64(1)}
    )


def ones(size):
    return {"x": np.ones(size, np.float32)}


def assert_works(model, size=3):
    assert_matches(np.atleast_2d(model(ones(size))["y"])[0], np.arange(1, size + 1, dtype=np.float32))


@every_target
def test_the_report_adds_up_and_names_nodes(target):
    model = cellfuse.compile(layers(), target, threads=1)
    for rows in (64, 128, 256):
        report, row = model.memory({"t0": normal(rows, 16)}), rows * 4
        if target == "numpy":  # which fuses nothing
            assert (report.arena_bytes, report.unplanned_bytes) == (512 * row, 2 * sum(WIDTHS[1:]) * row)
        elif rows == 64 or target != "cpu":  # general CPU code runs in pieces of a fixed length
            assert (report.arena_bytes, report.unplanned_bytes) == (320 * row, sum(WIDTHS[1:-1]) * row)
            assert [(x.node, x.kind, x.bytes // row) for x in report.largest[::4]] == [
                ("Tanh node 'wide'", "temporary", 256),
                ("Tanh node 'last'", "output", 16),
            ]
        assert report.output_bytes == 16 * row
        assert 1 <= report.weight_bytes / (4 * np.dot(WIDTHS[1:], WIDTHS[:-1])) < 1.2


def test_the_report_prints_as_a_table_in_which_names_stay_text():
    model = cellfuse.compile(layers(["\x1b[2J\nwide", "b", "c", "d", "e"]), "cpu", threads=1)
    lines = str(model.memory({"t0": normal(64, 16)})).splitlines()
    assert lines[0].split() == ["arena", "80.0", "KiB"]
    assert lines[6].split()[:4] == ["temporary", "64.0", "KiB", "float32"] and lines[6].endswith("wide'")
    assert len(lines) == 11 and all(line.isprintable() for line in lines)


def test_a_model_from_the_disk_cache_gives_the_same_report(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path / "cache"))
    first, second = (cellfuse.compile(layers(), "cpu") for _ in range(2))
    feed = {"t0": normal(64, 16)}
    assert first.memory(feed) == second.memory(feed)
    assert (first.compilations, second.compilations) == (1, 0)


def test_a_bad_feed_is_explained():
    with pytest.raises(cellfuse.InputError, match="lacks 't0'"):
        cellfuse.compile(layers()).memory({})


@every_target
@pytest.mark.parametrize("reduced", [True, False])
def test_a_hopeless_call_is_refused_with_the_report_and_the_model_still_works(target, reduced):
    model = cellfuse.compile(square(reduced), target)
    for _ in range(2):
        for _ in range(3):  # the third is a repeated call
            with pytest.raises(cellfuse.BackendError, match=r"Fix: .*\n\narena") as caught:
                model(ones(4_000_000))
        assert str(caught.value).endswith(str(model.memory(ones(4_000_000))))
        assert "58.2 TiB  float32   CumSum node 'sums'" in str(pickle.loads(pickle.dumps(caught.value)))
        assert_works(model)


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes files that take the place of /proc and /sys/fs/cgroup."""
    monkeypatch.setattr(capacity, "PROC", tmp_path / "proc")
    monkeypatch.setattr(capacity, "CGROUPS", tmp_path / "cgroup")

    def write(available, files=None):
        meminfo = f"MemTotal: 999999999 kB\nMemAvailable: {available >> 10} kB\nSwapFree: 0 kB\n"
        for name, text in {"proc/meminfo": meminfo, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return write


@pytest.mark.parametrize("target", ["numpy", "cpu", "cuda-emulated"])
@pytest.mark.parametrize("reduced", [True, False])
def test_what_the_system_would_grant_but_does_not_have_is_refused(system, target, reduced):
    model = cellfuse.compile(square(reduced), target)
    system(100 * MIB)
    with pytest.raises(cellfuse.BackendError, match=r"(?s)and 100.0 MiB is free.*CumSum node 'sums'"):
        model(ones(6000))
    assert_works(model)


def test_a_repeated_call_asks_for_room_each_time(system):
    model = cellfuse.compile(square(reduced=False), "cpu")
    system(100 * MIB)
    for _ in range(3):
        assert_works(model, 3000)
    system(20 * MIB)
    with pytest.raises(cellfuse.BackendError, match="out of memory"):
        model(ones(3000))


def test_the_copy_of_a_broadcast_input_counts(system):
    model = cellfuse.compile(
        make_model([node("ReduceSum", "x", "y")], {"x": (np.float32, ["n"])}, ["y"]), "cpu"
    )
    system(100 * MIB)
    with pytest.raises(cellfuse.BackendError, match=r"needs 400\.0 MiB"):
        model(x=np.broadcast_to(np.float32(1), 100 * MIB))


def large_arenas(model):
    return model.dispatcher.variants.of("cpu")[-1].code.executable.arenas.large


def test_a_large_arena_is_kept_only_during_a_series_of_large_calls(monkeypatch):
    model = cellfuse.compile(square(reduced=True), "cpu")
    monkeypatch.setattr(cpu_arenas, "LINGERING", 60)
    for size in (2, 3, 3000):
        assert_works(model, size)
    assert not large_arenas(model)
    assert_works(model, 3000)
    (arena,) = large_arenas(model)
    for size in (3000, 5, 5, 3000):
        assert_works(model, size)
        assert [id(x) for x in large_arenas(model)] == [id(arena)]
    monkeypatch.setattr(cpu_arenas, "LINGERING", 0.01)
    assert_works(model, 3000)
    model.dispatcher.variants.of("cpu")[-1].code.executable.arenas._expiry.join(60)
    assert not large_arenas(model)


def test_idle_arenas_are_given_up_before_a_call_is_refused(monkeypatch):
    idle, busy = (cellfuse.compile(square(reduced=True), "cpu") for _ in range(2))
    monkeypatch.setattr(cpu_arenas, "LINGERING", 60)
    for _ in range(2):
        assert_works(idle, 3000)
    arenas = large_arenas(idle)
    monkeypatch.setattr(capacity, "available_bytes", lambda: 60 * MIB - sum(map(len, arenas)))
    assert arenas
    assert_works(busy, 3000)
    assert not arenas


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "cgroup/pod/job/memory.max": "max\n",
            "cgroup/pod/memory.max": 900 * MIB,
            "cgroup/pod/memory.current": 700 * MIB,
            "cgroup/pod/memory.stat": f"anon 5\nactive_file {30 * MIB}\ninactive_file {70 * MIB}\n",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/hidden\n4:memory:/hidden\n0::/\n",
            "cgroup/memory/memory.limit_in_bytes": 900 * MIB,
            "cgroup/memory/memory.usage_in_bytes": 700 * MIB,
            "cgroup/memory/memory.stat": f"total_active_file 0\ntotal_inactive_file {100 * MIB}\n",
        },
    ],
)
def test_a_container_s_limit_counts_and_its_file_cache_does_not(system, files):
    system(5000 * MIB)
    assert capacity.available_bytes() == 5000 * MIB
    system(5000 * MIB, files)
    assert capacity.available_bytes() == 300 * MIB


@on_linux
@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "350000 100000"}, 3),
        ("0::/pod/job", {"pod/job/cpu.max": "200000 100000", "cpu.max": "400000 100000"}, 2),
        ("3:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": 40000, "cpu/cpu.cfs_period_us": 10000}, 4),
        ("3:cpuacct,cpu:/", {"cpuacct,cpu/cpu.cfs_quota_us": 5, "cpuacct,cpu/cpu.cfs_period_us": 1}, 5),
        ("3:cpu:/job", {"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_threads_stay_within_the_tightest_cpu_quota(system, monkeypatch, groups, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(16))
    system(MIB, {"proc/self/cgroup": groups} | {f"cgroup/{name}": text for name, text in files.items()})
    assert (threads.allowed(None), threads.allowed(8)) == (cores, 8)


def test_a_call_that_fits_only_alone_is_refused_without_waiting(system):
    system(100 * MIB)

    def call(size):
        with capacity.room_for(size * MIB):
            return size

    with ThreadPoolExecutor(1) as other_thread:
        with capacity.room_for(60 * MIB):
            assert other_thread.submit(call, 40).result(60) == 40
            with pytest.raises(
                cellfuse.BackendError, match=r"needs 41.0 MiB, and 40.0 MiB is free beside the 60"
            ):
                other_thread.submit(call, 41).result(60)
        assert other_thread.submit(call, 100).result(60) == 100


def test_memory_that_a_call_in_flight_has_touched_counts_once(system):
    system(100 * MIB)
    earlier = ExitStack()
    for _ in range(4):  # each call begins before the last has ended
        later = ExitStack()
        later.enter_context(capacity.room_for(45 * MIB))
        earlier.close()
        system(55 * MIB)
        earlier = later
    with (
        earlier,
        pytest.raises(cellfuse.BackendError, match=r"55.0 MiB is free"),
        capacity.room_for(56 * MIB),
    ):
        pass


UNDER_A_CAP = """
import resource, sys
import numpy as np
import cellfuse

models = [cellfuse.compile(path, target, threads=1) for path in sys.argv[1:] for target in ("cpu", "numpy")]
for model in models:
    for size in (2, 3):
        model(x=np.ones(size, "f"))
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (12 << 20), resource.RLIM_INFINITY))
for model in models:
    for size in (2500, 2500, 2500, 9000):  # too few bytes to ask for beforehand, and enough
        try:
            model(x=np.ones(size, "f"))
        except cellfuse.BackendError as error:
            print("CumSum node 'sums'" in str(error))
    print(model(x=np.ones(3, "f"))["y"].max() == 3)
"""


@on_linux
def test_an_allocation_that_fails_is_reported_too(tmp_path):
    paths = [tmp_path / "temporary.onnx", tmp_path / "output.onnx"]
    for path, reduced in zip(paths, [True, False], strict=True):
        onnx.save(square(reduced), path)
    printed = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, *paths], text=True, timeout=100)
    assert printed.split() == ["True"] * 20
