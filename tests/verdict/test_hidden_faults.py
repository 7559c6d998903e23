"""Faults that ordinary data seldom shows, and correct kernels that look like faults."""

import numpy as np
import pytest

import workbench as wb
from workbench.testcases.data import GENERATORS

STORAGE = {"fp16s": "float16", "bf16s": "bfloat16"}


def checked(case, function, **options):
    return wb.check(case, wb.backend(function, isolate=False), **options)


def rows(case):
    return case.inputs[0].reshape(len(case.inputs[0]), -1)


EXTREMES = [
    (wb.case("Pooling", (8, 7, 7), global_pooling=1), np.max, "input h=6, input w=6"),
    (wb.case("Pooling", (64, 57, 57), global_pooling=1), np.max, "input h=56, input w=56"),
    (wb.case("Pooling", (4, 7, 7), kernel_w=7), np.max, "tap h=6, tap w=6"),
    (wb.case("Reduction", (1, 1027), operation=4), np.max, "input w=1026"),
    (wb.case("Reduction", (3, 300), operation=5, reduce_all=0, axes=[1]), np.min, "input w=299"),
]


@pytest.mark.parametrize("precision", ["fp32", "bf16s"])
@pytest.mark.parametrize(("case", "extreme", "last"), EXTREMES)
def test_a_maximum_is_probed(case, extreme, last, precision):
    def report(part=slice(None), **start):
        def kernel(case, options):
            return extreme(rows(case)[:, part], 1, **start).reshape(case.output_shapes[0])

        return checked(case, kernel, precision=precision)

    assert report().verdict == "pass"
    dropped, from_zero = report(slice(-1)), report(initial=0)
    assert (dropped.verdict, dropped.findings[0].kind) == ("fail", "term")
    assert f"{last} is dropped from the m" in dropped.findings[0].message
    assert (from_zero.verdict, from_zero.findings[0].kind) == ("fail", "formula")


@pytest.mark.parametrize("precision", ["fp16s", "fp16a", "bf16s"])
@pytest.mark.parametrize(
    "order", [[0, 1, 3, 2, 4, 5, 6, 7], [0, 1, 2, 3, 4, 5, 6, 6], [0, 1, 2, 3] * 2]
)
@pytest.mark.parametrize(
    ("case", "bias"),
    [
        (wb.case("Convolution", (256, 4, 4), num_output=8, kernel_w=3, bias_term=1), "bias_data"),
        (
            wb.case(
                "Gemm",
                (3, 2048),
                constantB=1,
                constantN=8,
                constantC=1,
                constant_broadcast_type_C=4,
            ),
            "C_data",
        ),
    ],
)
def test_a_neighbours_bias_fails(case, bias, order, precision):
    def kernel(case, options):
        weights = {**case.weights, bias: case.weights[bias][..., order]}
        return wb.run(case.replace(weights=weights), "reference")

    assert checked(case, kernel, precision=precision).verdict == "fail"


@pytest.mark.parametrize("precision", STORAGE)
@pytest.mark.parametrize(
    ("count", "running"), [(2, False), (5, False), (32, False), (4, True), (8, True)]
)
@pytest.mark.parametrize("layer", ["MatMul", "Reduction"])
def test_partial_sums_may_be_stored(layer, count, running, precision):
    def kernel(case, options):
        a, b = (*case.inputs, np.ones(256, np.float32))[:2]
        total = np.float32(0)
        with np.errstate(all="ignore"):
            for part in np.array_split(np.arange(256), count):
                if running:
                    total = wb.round_to(total + a[:, part] @ b[part], STORAGE[precision])
                else:
                    total = total + wb.round_to(a[:, part] @ b[part], STORAGE[precision])
        return wb.round_to(total, STORAGE[precision])

    case = wb.case("MatMul", (32, 256), (256, 32))
    if layer == "Reduction":
        case = wb.case("Reduction", (512, 256), reduce_all=0, axes=[1])
    for data in GENERATORS:
        report = checked(case.replace(data=data), kernel, precision=precision)
        assert not report.failed, report


def quantized(x):
    return np.round(x / np.abs(x).max(-1, keepdims=True) * 127).astype(np.int8)


@pytest.mark.parametrize("precision", ["fp32", *STORAGE])
def test_a_step_is_seen_in_a_reference_that_ignores_scale(precision):
    def kernel(to_whole):
        def run(case, options):
            x = case.inputs[0]
            return to_whole(x * (np.float32(127) / np.abs(x).max(-1, keepdims=True))).astype(
                np.int8
            )

        return run

    for seed in range(4):
        case = wb.case("Dynamic", (64, 256), reference=quantized, seed=seed)
        assert not checked(case, kernel(np.round), precision=precision).failed
    assert checked(case, kernel(np.trunc), precision=precision).failed


