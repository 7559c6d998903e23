"""Each format against other people's: gfloat, ml_dtypes, gguf, ggml's own library and onnxruntime."""

import ctypes
import ctypes.util
import os

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.formats.quantized_kernels import by_gguf, to_gguf
from workbench.numerics.catalog import scaled_format
from workbench.numerics.formats import SMALL_FLOATS

GFLOAT = {
    "float8_e4m3fn": gfloat.formats.format_info_ocp_e4m3,
    "float8_e5m2": gfloat.formats.format_info_ocp_e5m2,
    "float6_e2m3fn": gfloat.formats.format_info_ocp_e2m3,
    "float6_e3m2fn": gfloat.formats.format_info_ocp_e3m2,
    "float4_e2m1fn": gfloat.formats.format_info_ocp_e2m1,
}
MODES = {"nearest": "TiesToEven", "away": "TiesToAway", "truncate": "TowardZero"}


def around_every_code(name):
    """Each number, each tie and the tie past the largest, and the float64 on both sides of those."""
    numbers = np.arange(2 ** SMALL_FLOATS[name].bits, dtype="u1").view(name).astype(float)
    numbers = np.unique(abs(numbers[np.isfinite(numbers)]))
    numbers = np.r_[numbers, 2 * numbers[-1] - numbers[-2]]
    points = np.r_[numbers, (numbers[1:] + numbers[:-1]) / 2, 1e30]
    points = np.r_[points, points * (1 - 2**-40), points * (1 + 2**-40)]
    return np.r_[points, -points]


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x[x == x]) for x in (actual, expected)))


@pytest.mark.parametrize("name", GFLOAT)
@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("saturate", [False, True])
def test_every_code_agrees_with_gfloat(name, rounding, saturate):
    x, info = around_every_code(name), GFLOAT[name]
    if rounding == "truncate" and not saturate:  # ours overflows, as at 16 bits
        x = x[abs(x) <= info.max]
    mode, must = gfloat.RoundMode[MODES[rounding]], saturate or info.k < 8
    expected = np.array([gfloat.round_float(info, each, mode, must) for each in x])
    assert_same(wb.round_to(x, name, rounding, saturate=saturate), expected)


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_every_code_agrees_with_ml_dtypes(name):
    x = np.float32([*around_every_code(name), np.inf, -np.inf])
    x = np.r_[x, np.nextafter(x, 0), np.nextafter(x, 2 * x)]
    assert_same(wb.round_to(x, getattr(ml_dtypes, name)), x.astype(name).astype("f4"))


@pytest.mark.parametrize(
    ("name", "step"), [("float8_e4m3fn", 2**-3), ("float8_e4m3fnuz", 2**-3), ("tf32", 2**-10)]
)
def test_nothing_is_rounded_twice(name, step):
    tie = 1 + step / 2
    assert wb.round_to([tie, tie + 2**-30], name).tolist() == [1, 1 + step]


def test_tf32_is_float16_with_more_range():
    x = np.random.default_rng(0).uniform(1, 2, 4096)
    np.testing.assert_array_equal(
        wb.round_to(x * 2.0**100, "tf32"), x.astype("f2").astype("f4") * 2.0**100
    )


def test_any_float_saturates_if_asked():
    x = [1e6, -np.inf, np.nan]
    np.testing.assert_array_equal(wb.round_to(x, "float16", saturate=True), [65504, -65504, np.nan])
    np.testing.assert_array_equal(
        wb.round_to(x, "float8_e5m2fnuz", saturate=True), [57344, -57344, np.nan]
    )


def seeded():
    """Rows of many sizes, of one sign, constant, full of ties, and sparse."""
    rng, shape = np.random.default_rng(0), (16, 512)
    rows = (
        rng.normal(size=shape) * 10.0 ** rng.integers(-7, 4, (16, 1)),
        rng.uniform(0, 1, shape),
        -rng.uniform(1, 2, shape),
        np.ones((3, 512)) * [[0], [1], [-1]],
        np.rint(rng.normal(size=shape) * 2) / 2,
        rng.normal(size=shape) * (rng.random(shape) < 0.03),
    )
    return np.float32(np.concatenate(rows) + 0.0)


