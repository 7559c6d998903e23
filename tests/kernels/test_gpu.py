"""The kernels that are tuned for a GPU, forced onto small shapes and onto any device."""

import itertools

import pytest

import workbench as wb
from tests.correct import assert_correct
from workbench.backends.builtin.launches import gpu
from workbench.backends.builtin.opencl import OpenCL
from workbench.backends.devices.opencl_device import find_device
from workbench.numerics.formats import ROUNDINGS
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.options import PACKS
from workbench.testcases.data import GENERATORS

# Every shape ends inside a tile, and most sums end inside a step.
CASES = {
    "tiled_convolution": [
        wb.case("Convolution", (20, 13, 11), num_output=144, kernel_w=3, pad_left=1, bias_term=1),
        wb.case(
            "Convolution",
            (16, 17, 19),
            num_output=35,
            kernel_w=2,
            kernel_h=3,
            stride_w=2,
            dilation_h=2,
            pad_left=2,
            pad_value=0.5,
            activation_type=4,
        ),
        wb.case("Convolution1D", (33, 131), num_output=32, kernel_w=1),
        wb.case("Convolution3D", (17, 4, 5, 6), num_output=40, kernel_w=2, stride_d=2, pad_left=1),
    ],
    "tiled_product": [
        wb.case("MatMul", (144, 37), (37, 131)),
        wb.case("MatMul", (35, 48), (48, 48), transB=1),
        wb.case("Gemm", (24, 40), (24, 33), (40, 1), transA=1, alpha=0.5, beta=2.0),
        wb.case("Gemm", (40, 17), (48, 17), (48,), transB=1, output_transpose=1),
        wb.case("Gemm", (32, 16), (16, 33), (32, 33), output_N1M=1),
        wb.case("InnerProduct", (33, 20), num_output=48, bias_term=1, activation_type=1),
    ],
    "streamed": [
        wb.case("ReLU", (48, 7, 9), slope=0.25),
        wb.case("Cast", (16, 8, 9), type_from=1, type_to=2),
        wb.case("BinaryOp", (16, 9, 7), (16, 9, 7), op_type=1),
        wb.case("BinaryOp", (32, 37), op_type=7, with_scalar=1, b=1.5),
        wb.case("Cast", (16, 8, 9), type_from=4, type_to=1),
        wb.case("Clip", (1040,), min=-0.5, max=0.25),
        wb.case("Eltwise", *[(16, 3, 8)] * 3, op_type=1, coeffs=(0.5, -2.0, 3.0)),
    ],
}
EACH = [
    pytest.param(kernel, case, id=f"{case.layer}-{i}")
    for kernel, cases in CASES.items()
    for i, case in enumerate(cases)
]


@pytest.fixture
def launched(opencl, monkeypatch):
    """The names of the built-in kernels that have run."""

    def launch(self, device, each, *rest):
        names.append(each.kernel)
        return real(self, device, each, *rest)

    names, real = [], OpenCL.launch
    monkeypatch.setattr(OpenCL, "launch", launch)
    monkeypatch.setattr(find_device(opencl.device), "target", "opencl-gpu")
    monkeypatch.setattr(gpu, "LARGE", 2)
    return names


@pytest.fixture
def check(opencl, launched):
    """Asserts that a case is right, and gives the last kernel of its first run."""

    def check(case, **options):
        report = wb.check(case, opencl, **options)
        assert_correct(report)
        launched.clear()
        wb.run(case, opencl, **options)
        return launched[-1]

    return check


@pytest.mark.parametrize(("kernel", "case"), EACH)
def test_tuned_kernels_pass(kernel, case, check, full):
    cells = [(1, "fp32"), (16, "fp32")] + [(8, "fp16s")] * (case is CASES[kernel][0])
    for pack, precision in itertools.product(PACKS, FLOAT_PRECISIONS) if full else cells:
        assert check(case, pack=pack, precision=precision) == f"gpu/{kernel}"


@pytest.mark.parametrize("kernel", ["tiled_convolution", "tiled_product"])
def test_tiles_zero_the_padding_lanes(kernel, check):
    assert check(CASES[kernel][1], pack=8, pad_channels=True) == f"gpu/{kernel}"


@pytest.mark.full
@pytest.mark.parametrize(("kernel", "case"), EACH)
def test_every_generator_and_option_passes(kernel, case, check):
    for data in GENERATORS:
        check(case.replace(data=data), pack=4)
    for options in (
        {"pad_channels": True},
        {"shape_hint": True},
        {"pack_inputs": False},
        {"cast_inputs": False},
        *({"rounding": rounding} for rounding in ROUNDINGS),
    ):
        check(case, pack=8, precision="fp16s", **options)


def test_repacking(check, full):
    cells = [((1, 4), "fp32"), ((16, 1), "fp16s"), ((4, 8), "bf16s"), ((8, 1), "fp16p")]
    if full:
        cells = itertools.product(itertools.permutations(PACKS, 2), FLOAT_PRECISIONS)
    for (source, target), precision in cells:
        case = wb.case("Packing", (32, 23, 25), out_elempack=target)
        assert check(case, pack=source, precision=precision) == "gpu/tiled_repack"


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (wb.case("Sigmoid", (6, 4, 4)), {"pack": 4, "pad_channels": True}),
        (wb.case("ReLU", (3, 7)), {}),
        (wb.case("Cast", (4, 3, 3), type_from=1, type_to=2), {}),
        (wb.case("BinaryOp", (8, 4, 4), (8, 1, 1)), {}),
        (wb.case("Packing", (6, 23, 25), out_elempack=4, use_padding=1), {}),
        (wb.case("Packing", (8, 575), out_elempack=4), {}),
        (wb.case("MatMul", (32, 2, 16), (32, 16, 32)), {}),
        (wb.case("ConvolutionDepthWise", (32, 6, 6), num_output=32, group=2, kernel_w=1), {}),
        (wb.case("Convolution", (16, 6, 6), num_output=32, kernel_w=1), {"precision": "int8"}),
    ],
    ids=lambda each: getattr(each, "layer", ""),
)
def test_other_work_is_left_to_the_plain_kernels(case, options, check):
    assert not check(case, **options).startswith("gpu/")


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "fp16s"])
@pytest.mark.parametrize(
    ("layer", "shapes", "params"),
    [
        ("Convolution", [(72, 61, 67)], {"num_output": 136, "kernel_w": 3, "pad_left": 1}),
        ("MatMul", [(1000, 515), (515, 777)], {}),
        ("BinaryOp", [(24, 251, 253)] * 2, {}),
        ("Packing", [(24, 251, 253)], {"out_elempack": 1}),
    ],
)
def test_large_work_passes_unforced(layer, shapes, params, precision, opencl):
    """Many work-groups at once, which is when a GPU shows a race."""
    if find_device(opencl.device).target != "opencl-gpu":
        pytest.skip("the OpenCL device is not a GPU")
    report = wb.check(wb.case(layer, *shapes, **params), opencl, pack=8, precision=precision)
    assert_correct(report)


def test_a_users_kernel_meets_the_plain_launch(opencl, launched):
    source = wb.kernel_source("TanH").replace("tanh(a)", "sin(a)")
    mine = wb.backend(wb.opencl_kernel(source), device=opencl.device, isolate=False)
    assert wb.check(wb.case("TanH", (8, 4, 4)), mine).verdict == "fail"
    assert not launched
