"""Convolutions, pooling, resizing and reductions: hand calculations, refusals and small faults."""

import platform

import numpy as np
import pytest
import scipy.special

import workbench as wb
from tests.layers.ncnn_causes import TRACED_IN
from workbench.files.ncnn_param import named_params, parse_line
from workbench.layers.registry import record
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.testcases.placement import converted


def exact(case):
    return wb.run(case, "reference", precision="fp64")[0]


def changed(**changes):
    return lambda case: exact(case.replace(**changes))


def without(index):
    """The result with some of the first weight, or else of the input, taken as zero."""

    def compute(case):
        arrays = [x.copy() for x in (*case.weights.values(), *case.inputs[::-1])]
        arrays[0][index] = 0
        count = len(case.weights)
        weights = dict(zip(case.weights, arrays[:count], strict=True))
        return exact(case.holding(arrays[count:][::-1], weights))

    return compute


def shifted_by_half_a_pixel(case):
    x, (width,) = case.inputs[0], case.output_shapes[0][1:]
    coordinates = (np.arange(width) + 0.5) * x.shape[1] / width
    return np.array([np.interp(coordinates, np.arange(len(row)), row) for row in x])


def resize(kind, shape=(4, 40), width=67):
    return wb.case("Interp", shape, resize_type=kind, output_height=9, output_width=width)


def reduction(operation):
    return wb.case("Reduction", (8, 4, 9), operation=operation, reduce_all=0, axes=(1, 2))


