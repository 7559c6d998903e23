"""Nothing that a kernel does harms the caller."""

import ctypes
import importlib
import os
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import workbench as wb

CASE = wb.case("TanH", (8, 3))


def right(case, options):
    return np.tanh(case.inputs[0])


def spin(case, options):
    while True:
        pass


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda case, options: ctypes.string_at(8), "SIGSEGV"),
        (lambda case, options: os.abort(), "SIGABRT"),
        (lambda case, options: os._exit(3), "status 3"),
        (lambda case, options: sys.exit(1), "SystemExit"),
        (lambda case, options: 1 / 0, "ZeroDivisionError"),
        (lambda case, options: None, "NoneType"),
        (wb.backend(spin, timeout=0.3), "out of time"),
    ],
)
def test_a_crash_is_a_verdict_and_the_next_kernel_runs(kernel, cause):
    crashed, after = wb.sweep(CASE, [kernel, right])
    assert (crashed.verdict, after.verdict) == ("crash", "pass")
    assert cause in crashed.findings[0].message


def test_run_raises_with_the_report():
    with pytest.raises(wb.KernelError, match="ZeroDivisionError") as raised:
        wb.run(CASE, lambda case, options: 1 / 0)
    assert raised.value.report.verdict == "crash"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
@pytest.mark.parametrize("order", "CF")
def test_large_arrays_cross_whole_and_in_order(dtype, order):
    """Each is far more than the pipe holds."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-99, 99, (700, 301)).astype(dtype, order=order) for _ in range(2))
    swapped = wb.run(wb.case(lambda a, b: (b + 0, a + 0), a, b), lambda a, b: (b, a))
    assert np.array_equal(swapped, np.array([b, a], np.float64))


def process_of(backend):
    return int(wb.run(wb.case("ReLU", (1,)), backend)[0][0])


def own_process(case, options):
    return np.array([os.getpid()])


def test_the_worker_is_another_process_kept_warm():
    assert process_of(own_process) == process_of(own_process) != os.getpid()
    assert process_of(wb.backend(own_process, isolate=False)) == os.getpid()


def is_gone(pid):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_worker_killed_while_idle_blames_no_kernel():
    worker = process_of(own_process)
    os.kill(worker, 9)
    assert is_gone(worker)
    assert wb.check(CASE, right).verdict == "pass"


def test_what_a_kernel_prints_comes_back():
    assert wb.check(CASE, lambda *call: (print("hello"), right(*call))[1]).log == "hello\n"


def test_an_interrupt_stops_the_kernel():
    script = """
import os, signal, threading, psutil, workbench as wb
case = wb.case("ReLU", (1,))
worker = int(wb.run(case, lambda *call: [os.getpid()])[0][0])
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    wb.check(case, lambda *call: sum(iter(int, 1)))
except KeyboardInterrupt:
    print(psutil.pid_exists(worker), wb.check(case, lambda c, o: c.inputs[0].clip(0)).verdict)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "False pass\n", done.stderr


@pytest.mark.full
def test_an_interrupt_stops_a_kernel_on_the_device(opencl):
    script = f"""
import os, signal, threading, time, workbench as wb
signal.signal(signal.SIGINT, signal.default_int_handler)
case = wb.case("ReLU", (4,))
source = "kernel void f(volatile global float *y, int n) {{ while (n) y[0] = 2; }}"
def kernel(n):
    return wb.backend(wb.opencl_kernel(source, args=lambda k: [k.y, n]), device={opencl.device!r})
wb.check(case, kernel(0))
threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
start = time.monotonic()
try:
    wb.sweep(case, kernel(1), shape_hint=[False, True], pack=[1, 4])
except KeyboardInterrupt:
    print(time.monotonic() - start < 10)
mine = wb.backend(wb.opencl_kernel(wb.kernel_source(case)), device={opencl.device!r})
print(wb.check(case, mine).verdict)
print(wb.check(case, wb.backend(kernel(1), timeout=1)).findings[0].message[:26])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "True\npass\nThe kernel ran out of time\n", done.stderr


def test_no_worker_outlives_a_killed_parent():
    script = """
import os, workbench as wb
case = wb.case("ReLU", (1,))
print(int(wb.run(case, lambda *call: [os.getpid()])[0][0]), flush=True)
def spin(case, options):
    while True: pass
