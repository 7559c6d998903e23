"""Verdicts and findings on products of quantised tensors."""

import numpy as np
import pytest

import workbench as wb
from tests.formats.quantized_kernels import (
    by_gguf,
    here,
    linear,
    product_case,
    q4_0_parts,
    q4_0_product,
    through_q8_0,
)
from workbench.numerics.catalog import scaled_format


def last_from_before(d):
    return np.concatenate([d[:, :-1], d[:, -2:-1]], 1)


FAULTS = {
    "the block before it": ("block_scale", {"scale": lambda d: np.roll(d, 1, 1)}),
    "its row's first block": ("block_scale", {"scale": lambda d: d[:, :1]}),
    "the first row": ("block_scale", {"scale": lambda d: d[:1]}),
    "block 7 of each row takes the scale of block 6": ("block_scale", {"scale": last_from_before}),
    "block 2 of each row is × 1.5": (
        "block_scale",
        {"scale": lambda d: d * np.float32([1, 1, 1.5, 1, 1, 1, 1, 1])[:, None]},
    ),
    "block 7 of each row is dropped": (
        "term",
        {"scale": lambda d: d * (np.arange(8) < 7)[:, None]},
    ),
    "subnormal float16 scale": ("block_scale", {"scale": lambda d: d * (abs(d) >= 2**-14)}),
    "are swapped": ("nibbles", {"order": lambda low, high: np.concatenate([high, low], -1)}),
    "elements j and j + 1.": (
        "nibbles",
        {"order": lambda *both: np.stack(both, -1).reshape(*both[0].shape[:2], 32)},
    ),
    "zero point of 8 is missing": ("zero_point", {"zero": 0}),
    "1 too low": ("zero_point", {"zero": 7}),
}


@pytest.mark.parametrize("words", FAULTS)
@pytest.mark.parametrize(
    "read", [lambda x: x, pytest.param(through_q8_0, marks=pytest.mark.full)], ids=["float", "q8_0"]
)
def test_a_misread_block_is_named(words, read):
    kind, fault = FAULTS[words]
    report = wb.check(product_case("q4_0"), q4_0_product(**fault, read=read))
    assert report.verdict == "fail"
    assert report.findings[0].kind == kind and words in report.findings[0].message, report


def misreading(format, change):
    """A kernel that is right, but for a change to the unpacked fields."""
    record = scaled_format(format)

    def kernel(x, w):
        fields = record.unpack(w if isinstance(w, tuple) else (w,))
        return x @ record.terms(fields | change(fields)).values.T

    return here(kernel)


@pytest.mark.parametrize(
    ("format", "change", "words"),
    [
        (
            "q4_1",
            lambda f: {"m": f["m"] * 0},
            "zero point, which is the block's minimum, is missing",
        ),
        ("q4_K", lambda f: {"mins": f["mins"] * 0}, "is missing"),
        ("q4_K", lambda f: {"scales": np.roll(f["scales"], -1, 1)}, "the block after it"),
        (
            "q4_K",
            lambda f: {name: f[name][:, np.arange(8) ^ 1] for name in ("scales", "mins")},
            "each pair of blocks has its scales swapped",
        ),
        ("q6_K", lambda f: {"scales": f["scales"].view("u1")}, "scales are read as unsigned"),
        ("q5_0", lambda f: {"codes": f["codes"] & 15}, "above the fourth"),
        ("q8_0", lambda f: {"codes": f["codes"].clip(-127)}, "-128 is read as -127"),
        ("q8_0", lambda f: {"codes": f["codes"].view("u1")}, "read as unsigned"),
        (
            "int4_group32",
            lambda f: {"codes": np.where(f["codes"] == -8, 8, f["codes"])},
            "-8 is read as 8",
        ),
        ("int4_group32_zp", lambda f: {"zeros": f["zeros"] * 0}, "zero point is missing"),
        ("int4_channel", lambda f: {"codes": f["codes"][:, np.arange(256) ^ 1]}, "are swapped"),
        ("int8_channel", lambda f: {"scales": f["scales"][:1]}, "the first row"),
        ("mxfp4", lambda f: {"e": f["e"][:, :1]}, "its row's first block"),
        ("nvfp4", lambda f: {"scales": f["scales"][:, ::2]}, "each odd block"),
    ],
)
@pytest.mark.full
def test_other_formats_are_named_too(format, change, words):
    report = wb.check(product_case(format), misreading(format, change))
    assert report.verdict == "fail" and words in report.findings[0].message, report


