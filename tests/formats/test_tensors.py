"""A kernel gets a format's bytes, and its reference the values."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.formats.quantized_kernels import by_gguf, here, linear, product_case

GGUF = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_K", "q6_K", "mxfp4")
Q4_0_PRODUCT = """
__kernel void product(__global const float *x, __global const uchar *w, __global float *y, int k, int n) {
    int row = get_global_id(0), column = get_global_id(1);
    float sum = 0;
    for (int b = 0; b < k / 32; b++) {
        __global const uchar *block = w + (column * (k / 32) + b) * 18;
        __global const float *a = x + row * k + b * 32;
        float codes = 0, plain = 0;
        for (int j = 0; j < 16; j++) {
            codes += a[j] * (block[2 + j] & 15) + a[j + 16] * (block[2 + j] >> 4);
            plain += a[j] + a[j + 16];
        }
        sum += vload_half(0, (__global const half *)block) * (codes - 8 * plain);
    }
    y[row * n + column] = sum;
}"""


@pytest.mark.parametrize("format", GGUF)
def test_a_product_that_gguf_unpacks_passes(format):
    report = wb.check(product_case(format), here(lambda x, w: x @ by_gguf(w, format).T))
    assert report.verdict == "pass", report


def test_an_opencl_kernel_that_takes_the_zero_point_out_of_the_sum_passes():
    kernel = wb.opencl_kernel(
        Q4_0_PRODUCT,
        args=lambda k: [*k.inputs, k.y, k.x.shape[1], k.y.shape[1]],
        global_size=lambda k: k.y.shape,
    )
    report = wb.check(product_case("q4_0"), kernel)
    assert report.verdict == "pass", report


def test_scaled_integers_come_as_codes_scales_and_zero_points():
    def kernel(x, w):
        codes, scales, zeros = w
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, 64)
        levels = codes.astype(np.float32) - zeros[..., None]
        return x @ (levels * scales[..., None]).reshape(len(codes), -1).T

    report = wb.check(product_case("int4_group64_zp"), kernel)
    assert report.verdict == "pass", report


@pytest.mark.parametrize("format", ["tf32", "float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn"])
def test_small_floats_come_in_their_own_type(format):
    def kernel(x, w):
        assert w.dtype == getattr(ml_dtypes, format, np.float32)
        return x @ w.astype(np.float32).T

    report = wb.check(product_case(format), here(kernel))
    assert report.verdict == "pass", report


@pytest.mark.full
def test_named_axes_stay_whole_blocks():
    specs = wb.tensor("M K"), wb.tensor("N K", "q5_0")
    case = wb.case(linear, *specs, sizes={"M": 2, "N": 4, "K": 96})
    report = wb.check(case, here(lambda x, w: x @ by_gguf(w, "q5_0").T))
    assert report.verdict == "pass" and not report.refused, report
    pairs_only = wb.check(
        case.replace(sizes={"K": 64}),
        here(
            lambda x, w: (
                (x * (np.arange(x.shape[1]) < x.shape[1] // 64 * 64)) @ by_gguf(w, "q5_0").T
            )
        ),
    )
    assert pairs_only.verdict == "fail"


def test_bytes_are_kept_as_they_are_given_cut_saved_and_replayed(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (2, 68), np.uint8)
    data[:, [1, 35]] = 0x30  # a scale's high byte
    case = wb.case(linear, (1, 64), wb.tensor(data, "q8_0"))
    np.testing.assert_array_equal(case.inputs[1], by_gguf(data, "q8_0"))
    wb.save(case, tmp_path / "case.wb")
    for same in wb.load(tmp_path / "case.wb"), eval(repr(case)):
        np.testing.assert_array_equal(same.specs[1].parts[0], data)
    cut = case.replace(inputs=[(1, 32), (1, 32)])
    np.testing.assert_array_equal(cut.specs[1].parts[0], data[:1, :34])


def test_a_kernel_that_changes_the_bytes_fails():
    def kernel(x, w):
        y = x @ by_gguf(w, "q4_0").T
        w[0, 5] ^= 1
        return y

    assert "w was changed" in str(wb.check(product_case("q4_0"), here(kernel)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wb.tensor((4, 48), "q4_0"), "multiple of 32"),
        (lambda: wb.tensor((), "q4_0"), "last axis"),
        (lambda: wb.case(linear, (1, 8), wb.tensor("N K", "q4_K"), sizes={"N": 1, "K": 8}), "256"),
        (lambda: wb.tensor(np.zeros((2, 20), np.uint8), "q4_0"), "has 18 bytes"),
        (
            lambda: wb.tensor(np.zeros((2, 8), np.int8), "int8_row"),
            r"int8 \(2, 8\), float32 \(2, 1\)",
        ),
        (lambda: wb.tensor(np.full(32, np.nan), "q8_0"), "cannot hold NaN"),
        (lambda: wb.tensor(np.full(32, np.nan), "float4_e2m1fn"), "cannot hold"),
        (lambda: wb.tensor(np.full(32, 1e7), "q4_0"), "too large"),
        (lambda: wb.tensor((2, 32), "q4_0", strides=(64, 1)), "no strides"),
        (lambda: wb.tensor((2, 32), "int4_groups32"), "int4_group32"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(make, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        make()


def test_float8_codes_are_given_as_bytes_or_in_their_own_type():
    codes, scales = np.uint8([[0x38, 0xC0]]), np.float32([[3]])
    assert wb.tensor(codes, "float8_e4m3fn").values.tolist() == [[1, -2]]
    for each in codes, codes.view("float8_e4m3fn"):
        assert wb.tensor((each, scales), "float8_e4m3fn_row").values.tolist() == [[3, -6]]
    with pytest.raises(wb.WorkbenchError, match="no code of float4"):
        wb.tensor(codes, "float4_e2m1fn")
