"""Each option, and the counterparts of what ncnn's own harness does."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from workbench.backends.base import Job
from workbench.backends.builtin.run import Run
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.options import PACKS
from workbench.testcases.placement import place

SCALE = wb.case("Scale", (16, 3, 5), bias_term=1)


def test_every_pack_at_every_precision(kernels):
    for report in wb.sweep(SCALE, kernels, pack=PACKS, precision=FLOAT_PRECISIONS):
        assert report.verdict == "pass", report
        unpacked = (report.options.pack, report.options.precision) == (1, "fp16p")
        assert report.ran.pack == report.options.pack
        assert report.ran.precision == ("fp32" if unpacked else report.options.precision)


def test_a_tensor_takes_the_widest_pack_that_divides_it():
    packs = [place(wb.case("ReLU", (c, 2)), wb.Options(pack=8)).pack for c in (3, 12, 24, 32)]
    assert packs == [1, 4, 8, 8]


@pytest.mark.parametrize(
    "options",
    [
        {"shape_hint": True},
        {"pack_inputs": False},
        {"cast_inputs": False},
        {"rounding": "truncate"},
    ],
    ids=str,
)
def test_the_harness_flags(kernels, options):
    assert wb.check(SCALE, kernels, pack=8, precision="fp16s", **options).verdict == "pass"
    (x,) = place(SCALE, wb.Options(pack=8, precision="fp16s", **options)).inputs
    assert x.pack == (1 if "pack_inputs" in options else 8)
    assert x.dtype == ("float32" if "cast_inputs" in options else "float16")


@pytest.mark.parametrize(
    "layer", ["Convolution", "ConvolutionDepthWise", "Pooling", "Softmax", "Sigmoid", "Scale"]
)
def test_padded_channels(layer, kernels):
    case = next(
        case
        for case in wb.cases(layer)
        if case.output_shapes[0][0] > 8 and case.output_shapes[0][0] % 8
    )
    report = wb.check(case, kernels, pack=8, precision="fp16a", pad_channels=True)
    assert (report.verdict, report.ran.pack) == ("pass", 8), report


def test_padding_lanes_must_stay_zero(opencl):
    source = wb.kernel_source("Sigmoid").replace("store(y,", "float32_store(y,")
    report = wb.check(
        wb.case("Sigmoid", (3, 2, 2)), wb.opencl_kernel(source), pack=4, pad_channels=True
    )
    assert report.verdict == "fail"
    assert "padding lanes" in report.findings[0].message


def test_threads_share_the_work(opencl):
    case = wb.cases("Softmax")[0]
    one, three = (wb.run(case, "numba", pack=16, threads=n)[0] for n in (1, 3))
    np.testing.assert_array_equal(one, three)
    assert wb.check(case, opencl, threads=2).verdict == "skip"


def test_inputs_and_weights_are_rounded_first():
    def records(case, options):
        seen.extend([*case.inputs, *case.weights.values()])
        return wb.run(case, "reference", **vars(options))

    seen = []
    wb.run(SCALE, wb.backend(records, isolate=False), precision="bf16s")
    for got, given in zip(seen, [*SCALE.inputs, *SCALE.weights.values()], strict=True):
        np.testing.assert_array_equal(got, wb.round_to(given, "bfloat16"))


def test_ncnns_eight_option_rows_are_covered():
    """Each row's flags are packing, fp16 packed, fp16 storage, fp16 arithmetic, bf16 and pack 8."""
    rows = ["000000", "001000", "001110", "100000", "110010", "101001", "111100", "111111"]
    covered = {(r.ran.pack, r.ran.precision) for r in wb.assert_layer(SCALE, "reference") if r.ran}
    for row, fp16_wins in itertools.product(rows, (False, True)):
        packing, packed, storage, arithmetic, bf16, eight = map(int, row)
        fp16 = "fp16a" if arithmetic else "fp16s" if storage else "fp16p" if packed else None
        precision = (fp16 if fp16_wins or not bf16 else "bf16s") or "fp32"
        assert ((8 if eight else 4) if packing else 1, precision) in covered


def test_ncnns_rule():
    def passes(expected, actual, dtype="float32"):
        return wb.compare(np.array([expected], dtype), np.array([actual], dtype)).verdict == "pass"

    assert passes(0, 0.0009) and not passes(0, 0.0011)
    assert passes(1000, 1000.9) and not passes(1000, 1001.1)
    assert passes(np.nan, np.nan) and not passes(1, np.nan) and not passes(1, np.inf)
    assert (
        passes(-127, -128, "int8") and not passes(-128, -127, "int8") and not passes(5, 6, "int8")
    )
    assert wb.compare(np.ones((2, 3)), np.ones((3, 2))).findings[0].kind == "shape"
    assert wb.compare([], []).findings[0].kind == "inconclusive"


def test_without_opencl_cells_are_skipped_with_advice():
    script = (
        "import sys; sys.modules['pyopencl'] = None; import workbench as wb;"
        "print(wb.sweep(wb.case('ReLU', (4,)), ['reference', 'opencl']))"
    )
    text = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "1 skip, 1 pass" in text
    assert "pocl" in text


def test_several_inputs_and_outputs_and_in_place_layers(kernels):
    sliced = wb.case("Slice", (8, 3, 5), slices=(4, -233))
    assert [y.shape for y in wb.run(sliced, kernels, pack=4)] == [(4, 3, 5)] * 2
    assert wb.check(wb.case("Concat", (4, 3), (8, 3)), kernels, pack=4).verdict == "pass"
    run = Run(Job(SCALE, wb.Options(), place(SCALE, wb.Options())))
    assert run.x is run.y
