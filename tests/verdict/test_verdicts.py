"""Faults get `fail` and correct kernels do not, at every precision."""

import itertools

import numpy as np
import pytest

import workbench as wb
from benchmarks import correct
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.testcases.data import GENERATORS


def reference(case, options):
    return wb.run(case, "reference", **vars(options))[0]


def with_weights(case, options, name, change):
    weights = {key: array.copy() for key, array in case.weights.items()}
    change(weights[name])
    return reference(case.replace(weights=weights), options)


FAULTS = {
    "halved": lambda case, options: reference(case, options) / 2,
    "5% high": lambda case, options: reference(case, options) * 1.05,
    "dropped term": lambda *call: with_weights(
        *call, "weight_data", lambda w: w[:, -1, 1, 2].fill(0)
    ),
    "no bias": lambda *call: with_weights(*call, "bias_data", lambda b: b.fill(0)),
}
KINDS = {"halved": "scale", "5% high": "scale", "dropped term": "term", "no bias": "term"}


def convolution(channels):
    return wb.case("Convolution", (channels, 5, 5), num_output=8, kernel_w=3, bias_term=1)


def here(function):
    return wb.backend(function, isolate=False)


@pytest.mark.parametrize("precision", FLOAT_PRECISIONS)
@pytest.mark.parametrize("channels", [3, 32, 256])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_convolution_fails(fault, channels, precision):
    report = wb.check(convolution(channels), here(FAULTS[fault]), pack=4, precision=precision)
    assert report.verdict == "fail", report
    assert report.findings[0].kind == KINDS[fault], report


def test_what_ncnns_epsilon_lets_through():
    def missed(precision):
        checks = {
            name: wb.check(convolution(256), here(fault), pack=4, precision=precision, rule="ncnn")
            for name, fault in FAULTS.items()
        }
        return {name for name, report in checks.items() if report.verdict == "pass"}

    assert missed("fp32") == set()
    assert missed("fp16p") == missed("fp16s") == missed("bf16s") == {"5% high"}
    assert missed("fp16a") == {"halved", "5% high", "dropped term", "no bias"}


@pytest.mark.parametrize("activation", [(1, ()), (3, (0, 6)), (4, ()), (6, (0.2, 0.5))])
@pytest.mark.parametrize("precision", ["fp16a", "bf16s"])
def test_an_activation_does_not_hide_a_term(activation, precision):
    case = convolution(64).replace(activation_type=activation[0], activation_params=activation[1])
    for fault in ("dropped term", "no bias"):
        assert wb.check(case, here(FAULTS[fault]), precision=precision).verdict == "fail"
    assert not wb.check(case, here(reference), precision=precision).failed


