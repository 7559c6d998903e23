"""The traits and references of Elemwise's modes, against numpy, scipy and MegEngine's behaviour."""

import numpy as np
import pytest
from scipy import special, stats

import workbench as wb

MODES = wb.elemwise_modes()


def exact(mode, *inputs, **keywords):
    case = wb.case("Elemwise", *inputs, mode=mode, **keywords)
    return wb.run(case, "reference", precision="fp64")[0]


def test_traits():
    assert len(MODES) == 86
    assert [list(MODES).index(name) for name in ("RELU", "RMULH", "SIGN")] == [0, 43, 85]
    names = ("RELU", "ADD", "FUSE_MUL_ADD3", "FUSE_MUL_ADD4")
    assert [MODES[name].arity for name in names] == [1, 2, 3, 4]
    assert MODES["ADD"].commutable and MODES["RMULH"].commutable
    assert not MODES["TRUE_DIV"].commutable
    assert {"float32", "int8"} <= set(MODES["ADD"].dtypes)
    assert MODES["EXP"].dtypes == ("float32", "float16")
    assert MODES["SHL"].dtypes == MODES["RMULH"].dtypes == ("int32", "int16", "int8")
    assert MODES["XOR"].dtypes == ("bool",)


@pytest.mark.parametrize("mode", [name for name, mode in MODES.items() if mode.commutable])
def test_commutable_modes_commute(mode):
    a, b = wb.case("Elemwise", (50,), (50,), mode=mode, data="ties").inputs
    np.testing.assert_array_equal(exact(mode, a, b), exact(mode, b, a))


@pytest.mark.parametrize("mode", MODES)
def test_inputs_stay_in_their_domains(mode):
    for dtype in MODES[mode].dtypes:
        for data in ("uniform", "large", "sparse"):
            case = wb.case(
                "Elemwise", *[(99,)] * MODES[mode].arity, mode=mode, data=data, dtype=dtype
            )
            (y,) = wb.run(case, "reference", precision="fp64")
            assert np.isfinite(y).all()
            assert dtype.startswith("float") or y.dtype == dtype


def test_shift_counts_cover_the_width_of_their_type():
    for dtype, bits in ("int8", 8), ("int32", 32):
        counts = wb.case("Elemwise", (1,), (999,), mode="SHL", dtype=dtype).inputs[1]
        assert set(counts) == set(range(bits))


def h_swish(x):
    return x * np.clip(x + 3, 0, 6) / 6


NUMPY_NAMES = (
    "ABS ACOS ASIN CEIL COS EXP EXPM1 FLOOR LOG LOG1P SIN TANH ADD POW ATAN2 ISNAN ISINF SINH COSH"
    " ASINH ACOSH ATANH TAN SQRT SQUARE SIGN"
)
ORACLES = {
    **{name: getattr(np, name.lower()) for name in NUMPY_NAMES.split()},
    "RELU": lambda x: np.maximum(x, 0),
    "NEGATE": np.negative,
    "SIGMOID": special.expit,
    "FLOOR_DIV": np.floor_divide,
    "MAX": np.fmax,
    "MIN": np.fmin,
    "MOD": np.fmod,
    "MUL": np.multiply,
    "SUB": np.subtract,
    "TRUE_DIV": np.divide,
    "LOG_SUM_EXP": lambda a, b: special.logsumexp([a, b], 0),
    "LT": np.less,
    "LEQ": np.less_equal,
    "EQ": np.equal,
    "NEQ": np.not_equal,
    "COND_LEQ_MOV": lambda a, b, c: (a <= b) * c,
    "COND_LT_MOV": lambda a, b, c: (a < b) * c,
    "FUSE_MUL_ADD3": lambda a, b, c: np.polyval([a, c], b),
    "FUSE_MUL_ADD4": lambda a, b, c, d: np.einsum("ki,ki->i", [a, c], [b, d]),
    "FUSE_ADD_RELU": lambda a, b: np.maximum(a + b, 0),
    "FUSE_ADD_SIGMOID": lambda a, b: special.expit(a + b),
    "FUSE_ADD_TANH": lambda a, b: np.tanh(a + b),
    "FUSE_ADD_H_SWISH": lambda a, b: h_swish(a + b),
    "FAST_TANH": lambda x: np.polyval([1, 0, 27, 0], x) / np.polyval([9, 0, 27], x),
    "ERF": lambda x: 2 * stats.norm.cdf(x * 2**0.5) - 1,
    "ERFC": lambda x: 2 * stats.norm.sf(x * 2**0.5),
    "ERFINV": lambda x: stats.norm.ppf((x + 1) / 2) / 2**0.5,
    "ERFCINV": lambda x: stats.norm.isf(x / 2) / 2**0.5,
    "H_SWISH": h_swish,
    "SILU": lambda x: x * special.expit(x),
    "GELU": lambda x: x * stats.norm.cdf(x),
    "PRELU": lambda x, slope: np.maximum(x, 0) + slope * np.minimum(x, 0),
    "SOFTPLUS": lambda x: -special.log_expit(-x),
    "LOGSIGMOID": special.log_expit,
    "RELU6": lambda x: np.clip(x, 0, 6),
    "HSIGMOID": lambda x: np.interp(x, [-3, 3], [0, 1]),
}


