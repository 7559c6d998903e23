"""A broken environment is mended or named. It is never a verdict on the kernel."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from workbench.backends.process.worker import Worker
from workbench.tensors import buffer

START = """
import numpy as np, workbench as wb
case = wb.case("ReLU", (8, 3))
mine = wb.opencl_kernel(wb.kernel_source(case))
def show(*backends, **options):
    for each in backends:
        report = wb.check(case, each, **options)
        print(report.verdict, *report.findings[:1])
"""
NOWHERE = "/dev/null/nowhere"  # that not even root can write to


def printed(script, before="", **environment):
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", before + START + script]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    return (done.stdout + done.stderr).splitlines()


def with_module(folder, name, text):
    (folder / f"{name}.py").write_text(text)
    return os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])


def test_a_damaged_numba_cache_is_built_again(tmp_path, monkeypatch):
    import numba

    from workbench.backends.devices.numba_cache import cached_njit

    def twice(x):
        return 2 * x

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    cached_njit(twice)(1)
    for suffix in ("nbc", "nbi"):
        (file,) = tmp_path.rglob(f"*.{suffix}")
        os.truncate(file, 40)
        first, second = cached_njit(twice), cached_njit(twice)
        assert (first(2), second(3)) == (4, 6)
        assert not first.stats.cache_hits and second.stats.cache_hits


EVERY_USE_OF_NUMBA = """
show("numba")
show("numba", threads=2)
print(wb.compare(*np.ones((2, 1 << 24), "f4"), rule="ncnn").verdict)
"""


@pytest.mark.full
def test_checks_pass_after_the_cache_is_truncated(tmp_path):
    for _ in range(2):
        assert printed(EVERY_USE_OF_NUMBA, NUMBA_CACHE_DIR=tmp_path) == ["pass"] * 3
        for file in tmp_path.rglob("*.nb?"):
            os.truncate(file, file.stat().st_size // 2)


@pytest.mark.full
def test_a_read_only_install_needs_no_home(opencl):
    # Root may write anywhere, so numba is not let to try the package's own folder.
    places = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator", "XDG_CACHE_HOME": NOWHERE}
    script = EVERY_USE_OF_NUMBA + 'show(mine, "opencl")'
    assert printed(script, HOME=NOWHERE, **places) == ["pass"] * 5


@pytest.mark.full
@pytest.mark.parametrize(
    ("module", "text", "backend", "words"),
    [
        ("ncnn", "__version__ = '1.0.20240410'\nclass Net: pass", '"ncnn"', "20240410 is too old"),
        ("ncnn", "import libgomp", '"ncnn"', "No module named 'libgomp'"),
        ("ncnn", "", '"ncnn"', "is not the ncnn wheel"),
        ("ncnn", "import os; os.abort()", '"ncnn"', "before any kernel"),
        ("MNN", "", '"mnn"', "is not the MNN wheel"),
        ("MNN", "import os; os.abort()", '"mnn"', "before any kernel"),
        ("onnxruntime", "import libgomp", '"onnxruntime"', "kernel-workbench[onnxruntime]"),
        ("pyopencl", "import os; os.abort()", "mine", "before any kernel"),
        ("pyopencl", "raise OSError('no libOpenCL')", "mine", "no libOpenCL"),
        ("llvmlite", "raise SystemExit", 'wb.numba_kernel("def f(): pass")', "does not work"),
    ],
)
def test_a_broken_package_is_named(module, text, backend, words, tmp_path):
    line, *_ = printed(f"show({backend})", PYTHONPATH=with_module(tmp_path, module, text))
    assert line.startswith("skip") and words in line, line


@pytest.mark.full
@pytest.mark.parametrize("damage", ["cache", "compiler"])
def test_a_broken_driver_is_named(opencl, damage, tmp_path):
    script = 'show(wb.backend(mine, device="Portable"))'
    assert printed(script, POCL_CACHE_DIR=tmp_path) == ["pass"]
    for file in tmp_path.rglob("*.so") if damage == "cache" else ():
        os.truncate(file, 2000)
    flags = "-Dint=@" if damage == "compiler" else ""
    line, *_ = printed(script, POCL_CACHE_DIR=tmp_path, POCL_EXTRA_BUILD_FLAGS=flags)
    assert line.startswith("skip") and "driver" in line, line


@pytest.mark.full
def test_without_opencl_a_missing_failure_says_why(tmp_path):
    lines = printed("wb.sweep(case, mine).failures[0]", OCL_ICD_VENDORS=tmp_path)
    assert "1 skip" in lines[-1] and "there is no OpenCL device" in lines[-1]


def test_a_missing_failure_is_still_an_index_error():
    sweep = wb.sweep(wb.case("ReLU", (4,)), wb.backend("opencl", device="no such"))
    assert sweep.failures == []
    with pytest.raises(IndexError, match=r"no failure number 0.*1 skip.*OpenCL device"):
        sweep.failures[0]


def test_a_worker_that_cannot_start_is_named(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"(?s)did not start.*encodings"):
        Worker({"PYTHONHOME": str(tmp_path)}).call(b"", 1)


def test_a_deleted_current_folder_harms_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path.cwd().rmdir()
    assert wb.check(wb.case("ReLU", (4,)), lambda case, _: case.inputs[0].clip(0)).verdict == "pass"


def test_no_memory_for_our_buffers_is_not_a_crash(monkeypatch):
    monkeypatch.setattr(buffer, "_aligned", lambda length: np.empty(1 << 60, np.uint8))
    with pytest.raises(wb.WorkbenchError, match="not enough memory") as raised:
        wb.check(wb.case("ReLU", (4,)), "numba")
    assert isinstance(raised.value, MemoryError)


@pytest.mark.full
@pytest.mark.parametrize("elements", [30_000_000, 300_000_000])
@pytest.mark.parametrize("backend", ['"numba"', "mine", "lambda case, _: case.inputs[0].clip(0)"])
def test_a_memory_limit_is_named(opencl, backend, elements):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))"
    lines = printed(f'wb.check(wb.case("ReLU", ({elements},)), {backend})', before=limit)
    assert "not enough memory" in lines[-1] and "1,024 MiB (`ulimit -d`)" in lines[-1], lines