@pytest.mark.parametrize("precision", FLOAT_PRECISIONS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_single_output_is_enough(fault, precision):
    case = wb.case("Convolution", (256, 3, 3), num_output=1, kernel_w=3, bias_term=1)
    assert wb.check(case, here(FAULTS[fault]), precision=precision).verdict == "fail"


@pytest.mark.parametrize(("order", "fused"), list(itertools.product(correct.ORDERS, (False, True))))
def test_independent_implementations_never_fail(order, fused, full):
    kernel = here(correct.implementation(order, fused))
    precisions = itertools.cycle(("fp32", "fp16s", "fp16a", "bf16s", "fp16a", "fp32", "bf16s"))
    cells = list(itertools.product(correct.cases(), GENERATORS))
    for case, data in cells if full else cells[correct.ORDERS.index(order) % 3 :: 3]:
        report = wb.check(case.replace(data=data), kernel, precision=next(precisions))
        assert report.verdict in ("pass", "warn"), report


def test_judge_says_when_it_could_not_have_failed():
    case = wb.case("Pooling", (4, 90, 90), pooling_type=1, global_pooling=1, data="constant")
    (right,) = wb.run(case, "reference", precision="fp16s")
    for given in (right, np.zeros_like(right)):
        report = wb.judge(case, given, precision="fp16a")
        assert report.verdict == "warn"
        assert "inconclusive" in [finding.kind for finding in report.findings]
    assert wb.check(case, here(lambda c, o: right * 0), precision="fp16a").verdict == "fail"


def test_zeros_fail_a_long_float16_sum_of_mixed_signs():
    case = convolution(256)
    (y,) = wb.run(case, "reference", precision="fp16a")
    verdicts = [wb.judge(case, given, precision="fp16a").verdict for given in (y, 0 * y)]
    assert verdicts == ["pass", "fail"]


def kinds(report):
    return report.verdict, *(finding.kind for finding in report.findings)


@pytest.mark.parametrize("precision", ["fp32", "fp16s", "bf16s"])
def test_judge_passes_a_right_output_and_fails_a_scaled_one(precision):
    case = convolution(16)
    (y,) = wb.run(case, "reference", precision=precision)
    assert wb.judge(case, y, precision=precision).verdict == "pass"
    assert kinds(wb.judge(case, y * 1.05, precision=precision)) == ("fail", "scale")


def test_a_truncating_store_is_a_warning_unless_declared():
    def truncates(case, options):
        return wb.round_to(wb.run(case, "reference", precision="fp64")[0], "bfloat16", "truncate")

    case, kernel = convolution(4), here(truncates)
    report = wb.check(case, kernel, precision="bf16s")
    assert kinds(report) == ("warn", "rounding")
    assert "a truncating store" in report.findings[0].message
    assert wb.check(case, kernel, precision="bf16s", rounding="truncate").verdict == "pass"


def test_an_answer_that_does_not_fit_is_a_warning():
    case = wb.case("Scale", np.full((1, 4), 300.0), weights={"scale_data": [300.0]})
    for stored in (np.inf, 65504):
        assert kinds(wb.judge(case, np.full((1, 4), stored), precision="fp16s"))[:2] == (
            "warn",
            "overflow",
        )
    assert wb.judge(case, np.zeros((1, 4)), precision="fp16s").verdict == "fail"
    assert wb.judge(case, np.full((1, 4), -np.inf), precision="fp16s").verdict == "fail"


def test_a_sum_that_does_not_fit_is_a_warning_only_in_float16_arithmetic():
    case = wb.case("Pooling", np.full((1, 10, 10), 1000.0), pooling_type=1, global_pooling=1)
    assert kinds(wb.judge(case, [np.inf], precision="fp16a"))[:2] == ("warn", "overflow")
    assert kinds(wb.judge(case, [np.inf], precision="fp16s")) == ("fail", "overflow")


@pytest.mark.parametrize(
    ("x", "y", "verdict"),
    [
        (np.nan, 0.0, "warn"),
        (np.nan, np.nan, "pass"),
        (-1.0, -0.0, "pass"),
        (1e-40, 0.0, "pass"),
        (1e-30, 0.0, "fail"),
        (np.inf, np.nan, "fail"),
        (1.0, np.nan, "fail"),
        (1.0, np.nextafter(np.float32(1), np.float32(2)), "fail"),
        (np.inf, np.inf, "pass"),
        (np.inf, 0.0, "fail"),
    ],
)
def test_special_values(x, y, verdict):
    case = wb.case("ReLU", np.array([x, 2, 3], np.float32))
    assert wb.judge(case, np.array([y, 2, 3], np.float32)).verdict == verdict


def test_a_wrong_shape_or_count_fails():
    case = wb.case("ReLU", (2, 3))
    assert kinds(wb.judge(case, np.zeros((3, 2)))) == ("fail", "shape")
    assert kinds(wb.judge(case, (np.zeros((2, 3)),) * 2)) == ("fail", "shape")
    assert kinds(wb.check(case, here(lambda case, options: np.zeros(6)))) == ("fail", "shape")


def test_the_cost_of_rounding_the_inputs_is_reported_beside_the_verdict():
    costs = [
        wb.check(convolution(8), "reference", precision=p).input_rounding
        for p in ("fp32", "fp16s", "bf16s")
    ]
    assert costs[0] == 0
    assert 1e-4 < costs[1] < 1e-3 < costs[2] < 1e-2


def test_a_reference_that_cannot_be_followed_gets_an_estimated_allowance():
    def cumulative(x):
        return np.cumsum(np.sin(np.array(x.tolist(), x.dtype)), axis=-1)

    case = wb.case("MyOp", (4, 300), reference=cumulative)
    right = wb.check(case, here(lambda case, options: cumulative(case.inputs[0])))
    assert not right.failed
    assert "estimated" in str(right)
    assert (
        wb.check(case, here(lambda case, options: np.cumsum(case.inputs[0], -1))).verdict == "fail"
    )
    assert wb.check(case, "numba").verdict == "skip"


@pytest.mark.parametrize("precision", ["fp16s", "fp16a", "bf16s"])
def test_judge_does_not_take_a_gross_fault_for_winograd(precision):
    case = wb.case("Convolution", (16, 12, 12), num_output=8, kernel_w=3, bias_term=1)
    options = wb.Options(precision=precision)
    assert kinds(wb.judge(case, FAULTS["no bias"](case, options), precision=precision)) == (
        "fail",
        "term",
    )
    dropped = wb.judge(
        case,
        with_weights(case, options, "weight_data", lambda w: w[:, 3].fill(0)),
        precision=precision,
    )
    assert dropped.failed or kinds(dropped)[:2] == ("warn", "inconclusive")
    if precision != "fp16a":
        shifted = reference(case, options)
        shifted[5] += 1
        assert wb.judge(case, shifted, precision=precision).verdict == "fail"


def test_zeros_alone_test_nothing():
    case = wb.case("Convolution", np.zeros((4, 8, 8)), num_output=4, kernel_w=3)
    assert kinds(wb.judge(case, np.zeros((4, 6, 6)))) == ("warn", "inconclusive")


def gelu(x):
    return x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("inputs", "keywords", "right", "wrong"),
    [
        ([(8, 8)], {"dtype": "int8"}, lambda x: x * np.float32(0.1), lambda x: np.trunc(x * 0.1)),
        ([(32, 4096)], {}, lambda x: x.sum(1), lambda x: x[:, :-1].sum(1)),
        ([(6, 5000)], {}, lambda x: x.argmax(1), lambda x: x.argmax(1) + 1),
        ([(6, 64)], {}, lambda x: x.max(1), lambda x: x[:, :32].max(1)),
        ([-np.linspace(3, 6, 64)], {}, gelu, np.zeros_like),
    ],
    ids=["dequantise", "sum", "argmax", "max", "gelu"],
)
def test_estimated_allowances_tell_right_from_wrong(inputs, keywords, right, wrong):
    case = wb.case("Mine", *inputs, reference=right, **keywords)
    assert not wb.judge(case, right(*case.inputs)).failed
    assert wb.judge(case, wrong(*case.inputs)).failed


def test_an_estimated_allowance_admits_both_sides_of_a_step():
    case = wb.case("Mine", (64, 64), reference=lambda x: np.floor(x * 10))
    assert not wb.judge(
        case, np.floor(case.inputs[0].astype("f2") * np.float16(10)), precision="fp16a"
    ).failed


def test_an_estimated_allowance_counts_the_terms_of_every_input():
    def scaled_sum(scale, x):
        return scale * np.array(x.tolist(), x.dtype).cumsum(1)[:, -1]

    case = wb.case("Mine", (1,), (4, 200_000), data="constant", reference=scaled_sum)
    assert kinds(wb.judge(case, scaled_sum(*case.inputs)))[:2] == ("warn", "inconclusive")
