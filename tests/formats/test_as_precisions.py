"""A format's name as a precision, in sweeps, pictures, dumps and saved results."""

import numpy as np
import pytest

import workbench as wb
from tests.formats.quantized_kernels import (
    by_gguf,
    here,
    linear,
    product_case,
    q4_0_product,
    to_gguf,
)
from workbench.cli import main

NAMES = ["tf32", "float8_e5m2", "int4_group32_zp", "q4_K", "nvfp4"]


def layer():
    return wb.case("InnerProduct", (256,), num_output=8)


def test_a_layer_gets_the_weights_that_the_format_keeps():
    def kernel(case, options):
        w = case.weights["weight_data"]
        return by_gguf(to_gguf(w, "q8_0"), "q8_0") @ case.inputs[0]

    assert wb.check(layer(), here(kernel)).verdict == "fail"
    report = wb.check(layer(), here(kernel), precision="q8_0")
    assert report.verdict == "pass" and 1e-3 < report.input_rounding < 1e-2, report


@pytest.mark.full
def test_a_sweep_is_drawn_explored_and_saved(tmp_path):
    sweep = wb.sweep(layer(), "numba", precision=["fp32", *NAMES], pack=[1])
    assert [each.verdict for each in sweep] == ["pass"] * 6
    costs = {each.options.precision: each.input_rounding for each in sweep}
    assert costs["fp32"] == 0 and all(0.01 < costs[name] < 0.3 for name in NAMES[1:])
    wb.save(sweep, tmp_path / "sweep.wb")
    loaded = wb.load(tmp_path / "sweep.wb")
    assert [each.options.precision for each in loaded] == ["fp32", *NAMES]
    labels = [
        text.get_text() for text in wb.heatmap(loaded).findobj(lambda a: hasattr(a, "get_text"))
    ]
    assert all(any(name in label for label in labels) for name in NAMES)
    explorer = wb.explore(sweep)
    explorer.precision.value = "q5_1"
    assert (explorer.report.verdict, explorer.report.ran.precision) == ("pass", "q5_1")


def test_a_functions_last_matrix_takes_the_format():
    case = wb.case(linear, (4, 256), (16, 256))
    assert wb.check(case, q4_0_product(), precision="q4_0").verdict == "pass"
    assert wb.check(case, q4_0_product(zero=0), precision="Q4_0").verdict == "fail"
    odd = wb.check(wb.case(linear, (4, 40), (16, 40)), q4_0_product(), precision="q4_0")
    assert odd.verdict == "skip" and "multiple of 32" in str(odd)


@pytest.mark.full
def test_a_failure_is_drawn_saved_and_shrunk(tmp_path):
    report = wb.check(product_case("q4_0"), q4_0_product(scale=lambda d: d[:, :1]))
    wb.save(report, tmp_path / "report.wb")
    loaded = wb.load(tmp_path / "report.wb")
    assert loaded.findings == report.findings and wb.heatmap(loaded).png()
    assert wb.explore(report).report.verdict == "fail"
    assert wb.shrink(report).case.input_shapes == ((1, 64), (1, 64))


@pytest.mark.parametrize(
    "name", ["q4_0", "q6_K", "nvfp4", "int4_group32_zp", "float8_e4m3fn", "float4_e2m1fn"]
)
def test_a_dump_is_read(name, tmp_path):
    x, path = np.random.default_rng(0).normal(size=(2, 256)).astype("f4"), tmp_path / "w.bin"
    kept = wb.round_to(x, name)
    path.write_bytes(
        b"".join(each.tobytes() for each in wb.tensor(x, name).parts or [kept.astype(name)])
    )
    np.testing.assert_array_equal(wb.read_tensor(path, x.shape, name), kept)
    np.save(tmp_path / "kept.npy", kept)
    assert main(["compare", str(tmp_path / "kept.npy"), str(path), "--dtype", name]) == 0
    with pytest.raises(wb.WorkbenchError, match=r"bytes, but shape \(3, 256\)"):
        wb.read_tensor(path, (3, 256), name)


def test_a_dump_of_blocks_needs_no_shape(tmp_path):
    data = to_gguf(np.random.default_rng(0).normal(size=(3, 64)), "q5_1")
    np.save(tmp_path / "w.npy", data)
    np.testing.assert_array_equal(
        wb.read_tensor(tmp_path / "w.npy", dtype="q5_1"), by_gguf(data, "q5_1")
    )