wb.check(case, wb.backend(spin, timeout=1000))
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        worker = int(parent.stdout.readline())
        time.sleep(0.3)
        parent.kill()
    assert is_gone(worker)


START_CHILDREN = "sleep 300 & echo $! > {0}; setsid sleep 300 & echo $! >> {0}"


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda: spin(0, 0), "out of time"),
        pytest.param(lambda: ctypes.string_at(8), "SIGSEGV", marks=pytest.mark.full),
        pytest.param(lambda: os.killpg(0, 9), "SIGKILL", marks=pytest.mark.full),
    ],
)
def test_a_kernels_children_end_with_it(end, cause, tmp_path):
    def kernel(case, options):
        os.system(START_CHILDREN.format(tmp_path / "children"))
        if not (copy := os.fork()):  # it holds the worker's pipe open
            time.sleep(300)
        with open(tmp_path / "children", "a") as file:
            print(copy, file=file)
        end()

    assert cause in wb.check(CASE, wb.backend(kernel, timeout=0.5)).findings[0].message
    children = (tmp_path / "children").read_text().split()
    assert [psutil.pid_exists(int(each)) for each in children] == [False] * 3


@pytest.mark.parametrize(
    "mischief",
    [
        lambda: sys.stdout.close(),
        lambda: sys.stderr.close(),
        lambda: (os.close(1), os.close(2)),
        lambda: setattr(sys, "stdout", None),
        lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 1),
        lambda: np.seterr(all="raise"),
    ],
)
def test_what_a_kernel_does_to_its_process_does_not_reach_the_next(mischief):
    def next_kernel(case, options):
        print("out")
        print("err", file=sys.stderr)
        np.float32(1e-30) * np.float32(1e-30)
        return right(case, options)

    assert wb.run(CASE, lambda *call: (mischief(), right(*call))[1])
    report = wb.check(CASE, next_kernel)
    assert (report.verdict, report.log) == ("pass", "out\nerr\n")


def test_a_kernel_that_the_worker_cannot_load_gets_no_verdict():
    class Elsewhere:
        def __reduce__(self):
            return importlib.import_module, ("only_in_this_process",)

    thing = Elsewhere()
    with pytest.raises(wb.WorkbenchError, match=r"only_in_this_process.*isolate=False"):
        wb.check(CASE, lambda case, options: thing)


def test_an_edited_helper_module_is_not_stale(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def kernel(case, options):
        return importlib.import_module("my_helper").apply(case.inputs[0])

    for function, verdict in (("sin", "fail"), ("tanh", "pass")):
        (tmp_path / "my_helper.py").write_text(f"from numpy import {function} as apply")
        assert wb.check(CASE, kernel).verdict == verdict


def test_an_unpicklable_kernel_says_what_to_do():
    lock = threading.Lock()
    with pytest.raises(wb.WorkbenchError, match="isolate=False"):
        wb.check(CASE, lambda case, options: lock)


def test_a_python_kernel_must_leave_its_inputs_alone():
    def overwrites(case, options):
        (y,) = wb.run(case, "reference")
        case.inputs[0][0] = 0
        return y

    report = wb.check(wb.case("Softmax", (4, 3)), wb.backend(overwrites, isolate=False))
    assert (report.verdict, report.findings[0].kind) == ("fail", "out_of_bounds")


def test_an_interrupt_stops_every_worker_of_a_sweep(opencl):
    script = """
import os, signal, threading, time, workbench as wb
case = wb.case("ReLU", (16,))
def spin(k):
    if k.options.precision == "bf16s":
        os.kill(parent, signal.SIGINT) if k.options.pack == 1 else None
        time.sleep(1000)
    k.skip("nothing to do")
parent = os.getpid()
signal.signal(signal.SIGINT, signal.default_int_handler)
kernel = wb.backend(wb.opencl_kernel("", args=spin), timeout=1000)
try:
    wb.sweep(case, kernel, precision=["fp32", "bf16s"], pack=[1, 4])
except KeyboardInterrupt:
    print(wb.interrupted_sweep().unfinished >= 2)
print(wb.check(case, lambda c, o: c.inputs[0].clip(0)).verdict)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "True\npass\n", done.stderr
