"""Reported faults and their like, on ordinary data."""

import numpy as np
import pytest

import workbench as wb
from tests.references.reported import CASES

DTYPES = {"fp32": "float32", "fp16s": "float16", "bf16s": "bfloat16"}
WORDS = {
    "causal_alignment": "the mask at reported.py",
    "gqa_head_index": "reads the shared head h // 4",
    "hard_coded_eps": "the constant 1e-05 is 1e-06",
    "stride_dropped": "x is read along axis1 with the stride of axis0",
    "k_tail_overread": "runs 16 term(s) past the end",
    "rope_bf16_angles": "16 bits",
    "rms_squares_overflow": "`x * x` reaches",
    "fp8_zero_block": "the clamp to 1e-12",
}


def here(function):
    return wb.backend(lambda *xs: function(*(np.array(x, np.float32) for x in xs)), isolate=False)


def case_of(fault):
    return wb.case(fault.reference, *(wb.tensor(s, DTYPES[fault.precision]) for s in fault.shapes))


@pytest.mark.parametrize(
    "fault",
    [each for each in CASES if each.name not in ("int32_offset", "fp16_sum_stalls")],
    ids=lambda fault: fault.name,
)
def test_a_reported_fault_is_named_and_its_mended_twin_passes(fault):
    case = case_of(fault)
    report = wb.check(case, here(fault.faulty))
    # Squares that overflow on added data are a weaker arithmetic.
    assert report.verdict == ("warn" if fault.name == "rms_squares_overflow" else "fail")
    assert report.findings[0].kind in fault.kinds
    assert WORDS.get(fault.name, "") in report.findings[0].message
    assert "exp" not in report.findings[0].message.split() or "softmax" in fault.name
    assert wb.check(case, here(fault.mended)).verdict == "pass"


@pytest.mark.full
def test_a_sum_that_stalls_is_named_as_a_float16_accumulator():
    (fault,) = (each for each in CASES if each.name == "fp16_sum_stalls")
    report = wb.check(case_of(fault), here(fault.faulty))
    assert report.failed and "a float16 accumulator" in report.findings[0].message


def layer_norm(x, w, b, less=0):
    centred = x - x.mean(-1, keepdims=True)
    squares = (centred * centred).sum(-1, keepdims=True)
    return centred / np.sqrt(squares / (x.shape[-1] - less) + 1e-5) * w + b


def test_a_slip_of_one_percent_fails_in_bfloat16():
    case = wb.case(layer_norm, *(wb.tensor(s, "bfloat16") for s in [(256, 48), (48,), (48,)]))
    report = wb.check(case, here(lambda *xs: wb.round_to(layer_norm(*xs, less=1), "bfloat16")))
    assert report.failed and report.findings[0].kind == "scale"


def test_a_maximum_that_is_not_subtracted_fails_in_a_large_log_sum_exp():
    def log_sum_exp(x):
        top = x.max(-1, keepdims=True)
        return np.log(np.exp(x - top).sum(-1)) + top[:, 0]

    case = wb.case(log_sum_exp, (300, 150))  # so large that its data is chosen on fewer rows
    report = wb.check(case, here(lambda x: np.log(np.exp(x).sum(-1))))
    assert "the maximum is not subtracted" in report.findings[0].message
    assert report.counterexample.case.input_shapes == ((300, 150),)


def test_a_fault_in_every_fourth_column_is_no_lane_at_pack_1():
    def kernel(x):
        y = x * 3
        y[:, 3::4] += 1
        return y

    (finding,) = wb.check(wb.case(lambda x: x * 3, (5, 32)), here(kernel)).findings
    assert "axis1 mod 4 = 3" in finding.message and "lane" not in str(finding)