@pytest.mark.parametrize(
    "activations",
    ["float16", *(pytest.param(n, marks=pytest.mark.full) for n in ("float32", "bfloat16"))],
)
@pytest.mark.parametrize(
    "format",
    [
        "q4_1",
        "q6_K",
        "q8_K",
        "mxfp8",
        "nvfp4",
        "int8_tensor_zp",
        "int4_row",
        "float8_e5m2_group128",
    ],
)
def test_a_right_product_passes(format, activations):
    record = scaled_format(format)

    def kernel(x, w):
        return (x.astype("f4") @ record.decode(w if isinstance(w, tuple) else (w,)).T).astype(
            x.dtype
        )

    report = wb.check(product_case(format, activations=activations), here(kernel))
    assert report.verdict == "pass", report


def test_a_zero_point_that_is_taken_out_of_a_long_sum_passes():
    def kernel(x, w):
        codes, scales, zeros = w
        sums = np.cumsum(x[:, None] * codes, -1)[..., -1]
        return (sums - np.cumsum(x, -1)[:, -1:] * zeros.T) * scales.T

    report = wb.check(product_case("int8_channel_zp", 4096, data="positive"), here(kernel))
    assert report.verdict == "pass", report


def test_a_slip_that_two_tensors_share_is_named():
    def gated(x, up, gate):
        return linear(x, up) * np.tanh(linear(x, gate))

    def kernel(x, *weights):
        return gated(
            x,
            *(by_gguf(w, "q4_0") + 8 * q4_0_parts(w)[0].repeat(32).reshape(8, 64) for w in weights),
        )

    weights = wb.tensor((8, 64), "q4_0")
    report = wb.check(wb.case(gated, (3, 64), weights, weights), here(kernel))
    assert "in up and gate (q4_0), the zero point of 8 is missing" in str(report), report


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.003, "fail")])
def test_a_dequantiser_may_return_float16(factor, verdict):
    case = wb.case(lambda w: w * 1, wb.tensor((4, 64), "q5_1"))
    report = wb.check(case, here(lambda w: (by_gguf(w, "q5_1") * factor).astype("f2")))
    assert report.verdict == verdict, report


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2"])
def test_a_kernel_of_float8_may_return_it(format):
    def adding(rounding, saturate):
        return here(
            lambda a, b: wb.round_to(
                a.astype("f4") + b.astype("f4"), format, rounding, saturate=saturate
            ).astype(format)
        )

    case = wb.case(np.add, *[wb.tensor((4, 64), format)] * 2)
    assert [wb.check(case, adding("nearest", s)).verdict for s in (False, True)] == ["pass"] * 2
    assert wb.check(case, adding("truncate", True)).verdict == "fail"
    report = wb.check(wb.case(np.add, (4, 64), (4, 64)), adding("nearest", True))
    assert report.verdict == "fail" and f'wb.round_to(y, "{format}")' in str(report), report


def test_a_block_of_zeros_is_tried():
    kernel = q4_0_product(scale=lambda d: d * d / d)
    case = product_case("q4_0")
    assert wb.check(case, kernel, probe=False).verdict == "pass"
    assert wb.check(case, kernel).verdict == "fail"


def test_every_set_of_data_is_held_by_the_format():
    seen = []

    def kernel(x, w):
        seen.append(w.copy())
        return x @ by_gguf(w, "q8_0").T

    assert wb.check(product_case("q8_0"), here(kernel)).verdict == "pass"
    blocks = np.reshape(seen, (-1, 34))
    scales, codes = blocks[:, :2].copy().view("f2"), blocks[:, 2:].view("i1")
    assert np.isfinite(scales).all() and (scales == 0).any()
    assert ((scales > 0) & (scales < 2**-14)).any() and {-128, 127} <= set(codes.flat)


