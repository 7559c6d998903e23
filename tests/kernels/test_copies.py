"""Host to device to device to host, on the shapes and routes of MNN's own back-end tests."""

import itertools

import numpy as np
import pytest

import workbench as wb
from workbench.layers.moves import ELEMENT_TYPES
from workbench.tensors.convert import LAYOUTS, stored_shape

# (n, c, ...), and the layouts: source, first device, second device, target.
FLOAT_ROUTES = [
    ((1, 32, 12, 13), "NC4HW4 NC4HW4 NC4HW4 NC4HW4"),
    ((1, 32, 12, 13), "NC4HW4 NHWC NHWC NC4HW4"),
    ((2, 12, 5, 21), "NCHW NHWC NHWC NHWC"),
    ((2, 12, 32), "NCHW NCHW NCHW NHWC"),
    ((1, 12, 2, 3), "NCHW NHWC NHWC NC4HW4"),
    ((1, 12, 2, 3), "NC4HW4 NHWC NHWC NCHW"),
    ((1, 12, 20, 20), "NCHW NHWC NHWC NC4HW4"),
    ((3, 19, 16, 17), "NCHW NC4HW4 NC4HW4 NCHW"),
    ((12, 16, 16, 38), "NCHW NC4HW4 NC4HW4 NCHW"),
    ((5, 6, 128, 8), "NCHW NC4HW4 NC4HW4 NCHW"),
    ((1, 3, 224, 224), "NHWC NHWC NHWC NHWC"),
    ((1, 3, 224, 224), "NCHW NC4HW4 NC4HW4 NCHW"),
    ((1, 7, 224, 224), "NCHW NHWC NHWC NCHW"),
]
INTEGER_ROUTES = [
    ((1, 224, 224, 8), "NC4HW4 NC4HW4 NC4HW4 NC4HW4"),
    ((1, 224, 224, 8), "NC4HW4 NHWC NHWC NC4HW4"),
    ((1, 12, 20, 20), "NCHW NHWC NHWC NC4HW4"),
    ((1, 12, 20, 20), "NC4HW4 NHWC NHWC NCHW"),
    ((1, 3, 224, 224), "NHWC NHWC NHWC NHWC"),
    ((1, 8, 224, 224), "NC4HW4 NHWC NHWC NC4HW4"),
]


def copy_case(shape, route, **keywords):
    layouts = dict(zip(("source", "first_device", "second_device", "target"), route, strict=True))
    stored = stored_shape(shape, route[0])
    return wb.case("CopyBuffer", stored, channels=shape[1], **layouts, **keywords)


def assert_copied(case, kernels, precision="fp32"):
    report = wb.check(case, kernels, precision=precision)
    assert report.verdict == "pass", report
    return report


@pytest.mark.parametrize("precision", ["fp32", "fp16s", "bf16s"])
def test_float_copies(precision, kernels):
    for shape, route in FLOAT_ROUTES:
        report = assert_copied(copy_case(shape, route.split()), kernels, precision)
        format = {"fp32": "float32", "fp16s": "float16", "bf16s": "bfloat16"}[precision]
        np.testing.assert_array_equal(report.actual[0], wb.round_to(report.expected[0], format))


@pytest.mark.parametrize("dtype", ELEMENT_TYPES[1:])
def test_integer_copies(dtype, kernels, full):
    for shape, route in INTEGER_ROUTES if full else INTEGER_ROUTES[1:5]:
        assert_copied(copy_case(shape, route.split(), dtype=dtype, data="large"), kernels)


def test_every_route(kernels, full):
    routes = list(itertools.product(LAYOUTS, repeat=4))
    for route in routes[:: 1 if full else 13]:
        assert_copied(copy_case((2, 19, 2, 1, 3), route), kernels)


def test_padding_lanes_come_back_zero_whatever_they_held(kernels):
    x = np.ones((2, 2, 3, 4), np.float32)
    (y,) = wb.run(wb.case("CopyBuffer", x, source="NC4HW4", channels=5), kernels)
    x[:, 1, :, 1:] = 0
    np.testing.assert_array_equal(y, x)
