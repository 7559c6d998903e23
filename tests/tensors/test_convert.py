"""convert_layout, by hand and against the MNN wheel."""

import itertools

import numpy as np
import pytest

import workbench as wb
from workbench.layers.moves import ELEMENT_TYPES
from workbench.tensors.convert import LANES, LAYOUTS

SHAPES = [(2, 12, 5), (1, 3, 4, 5), (3, 19, 2, 3), (2, 6, 2, 3, 2)]


def values(shape, dtype="float32"):
    return np.random.default_rng(0).integers(1, 127, shape).astype(dtype)


@pytest.mark.parametrize("layout", LANES)
def test_each_element_is_in_its_lane_and_the_rest_are_zero(layout):
    for shape in SHAPES:
        x, lanes = values(shape), LANES[layout]
        y = wb.convert_layout(x, "NCHW", layout)
        assert y.shape == (shape[0], -(-shape[1] // lanes), *shape[2:], lanes)
        assert np.count_nonzero(y) == x.size
        for n, c, *position in np.ndindex(shape):
            assert y[(n, c // lanes, *position, c % lanes)] == x[(n, c, *position)]


def test_channels_come_last():
    for shape in SHAPES:
        x = values(shape)
        y = wb.convert_layout(x, "NCHW", "NHWC")
        assert all(y[(n, *at, c)] == x[(n, c, *at)] for n, c, *at in np.ndindex(shape))


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
def test_every_route_gives_the_same_copy(dtype):
    for shape, source, target in itertools.product(SHAPES, LAYOUTS, LAYOUTS):
        x = values(shape, dtype)
        start = wb.convert_layout(x, "NCHW", source)
        y = wb.convert_layout(start, source, target, channels=shape[1])
        np.testing.assert_array_equal(y, wb.convert_layout(x, "NCHW", target), strict=True)
        assert y.dtype == dtype
        assert y.flags.c_contiguous
        assert not np.shares_memory(y, start)


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
def test_layouts_are_mnns(dtype):
    """In memory, MNN's processor back end puts the batch inside the blocks: (c / 4, n, h, w, 4)."""
    expr = pytest.importorskip("MNN").expr
    kind = {"float32": expr.float, "int32": expr.int, "uint8": expr.uint8}[dtype]
    for shape in SHAPES:
        x = values(shape, dtype)
        given = expr.const(x, shape, expr.NCHW, kind)
        blocked = expr.convert(given, expr.NC4HW4)
        # Outside four dimensions, MNN's direct way to NHWC changes the shape and moves nothing. In
        # five, its way through NC4HW4 does not give channels last either.
        for start in {3: [blocked], 4: [blocked, given], 5: []}[x.ndim]:
            last = expr.convert(start, expr.NHWC)
            np.testing.assert_array_equal(last.read(), wb.convert_layout(x, "NCHW", "NHWC"))
        # read() stops at the number of real elements, and MNN need not clear padding lanes.
        ours = wb.convert_layout(x, "NCHW", "NC4HW4").swapaxes(0, 1).ravel()[: x.size]
        np.testing.assert_array_equal(blocked.read().ravel()[ours != 0], ours[ours != 0])


@pytest.mark.parametrize(
    ("shape", "source", "channels", "message"),
    [
        ((2, 3), "NCHW", None, "1 to 3 more axes"),
        ((1, 2, 3, 3, 8), "NC4HW4", 8, "4 lanes"),
        ((1, 2, 3, 3, 4), "NC4HW4", None, "from 5 to 8"),
        ((1, 2, 3, 3, 4), "NC4HW4", 4, "from 5 to 8"),
        ((1, 2, 3, 3), "NHWC", 2, "has 3"),
        ((1, 2, 3, 3), "nchw", None, "Did you mean 'NCHW'"),
    ],
)
def test_mistakes_are_named(shape, source, channels, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.convert_layout(np.zeros(shape), source, "NCHW", channels=channels)
