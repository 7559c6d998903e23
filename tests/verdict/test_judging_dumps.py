"""Outputs that came from a device, as people really bring them."""

import numpy as np
import pytest

import workbench as wb

CASES = [wb.case("ReLU", (8, 40, 50), slope=0.1), wb.case("Softmax", (1000,), data="normal")]


def through_text(y, form, tmp_path, **reading):
    np.savetxt(tmp_path / "dump.txt", y.ravel(), form)
    return wb.read_tensor(tmp_path / "dump.txt", y.shape, **reading)


@pytest.mark.parametrize("form", ["%f", "%.5f", "%g", "%.3e", "%.9g"])
@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", None), ("fp16s", None), ("fp16s", "float16")]
)
@pytest.mark.parametrize("case", CASES)
def test_printing_is_no_fault_and_hides_none(case, precision, dtype, form, tmp_path):
    (y,) = wb.run(case, "reference", precision=precision)
    report = wb.judge(case, through_text(y, form, tmp_path, dtype=dtype), precision=precision)
    assert report.verdict == "pass", report
    y.flat[y.argmax()] *= 1.05
    assert wb.judge(case, through_text(y, form, tmp_path, dtype=dtype), precision=precision).failed


def test_the_report_says_that_digits_were_lost(tmp_path):
    (y,) = wb.run(CASES[0], "reference")
    assert "as if printed" in str(wb.judge(CASES[0], through_text(y, "%f", tmp_path)))
    assert "digits" not in str(wb.judge(CASES[0], y))


@pytest.mark.parametrize("wrong", [np.zeros_like, np.rint, lambda y: np.full_like(y, 0.001)])
def test_a_fault_that_gives_short_numbers_is_not_taken_for_printing(wrong):
    for case in CASES:
        assert wb.judge(case, wrong(wb.run(case, "reference")[0])).verdict == "fail"


@pytest.mark.parametrize(
    ("ran", "said"), [("fp16s", "fp32"), ("bf16s", "fp32"), ("bf16s", "fp16s")]
)
def test_a_forgotten_precision_is_pointed_out(ran, said):
    case = wb.case("TanH", (8, 9, 7))
    report = wb.judge(case, wb.run(case, "reference", precision=ran), precision=said)
    assert (report.verdict, report.findings[0].kind) == ("warn", "rounding")
    assert report.arithmetic.preset == ran
    assert f'say precision="{ran}"' in str(report)


def test_a_remainder_loop_without_its_bias_is_named():
    case = wb.case("Convolution", (4, 6, 6), num_output=18, kernel_w=3, bias_term=1)
    (y,) = wb.run(case, "reference")
    y[16:] -= case.weights["bias_data"][16:, None, None]
    tail, term = wb.judge(case, y).findings
    assert (
        tail.kind == "tail" and "in those elements the bias (bias_data) is missing" in term.message
    )


def test_the_explorer_judges_the_same_outputs_at_another_precision():
    case = wb.case("TanH", (8, 9, 7))
    explorer = wb.explore(wb.judge(case, wb.run(case, "reference", precision="bf16s")))
    assert (explorer.report.verdict, explorer.backend.label) == ("warn", "given outputs")
    explorer.precision.value = "bf16s"
    assert explorer.report.verdict == "pass"


def test_a_path_is_not_taken_for_outputs():
    with pytest.raises(wb.WorkbenchError, match="read_tensor"):
        wb.judge(CASES[0], "dump.bin")


@pytest.mark.parametrize(
    ("case", "form"),
    [
        (wb.case("ReLU", np.random.default_rng(0).normal(0, 5, (8, 9, 11))), "%f"),
        (wb.case("ReLU", [0.1234567, 0.7654321, 0.3141593]), "%.5f"),
        (wb.case("ELU", (8, 9, 11)), "%.8f"),
        (wb.case("BatchNorm", (8, 9, 11), data="large"), "%.4f"),
        (wb.case("BatchNorm", (8, 9, 11), data="large"), "%.3e"),
    ],
)
def test_printing_is_recognised_at_any_size_of_value(case, form, tmp_path):
    (y,) = wb.run(case, "reference")
    report = wb.judge(case, through_text(y, form, tmp_path))
    assert report.verdict == "pass", report


@pytest.mark.parametrize(("length", "form"), [(32000, "%f"), (1000, "%.4f")])
def test_two_digits_prove_little(length, form, tmp_path):
    case = wb.case("Softmax", (length,))
    report = wb.judge(case, through_text(wb.run(case, "reference")[0], form, tmp_path))
    assert (report.verdict, report.findings[0].kind) == ("warn", "inconclusive")


def test_short_inputs_do_not_earn_a_fault_a_pass():
    x = np.round(np.linspace(-2, 2, 41), 1)
    assert wb.judge(wb.case("ReLU", x, slope=0.02), x.clip(0)).verdict != "pass"
