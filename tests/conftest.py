import gc
import os
from pathlib import Path

import pytest

SLOW_FILES = ("tests/kernels/", "tests/layers/test_against_ncnn", "tests/views/", "notebooks/")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the whole matrix of options")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.nodeid.startswith("notebooks/11_transformer"):
            item.add_marker("full")
    if not config.getoption("--full"):
        slow = [item for item in items if item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    # Each file goes whole to the next free process, so the slow ones must not come last.
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW_FILES))


def pytest_configure():
    # Searching a heap of this size for cycles, as often as Python likes to, took 7% of the time.
    gc.set_threshold(100_000, 10, 100)


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(scope="session")
def opencl():
    """The OpenCL back end. WORKBENCH_TEST_DEVICE chooses the device by name."""
    import workbench as wb

    backend = wb.backend("opencl", device=os.environ.get("WORKBENCH_TEST_DEVICE"))
    report = wb.check(wb.case("ReLU", (4,)), backend)
    if report.verdict == "skip":
        pytest.skip(report.findings[0].message)
    return backend


@pytest.fixture(params=["numba", "opencl"])
def kernels(request):
    """Each back end that has built-in kernels."""
    return request.getfixturevalue("opencl") if request.param == "opencl" else "numba"


@pytest.fixture(scope="session")
def models():
    if "WORKBENCH_TEST_MODELS" not in os.environ:
        pytest.skip("set WORKBENCH_TEST_MODELS to a folder of real models")
    return Path(os.environ["WORKBENCH_TEST_MODELS"])
