import importlib
import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["CELLFUSE_CACHE"] = ""  # leave the user's cache alone, and really compile
os.environ["CELLFUSE_SECRET"] = "for tests"  # and write none into the user's home
pytest.register_assert_rewrite("cases", "tests.support")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden IR files")
    parser.addoption("--stand-in", action="store_true", help="run the tests marked gpu on CuPy's stand-in")


def pytest_itemcollected(item):
    if "cupy" in getattr(item, "fixturenames", ()):
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    has_stand_in = item.config.getoption("--stand-in") or "cupy" in getattr(item, "fixturenames", ())
    if item.get_closest_marker("gpu") and not has_stand_in:
        from tests.support.targets import why_no_gpu

        if reason := why_no_gpu():
            pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    from cases.real_models import NoSharedFolderError

    try:
        return (yield)
    except NoSharedFolderError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def stand_in_for_the_gpu(request):
    if request.config.getoption("--stand-in") and request.node.get_closest_marker("gpu"):
        request.getfixturevalue("stand_in")


@pytest.fixture
def stand_in():
    """The stand-in for CuPy, on which `cuda` then runs. Its `machine` shows what CUDA was asked."""
    from tests.support.cupy_stand_in import installed

    with installed() as cupy:
        yield cupy


@pytest.fixture
def cupy(request):
    """CuPy where there is a GPU, and otherwise its stand-in."""
    from tests.support.targets import why_no_gpu

    if request.config.getoption("--stand-in") or why_no_gpu():
        return request.getfixturevalue("stand_in")
    return importlib.import_module("cupy")
