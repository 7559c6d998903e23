"""Faults that ordinary data seldom shows, and correct kernels that look like faults."""

import numpy as np
import pytest

import workbench as wb
from workbench.layers.data import GENERATORS

STORAGE = {"fp16s": "float16", "bf16s": "bfloat16"}


def checked(case, function, **options):
    return wb.check(case, wb.backend(function, isolate=False), **options)


def rows(case):
    return case.inputs[0].reshape(len(case.inputs[0]), -1)


EXTREMES = [
    (wb.case("Pooling", (8, 7, 7), global_pooling=1), np.max, "input h=6, input w=6"),
    (wb.case("Pooling", (64, 57, 57), global_pooling=1), np.max, "input h=56, input w=56"),
    (wb.case("Pooling", (4, 7, 7), kernel_w=7), np.max, "input h=6, input w=6"),
    (wb.case("Reduction", (1, 1027), operation=4), np.max, "input h=0, input w=1026"),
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
    assert f"{last} is missed" in dropped.findings[0].message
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
