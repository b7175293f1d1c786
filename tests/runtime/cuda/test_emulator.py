"""The emulator catches the faults that it is there to catch."""

import numpy as np
import pytest

import cellfuse
from cases.cells import cell_case
from cellfuse.codegen.cuda.source import Module
from cellfuse.errors import InternalError


def run_edited(monkeypatch, schedule, edit):
    text = Module.text

    def edited(module):
        source = text(module)
        if f" {schedule.split()[0]}_" not in source:
            return source
        assert edit(source) != source
        return edit(source)

    monkeypatch.setattr(Module, "text", edited)
    monkeypatch.setenv("CELLFUSE_SCHEDULE", schedule)
    case = cell_case("RNN", hidden=64, steps=9, batch=1)
    return cellfuse.compile(case.model, target="cuda-emulated")(case.feed)["Y"], case.exact()["Y"]


def replace_last(old, new):
    return lambda source: new.join(source.rsplit(old, 1))


def test_a_harmless_edit_changes_nothing(monkeypatch):
    actual, expected = run_edited(
        monkeypatch, "block 1x128", replace_last("__syncthreads();", "__syncthreads();;")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_barrier_taken_out_gives_a_wrong_result(monkeypatch):
    actual, expected = run_edited(monkeypatch, "block 1x128", replace_last("__syncthreads();", ""))
    assert not np.allclose(actual, expected, atol=1e-3)


def test_a_barrier_that_one_thread_skips_is_a_deadlock(monkeypatch):
    with pytest.raises(InternalError, match="deadlocked"):
        run_edited(
            monkeypatch, "block 1x128", replace_last("__syncthreads();", "if (threadIdx.x) __syncthreads();")
        )


def test_a_result_that_is_never_sent_is_a_deadlock(monkeypatch):
    with pytest.raises(InternalError, match="deadlocked"):
        run_edited(monkeypatch, "grid 2x32", replace_last("cf_publish(", "if (blockIdx.x) cf_publish("))


def test_memory_starts_poisoned(monkeypatch):
    actual, _ = run_edited(monkeypatch, "grid 2x32", replace_last("= float4{ones, ones, ones, ones}", ""))
    assert np.isnan(actual).any()
