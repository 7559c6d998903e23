"""Real ncnn as a back end: its known faults are found, and its correct cases do not fail."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.layers.ncnn_causes import TRACED_IN
from workbench.cli import main

ncnn = pytest.importorskip("ncnn")
pinned = pytest.mark.skipif(ncnn.__version__ != TRACED_IN, reason=f"a fault of ncnn {TRACED_IN}")
ONES = {"weight_data": np.ones(75), "bias_data": np.zeros(3)}
UNIT_SCALES = {"weight_data_int8_scales": np.ones(8), "bottom_blob_int8_scales": np.ones(1)}


@pytest.fixture(scope="module")
def vulkan():
    report = wb.check(wb.case("ReLU", (4,)), "ncnn-vulkan", pack=4)
    if report.verdict == "skip":
        pytest.skip(report.findings[0].message)
    return "ncnn-vulkan"


def pasted(text, x, **keywords):
    layer, params = text.split(" ", 1)
    return wb.case_from_param(f"{layer} name 1 1 a b {params}", x, **keywords)


@pinned
@pytest.mark.parametrize(
    ("case", "options", "verdicts", "kinds"),
    [
        (
            pasted("ConvolutionDepthWise 0=3 1=5 5=1 6=75 7=3", np.ones((3, 5, 5)), weights=ONES),
            {"precision": "bf16s", "pack": 8},
            ("fail", "crash"),
            ("layout", "out_of_bounds", "nondeterministic", "crash"),
        ),
        (pasted("BinaryOp 0=6 1=1 2=2.0", np.full(9, -2.0)), {"pack": 8}, ("fail",), ("formula",)),
        (wb.case("Softplus", [89.0]), {}, ("fail",), ("formula",)),
        (
            pasted(
                "ConvolutionDepthWise 0=8 1=1 6=8 7=8 8=1",
                np.full((8, 1, 1), 100.0),
                weights={"weight_data": np.ones(8, np.int8), **UNIT_SCALES},
            ),
            {"pack": 8},
            ("fail",),
            ("scale", "rounding"),
        ),
        (
            wb.case("Quantize", np.full(18, 0.49999997), weights={"scale_data": [1.0]}),
            {"pack": 8},
            ("warn",),
            ("rounding",),
        ),
    ],
    ids=["bf16 depthwise", "pow", "softplus", "int8 depthwise", "quantize"],
)
def test_a_real_fault_is_found(case, options, verdicts, kinds):
    report = wb.check(case, "ncnn", **options)
    assert report.verdict in verdicts, report
    assert report.findings[0].kind in kinds, report


@pytest.mark.skipif(ncnn.__version__ != "1.0.20250916", reason="a fault of ncnn 1.0.20250916")
def test_softmax_on_two_threads_leaves_its_last_column():
    report = wb.check(wb.case("Softmax", (2, 1, 3)), "ncnn", threads=2)
    assert "unwritten" in [finding.kind for finding in report.findings], report


CONV = wb.case("Convolution", (16, 13, 11), num_output=24, kernel_w=3, pad_left=1, bias_term=1)
CORRECT = [
    wb.case("TanH", np.repeat([100.0, 200.0], 9)),
    wb.case("Softmax", (16, 5, 7), data="offset"),
    wb.case("Softmax", (3, 100), axis=1),
    wb.case("BinaryOp", (16, 5, 7), (16,), op_type=2),
    wb.case("BinaryOp", (16, 1, 7), (1, 5, 1)),
    CONV,
    CONV.replace(data="sparse"),
    wb.case("Pooling", (16, 9, 9), kernel_w=3, stride_w=2),
    *(
        wb.case("Interp", (8, 5, 40), resize_type=kind, output_height=9, output_width=67)
        for kind in (2, 3)
    ),
]


@pytest.mark.parametrize("case", CORRECT, ids=repr)
def test_a_correct_case_does_not_fail(case):
    engines = [
        "ncnn",
        wb.backend("ncnn", winograd=False),
        wb.backend("ncnn", winograd=False, sgemm=False),
    ]
    sweep = wb.sweep(
        case, engines, pack=[1, 8], precision=["fp32", "bf16s"], shape_hint=[False, True]
    )
    assert not sweep.problem(), sweep.problem()


@pytest.mark.full  # 07_ncnn.ipynb has a case of it
@pytest.mark.parametrize("data", ["uniform", "sparse"])
def test_vulkans_winograd_does_not_fail(vulkan, data):
    report = wb.check(CONV.replace(data=data), vulkan, pack=4, precision="fp16s")
    assert report.verdict in ("pass", "warn"), report
    assert report.ran.precision == "fp16s"


def test_the_winograd_switch_changes_what_runs():
    on, off = (wb.check(CONV, wb.backend("ncnn", winograd=each)) for each in (True, False))
    assert on.verdict == off.verdict == "pass"
    assert (on.arithmetic.algorithm, off.arithmetic.algorithm) == ("F(6,3)", "direct")
    assert on.relative_error > 2 * off.relative_error


def test_what_ncnn_cannot_do_is_a_skip():
    case = wb.case("ReLU", (16, 2, 2))
    for options in ({"precision": "fp16p"}, {"pad_channels": True}, {"rounding": "truncate"}):
        assert wb.check(case, "ncnn", pack=8, **options).verdict == "skip"
    for pack in (1, 4, 8, 16):
        report = wb.check(case, "ncnn", pack=pack)
        assert report.verdict == "skip" or report.ran.pack == pack
    assert (
        wb.check(
            wb.case("Convolution3D", (1, 1, 1, 1), num_output=1, kernel_w=1),
            "ncnn",
            precision="bf16s",
        ).verdict
        == "skip"
    )


@pinned
def test_the_audit_finds_faults_unprompted(tmp_path, capsys):
    arguments = [
        "audit",
        "ncnn",
        "--variations",
        "0",
        "--json",
        "--html",
        str(tmp_path / "audit.html"),
    ]
    assert main([*arguments, "--layer", "Softplus", "TanH"]) == 1
    faults = json.loads(capsys.readouterr().out)["faults"]
    assert {fault["layer"] for fault in faults} == {"Softplus"}
    assert all(eval(fault["replay"], {"wb": wb, "np": np}).failed for fault in faults)
    assert "<img" in (tmp_path / "audit.html").read_text()
    assert main([*arguments, "--layer", "ReLU"]) == 0


PAGE = (Path(__file__).parents[2] / "docs" / "engines.md").read_text("utf-8")
FAULTS = PAGE.split("## Faults in ncnn")[1].split("\n## ")[0]


@pinned
@pytest.mark.parametrize(
    "line", re.findall(r"`(wb\.check.*)` \|", FAULTS), ids=lambda line: line[18:50]
)
def test_each_listed_fault_replays(line):
    report = eval(line, {"wb": wb, "np": np})
    if report.verdict == "skip" and "vulkan" in line:
        pytest.skip(report.findings[0].message)
    assert report.failed, report
