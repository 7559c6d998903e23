"""round_to over every 16-bit pattern and every tie, and the kernels' stores against it."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from workbench.numerics.formats import ROUNDINGS

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
CAST_TYPES = {"float16": 2, "bfloat16": 4}
each_format = pytest.mark.parametrize("format", TYPES)


def converted(x, *types):
    with np.errstate(all="ignore"):
        for each in types:
            x = x.astype(each)
    return x


def patterns(format):
    return converted(np.arange(2**16, dtype=np.uint16).view(TYPES[format]), np.float32)


def neighbours(format):
    """Each finite number from 0 up, the tie above it, and the next number, which may be infinity."""
    numbers = patterns(format)[: 2**15]
    below = numbers[np.isfinite(numbers)]
    gaps = np.diff(below)
    return below, below + np.append(gaps, gaps[-1]) / 2, np.append(below[1:], np.float32(np.inf))


def hard_values(format):
    """Every pattern; every tie and its two neighbours, in both signs; and random float32 bits."""
    ties = neighbours(format)[1]
    near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    noise = np.random.default_rng(0).integers(0, 2**32, 2**16, np.uint32).view(np.float32)
    return np.concatenate([patterns(format), near, -near, noise])


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype == np.float32
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(actual[numbers].view("u4"), expected[numbers].view("u4"))


@each_format
def test_nearest_is_numpys_and_ml_dtypes(format):
    x = hard_values(format)
    assert_same_bits(wb.round_to(x, format), converted(x, TYPES[format], np.float32))


@each_format
def test_away_differs_from_nearest_only_at_ties(format):
    x, (_, ties, above) = hard_values(format), neighbours(format)
    for sign in (1, -1):
        assert_same_bits(wb.round_to(sign * ties, format, "away"), sign * above)
    others = x[~np.isin(np.abs(x), ties)]
    assert_same_bits(wb.round_to(others, format, "away"), converted(others, TYPES[format], "f4"))


@each_format
def test_truncate_is_ncnns_cast(format):
    x = hard_values(format)
    bits = x.view(np.uint32).astype(np.int64)
    short = bits >> 16
    if format == "float16":
        exponent = (bits >> 23 & 0xFF) - 112
        fields = [0, 0x7C00], exponent << 10 | bits >> 13 & 0x3FF
        short = short & 0x8000 | np.select([exponent <= 0, exponent >= 31], *fields)
    expected = converted(short.astype(np.uint16).view(TYPES[format]), np.float32)
    assert_same_bits(wb.round_to(x, format, "truncate"), np.where(np.isnan(x), x, expected))


@each_format
def test_float64_is_rounded_once(format):
    below, ties, above = neighbours(format)
    for nudge, expected in (1 - 1e-12, below), (1 + 1e-12, above):
        assert_same_bits(wb.round_to(ties.astype(np.float64) * nudge, format), expected)


@pytest.mark.parametrize("arguments", [("half",), ("float16", "up")])
def test_unknown_names_are_refused(arguments):
    with pytest.raises(wb.WorkbenchError, match=f"'{arguments[-1]}' is not accepted"):
        wb.round_to([1.0], *arguments)


@each_format
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    "pack", [8, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 4, 16))]
)
def test_stores_are_bit_identical(format, rounding, pack, kernels):
    x = hard_values(format)
    case = wb.case("Cast", x, type_from=1, type_to=CAST_TYPES[format])
    (y,) = wb.run(case, kernels, pack=pack, rounding=rounding)
    assert_same_bits(y, wb.round_to(x, format, rounding))


@each_format
def test_loads_are_exact(format, kernels):
    case = wb.case("Cast", patterns(format), type_from=CAST_TYPES[format], type_to=1)
    assert_same_bits(wb.run(case, kernels, pack=8)[0], patterns(format))
