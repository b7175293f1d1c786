import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["CELLFUSE_CACHE"] = ""  # leave the user's cache alone, and really compile
os.environ["CELLFUSE_SECRET"] = "for tests"  # and write none into the user's home
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden IR files")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a real GPU, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from tests.support.targets import why_no_gpu

        if reason := why_no_gpu():
            pytest.skip(reason)
