"""Signatures, on the catalogue and on faults that are not in it."""

import numpy as np
import pytest

import workbench as wb
from benchmarks.faults import FAULTS

FIRST_OF_EACH_KIND = {fault.kind: fault.name for fault in reversed(FAULTS)}


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(
            f, id=f.name, marks=() if FIRST_OF_EACH_KIND[f.kind] == f.name else pytest.mark.full
        )
        for f in FAULTS
    ],
)
def test_the_catalogue(fault, opencl):
    report = fault.check(fault.kernel(), fault.precisions[0])
    assert report.verdict in fault.verdicts, report
    assert report.findings[0].kind == fault.kind, report


def changed(index, change):
    def fault(y):
        y[index] = change(y[index])
        return y

    return fault


def frame(y):
    inside = y[:, 1:-1, 1:-1].copy()
    y *= 0.6
    y[:, 1:-1, 1:-1] = inside
    return y


OUTPUT_FAULTS = [
    ("lane", "c mod 4 = 3", changed(np.s_[3::4], lambda y: -y)),
    ("lane", "c mod 16 = 5", changed(np.s_[5::16], lambda y: y + 1)),
    ("tail", "last 2 of 10 along w", changed(np.s_[..., 8:], lambda y: 0)),
    ("tail", "last 1 of 9 along h", changed(np.s_[:, 8], lambda y: 0)),
    ("border", "h < 1", frame),
    ("broadcast", "h = 0", lambda y: np.broadcast_to(y[:, :1], y.shape)),
    ("layout", "NHWC", lambda y: y.transpose(1, 2, 0).reshape(y.shape)),
    ("layout", "NC4HW4", lambda y: y.reshape(8, 4, -1).transpose(0, 2, 1).reshape(y.shape)),
    ("layout", "wrong places", lambda y: y[::-1]),
    ("scale", "is 0.9 throughout", lambda y: y * 0.9),
    ("scale", "within each bad channel", lambda y: y * np.linspace(1.5, 3, 32)[:, None, None]),
    ("formula", "expected value", lambda y: np.minimum(y, 1)),
    ("mismatch", "c=9 h=4 w=5", changed(np.s_[9, 4, 5], lambda y: y + 2)),
    ("mismatch", "no known pattern", lambda y: y + np.random.default_rng(0).normal(size=y.shape)),
]


@pytest.mark.parametrize("precision", ["fp32", "fp16s", "fp16a", "bf16s"])
@pytest.mark.parametrize(
    ("kind", "words", "fault"), OUTPUT_FAULTS, ids=[each[1] for each in OUTPUT_FAULTS]
)
def test_faults_in_a_python_kernel(kind, words, fault, precision):
    case = wb.case("Convolution", (4, 9, 10), num_output=32, kernel_w=3, pad_left=1, bias_term=1)
    kernel = wb.backend(lambda c, o: fault(wb.run(c, "reference", **vars(o))[0]), isolate=False)
    report = wb.check(case, kernel, pack=16, precision=precision)
    assert (report.verdict, report.findings[0].kind) == ("fail", kind), report
    if precision == "fp32":
        assert words in report.findings[0].message


def test_scattered_errors_get_no_cause():
    case, rng = wb.case("TanH", (16, 6, 7)), np.random.default_rng(0)
    (right,) = wb.run(case, "reference")
    for count in (1, 2, 3, 5, 20, 200) * 15:
        y = right.copy()
        y.flat[rng.choice(y.size, count, replace=False)] += rng.uniform(0.1, 0.9, count)
        assert [finding.kind for finding in wb.judge(case, y, pack=4).findings] == ["mismatch"]


def test_a_sweep_says_what_failures_depend_on():
    def fails_if(condition):
        def kernel(case, options):
            return np.tanh(case.inputs[0]) + condition(case, options)

        cases = [wb.case("TanH", (c, 3, w)) for c in (3, 4, 6, 8) for w in (4, 5)]
        return wb.sweep(
            cases, wb.backend(kernel, isolate=False), pack=[1, 4, 8, 16], threads=[1, 2]
        ).dependence

    assert fails_if(lambda c, o: o.pack >= 8) == "It fails only at pack 8 and 16."
    assert fails_if(lambda c, o: o.threads == 2) == "It fails only with 2 threads."
    assert (
        fails_if(lambda c, o: len(c.inputs[0]) % 4)
        == "It fails only when the input's c mod 4 is not 0."
    )
    assert fails_if(lambda c, o: 0) == ""


def test_a_column_that_still_holds_the_input_is_named_in_a_tiny_tensor():
    case = wb.case("Softmax", (2, 1, 3))
    (y,) = wb.run(case, "reference")
    y[..., 2] = case.inputs[0][..., 2]
    assert {finding.kind for finding in wb.judge(case, y).findings} == {"tail", "unwritten"}


def test_a_small_bug_is_not_called_narrow_arithmetic():
    case = wb.case("MatMul", (8, 200), (200, 8))
    a, b = case.inputs
    assert (
        wb.judge(case, a[:, :-1] @ b[:-1])
        .findings[0]
        .message.startswith("the term at k=199 is dropped")
    )
    case = wb.case("TanH", (8, 40))
    assert wb.judge(case, np.tanh(case.inputs[0]) + 0.003).findings[0].kind == "formula"


def test_two_bad_values_of_nine_give_no_threshold():
    x = np.array([0.9, -0.7, 0.6, 0.4, 1.1, 0.1, -0.12, 0.8, 0.3])
    y = np.where(np.abs(x) < 0.2, 5, np.tanh(x))
    assert wb.judge(wb.case("TanH", x), y).findings[0].kind == "mismatch"


@pytest.mark.parametrize(
    ("rows", "is_a_tail"), [([8, 15], False), ([9, 12, 14], False), ([12, 13, 15], True)]
)
def test_a_few_whole_rows_in_the_second_half_are_no_tail(rows, is_a_tail):
    case = wb.case(lambda x: 2 * x, (16, 100))
    outputs = 2 * case.inputs[0]
    outputs[rows] += np.random.default_rng(0).uniform(1, 2, (len(rows), 100))
    report = wb.judge(case, outputs)
    assert (report.verdict, report.findings[0].kind == "tail") == ("fail", is_a_tail), report
