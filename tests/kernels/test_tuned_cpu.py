"""The kernels tuned for CPUs: their verdicts, their agreement with the plain ones, and who meets them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.correct import assert_correct
from workbench.backends.base import Job
from workbench.backends.builtin.launches import cpu
from workbench.backends.builtin.planning import plan
from workbench.backends.builtin.run import Run
from workbench.backends.devices.opencl_device import find_device
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.options import PACKS
from workbench.testcases.placement import place

PLAIN = {"convolution", "depthwise", "unary", "elemwise", "strided_copy"}


def convolution(shape, outputs, layer="Convolution", **params):
    return wb.case(layer, shape, num_output=outputs, bias_term=1, **params)


def depthwise(shape, **params):
    return convolution(shape, shape[0], "ConvolutionDepthWise", group=shape[0], **params)


UNEVEN = {"kernel_w": 3, "kernel_h": 2, "stride_w": 2, "stride_h": 1, "dilation_h": 2}
BORDER = {"pad_left": 2, "pad_right": 0, "pad_top": 1, "pad_bottom": 3, "pad_value": 0.3}
LEAKY = {"activation_type": 2, "activation_params": [0.1]}
CONVOLUTIONS = [
    convolution((3, 9, 7), 48, **UNEVEN, **BORDER, **LEAKY),
    convolution((16, 5, 5), 21, kernel_w=1, activation_type=4),
    convolution((13, 3, 3), 16, kernel_w=3),
    convolution((16, 8, 7), 16, kernel_w=3, stride_w=2, pad_left=-233),
    convolution((16, 8, 8), 16, kernel_w=1, stride_w=3, pad_left=-234),
    convolution((5, 23), 16, "Convolution1D", kernel_w=4, pad_left=1),
    convolution((16, 3, 4, 5), 16, "Convolution3D", kernel_w=2, pad_left=1),
    depthwise((48, 9, 7), **UNEVEN, **BORDER, **LEAKY),
    depthwise((21, 3, 3), kernel_w=5, pad_left=2, activation_type=5),
    depthwise((21, 4, 9), kernel_w=3, pad_left=1, pad_value=0.3, **LEAKY),
    depthwise((16, 5, 7), kernel_w=3, pad_left=1, pad_top=4, pad_value=0.3),
    depthwise((16, 5, 17), kernel_w=3, stride_w=2, pad_left=1, pad_value=0.3),
    depthwise((16, 4, 18), kernel_w=3, kernel_h=2, stride_w=2, pad_left=-233, pad_value=0.3),
    depthwise((16, 3, 16), kernel_w=3, stride_w=2),
]
STREAMS = [
    wb.case("ReLU", (48, 5, 7), slope=0.1),
    wb.case("ReLU", (80,), slope=0.1),
    wb.case("Cast", (16, 3, 3), type_from=1, type_to=2),
    wb.case("BinaryOp", (32, 7, 9), (32, 7, 9), op_type=1),
    *(wb.case("Packing", (32, 5, 7), out_elempack=pack) for pack in PACKS),
]
USUAL = [{"pack": 8, "pad_channels": True, "threads": 3}]
OTHERS = [
    *({"pack": n, "precision": p, "pad_channels": True} for n in PACKS for p in FLOAT_PRECISIONS),
    {"pack": 8, "precision": "bf16s"},
    {"pack": 8, "shape_hint": True, "threads": 2},
    {"pack": 4, "precision": "fp16s", "rounding": "truncate", "cast_inputs": False},
]


def kernels_of(case, target="numba", **options):
    chosen = wb.Options(**options)
    run = Run(Job(case, chosen, place(case, chosen)), target=target)
    plan(run)
    return {launch.kernel for launch in run.launches}


each_setting = pytest.mark.parametrize(
    "options", [*USUAL, *(pytest.param(each, marks=pytest.mark.full) for each in OTHERS)], ids=str
)


def assert_same_bits_when_tuned(case, backend, target, options, monkeypatch):
    plain = wb.check(case, backend, **options)
    small = {
        "LARGE_SUMS": 0,
        "LARGE_DEPTHWISE": 0,
        "LARGE_TENSOR": 0,
        "_STRIP_BYTES": 700,
        "_STREAM_PIECE": 32,
        "_SPAN": 8,
    }
    for name, value in small.items():
        monkeypatch.setattr(cpu, name, value)
    assert not kernels_of(case, target, **options) & PLAIN
    tuned = wb.check(case, backend, **options)
    assert_correct(tuned)
    assert tuned.verdict == plain.verdict
    assert tuned.actual[0].tobytes() == plain.actual[0].tobytes()


@each_setting
@pytest.mark.parametrize("case", CONVOLUTIONS + STREAMS, ids=str)
def test_a_tuned_numba_kernel_gives_the_plain_ones_bits(case, options, monkeypatch):
    assert_same_bits_when_tuned(case, "numba", "numba", options, monkeypatch)


@each_setting
@pytest.mark.parametrize("case", STREAMS, ids=str)
def test_a_tuned_opencl_kernel_gives_the_plain_ones_bits(case, options, opencl, monkeypatch):
    if not find_device(opencl.device).shares_memory:
        pytest.skip("these kernels are for OpenCL on a CPU")
    assert_same_bits_when_tuned(case, opencl, "opencl-cpu", options | {"threads": 1}, monkeypatch)


LARGE = [
    convolution((19, 23, 17), 21, kernel_w=3, pad_left=1),
    depthwise((21, 61, 47), kernel_w=3, pad_left=1),
    depthwise((21, 31, 47), kernel_w=5, pad_left=2),
    wb.case("ReLU", (24, 111, 101), slope=0.1),
    wb.case("Packing", (24, 111, 101), out_elempack=1),
]


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_large_cases_pass_between_guard_pages(case):
    options = {"pack": 8, "pad_channels": True, "threads": 2}
    assert not kernels_of(case, **options) & PLAIN
    assert wb.check(case, wb.backend("numba", isolate=True), **options).verdict == "pass"


def test_a_users_kernel_meets_the_plain_launch():
    source = wb.kernel_source(LARGE[0], "numba")
    faulty = source.replace("total = load(bias_data, block)", "total = splat(y, 0.0)")
    kernel = wb.backend(wb.numba_kernel(faulty), isolate=False)
    assert wb.check(LARGE[0], kernel, pack=8, pad_channels=True).verdict == "fail"


def test_callers_on_several_threads_can_share_the_helpers():
    cases = [wb.case("ReLU", (24, 111, 101 + i), slope=0.1) for i in range(4)]

    def agrees(case):
        x = case.inputs[0]
        return np.array_equal(wb.run(case, pack=8, threads=3)[0], np.where(x < 0, x * 0.1, x))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, cases * 5))
