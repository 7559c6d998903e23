"""Kernels whose job is to quantise: either neighbour is right at a near tie, and only there."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.formats.quantized_kernels import by_gguf, here, to_gguf

Q8_0 = """
__kernel void quantize(__global const float *x, __global char *y) {
    x += get_global_id(0) * 32;
    y += get_global_id(0) * 34;
    float top = 0;
    for (int j = 0; j < 32; j++) top = fmax(top, fabs(x[j]));
    vstore_half(top / 127, 0, (__global half *)y);
    for (int j = 0; j < 32; j++) y[2 + j] = top > 0 ? ROUND(x[j] * (127 / top)) : 0;
}"""


def quantizer(format, x=(8, 256), **settings):
    return wb.case(lambda x: wb.round_to(x, format, **settings), x)


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"])
def test_ggufs_quantisers_pass_as_bytes_and_as_values(format):
    for kernel in lambda x: to_gguf(x, format), lambda x: by_gguf(to_gguf(x, format), format):
        report = wb.check(quantizer(format), here(kernel))
        assert report.verdict == "pass", report


@pytest.mark.parametrize(("function", "verdict"), [("rint", "pass"), ("trunc", "fail")])
@pytest.mark.full
def test_an_opencl_quantiser_writes_the_bytes(function, verdict):
    kernel = wb.opencl_kernel(
        Q8_0.replace("ROUND", function),
        args=lambda k: [k.x, *k.as_bytes(k.y)],
        global_size=lambda k: (8 * 256 // 32,),
    )
    report = wb.check(quantizer("q8_0"), kernel)
    assert report.verdict == verdict, report


@pytest.mark.parametrize(
    ("value", "code", "verdict"),
    [
        (2.5, 2, "pass"),
        (2.5, 3, "pass"),
        (2.4999998, 3, "pass"),
        (2.5, 1, "fail"),
        (2.499, 3, "fail"),
        (2.4999998, 4, "fail"),
    ],
)
def test_only_a_near_tie_may_go_either_way(value, code, verdict):
    x = np.float32(np.r_[127, value, 3:33])
    data = to_gguf(x, "q8_0")
    data[3] = code
    assert wb.judge(quantizer("q8_0", x), data).verdict == verdict


@pytest.mark.parametrize(
    ("scale", "verdict"), [(1, "pass"), (1 + 2**-10, "pass"), (1 + 2**-9, "fail")]
)
def test_so_may_a_scale(scale, verdict):
    x = np.float32(np.r_[127, 2:33] * (1 + 2**-11))
    data = to_gguf(x, "q8_0")
    data[:2] = np.float16([scale]).view("u1")
    assert wb.judge(quantizer("q8_0", x), data).verdict == verdict


@pytest.mark.parametrize(("top", "verdict"), [(127, "pass"), (126, "fail")])
@pytest.mark.full
def test_a_fused_quantiser_returns_codes_and_scales(top, verdict):
    def reference(x):
        return wb.round_to(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5), "int8_row")

    def kernel(x):
        y = x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-5)))
        scales = abs(y).max(-1, keepdims=True) / top
        return np.rint(y * np.where(scales, 1 / scales, 0)).astype("i1"), scales

    report = wb.check(wb.case(reference, (32, 512)), here(kernel))
    assert report.verdict == verdict, report


def test_overflow_is_as_the_reference_declares():
    def cast(x):
        return (x * np.float32(1 / 0.3)).astype(ml_dtypes.float8_e4m3fn)

    def saturating(x):
        return (x * np.float32(1 / 0.3)).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)

    case = wb.case(lambda x: wb.round_to(x / 0.3, "float8_e4m3fn", saturate=True), (16, 256))
    assert wb.check(case, here(saturating)).verdict == "pass"
    assert wb.check(case, here(cast), probe=False).verdict == "pass"
    assert wb.check(case, here(cast)).verdict == "fail"


@pytest.mark.full
def test_a_pytorch_reference_gets_a_tensor_back():
    pytest.importorskip("torch")
    case = wb.case(lambda x: wb.round_to(x.tanh(), "q4_0").relu(), wb.tensor((8, 64), device="cpu"))
    report = wb.check(case, here(lambda x: by_gguf(to_gguf(x.tanh(), "q4_0"), "q4_0").clip(0)))
    assert report.verdict == "pass" and "not recorded" not in str(report), report


@pytest.mark.parametrize(
    ("seen", "verdict"), [(slice(None), "pass"), (slice(1, None), "fail"), (slice(-1), "fail")]
)
def test_a_maximum_that_misses_an_end_of_its_block_fails(seen, verdict):
    def kernel(x):
        scales = abs(x[:, seen]).max(-1, keepdims=True) / 127
        return np.rint(x * np.where(scales, 1 / scales, 0)).clip(-127, 127).astype("i1"), scales

    case = quantizer("int8_row", (2, 256))
    assert wb.check(case, here(kernel), probe=False).verdict == "pass"
    assert wb.check(case, here(kernel)).verdict == verdict


@pytest.mark.parametrize(
    ("dtype", "verdict"), [("float8_e4m3fn", "pass"), ("float8_e5m2", "fail"), ("float32", "fail")]
)
def test_float8_codes_may_come_in_their_own_type(dtype, verdict):
    def kernel(x):
        scales = abs(x).max(-1, keepdims=True) / 448
        return (x * np.where(scales, 1 / scales, 0)).astype(dtype), scales

    assert wb.check(quantizer("float8_e4m3fn_row"), here(kernel)).verdict == verdict


def test_nibbles_that_are_written_swapped_are_named():
    def kernel(x):
        blocks = to_gguf(x, "q4_0").reshape(-1, 18)
        return np.hstack([blocks[:, :2], blocks[:, 2:] >> 4 | blocks[:, 2:] << 4])

    assert wb.check(quantizer("q4_0"), here(kernel)).findings[0].kind == "nibbles"