@pytest.mark.parametrize(
    ("operands", "read"),
    [
        ("q8_0", through_q8_0),
        ("q8_K", lambda x: wb.round_to(x, "q8_K")),
        ("int8_row", lambda x: wb.round_to(x, "int8_row")),
    ],
)
@pytest.mark.full
def test_quantised_activations_are_named_unless_they_are_declared(operands, read):
    case, kernel = product_case("q4_0", 1024), q4_0_product(read=read)
    report = wb.check(case, kernel)
    assert report.verdict == "warn" and f"quantised to {operands}" in str(report), report
    assert report.arithmetic == wb.Precision(operands=operands)
    declared = wb.check(case, kernel, precision=report.arithmetic)
    assert declared.verdict == "pass", declared


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.full
def test_a_float16_sum_of_each_block_is_part_of_q8_0(rows):
    """llama.cpp's q8_1 keeps one, to multiply by the weights' minimum."""

    def kernel(x, w):
        blocks, x = w.reshape(len(w), -1, 20), through_q8_0(x)
        minimums = blocks[..., 2:4].copy().view("f2").astype("f4")
        sums = x.reshape(len(x), -1, 32).sum(-1).astype("f2")
        levels = by_gguf(w, "q4_1").reshape(len(w), -1, 32) - minimums
        return x @ levels.reshape(len(w), -1).T + sums @ minimums[..., 0].T

    report = wb.check(product_case("q4_1", 1024, rows=rows, data="positive"), here(kernel))
    assert (report.verdict, report.arithmetic) == ("warn", wb.Precision(operands="q8_0")), report


def test_so_they_are_however_the_product_is_written():
    case = wb.case(lambda x, w: (w * x).sum(-1), (256,), wb.tensor((64, 256), "q4_0"))
    report = wb.check(case, q4_0_product(read=through_q8_0))
    assert (report.verdict, report.arithmetic) == ("warn", wb.Precision(operands="q8_0")), report


def test_a_product_that_quantises_both_factors_is_named():
    kernel = here(lambda x, w: through_q8_0(x) @ through_q8_0(w).T)
    report = wb.check(wb.case(linear, (4, 256), (16, 256)), kernel)
    assert (report.verdict, report.arithmetic) == ("warn", wb.Precision(operands="q8_0")), report


def test_activations_of_four_bits_must_be_declared():
    case, kernel = product_case("q4_0"), q4_0_product(read=lambda x: wb.round_to(x, "mxfp4"))
    report = wb.check(case, kernel)
    assert report.verdict == "fail" and 'operands="mxfp4"' in str(report), report
    assert wb.check(case, kernel, precision=wb.Precision(operands="mxfp4")).verdict == "pass"


@pytest.mark.parametrize(
    "fault",
    [
        {"read": lambda x: through_q8_0(x) * np.float32(1.02)},
        {"read": lambda x: through_q8_0(x) * (np.arange(x.shape[1]) != 77)},
        {"read": lambda x: wb.round_to(x, "q5_0")},
        {"read": through_q8_0, "scale": last_from_before},
    ],
)
@pytest.mark.full
def test_the_declaration_hides_no_fault(fault):
    precision = wb.Precision(operands="q8_0")
    report = wb.check(product_case("q4_0", 1024), q4_0_product(**fault), precision=precision)
    assert report.verdict == "fail", report


def test_activations_that_are_truncated_fail_and_no_block_is_blamed():
    kernel = q4_0_product(read=lambda x: wb.round_to(np.nan_to_num(x), "int8_group32", "truncate"))
    for rows in (1, 3):
        report = wb.check(
            product_case("q4_0", rows=rows), kernel, precision=wb.Precision(operands="q8_0")
        )
        assert report.verdict == "fail" and report.findings[0].kind != "block_scale", report


def test_factors_that_are_cast_to_float8_must_be_declared():
    kernel = here(lambda *both: linear(*(wb.round_to(x, "float8_e4m3fn") for x in both)))
    report = wb.check(wb.case(linear, (4, 256), (8, 256)), kernel)
    assert report.verdict == "fail" and 'operands="float8_e4m3fn"' in str(report), report


def test_float8_subnormals_are_tried():
    def flushing(x, w):
        return x @ (w.astype("f4") * (abs(w.astype("f4")) >= 2**-14)).T

    case = wb.case(linear, (4, 64), wb.tensor((16, 64), "float8_e5m2"))
    assert wb.check(case, here(flushing), probe=False).verdict == "pass"
    assert wb.check(case, here(flushing)).verdict == "fail"
