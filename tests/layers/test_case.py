import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from workbench.testcases.data import GENERATORS

CONV = {"num_output": 4, "kernel_w": 3}
RELU = wb.case("ReLU", (4,))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: wb.case("Convolutoin", (3, 5, 5)), "Did you mean 'Convolution'"),
        (lambda: wb.case("PriorBox", (3, 5, 5)), "PriorBox is a detection post-processor"),
        (lambda: wb.case("Convolution", (1, 3, 5, 5), **CONV), r"\(1, 3, 5, 5\).*no batch axis"),
        (lambda: wb.case("Convolution", (3, 2, 2), **CONV), "kernel_h=3 spans 3"),
        (lambda: wb.case("Convolution", (3, 5, 5), kernel_w=3), "num_output=0 must be 1 or more"),
        (lambda: wb.case("Convolution", (3, 5, 5), **CONV, kernal_h=1), "'kernal_h'.*'kernel_h'"),
        (lambda: wb.case("Convolution", (3, 5, 5), **CONV, stride_w=1.5), "stride_w=1.5"),
        (lambda: wb.case("Convolution", (3, 5, 5), **CONV, weight_data_size=9), "need 108"),
        (
            lambda: wb.case("Convolution", (3, 5, 5), **CONV, activation_type=3),
            "2 activation_params",
        ),
        (
            lambda: wb.case(
                "Convolution", (3, 5, 5), **CONV, weights={"weight_data": np.ones((3, 4, 3, 3))}
            ),
            r"must be \(4, 3, 3, 3\)",
        ),
        (
            lambda: wb.case("Convolution", (3, 5, 5), **CONV, weights={"bias_data": np.ones(4)}),
            "bias_data",
        ),
        (lambda: wb.case("ReLU"), "takes 1 input"),
        (lambda: wb.case("ReLU", [8, 5, 7]), r"Write \(8, 5, 7\) for a shape"),
        (lambda: RELU.replace(inputs=np.ones((1, 5))), "inputs must be a list"),
        (lambda: RELU.replace(inputs=(8, 5)), "inputs must be a list"),
        (lambda: wb.case("ReLU", (3, 0)), "1 or more"),
        (lambda: wb.case("ReLU", np.zeros((0, 3))), "1 or more"),
        (lambda: wb.case("ReLU", (10**6, 10**6)), "over the limit"),
        (lambda: wb.case("ReLU", [[1], [2, 3]]), "not an array"),
        (lambda: wb.case("ReLU", np.ones(3, complex)), "real numbers"),
        (lambda: wb.case("ReLU", (3,), data="gauss"), "data='gauss'.*'normal'"),
        (lambda: wb.case("ReLU", (3,), seed=-1), "seed=-1"),
        (lambda: wb.case("Softmax", (3, 4), axis=2), "axis=2"),
        (lambda: wb.case("Mine", (3,), reference=lambda x: 1 / 0), "ZeroDivisionError"),
        (lambda: wb.check(RELU, pack=3), "pack=3.*1, 4, 8, 16"),
        (lambda: wb.check(RELU, precision="fp16"), "precision='fp16'"),
        (lambda: wb.check(RELU, packing=4), "'packing'.*'pack'"),
        (lambda: wb.check(RELU, threads=0), "threads=0"),
        (lambda: wb.check(RELU, "cuda"), "backend='cuda'"),
        (lambda: wb.check(RELU, memory="all"), "memory='all'"),
        (lambda: wb.check(RELU, epsilon=0.1), "needs a rule"),
        (lambda: wb.check("ReLU"), "not a case"),
        (lambda: wb.backend("numba", winograd=False), "'winograd'"),
        (lambda: wb.backend("numba", timeout=0), "timeout=0"),
        (lambda: wb.sweep([]), "cases is empty"),
        (lambda: wb.sweep([RELU] * 2000, threads=range(1, 1000)), "over the limit"),
        (lambda: wb.heatmap(wb.check(RELU, "reference"), channel=4), "channel=4"),
        (lambda: wb.heatmap(wb.check(RELU, "reference"), colour=4), "'colour'"),
        (lambda: wb.heatmap(RELU), "not Case"),
    ],
)
def test_a_mistake_is_named(call, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        call()


class TorchLike:
    """What the workbench uses of a PyTorch tensor that needs its gradient."""

    dtype = "torch.float32"

    def __init__(self, values):
        self.values = values

    def detach(self):
        return self

    def cpu(self):
        return self.values


def test_any_kind_of_array_makes_the_same_case():
    x = np.arange(12.0).reshape(3, 4) - 5
    frozen = x.copy()
    frozen.flags.writeable = False
    for given in (
        x,
        x.tolist(),
        np.asfortranarray(x),
        frozen,
        x.astype(">f4"),
        x.astype(int),
        TorchLike(x),
    ):
        np.testing.assert_array_equal(wb.run(wb.case("ReLU", given), "reference")[0], x.clip(0))


def test_a_case_is_immutable_and_owns_its_arrays():
    x = np.ones(3, np.float32)
    case = wb.case("ReLU", x)
    x[0] = 5
    assert case.inputs[0][0] == 1
    with pytest.raises(ValueError, match="read-only"):
        case.inputs[0][0] = 2
    with pytest.raises(AttributeError):
        case.params.slope = 2


def test_replace_derives_defaults_and_sizes_again():
    case = wb.case("Convolution", (3, 7, 7), **CONV).replace(kernel_w=5)
    assert (case.params["kernel_h"], case.params["weight_data_size"]) == (5, 300)
    pasted = wb.case_from_param("Convolution c 1 1 a b 0=4 1=3 6=108", (3, 7, 7))
    assert pasted.replace(kernel_w=5).params == case.params


def test_uniform_data_is_ncnns():
    x = wb.case("ReLU", (200_000,)).inputs[0]
    assert 1.19 < np.abs(x).max() <= np.float32(1.2)
    assert (x == 0).any() and np.abs(x[x != 0]).min() >= 1e-4


@pytest.mark.parametrize(("dtype", "span"), [("int8", 127), ("int32", 10_000)])
def test_integer_data_is_ncnns(dtype, span):
    x = wb.case("Noop", (500_000,), dtype=dtype).inputs[0]
    assert (x.dtype, x.min(), x.max()) == (dtype, -span, span)


@pytest.mark.parametrize("data", GENERATORS)
def test_a_seed_repeats(data):
    a, b = (wb.case("ReLU", (9, 9), data=data, seed=3).inputs[0] for _ in range(2))
    np.testing.assert_array_equal(a, b)


def test_importing_loads_nothing_heavy():
    heavy = {"numba", "pyopencl", "matplotlib", "ncnn", "pandas", "ipywidgets", "onnx", "scipy"}
    script = f"import sys, workbench; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_a_name_stays_text_in_a_cases_source():
    names = {"lambda": 1, "a=print()) #": 2}
    case = wb.case("it's\n", (3,), reference=np.sin, **names)
    again = eval(repr(case), {"wb": wb, "sin": np.sin})
    assert (again.layer, dict(again.params)) == (case.layer, names)


@pytest.mark.parametrize("backend", [wb.backend("reference")])
@pytest.mark.parametrize("case", [wb.case("Softmax", (4, 3), axis=1, data="large")])
def test_pytest_ids_are_readable(case, backend, request):
    assert request.node.name.endswith("[Softmax-4x3-axis=1-data=large-reference]")