@pytest.mark.parametrize("mode", ORACLES)
@pytest.mark.parametrize("data", ["normal", "large", "ties"])
def test_floats_agree_with_numpy_and_scipy(mode, data):
    inputs = wb.case("Elemwise", *[(200,)] * MODES[mode].arity, mode=mode, data=data).inputs
    expected = ORACLES[mode](*(x.astype(np.float64) for x in inputs))
    np.testing.assert_allclose(exact(mode, *inputs), expected, rtol=1e-11, atol=1e-12)


GRADIENTS = {name: name.removesuffix("_GRAD") for name in MODES if name.endswith("_GRAD")}


@pytest.mark.parametrize(("mode", "forward"), (GRADIENTS | {"SWITCH_GT0": "RELU"}).items())
def test_gradients_are_derivatives(mode, forward):
    def draw(rng, shape):
        return MODES[mode].domains[0].fit(rng.uniform(-8, 8, shape))

    arity = MODES[mode].arity
    case = wb.case("Elemwise", *[(200,)] * arity, mode=mode, data=(draw, *["normal"] * (arity - 1)))
    x, dy, *others = (each.astype(np.float64) for each in case.inputs)
    above, below = (ORACLES[forward](x + step, *others) for step in (1e-6, -1e-6))
    given = ORACLES[forward](x) if forward in ("SIGMOID", "TANH") else x  # these take the output
    actual = exact(mode, given, dy, *others)
    np.testing.assert_allclose(actual, (above - below) / 2e-6 * dy, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_integers_wrap_as_numpys_do(dtype):
    names = "ABS NEGATE SQUARE SIGN ADD SUB MUL FLOOR_DIV LT LEQ EQ RELU RELU6 PRELU FUSE_MUL_ADD3"
    oracles = {name: ORACLES[name] for name in names.split()}
    oracles |= {"MOD": np.mod, "SHL": np.left_shift, "SHR": np.right_shift}
    for mode, oracle in oracles.items():
        shapes = [(300,)] * MODES[mode].arity
        inputs = wb.case("Elemwise", *shapes, mode=mode, dtype=dtype, data="large").inputs
        np.testing.assert_array_equal(exact(mode, *inputs), oracle(*inputs), mode)


TRUTHS = ([False, False, True, True], [False, True, False, True])


@pytest.mark.parametrize(
    ("mode", "dtype", "inputs", "expected"),
    [
        ("ROUND", "float32", [[0.5, 1.5, 2.5, -2.5, 0.49999997]], [1, 2, 3, -3, 0]),
        ("MOD", "int32", [[7, -7], [-3, 3]], [-2, 2]),
        ("MOD", "float32", [[7, -7], [-3, 3]], [1, -1]),
        ("FLOOR_DIV", "int32", [[7, -7], [-2, 2]], [-4, -4]),
        ("FLOOR_DIV", "float32", [[7, -7], [-2, 2]], [-4, -4]),
        ("SHR", "int8", [[-128, -1], [7]], [-1, -1]),
        ("RMULH", "int8", [[64], [1, -1, 5, -5]], [1, 0, 3, -2]),
        ("RMULH", "int8", [[-128], [-128]], [127]),
        ("RMULH", "int32", [[-(2**31), 2**31 - 1]] * 2, [2**31 - 1, 2**31 - 2]),
        ("FAST_TANH", "float32", [[9]], [9 / 7]),
        ("H_SWISH_GRAD", "float32", [[-3, 3], [1]], [-0.5, 1.5]),
        ("SWITCH_GT0", "float32", [[0, 1], [np.inf]], [0, np.inf]),
        ("COND_LEQ_MOV", "float32", [[1, 0], [0], [np.nan, 5]], [0, 5]),
        ("CLIP", "int8", [[-5, 1, 5], [0], [3]], [0, 1, 3]),
        ("FUSE_ADD_RELU", "int8", [[100, -100], [100, -100]], [-56, 0]),
        ("NOT", "bool", TRUTHS[:1], [1, 1, 0, 0]),
        ("AND", "bool", TRUTHS, [0, 0, 0, 1]),
        ("OR", "bool", TRUTHS, [0, 1, 1, 1]),
        ("XOR", "bool", TRUTHS, [0, 1, 1, 0]),
    ],
)
def test_megengines_behaviour(mode, dtype, inputs, expected):
    np.testing.assert_array_equal(exact(mode, *map(np.array, inputs), dtype=dtype), expected)


def test_isnan_must_be_right_about_nan():
    case = wb.case("Elemwise", np.float32([np.nan, 1]), mode="ISNAN")
    assert wb.judge(case, np.float32([0, 0])).verdict == "fail"


@pytest.mark.parametrize(("mode", "b"), [("FLOOR_DIV", 0), ("MOD", 0), ("SHL", 8), ("SHR", -1)])
def test_what_is_undefined_cannot_fail(mode, b):
    case = wb.case("Elemwise", np.int8([5, 5]), np.int8([b, 1]), mode=mode)
    (y,) = wb.run(case, "reference")
    assert wb.judge(case, y + np.int8([9, 0])).verdict == "warn"
    assert wb.judge(case, y + np.int8([0, 1])).verdict == "fail"


def test_each_input_has_its_own_generator():
    case = wb.case(
        "Elemwise", (50,), (50,), data=("positive", lambda rng, shape: np.full(shape, -7))
    )
    assert (case.inputs[0] > 0).all() and (case.inputs[1] == -7).all()


@pytest.mark.parametrize(
    ("shapes", "keywords", "message"),
    [
        ([(2, 3, 4), (4, 1), (1,)], {"mode": "COND_LEQ_MOV"}, r"do not broadcast.*\(3, 4, 1\)"),
        ([(2, 4, 4), (4, 1), (3, 1, 1)], {"mode": "COND_LEQ_MOV"}, "axis 0"),
        ([(3,)], {"mode": "EXP", "dtype": "int32"}, "dtype='int32'.*'float32', 'float16'"),
        ([(3,), (3,)], {"mode": "SHL", "dtype": "float32"}, "dtype='float32'"),
        ([np.int8([1])], {"mode": "EXP"}, "int8 are not allowed"),
        ([(3,)], {"mode": "ADD"}, "takes 2 input"),
        ([(3,)], {"mode": "tanh"}, "Did you mean 'TANH'"),
    ],
)
def test_mistakes_are_named(shapes, keywords, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.case("Elemwise", *shapes, **keywords)
