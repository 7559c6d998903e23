"""Data is added while a mutant would still pass, and a report says what it showed."""

import numpy as np
import pytest

import workbench as wb
from benchmarks import value_faults
from benchmarks.value_faults import VALUE_FAULTS

NO_MAXIMUM = VALUE_FAULTS[0]


@pytest.mark.parametrize("fault", VALUE_FAULTS, ids=lambda fault: fault.name)
def test_a_fault_that_needs_other_data_fails_and_its_mended_twin_passes(fault):
    precision = fault.precisions[len(fault.name) % len(fault.precisions)]
    report = fault.check(fault.kernel(mended=True), precision, memory=None)
    assert report.verdict == "pass", report
    report = fault.check(fault.kernel(), precision, memory=None)
    assert (report.verdict, report.findings[0].kind) == ("fail", fault.kind), report


def test_a_finding_says_which_data_showed_it_and_keeps_that_data():
    kernel = NO_MAXIMUM.kernel()
    report = NO_MAXIMUM.check(kernel, "fp32")
    assert "the maximum is not subtracted at functions.py:" in report.findings[0].message
    assert report.findings[0].message.endswith("added data: values from -200 to 200.")
    assert np.isfinite(report.actual).all() and np.isnan(report.counterexample.actual).any()
    assert wb.check(report.counterexample.case, kernel, probe=False).failed
    assert wb.heatmap(report).png() == wb.heatmap(report.counterexample).png()


def test_without_probe_nothing_is_added_and_the_survivors_say_so():
    seen = []

    def kernel(case, options):
        seen.append(case.inputs[0])
        return value_faults.softmax(case, top=value_faults.no_maximum)

    here = wb.backend(kernel, isolate=False)
    reports = [
        wb.check(NO_MAXIMUM.case, here, probe=False),
        *wb.sweep(NO_MAXIMUM.case, here, probe=False),
    ]
    assert all(np.array_equal(x, NO_MAXIMUM.case.inputs[0]) for x in seen)
    for report in reports:
        assert report.verdict == "pass" and report.replay.endswith("probe=False)")
        assert any("the maximum is not subtracted" in each for each in report.survivors)
    assert NO_MAXIMUM.check(NO_MAXIMUM.kernel(mended=True), "fp32").survivors == ()


def test_nothing_is_added_where_the_cases_own_data_shows_every_slip():
    runs = []

    def kernel(case, options):
        runs.append(case)
        return case.inputs[0].T

    report = wb.check(
        wb.case("Permute", (5, 7), order_type=1), wb.backend(kernel, isolate=False), memory=None
    )
    assert (report.verdict, report.survivors, len(runs)) == ("pass", (), 1)


def test_data_that_shows_nothing_is_made_up_for():
    case = wb.case("Convolution", np.zeros((4, 6, 6)), num_output=4, kernel_w=3)
    zeros = wb.backend(lambda case, options: np.zeros((4, 4, 4)), isolate=False)
    assert [wb.check(case, each).verdict for each in ("reference", zeros)] == ["pass", "fail"]


def test_added_data_stays_in_the_domain():
    def kernel(case, options):
        assert (np.abs(case.inputs[0]) <= 1).all()
        return np.arcsin(case.inputs[0])

    case = wb.case("UnaryOp", (8, 5), op_type=12)
    assert wb.check(case, wb.backend(kernel, isolate=False)).verdict == "pass"


def test_a_fully_masked_row_of_attention_is_zero():
    mask = np.zeros((3, 5))
    mask[1] = -np.inf
    case = wb.case("SDPA", (2, 3, 4), (2, 5, 4), (2, 5, 4), mask, attn_mask=1)
    (y,) = wb.run(case, "reference")
    assert not y[:, 1].any() and y[:, 0].all()
    y[:, 1] = np.nan
    assert "every key is masked" in wb.judge(case, y).findings[0].message


@pytest.mark.parametrize(
    ("case", "wrong", "words"),
    [
        (
            wb.case("MatMul", (6, 100), (100, 7)),
            lambda a, b: a[:, :96] @ b[:96],
            "k=96 to 99 are dropped",
        ),
        (
            wb.case("MatMul", (6, 100), (100, 7)),
            lambda a, b: a @ np.roll(b, 1, 1),
            "one place too early",
        ),
        (
            wb.case("SDPA", *[(4, 50, 16)] * 3, data="normal"),
            lambda q, k, v: value_faults.shares(q @ k.swapaxes(1, 2) * 0.255) @ v,
            "actual ÷ expected is 1.02",
        ),
    ],
)
def test_a_fit_names_the_slip_under_bfloat16_noise(case, wrong, words):
    y = wb.round_to(wrong(*(wb.round_to(x, "bfloat16") for x in case.inputs)), "bfloat16")
    report = wb.judge(case, y, precision="bf16s")
    assert report.failed and words in report.findings[0].message, report


@pytest.mark.parametrize(
    ("naive", "stable"),
    [
        (lambda x: np.log1p(np.exp(x)).mean(), lambda x: np.logaddexp(x, 0).mean()),
        (lambda x: np.log(np.exp(x).sum(-1)), lambda x: np.logaddexp.reduce(x, -1)),
    ],
)
def test_data_on_which_the_reference_overflows_is_no_evidence(naive, stable):
    def kernel(x):
        return np.asarray(stable(x.astype(np.float32)), x.dtype)

    x = np.random.default_rng(0).standard_normal((4, 2000)).astype(np.float16)
    report = wb.check(wb.case(naive, x), wb.backend(kernel, isolate=False))
    assert report.verdict == "pass", report
