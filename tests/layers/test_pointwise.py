"""The pointwise layers' limits are tight, their shapes are ncnn's, and ncnn's own faults show."""

import numpy as np
import pytest
from scipy import special

import workbench as wb
from tests.layers.ncnn_causes import TRACED_IN
from workbench.layers import quantization
from workbench.numerics.precision import FLOAT_PRECISIONS

SHAPE = (16, 5, 7)


def channels(values):
    return values[:, None, None]


def ramp(x, alpha):
    return np.clip(x * alpha + 0.5, 0, 1)


def batch_norm_without_eps(x, slope_data, mean_data, var_data, bias_data):
    gain = slope_data / np.sqrt(var_data)
    return (x - channels(mean_data)) * channels(gain) + channels(bias_data)


# A layer, its inputs, its parameters and a slip that someone might make.
SLIPS = [
    ("Sigmoid", 1, {}, lambda x: ramp(x, 0.25)),
    ("Swish", 1, {}, lambda x: x * ramp(x, 1 / 6)),
    ("HardSigmoid", 1, {}, lambda x: ramp(x, 1 / 6)),
    ("HardSwish", 1, {}, lambda x: x * ramp(x, 1 / 6)),
    ("Clip", 1, {"min": -1.0}, lambda x: x),
    ("ELU", 1, {}, lambda x: np.where(x < 0, 0.1 * x, x)),
    ("Mish", 1, {}, lambda x: x * special.expit(x)),
    ("Softplus", 1, {}, lambda x: np.where(x > 1, x, np.logaddexp(0, x))),
    ("GELU", 1, {}, lambda x: x * special.expit(1.702 * x)),
    ("GELU", 1, {"fast_gelu": 1}, lambda x: x * special.expit(1.5957691 * x)),
    ("Erf", 1, {}, lambda x: np.tanh(x * 1.1283792)),
    ("Dropout", 1, {"scale": 0.97}, lambda x: x),
    ("Bias", 1, {}, lambda x, bias_data: x + channels(np.append(bias_data[:-1], 0))),
    ("PReLU", 1, {}, lambda x, slope_data: np.maximum(x, x * channels(slope_data))),
    ("BatchNorm", 1, {"eps": 0.01}, batch_norm_without_eps),
    ("Cast", 1, {"type_from": 1, "type_to": 2}, lambda x: wb.round_to(x, "bfloat16")),
    ("UnaryOp", 1, {"op_type": 2}, np.trunc),
    ("UnaryOp", 1, {"op_type": 9}, lambda x: x - x**3 / 6),
    ("UnaryOp", 1, {"op_type": 11}, lambda x: x + x**3 / 3 + 2 * x**5 / 15),
    ("BinaryOp", 2, {"op_type": 12}, np.mod),
    ("BinaryOp", 2, {"op_type": 17}, np.fmod),
    ("BinaryOp", 2, {"op_type": 10}, lambda a, b: np.arctan(a / b)),
    ("Eltwise", 3, {"op_type": 1, "coeffs": (1, 1, 0.95)}, lambda a, b, c: a + b + c),
    ("Elemwise", 1, {"mode": "FAST_TANH"}, np.tanh),
    ("Quantize", 1, {}, lambda x, scale_data: np.clip(x * scale_data, -127, 127).astype("i1")),
    ("Dequantize", 1, {}, lambda x, scale_data: (x & ~1) * scale_data),
    (
        "Requantize",
        1,
        {},
        lambda x, scale_in_data, scale_out_data: np.floor(x * scale_in_data * scale_out_data),
    ),
]


@pytest.mark.parametrize(("layer", "arity", "params", "slip"), SLIPS, ids=[s[0] for s in SLIPS])
@pytest.mark.parametrize("precision", FLOAT_PRECISIONS)
def test_a_slip_fails_at_every_precision(layer, arity, params, slip, precision):
    kernel = wb.backend(lambda case, options: slip(*case.inputs, **case.weights), isolate=False)
    case = wb.case(layer, *[SHAPE] * arity, **params)
    report = wb.check(case, kernel, pack=4, precision=precision)
    assert report.verdict == "fail", report