def bytes_of(x, name):
    return wb.tensor(x, name).parts


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_the_bytes_are_ggufs(name):
    np.testing.assert_array_equal(bytes_of(seeded(), name)[0], to_gguf(seeded(), name))


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_K", "q6_K", "mxfp4"])
def test_gguf_reads_the_same_values(name):
    (data,) = bytes_of(seeded(), name)
    np.testing.assert_array_equal(by_gguf(data, name), wb.round_to(seeded(), name))
    noise = np.random.default_rng(1).integers(0, 255, data.shape, np.uint8)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wb.tensor(noise, name).values, by_gguf(noise, name))


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_K", "q6_K", "q8_K"])
def test_the_bytes_are_ggmls(name):
    """gguf has no quantiser for the K formats."""
    path = os.environ.get("WORKBENCH_TEST_GGML") or ctypes.util.find_library("ggml-base")
    if not path:
        pytest.skip("set WORKBENCH_TEST_GGML to llama.cpp's libggml-base.so")
    x = seeded()
    (ours,) = bytes_of(x, name)
    theirs = np.zeros_like(ours)
    quantize = getattr(ctypes.CDLL(path), f"quantize_row_{name}_ref")
    quantize(x.ctypes, theirs.ctypes, ctypes.c_int64(x.size))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("mxfp8", "mxfp8_e4m3"), ("mxfp8_e5m2", "mxfp8_e5m2"), ("mxfp4", "mxfp4_e2m1")],
)
def test_mx_agrees_with_gfloat(name, theirs):
    info, x = getattr(gfloat.formats, f"format_info_{theirs}"), seeded()[:, :64].reshape(-1, 32)
    expected = [
        gfloat.quantize_block(info, each.astype(float), gfloat.compute_scale_amax) for each in x
    ]
    np.testing.assert_array_equal(wb.round_to(x, name), expected)


def test_nvfp4_agrees_with_gfloat_and_gguf():
    x = np.random.default_rng(0).normal(size=(4, 64)) * [[1], [0.1], [0.01], [0]]
    codes, scales, overall = bytes_of(x.astype("f4"), "nvfp4")
    groups, overall = x.astype("f4").astype(float).reshape(4, 4, 16), float(overall[0])
    assert overall == pytest.approx(abs(x).max() / (6 * 448))
    steps = abs(groups).max(-1, keepdims=True) / 6 / overall
    steps = gfloat.round_ndarray(GFLOAT["float8_e4m3fn"], steps, sat=True)
    levels = gfloat.round_ndarray(
        GFLOAT["float4_e2m1fn"], groups / np.where(steps, steps * overall, 1), sat=True
    )
    kept = (levels * steps).reshape(x.shape)
    np.testing.assert_array_equal(wb.round_to(x.astype("f4"), "nvfp4"), np.float32(kept * overall))
    # GGUF pairs element j with j + 8.
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(4, 4, 2, 8)
    data = np.c_[scales, (nibbles[:, :, 0] | nibbles[:, :, 1] << 4).reshape(4, 32)]
    np.testing.assert_array_equal(by_gguf(data, "nvfp4"), kept)


@pytest.mark.parametrize(
    "name", ["int8_channel", "int8_group32_zp", "int4_group32", "int4_channel"]
)
def test_onnxruntime_reads_the_same_integers(name):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    x = np.random.default_rng(0).normal(size=(4, 64)).astype("f4")
    codes, scales, *zeros = bytes_of(x, name)
    kind = getattr(onnx.TensorProto, "U" * len(zeros) + name[:4].upper())
    is_grouped = "group" in name
    tensors = [onnx.helper.make_tensor("0", kind, x.shape, codes.tobytes(), raw=True)]
    tensors += [
        onnx.numpy_helper.from_array(each if is_grouped else each.ravel(), str(i))
        for i, each in enumerate((scales, *zeros), 1)
    ]
    names, where = (
        [t.name for t in tensors],
        {"axis": 1, "block_size": 32} if is_grouped else {"axis": 0},
    )
    node = onnx.helper.make_node("DequantizeLinear", names, ["y"], **where)
    graph = onnx.helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name="y")], tensors)
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10
    )
    (y,) = runtime.InferenceSession(model.SerializeToString()).run(None, {})
    np.testing.assert_array_equal(y, wb.round_to(x, name))
    assert (abs(y - x) <= scaled_format(name).steps(x) * 0.5001).all()


def test_scales_are_shared_as_the_name_says():
    x = np.random.default_rng(0).normal(size=(2, 3, 8))
    shapes = {"tensor": (1, 1, 1), "channel": (2, 1, 1), "row": (2, 3, 1), "group4": (2, 3, 2)}
    assert {per: bytes_of(x, f"int8_{per}")[1].shape for per in shapes} == shapes
    assert wb.round_to([-127, 0.5, 1.5, 2.6], "int8").tolist() == [-127, 0, 2, 3]
    assert wb.round_to([7, 0.5, -2.5], "int4", "away").tolist() == [7, 1, -3]
    assert wb.round_to([-5, 0, 10, 3.4], "int4_tensor_zp").tolist() == [-5, 0, 10, 3]


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (np.ones(33), ["q4_0"], "multiple of 32"),
        (1.0, ["int8_row"], "last axis"),
        (np.ones(32), ["q4_0", "truncate"], "own way of rounding"),
        ([np.inf] * 32, ["mxfp4"], "NaN or infinity"),
        ([np.nan], ["float4_e2m1fn"], "cannot hold"),
        ([1e9] * 32, ["q8_0"], "too large"),
        ([1.0], ["int4_group0"], "not accepted"),
        ([1.0], ["float8_e4m3"], "Did you mean 'float8_e4m3fn'"),
    ],
)
def test_bad_input_is_refused(x, arguments, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.round_to(x, *arguments)
