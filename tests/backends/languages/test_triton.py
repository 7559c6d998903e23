"""Triton's kernels, in its interpreter and on any GPU; and CuPy's and JAX's functions."""

import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from benchmarks.language_faults import FUNCTION, LAYER, SOURCES, defined, kernel, reference

pytestmark = pytest.mark.full


@pytest.fixture(params=["cpu", "cuda"])
def device(request, needs):
    needs("triton")
    if request.param == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


def checked(device, source, dtype="float32"):
    def norm(x, gamma, eps):
        return x / ((x * x).mean(-1, keepdim=True) + eps).sqrt() * gamma

    tensors = (wb.tensor(shape, dtype, device=device) for shape in ((8, 67), (67,)))
    return wb.check(wb.case(norm, *tensors, eps=1e-3), kernel("triton", source))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_from_a_notebook_passes(device, dtype):
    report = checked(device, SOURCES["triton"], dtype)
    assert report.verdict == "pass", report


def test_it_runs_in_the_worker(device):
    source = SOURCES["triton"].replace("    return y", "    import os; os.abort()")
    assert "SIGABRT" in checked(device, source).findings[0].message


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("mask=i < n), mask=i < n)", "mask=i < n), mask=i <= n)", "out_of_bounds"),
        ("tl.store(y + at,", "tl.store(y + at - 1,", "out_of_bounds"),
        ("(rows,)", "(rows - 1,)", "unwritten"),
    ],
)
def test_the_launchers_own_output_is_guarded_and_poisoned(device, old, new, kind):
    report = checked(device, SOURCES["triton"].replace(old, new))
    assert report.verdict == "fail" and report.findings[0].kind == kind, report


def test_the_launcher_may_reshape_its_output_in_place(device):
    def norm(x, gamma, eps):
        return (x / ((x * x).mean(-1, keepdim=True) + eps).sqrt() * gamma)[..., None]

    launcher = kernel("triton", SOURCES["triton"].replace("return y", "return y.unsqueeze_(-1)"))
    tensors = (wb.tensor(shape, device=device) for shape in ((8, 67), (67,)))
    assert wb.check(wb.case(norm, *tensors, eps=1e-3), launcher, probe=False).verdict == "pass"


def test_an_error_has_the_users_line(device):
    report = checked(device, SOURCES["triton"].replace("tl.sqrt", "tl.squirt"))
    assert report.verdict == "crash" and ("line 10" in report.log or ".py:10:" in report.log), (
        report
    )


def test_the_interpreter_names_a_read_that_changes_nothing(needs):
    needs("triton")
    source = SOURCES["triton"].replace("gamma + i, mask=i < n", "gamma + i")
    message = checked("cpu", source).findings[0].message
    assert ".py:11 `tl.store(" in message and "reads index 67 of gamma, which has 67" in message


def test_an_endless_kernel_is_stopped(needs):
    needs("triton")
    source = SOURCES["triton"].replace("    at = ", "    while n > 0:\n        i += 1\n    at = ")
    report = wb.check(FUNCTION, wb.backend(kernel("triton", source), timeout=0.5))
    assert "out of time" in report.findings[0].message


PRODUCT = """import torch
import triton
import triton.language as tl

@triton.jit
def doubled(v):
    return v + v * 1.0

@triton.autotune([triton.Config({"STEP": 16}), triton.Config({"STEP": 32})], key=["k"])
@triton.jit
def tile(a, b, y, k, STEP: tl.constexpr):
    i, j, total = tl.arange(0, 16), tl.arange(0, STEP), tl.zeros((16, 16), tl.float32)
    for at in range(0, k, STEP):
        left = doubled(tl.load(a + i[:, None] * k + at + j[None, :]))
        total += tl.dot(left, tl.load(b + (at + j[:, None]) * 16 + i[None, :]))
    tl.store(y + i[:, None] * 16 + i[None, :], total)

def product(a, b):
    y = a.new_empty(16, 16)
    tile[(1,)](a.contiguous(), b.contiguous(), y, a.shape[1])
    return y
"""


def test_a_tuned_product_computes_in_bfloat16(device):
    a, b = (wb.tensor(shape, "bfloat16", device=device) for shape in ((16, 64), (64, 16)))
    report = wb.check(wb.case(lambda a, b: 2 * a @ b, a, b), defined(PRODUCT)["product"])
    assert report.verdict == "pass", report


TOTAL = """import torch
import triton
import triton.language as tl

@triton.jit
def add(x, y, n):
    tl.atomic_add(y + tl.program_id(0) // n, tl.load(x + tl.program_id(0) % n))

def total(x):
    y = torch.zeros(1, device=x.device)
    add[(len(x),)](x.contiguous(), y, len(x))
    return y
"""


def test_atomics_on_a_cleared_output_are_guarded(device):
    case = wb.case(lambda x: x.sum(0, keepdim=True), wb.tensor((9,), device=device))
    assert wb.check(case, defined(TOTAL)["total"]).verdict == "pass"
    report = wb.check(case, defined(TOTAL.replace("len(x),)", "len(x) + 1,)"))["total"])
    assert report.verdict == "fail" and report.findings[0].kind == "out_of_bounds", report


def test_it_can_be_checked_against_a_layer(needs):
    needs("triton")
    torch, launcher = pytest.importorskip("torch"), kernel("triton")

    def layer(case, options):
        x, gamma = map(torch.as_tensor, (case.inputs[0], case.weights["gamma_data"]))
        return launcher(x, gamma, case.params["eps"])

    assert wb.check(LAYER, layer).verdict == "pass"


@pytest.mark.parametrize("name", ["jax.numpy", "cupy"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_function_gets_the_arrays_of_its_own_library(name, dtype):
    xp = pytest.importorskip(name)

    def norm(x, gamma, eps, slip=0):
        assert isinstance(x, xp.ndarray) and x.dtype == dtype
        wide = x.astype("float32")
        return (wide / xp.sqrt((wide * wide).mean(-1, keepdims=True) + eps + slip) * gamma).astype(
            dtype
        )

    x, gamma = (
        xp.asarray(np.random.default_rng(0).normal(size=n).astype(dtype)) for n in ((4, 33), 33)
    )
    for case in (
        wb.case(reference, x, gamma, eps=1e-3),
        wb.case(reference, wb.tensor((4, 33), dtype), wb.tensor((33,), dtype), eps=1e-3),
    ):
        assert wb.check(case, norm).verdict == "pass", wb.check(case, norm)
    assert wb.check(case, lambda x, gamma, eps: norm(x, gamma, eps, 0.1)).verdict == "fail"


def test_a_cupy_kernel_is_guarded():
    cupy = pytest.importorskip("cupy")
    source = 'extern "C" __global__ void f(float *x) { x[(int)threadIdx.x - 1] *= 3; x[-1] = 0; }'

    def triple(x):
        cupy.RawKernel(source, "f")((1,), (9,), (x,))

    report = wb.check(wb.case(lambda x: x * 3, cupy.arange(8, dtype="float32")), triple)
    assert report.findings[0].kind == "out_of_bounds", report


def test_any_tensor_with_dlpack_can_be_returned():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert wb.check(wb.case(lambda x: x * 3, (8,)), lambda x: Foreign(x * 3)).verdict == "pass"


def test_triton_can_be_imported_after_opencl_has_been_opened():
    script = "import workbench as wb; wb.devices(); import triton"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