def test_flags_and_indices_of_ones_own_are_exact_at_any_precision():
    flags = wb.case("Above", (3, 40), reference=lambda x: x > 0)
    verdicts = [checked(flags, lambda c, o, at=at: c.inputs[0] > at).verdict for at in (0, 0.5)]
    assert verdicts == ["pass", "fail"]
    x = np.zeros((2, 1000))
    x[:, 901] = 1
    index = wb.case("ArgMax", x, reference=lambda x: x.argmax(1))
    verdicts = [wb.judge(index, np.full(2, at), precision="bf16s").verdict for at in (901, 900)]
    assert verdicts == ["pass", "fail"]
    assert wb.judge(wb.case("TanH", (3, 40)), np.ones((3, 40), bool)).verdict == "fail"


@pytest.mark.parametrize("width", [197, 768])
@pytest.mark.parametrize(
    ("part", "ddof"), [(slice(-1), 0), (slice(None), 1)], ids=["dropped", "n - 1"]
)
def test_a_small_fault_in_a_norm_is_not_called_rounding(width, part, ddof):
    def kernel(case, options):
        x, (gamma, beta) = case.inputs[0], case.weights.values()
        mean, variance = x[:, part].mean(1)[:, None], x[:, part].var(1, ddof=ddof)[:, None]
        return (x - mean) / np.sqrt(variance + np.float32(1e-5)) * gamma + beta

    report = checked(wb.case("LayerNorm", (6, width), eps=1e-5), kernel)
    assert (report.verdict, report.findings[0].kind) == ("fail", "scale" if ddof else "term"), (
        report
    )


def test_a_probes_pattern_is_not_given_for_the_cases_own():
    def half_the_squares(case, options):
        x = case.inputs[0]
        squares = (x * x)[:, ::2].sum(1, keepdims=True)
        return x / np.sqrt(squares / 67 + np.float32(1e-6)) * case.weights["gamma_data"]

    report = checked(wb.case("RMSNorm", (5, 67), eps=1e-6), half_the_squares)
    assert report.verdict == "fail" and report.findings[0].kind != "tail", report


def test_a_maximum_that_loses_a_warp_fails():
    def kernel(case, options):
        return case.inputs[0][np.arange(1024) % 256 // 32 != 1].max(keepdims=True)

    assert checked(wb.case("Reduction", (1024,), operation=4), kernel).verdict == "fail"


def layer_norm(beta=lambda b: b, variance=lambda x: x.var(1, keepdims=True), eps=1e-5):
    def kernel(case, options):
        x, weights = case.inputs[0].astype(float), case.weights
        y = (x - x.mean(1, keepdims=True)) / np.sqrt(variance(x) + eps)
        return y * weights["gamma_data"] + beta(weights["beta_data"])

    return kernel


@pytest.mark.parametrize(
    ("fault", "precision"),
    [
        ({"beta": np.zeros_like}, "fp16a"),
        ({"beta": lambda b: np.roll(b, 1)}, "fp16a"),
        ({"variance": lambda x: x[0].var()}, "fp16a"),
        ({"variance": lambda x: (x * x).mean(1, keepdims=True)}, "fp32"),
        ({"variance": lambda x: (x * x).mean(1, keepdims=True)}, "bf16s"),
        ({"eps": 1e-3}, "bf16s"),
    ],
)
def test_a_wide_norms_beta_and_variance_are_probed(fault, precision):
    case = wb.case("LayerNorm", (8, 4096), eps=1e-5)
    assert not checked(case, layer_norm(), precision=precision).failed
    assert checked(case, layer_norm(**fault), precision=precision).verdict == "fail"


@pytest.mark.parametrize("case", [*wb.cases("Quantize"), *wb.cases("Requantize")[:3]])
def test_the_samples_of_quantisation_saturate(case):
    (y,) = wb.run(case, "reference")
    assert 0 < np.mean(np.abs(y) == 127) < 0.7


def test_a_batch_norm_need_not_fold_its_mean():
    def kernel(case, options):
        slope, mean, variance, bias = (w[:, None, None] for w in case.weights.values())
        gain, x = np.float16(slope / np.sqrt(variance)), np.float16(case.inputs[0])
        return (x - np.float16(mean)) * gain + np.float16(bias)

    assert not checked(wb.case("BatchNorm", (64, 14, 14)), kernel, precision="fp16a").failed


@pytest.mark.parametrize("precision", STORAGE)
def test_a_small_average_may_be_made_in_two_passes(precision):
    def kernel(case, options):
        sums = wb.round_to(case.inputs[0].reshape(8, 10, 3, 10, 3).sum(4), STORAGE[precision])
        return wb.round_to(sums.sum(2) / 9, STORAGE[precision])

    case = wb.case("Pooling", (8, 30, 30), pooling_type=1, kernel_w=3, stride_w=3)
    assert not checked(case, kernel, precision=precision).failed


def test_whole_results_of_ones_own_may_be_wider_and_come_through_float16():
    sums = wb.case("Sum", (4, 99), dtype="int8", data="positive", reference=lambda x: x.sum(1))
    assert wb.check(sums, "reference").verdict == "pass"
    pixels = wb.case("Pixels", (64, 64), reference=lambda x: np.rint(x * 20 + 128).astype("u1"))

    def kernel(to_whole):
        return lambda case, options: to_whole(np.float16(case.inputs[0]) * 20 + 128).astype("u1")

    failed = [checked(pixels, kernel(f), precision="fp16a").failed for f in (np.rint, np.floor)]
    assert failed == [False, True]
