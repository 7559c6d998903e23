"""Elemwise's kernels: every mode, and the shapes, strides and ranges of MegEngine's own tests."""

import itertools

import numpy as np
import pytest

import workbench as wb
from tests import correct
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.testcases.data import GENERATORS

MODES = wb.elemwise_modes()
INTEGERS = ("int8", "int16", "int32")
NUMBERS = ("float32", "float16", *INTEGERS)


def between(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


def whole(low, high):
    return lambda rng, shape: rng.integers(low, high, shape, endpoint=True)


def either_sign(draw):
    return lambda rng, shape: draw(rng, shape) * rng.choice((-1, 1), shape)


def shapes_of(text):
    """'3x1 1x3, 2 2' is [[(3, 1), (1, 3)], [(2,), (2,)]]."""
    return [[tuple(map(int, s.split("x"))) for s in group.split()] for group in text.split(",")]


def both_ways(text):
    return [shapes[::order] for shapes in shapes_of(text) for order in (1, -1)]


def assert_correct(kernels, shapes, options=None, verdicts=None, **keywords):
    report = wb.check(wb.case("Elemwise", *shapes, **keywords), kernels, **options or {"pack": 4})
    if verdicts:
        assert report.verdict in verdicts, report
    else:
        correct.assert_correct(report)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode(mode, kernels):
    shapes = [(4, 9, 7), (1, 9, 1), (4, 1, 7), (7,)][: MODES[mode].arity]
    assert_correct(kernels, shapes, mode=mode, verdicts=("pass",))
    for data in ("large", "ties", "special"):
        assert_correct(kernels, shapes, mode=mode, data=data)


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_in_every_type(mode, kernels):
    shapes = [(5, 9, 7), (1, 9, 1), (5, 1, 7), (7,)][: MODES[mode].arity]
    cells = [(dtype, {"pack": 8, "pad_channels": True}) for dtype in MODES[mode].dtypes]
    if "float32" in MODES[mode].dtypes:
        cells += [("float32", {"precision": precision}) for precision in FLOAT_PRECISIONS[-2:]]
    for (dtype, options), data in itertools.product(cells, GENERATORS):
        assert_correct(kernels, shapes, options, mode=mode, dtype=dtype, data=data)


BROADCASTS = [
    *both_ways(
        "3x1 1x3, 10x11 10x11, 2x3x4x5x6x7 1x3x1x1x6x1, 256x256x3 1x1x3, 8x1x6x1 1x7x1x5, 5x4 1x1,"
        "5x4 1x4, 15x3x5 15x1x5, 15x3x5 1x3x5, 15x3x5 1x3x1, 3x1 1x4, 2x3x1x5 4x5, 3x1x1 4x5,"
        "1000 1000, 1 1000, 2x3x4x5x6 1x3x1x5x6, 2x3x4x5x6 2x1x4x1x6"
    ),
    *itertools.product(itertools.product((200, 1), (100, 1)), repeat=2),
]


def test_broadcasting(kernels):
    for shapes in BROADCASTS:
        assert_correct(kernels, shapes, mode="ADD", verdicts=("pass",))


def test_any_number_of_axes(kernels):
    assert_correct(kernels, [(2, 1) * 6, (1, 2) * 6], mode="SUB", verdicts=("pass",))


@pytest.mark.parametrize(
    ("mode", "shapes", "strides"),
    [
        ("SIN", [(2, 2)], [(2, 1)]),
        ("SIN", [(4,)], [(3,)]),
        ("ADD", [(2, 3)] * 2, [(4, 1)] * 2),
        ("ADD", [(2, 2)] * 2, [(2, 1)] * 2),
        ("ADD", [(1,), (3, 3)], [(1,), (1, 3)]),
        ("ADD", [(3, 4, 5), (1, 4, 1)], [(40, 10, 2), (1, 1, 1)]),
        ("ADD", [(8, 3, 5), (8, 3, 5)], [(1, 50, 9), None]),
        ("COND_LEQ_MOV", [(2, 3)] * 3, [(4, 1)] * 3),
        ("FUSE_MUL_ADD3", [(2, 3)] * 3, [(4, 1)] * 3),
    ],
)
def test_strided_inputs(mode, shapes, strides, kernels):
    for order in (1, -1):
        assert_correct(
            kernels, shapes[::order], mode=mode, strides=strides[::order], verdicts=("pass",)
        )


def test_strides_that_overlap(kernels):
    """MegEngine's tests read a 3 x 3 tensor through strides (1, 2), so some elements are one."""
    x = np.lib.stride_tricks.as_strided(np.arange(7, dtype=np.float32), (3, 3), (4, 8))
    for order in (1, -1):
        strides = [(1,), (1, 2)][::order]
        assert_correct(kernels, [(1,), x][::order], strides=strides, verdicts=("pass",))
        assert_correct(kernels, [(1,), (3, 3)][::order], strides=strides, verdicts=("pass",))
    with pytest.raises(wb.WorkbenchError, match="two different elements"):
        wb.case("Elemwise", np.arange(9.0).reshape(3, 3), mode="SIN", strides=[(1, 2)])


@pytest.mark.parametrize(
    ("mode", "reference", "text"),
    [
        (
            "FUSE_MUL_ADD3",
            lambda a, b, c: a * b + c,
            "2x1 2x2 2x2, 2x2 2x1 2x2, 2x2 2x2 1, 3x1 1x3 3x1, 2x1x2x1x2x1 1x2x1x2x1x2 1,"
            "1x1x3 5x8x1 5x8x1, 1x192x9x16 1 1x192x9x16",
        ),
        (
            "FUSE_MUL_ADD4",
            lambda a, b, c, d: a * b + c * d,
            "2x2 2x2 2x2 2x2, 3x1 1x3 3x1 1x3, 4x2 1x2 1x2 4x2,"
            "2x1x2x1x2x1 1x2x1x2x1x2 2x1x2x1x2x1 1x2x1x2x1x2",
        ),
    ],
    ids=["three", "four"],
)
def test_a_users_own_reference(mode, reference, text, kernels):
    for shapes in shapes_of(text):
        assert_correct(kernels, shapes, mode=mode, reference=reference)
    wrong = {"reference": lambda *inputs: reference(*inputs[::-1]) + inputs[0]}
    assert_correct(kernels, shapes, mode=mode, verdicts=("fail",), **wrong)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_rmulh_over_the_whole_range(dtype, kernels, full):
    info = np.iinfo(dtype)
    data = whole(info.min, info.max), whole(info.max // 2 + 1, info.max)
    text = "7x9x11x13 1, 2x3x1x7 2x3x1x7, 9x5x4 1x5x1, 233 1" + ", 16x3x256x256 1" * full
    corners = np.array([info.min, info.min + 1, -1, 0, 1, info.max], dtype)
    for inputs in [*shapes_of(text), [corners[:, None], corners]]:
        assert_correct(kernels, inputs, mode="RMULH", dtype=dtype, data=data, verdicts=("pass",))


@pytest.mark.parametrize("mode", ["FLOOR_DIV", "MOD"])
def test_no_integer_division_traps(mode, kernels):
    a, b = np.int32([[-(2**31)], [-7], [7], [2**31 - 1]]), np.int32([-1, 0, 2, -2, 2**31 - 1])
    assert_correct(kernels, [a, b], mode=mode, verdicts=("warn",))  # division by zero is open


def test_large_values_stay_finite(kernels):
    large = either_sign(between(100, 1000))
    for shape in (1, 1025), (1, 7):
        assert_correct(kernels, [shape], mode="TANH", data=between(100, 200), verdicts=("pass",))
    assert_correct(kernels, [(3, 9, 7)] * 2, mode="LOG_SUM_EXP", data=large, verdicts=("pass",))


def test_the_inverse_error_functions_hold_to_their_poles(kernels):
    tiny = np.logspace(-37, 0, 400)
    near_one = 1 - np.logspace(-7.2, 0, 400)
    for mode, x in ("ERFINV", [tiny, -near_one]), ("ERFCINV", [tiny, 1 + near_one]):
        assert_correct(kernels, [np.concatenate(x)], mode=mode, verdicts=("pass",))


UNARY = shapes_of("3x4x1, 1x127, 1x129, 1x7")
BINARY = both_ways(
    "3x4x7 3x4x7, 3x4x5x7 1x4x1x1, 3x4x7 1x4x1, 3x4x5x7 1x1x1x1, 1x7 1x7, 1x2x2 1x2x1,"
    "1x2x2 1x1x1, 3x4x1 3x4x1, 3x4x7 1, 1 4"
)
TERNARY = shapes_of(
    "3x4x7 3x4x7 3x4x7, 1x4x1x1 3x4x5x7 1x4x1x1, 1x4x1 3x4x7 1x4x1, 3x4x5x7 3x4x5x7 1x1x1x1,"
    "1x7 1x7 1x7, 1x2x1 1x2x2 1x2x1, 1x2x2 1x2x2 1x1x1, 3x4x1 3x4x1 3x4x1, 3x4x1 1x1x1 3x4x1,"
    "1x3x4 2x1x4 2x3x1, 2x1x1x5 4x5 3x1x1, 3x1x1 5 4x1"
)
COMMON_MODES = (
    "SIN FUSE_MUL_ADD3 COND_LEQ_MOV ADD RELU ABS NEGATE LOG COS FLOOR CEIL SIGMOID EXP TANH FAST_TANH"
    " ROUND H_SWISH MUL MAX MIN SUB POW TRUE_DIV FUSE_ADD_SIGMOID FUSE_ADD_TANH FUSE_ADD_RELU"
    " FUSE_ADD_H_SWISH FAST_TANH_GRAD H_SWISH_GRAD"
)
COMMON_RANGES = {"float32": [(1e-2, 60), (1e-5, 70)], "float16": [(1e-2, 10), (1e-3, 30)]}


def test_common_modes_on_common_shapes(kernels, full):
    for mode in COMMON_MODES.split()[: None if full else 4]:
        arity = MODES[mode].arity
        for dtype in [t for t in MODES[mode].dtypes if t in NUMBERS][: None if full else 1]:
            draws = [between(*ends) for ends in COMMON_RANGES.get(dtype, ())]
            generators = ["normal", *draws, *((draw, *["normal"] * (arity - 1)) for draw in draws)]
            for shapes, data in itertools.product((UNARY, BINARY, TERNARY)[arity - 1], generators):
                assert_correct(kernels, shapes, mode=mode, dtype=dtype, data=data)


@pytest.mark.full
@pytest.mark.parametrize("dtype", NUMBERS)
def test_nine_million_elements(dtype, kernels):
    (shapes,) = shapes_of("1x123x1 300x123x253 300x123x253")
    assert_correct(kernels, shapes, mode="FUSE_MUL_ADD3", dtype=dtype)


def megengines_ranges(mode, dtype):
    draw = whole if dtype in INTEGERS else between
    usual = draw(-100, 100)
    nonzero = either_sign(whole(1, 100) if dtype in INTEGERS else between(0.1, 1000))
    special = {
        "LOG LOG1P": [between(0.1, 1000)],
        "POW": [between(0.1, 0.1), between(-3, 3)],
        "EXP EXPM1": [between(-3, 3)],
        "FAST_TANH": [between(-5, 5)],
        "LOG_SUM_EXP": [either_sign(between(100, 1000))] * 2,
        "ASIN ACOS SIGMOID_GRAD TANH_GRAD ERFINV": [draw(-1, 1)],
        "ERFCINV": [between(0, 2)],
        "MOD TRUE_DIV FLOOR_DIV": [usual, nonzero],
        "EQ": [whole(-2, 2)] * 2,
        "SHL SHR": [usual, whole(0, 8 * np.dtype(dtype).itemsize - 1)],
        "ATAN2": [nonzero] * 2,
    }
    first = next((draws for names, draws in special.items() if mode in names.split()), [])
    return (*first, *[usual] * 4)[: MODES[mode].arity]


@pytest.mark.full
@pytest.mark.parametrize("mode", list(MODES)[:52])  # those that its ranges were written for
def test_every_mode_on_megengines_ranges(mode, kernels):
    seconds = [(3, 9, 7), (1, 9, 1), (1, 1, 1)]
    for dtype, second in itertools.product(set(MODES[mode].dtypes) & set(NUMBERS), seconds):
        shapes = [(3, 9, 7), second, (3, 9, 7), (3, 9, 7)][: MODES[mode].arity]
        data = megengines_ranges(mode, dtype)
        assert_correct(kernels, shapes, mode=mode, dtype=dtype, data=data)


@pytest.mark.parametrize("layer", ["UnaryOp", "BinaryOp"])
def test_ncnns_operations(layer, kernels, full):
    """The default run has those that are not also modes."""
    own = {"UnaryOp": (14, 15, 17, 19), "BinaryOp": (17,)}[layer]
    case = wb.cases(layer)[0]
    for op_type in case.record.params[0].choices if full else own:
        for data, precision in itertools.product(GENERATORS, ("fp32", "fp16a")[: 1 + full]):
            other = case.replace(op_type=op_type, data=data)
            report = wb.check(other, kernels, pack=8, precision=precision)
            correct.assert_correct(report)