@pytest.mark.parametrize(
    ("a", "b", "b_means"),
    [
        ((4, 3, 2), (4,), (4, 1, 1)),
        ((4, 3, 2), (2,), (1, 1, 2)),
        ((2, 2), (2,), (2, 1)),
        ((4, 3, 2), (4, 3), (4, 3, 1)),
        ((5, 4, 3, 2), (5, 1, 3), (5, 1, 3, 1)),
    ],
)
def test_binaryop_lines_up_the_outermost_axes(a, b, b_means):
    case = wb.case("BinaryOp", a, b, op_type=1)
    x, y = case.inputs
    np.testing.assert_array_equal(wb.run(case, "reference")[0], x - y.reshape(b_means))


@pytest.mark.parametrize(
    ("layer", "shapes", "params", "message"),
    [
        ("BinaryOp", [(4, 3, 2), (3, 2)], {}, r"lined up as \(4, 3, 2\), \(3, 2, 1\)"),
        ("BinaryOp", [(2,) * 5, (2,)], {}, "no batch axis"),
        ("Eltwise", [(4,)], {}, "2 or more"),
        ("Eltwise", [(4,), (1,)], {}, "must all have the same"),
        ("Eltwise", [(4,)] * 2, {"op_type": 1, "coeffs": (1,)}, "1 values for 2"),
        ("Eltwise", [(4,)] * 2, {"coeffs": (1, 2)}, "only for the sum"),
        ("Cast", [(4,)], {"type_from": 1, "type_to": 3}, "Quantize makes int8"),
        ("PReLU", [SHAPE], {"num_slope": 3}, "need 16"),
        ("Quantize", [SHAPE], {"scale_data_size": 3}, "1 value or 16"),
        ("Dequantize", [(8,)], {"bias_data_size": 8}, r"takes 1 value\."),
        ("Requantize", [SHAPE], {"activation_type": 3}, "needs 2 activation_params"),
    ],
)
def test_mistakes_are_named(layer, shapes, params, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.case(layer, *shapes, **params)


def quantize(*values):
    return wb.case("Quantize", np.float32(values), weights={"scale_data": [1.0]})


def test_quantize_rounds_away_and_saturates_at_127(kernels):
    case = quantize(0.49999997, 0.5, -2.5, 126.5, 1e10, -128, -np.inf)
    for backend in ("reference", kernels):
        assert wb.run(case, backend)[0].tolist() == [0, 1, -3, 127, 127, -127, -127]


@pytest.mark.parametrize(("x", "verdict"), [(0.49999997, "warn"), (0.4999, "fail"), (0.5, "pass")])
def test_only_a_tie_may_quantize_either_way(x, verdict):
    assert wb.judge(quantize(x, 9), np.int8([1, 9])).verdict == verdict


def test_each_row_has_its_own_scale():
    values, scales = quantization.quantized_rows(np.float32([[2, -1], [0, 0], [0.25, -0.5]]))
    assert values.tolist() == [[127, -64], [0, 0], [64, -127]]
    assert scales.tolist() == [63.5, 1, 254]


def test_doubt_about_a_tie_reaches_the_integer_sum():
    weights = {"weight_data": np.int8([7, 100])}
    weights |= {"weight_data_int8_scales": [1.0], "bottom_blob_int8_scales": [1.0]}
    case = wb.case("InnerProduct", [2.5, 1.2], num_output=1, int8_scale_term=1, weights=weights)
    assert [wb.judge(case, [y]).failed for y in (121.0, 114.0, 107.0)] == [False, False, True]


def filled(layer, length, value, **keywords):
    return wb.case(layer, np.full(length, value, np.float32), **keywords)


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        (filled("BinaryOp", 9, -2, op_type=6, with_scalar=1, b=2.0), "fail"),
        (filled("Softplus", 1, 89), "fail"),
        (filled("HardSigmoid", 1, 0, alpha=-0.5), "fail"),
        (filled("UnaryOp", 8, np.inf, op_type=15), "fail"),
        (wb.case("Requantize", (4, 1), scale_in_data_size=4), "fail"),
        (quantize(*[0.49999997] * 18), "warn"),
        (wb.case("ELU", np.float32([-1e-6, -1] * 9)), "pass"),
    ],
    ids=lambda value: getattr(value, "layer", value),
)
def test_real_ncnn(case, verdict):
    if pytest.importorskip("ncnn").__version__ != TRACED_IN:
        pytest.skip(f"these were traced in ncnn {TRACED_IN}")
    report = wb.check(case, "ncnn", pack=8)
    assert report.verdict == verdict, report
