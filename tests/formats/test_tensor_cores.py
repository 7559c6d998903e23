"""TF32 and float8 products, on tensor cores if there are any, and on a model of them in integers."""

import math
from fractions import Fraction

import numpy as np
import pytest

import workbench as wb
from tests.formats.quantized_kernels import here, linear
from workbench.programs.tensor_cores import fast_product

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
FAST = wb.Precision(accumulator="fp22")


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    return torch


def float8_case(k, data="uniform", first=E4M3, device=None, rows=32):
    specs = (wb.tensor((rows, k), each, device=device) for each in (first, E4M3))
    return wb.case(linear, *specs, data=data)


def scaled_mm(torch, out="float32", fast=False):
    one = torch.ones((), device="cuda")

    def kernel(x, w):
        return torch._scaled_mm(
            x, w.T, one, one, out_dtype=getattr(torch, out), use_fast_accum=fast
        )

    return wb.backend(kernel, isolate=False, contiguous=True)


@pytest.mark.parametrize("data", ["uniform", "positive"])
@pytest.mark.parametrize("k", [256, 4096])
@pytest.mark.parametrize(
    ("first", "out"), [(E4M3, "float32"), (E5M2, "float32"), (E4M3, "bfloat16")]
)
def test_gpu_float8_passes(torch, k, data, first, out):
    report = wb.check(float8_case(k, data, first, "cuda"), scaled_mm(torch, out))
    assert report.verdict == "pass", report


@pytest.mark.parametrize(
    ("k", "data", "out", "verdict"),
    [
        (256, "uniform", "float32", "warn"),
        (256, "positive", "float32", "warn"),
        (4096, "uniform", "float32", "warn"),
        (4096, "uniform", "bfloat16", "warn"),
        (4096, "positive", "float32", "fail"),
    ],
)
def test_gpu_fast_accumulation_is_named(torch, k, data, out, verdict):
    case, kernel = float8_case(k, data, device="cuda"), scaled_mm(torch, out, fast=True)
    report = wb.check(case, kernel)
    assert report.verdict == verdict and "use_fast_accum" in str(report), report
    declared = wb.check(case, kernel, precision=FAST)
    assert declared.verdict == "pass", declared


@pytest.mark.parametrize("first", [E4M3, E5M2])
def test_gpu_fast_accumulation_is_emulated_bit_for_bit(torch, first):
    case = float8_case(1024, "normal", first, "cuda")
    x, w = (each.astype(float) for each in case.inputs)
    np.testing.assert_array_equal(
        wb.run(case, scaled_mm(torch, fast=True))[0], fast_product(x, w.T, None)
    )


@pytest.mark.parametrize("operands", [E4M3, f"{E4M3}_row"])
def test_gpu_a_kernel_that_casts_to_float8_passes_as_declared(torch, operands):
    def kernel(x, w):
        scales = [t.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448 for t in (x, w)]
        scales = scales if "row" in operands else [torch.ones_like(each) for each in scales]
        a, b = (
            (t / s).clamp(-448, 448).to(torch.float8_e4m3fn)
            for t, s in zip((x, w), scales, strict=True)
        )
        one = torch.ones((), device="cuda")
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32) * scales[0] * scales[1].T

    case = wb.case(linear, *(wb.tensor((32, 1024), device="cuda") for _ in "xw"))
    backend = wb.backend(kernel, isolate=False, contiguous=True)
    report = wb.check(case, backend, precision=wb.Precision(operands=operands))
    assert report.verdict == "pass", report


@pytest.mark.parametrize("data", ["uniform", "positive"])
@pytest.mark.parametrize("k", [256, 4096])
def test_gpu_tf32_is_named_and_passes_as_declared(torch, monkeypatch, k, data):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    case = wb.case(linear, *(wb.tensor((64, k), device="cuda") for _ in "xw"), data=data)
    report = wb.check(case, here(linear))
    assert report.verdict == "warn" and "TF32" in str(report), report
    declared = wb.check(case, here(linear), precision="tf32")
    assert declared.verdict == "pass", declared


def one_sum(x, w):
    """In exact fractions: each of 32 products and the total is cut to 14 bits of the largest."""

    def exponent(value):
        return math.frexp(value)[1] - 1 if value else -99

    def cut(value, top):
        ulp = Fraction(2) ** (top - 13)
        return int(Fraction(value) / ulp) * ulp

    total = 0
    for start in range(0, len(x), 32):
        pairs = list(zip(x[start : start + 32], w[start : start + 32], strict=True))
        top = max(exponent(total), *(exponent(a) + exponent(b) for a, b in pairs))
        total = cut(total, top) + sum(cut(a * b, top) for a, b in pairs)
        total = cut(total, exponent(total))
    return float(total)


def test_the_emulation_agrees_with_exact_fractions():
    x, w = (each.astype(float) for each in float8_case(256, "normal", rows=3).inputs)
    np.testing.assert_array_equal(
        fast_product(x, w.T, None), [[one_sum(a, b) for b in w] for a in x]
    )


def on_a_model(run, change=lambda x: x):
    def kernel(x, w):
        x, w = change(x.astype(float)), w.astype(float)
        parts = (slice(k, k + run) for k in range(0, x.shape[1], run))
        return sum(fast_product(x[:, each], w[:, each].T, None) for each in parts).astype("f4")

    return here(kernel)


def test_a_promoted_sum_passes_and_a_fast_one_is_named():
    case = float8_case(1024, rows=8)
    assert wb.check(case, on_a_model(128)).verdict == "pass"
    report = wb.check(case, on_a_model(1024))
    assert report.verdict == "warn" and "use_fast_accum" in str(report), report
    assert report.arithmetic == FAST
    assert wb.check(case, on_a_model(1024), precision=FAST).verdict == "pass"


@pytest.mark.parametrize("change", [lambda x: x * (np.arange(1024) != 500), lambda x: x * 0.99])
@pytest.mark.parametrize("precision", ["fp32", FAST])
@pytest.mark.full
def test_neither_hides_a_fault(change, precision):
    report = wb.check(float8_case(1024, rows=8), on_a_model(128, change), precision=precision)
    assert report.verdict == "fail", report