DECONVOLUTION = {"num_output": 8, "kernel_w": 4, "stride_w": 2, "pad_left": 1, "bias_term": 1}
INT8 = {"num_output": 8, "kernel_w": 3, "bias_term": 1}
LAST_TAP = np.s_[:, -1, ..., -1]
FAULTS = {
    "half a pixel": (resize(2), shifted_by_half_a_pixel),
    "bilinear for bicubic": (resize(3, (2, 5, 40)), changed(resize_type=2)),
    "aligned corners": (resize(3, (2, 5, 40)), changed(align_corner=1)),
    "nearest, one to the left": (
        resize(1, width=20),
        lambda case: case.inputs[0][:, np.maximum(np.arange(20) * 2 - 1, 0)],
    ),
    "Deconvolution": (wb.case("Deconvolution", (32, 4, 5), **DECONVOLUTION), without(LAST_TAP)),
    "DeconvolutionDepthWise": (
        wb.case("DeconvolutionDepthWise", (8, 4, 5), group=8, **DECONVOLUTION),
        changed(pad_left=2, pad_right=0, pad_top=1),
    ),
    "Convolution1D": (
        wb.case("Convolution1D", (200, 9), num_output=8, kernel_w=3),
        without(LAST_TAP),
    ),
    "dynamic weights": (
        wb.case("Convolution", (64, 5, 5), (8, 64, 3, 3), dynamic_weight=1),
        without(LAST_TAP),
    ),
    "int8": (wb.case("Convolution", (64, 5, 5), int8_scale_term=1, **INT8), without(LAST_TAP)),
    "requantised": (
        wb.case("Convolution", (64, 5, 5), int8_scale_term=101, **INT8),
        without(LAST_TAP),
    ),
    "Pooling3D": (
        wb.case("Pooling3D", (4, 8, 9, 9), pooling_type=1, global_pooling=1),
        without(np.s_[:, -1, -1, -1]),
    ),
    "LRN's window": (wb.case("LRN", (8, 3, 4)), changed(local_size=4, alpha=0.8)),
    "LRN's exponent": (wb.case("LRN", (8, 3, 4), region_type=1), changed(beta=0.9)),
    **{
        f"Reduction {i}": (reduction(i), without(np.s_[:, -1, -1]))
        for i in (0, 1, 2, 3, 6, 7, 8, 9, 10)
    },
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_small_fault_fails_at_every_precision(name):
    case, fault = FAULTS[name]
    backend = wb.backend(lambda case, options: fault(case), isolate=False)
    for precision in FLOAT_PRECISIONS:
        report = wb.check(case, backend, pack=4, precision=precision, memory=None)
        assert report.verdict == "fail", report


def test_log_sum_exp_of_large_values_is_finite(kernels):
    case = wb.case("Reduction", (12, 17), operation=10, reduce_all=0, axes=(1,), data="offset")
    expected = scipy.special.logsumexp(case.inputs[0].astype(float), 1)
    np.testing.assert_allclose(exact(case), expected, rtol=1e-12)
    assert wb.check(case, kernels, pack=4, precision="bf16s").verdict == "pass"


def test_int8_scales_come_from_each_row_alone():
    weights = np.array([[8, 1], [0.5, -0.25], [0, 0], [1, -2]])
    x = np.array([4.0, -1]).reshape(2, 1, 1)
    case = wb.case(
        "Convolution", x, num_output=4, kernel_w=1, pad_value=1.0, weights={"weight_data": weights}
    )
    int8 = converted(case, wb.Options(precision="int8"))
    assert int8.weights.weight_data_int8_scales.tolist() == [127 / 8, 254, 1, 63.5]
    assert int8.weights.weight_data[..., 0, 0].tolist() == [
        [127, 16],
        [127, -64],
        [0, 0],
        [64, -127],
    ]
    assert int8.weights.bottom_blob_int8_scales.tolist() == [127 / 4]
    assert int8.params.pad_value == 32


def test_float_weights_are_quantised_by_the_given_scales():
    weights = {"weight_data": [0.25, -0.25, 1.3, 100.0], "weight_data_int8_scales": [2, 10]}
    case = wb.case(
        "Convolution", (2, 1, 1), num_output=2, kernel_w=1, int8_scale_term=1, weights=weights
    )
    assert case.weights.weight_data.ravel().tolist() == [1, -1, 13, 127]


@pytest.mark.parametrize("layer", ["Convolution", "ConvolutionDepthWise"])
def test_precision_int8_is_close_to_float(layer, kernels):
    case = wb.cases(layer)[0]
    report = wb.check(case, kernels, pack=8, precision="int8")
    assert (report.verdict, report.ran.precision) == ("pass", "int8")
    assert (
        1e-3 < np.linalg.norm(report.actual[0] - exact(case)) / np.linalg.norm(exact(case)) < 0.02
    )


def test_ncnn_int8_depthwise_fails_at_pack_8():
    if pytest.importorskip("ncnn").__version__ != TRACED_IN:
        pytest.skip(f"the fault is in ncnn {TRACED_IN}")
    weights = {
        "weight_data": np.ones(8, np.int8),
        "weight_data_int8_scales": np.ones(8),
        "bottom_blob_int8_scales": [1],
    }
    line = "ConvolutionDepthWise c 1 1 a b 0=8 1=1 6=8 7=8 8=1"
    case = wb.case_from_param(line, np.full((8, 1, 1), 100.0), weights=weights)
    assert wb.check(case, "ncnn").verdict == "pass"
    report = wb.check(case, "ncnn", pack=8)
    if report.verdict == "skip" or "x86" not in platform.machine():
        pytest.skip("the fault is in the x86 code for pack 8")
    assert report.verdict == "fail", report


@pytest.mark.parametrize(
    ("layer", "inputs", "params", "named"),
    [
        ("Interp", [(2, 3, 4)], {}, "resize_type"),
        ("Interp", [(2, 3, 4)], {"resize_type": 1, "size_expr": "0w,0h"}, "size_expr"),
        ("Interp", [(2, 3, 4)], {"resize_type": 1, "width_scale": 0.1}, "width_scale"),
        ("Interp", [(2, 3, 4)], {"resize_type": 1, "output_width": 8}, "output_height"),
        ("Convolution", [(2, 3, 4)], {"kernel_w": 1}, "num_output"),
        ("Convolution", [(8,)], {"num_output": 2, "kernel_w": 3}, r"\(c, h, w\)"),
        ("Convolution", [(2, 3, 4), (4, 3, 1, 1)], {"dynamic_weight": 1}, "weight_data"),
        ("Deconvolution", [(2, 3, 4)], {"num_output": 2, "kernel_w": 2, "output_w": 3}, "output_h"),
        ("Deconvolution", [(2, 3, 4)], {"num_output": 2, "kernel_w": 2, "pad_left": 2}, "pads"),
        ("Pooling", [(2, 3, 3)], {"kernel_w": 2, "pad_left": 2}, "only padding"),
        ("Reduction", [(2, 3)], {"axes": (1,)}, "reduce_all"),
        ("Reduction", [(2, 3)], {"reduce_all": 0, "axes": (2,)}, "axis=2"),
        ("LRN", [(2, 3, 4)], {"bias": -1.0}, "bias"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(layer, inputs, params, named):
    with pytest.raises(wb.WorkbenchError, match=named):
        wb.case(layer, *inputs, **params)


def test_every_window_of_the_real_graphs_is_accepted(models):
    families = ("Convolution", "Deconvolution", "Pooling", "Interp", "Reduction", "LRN")
    texts = (text for file in models.rglob("*.param") for text in file.read_text().splitlines())
    lines = [parse_line(text) for text in texts if text.startswith(families)]
    assert lines
    for line in lines:
        layer = record(line.layer)
        p = layer.resolve(named_params(layer, line))
        for side in (33, 34):
            assert layer.shapes(p, [(p.get("group", 1), side, side)])


@pytest.mark.parametrize("size", [0.37, 0.53, 0.7, 1.0])
def test_a_cubic_written_out_in_powers_is_rounding(size):
    """Its last coefficient is what the others leave of 1, and so has all their errors again."""
    x = np.float32([[size, -size]])
    coordinates = ((np.arange(200_000) + 0.5) / 100_000 - 0.5).astype(np.float32)
    below = np.floor(coordinates)
    t, a = coordinates - below, np.float32(-0.75)
    far, near, nearer = t + 1, t, 1 - t
    weights = [a * far * far * far - 5 * a * far * far + 8 * a * far - 4 * a]
    weights += [(a + 2) * d * d * d - (a + 3) * d * d + 1 for d in (near, nearer)]
    weights.append(1 - weights[0] - weights[1] - weights[2])
    y = sum(w * x[:, np.clip(below + i - 1, 0, 1).astype(int)] for i, w in enumerate(weights))
    case = wb.case("Interp", x, resize_type=3, output_height=1, output_width=200_000)
    assert wb.judge(case, y).verdict == "pass"
    assert wb.judge(case, y + np.float32(3e-5)).verdict == "fail"
