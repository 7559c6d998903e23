import gc
import os
import shutil
from pathlib import Path

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # for the tests that import onnxruntime
SLOW_FILES = ("tests/kernels/", "tests/layers/test_against_ncnn", "tests/views/", "notebooks/")
SLOW_NOTEBOOKS = {  # and the programs that each needs
    "10_languages.ipynb": ("cc", "aarch64-linux-gnu-gcc", "qemu-aarch64", "glslangValidator"),
    "11_transformer.ipynb": (),
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the whole matrix of options")


def pytest_collection_modifyitems(config, items):
    for item in (each for each in items if each.path.name in SLOW_NOTEBOOKS):
        item.add_marker(pytest.mark.full)
        if missing := [each for each in SLOW_NOTEBOOKS[item.path.name] if not shutil.which(each)]:
            item.add_marker(pytest.mark.skip(reason=f"it needs {', '.join(missing)}"))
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
