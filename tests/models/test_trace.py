import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.models.conftest import SMALL
from workbench.backends.engines.ncnn_wheel import cpu_traits
from workbench.numerics.arrays import relative_l2


def dropping_a_channel(case, options):
    y = wb.run(case, "reference", precision=options.precision)
    if case.layer == "Convolution" and case.params.weight_data_size == 2304:
        y[0][7] = 0
    return y


def test_a_row_holds_what_is_worked_out_by_hand(written):
    model = written("Input x 0 1 x", "InnerProduct fc 1 1 x y 0=32 2=2048")
    x = np.random.default_rng(1).normal(size=64).astype(np.float32)
    w = model.node("fc").weights["weight_data"].astype(np.float64)
    exact, rounded_w = w @ x, wb.round_to(w, "bfloat16").astype(np.float64)
    actual = wb.round_to(rounded_w @ wb.round_to(x, "bfloat16"), "bfloat16")
    row = wb.trace(model, x, precision="bf16s", rounding="nearest")["fc"]
    assert row.own_error == row.accumulated_error == pytest.approx(relative_l2(exact, actual))
    assert row.weight_error == pytest.approx(relative_l2(exact, rounded_w @ x))
    assert row.sqnr == pytest.approx(-20 * np.log10(row.own_error))
    assert (row.low, row.high) == pytest.approx((exact.min(), exact.max()))
    products = w * x
    one_sign = max(products.clip(0).sum(1).max(), -products.clip(None, 0).sum(1).min())
    assert row.headroom == pytest.approx(65504 / one_sign)
    assert row.worst_channels[0] == np.abs(actual - exact).argmax()
    assert row.weight_share + row.activation_share == pytest.approx(1)


@pytest.mark.parametrize("precision", ["fp16s", "fp16a", "bf16s", "int8"])
def test_the_output_error_is_that_of_a_run_over_all_samples(small, x, precision):
    inputs = [{"data": x}, {"data": 3 * x[::-1]}]
    exact, lossy = (
        np.array([y["out"] for y in wb.run_model(small, inputs, precision=p)])
        for p in ("fp64", precision)
    )
    trace = wb.trace(small, inputs, precision=precision)
    assert trace.error == pytest.approx(relative_l2(exact, lossy))
    assert trace["fc"].accumulated_error == pytest.approx(trace.error)
    assert 1e-4 < trace["conv1"].own_error < trace.error < 0.05
    assert list(trace.to_frame().name) == [node.name for node in small.nodes]
    assert trace.first_overflow is None


def test_emulated_bf16_is_ncnns_own(written, x):
    """With bfloat16 instructions, ncnn breaks ties to even. The first ties come at the addition."""
    pytest.importorskip("ncnn")
    blob = "out" if cpu_traits()["bf16 rounding"] == "away" else "d"
    model = written(*SMALL.splitlines()[2:], outputs=[blob])
    actual = wb.run_model(model, x, "ncnn", precision="bf16s")[blob]
    like_ncnn, plain = (
        wb.run_model(model, x, precision="bf16s", rounding=r)[blob] for r in (None, "nearest")
    )
    assert relative_l2(actual, like_ncnn) < relative_l2(actual, plain) / 2


def test_int8_leaves_other_layers_in_fp32(small, x):
    trace = wb.trace(small, x, precision="int8")
    assert (trace["conv2"].precision, trace["add"].precision) == ("int8", "fp32")
    assert 0.1 < trace["conv2"].weight_share < 0.9


@pytest.mark.parametrize(
    ("line", "value", "precision", "where"),
    [
        ("Pooling p 1 1 a y 0=1 4=1", 300, "fp16a", "accumulator"),
        ("Pooling p 1 1 a y 0=1 4=1", 300, "fp16s", ""),
        ("LayerNorm p 1 1 a y 0=16 2=0", 300, "fp16a", "accumulator"),  # its output stays finite
        ("BinaryOp p 1 1 a y 0=2 1=1 2=1000.0", 300, "fp16s", "output"),
        ("BinaryOp p 1 1 a y 0=2 1=1 2=1000.0", 300, "bf16s", ""),
    ],
)
def test_the_first_overflow_is_named(written, line, value, precision, where):
    model = written("Input x 0 1 x", "Noop n 1 1 x a", line, "ReLU after 1 1 y z")
    x = np.full((2, 16, 16), value) * np.tile([0, 2], 8)
    trace = wb.trace(model, x, precision=precision)
    assert [row.overflow for row in trace] == ["", "", where, ""]
    assert trace.first_overflow == ("p" if where else None)
    assert trace["p"].headroom < 1


def test_underflow_is_the_share_of_non_zero_values_below_the_normal_range(written):
    model = written("Input x 0 1 x", "ReLU r 1 1 x y")
    x = np.array([0, -1, 1e-6, 1, 2, 3])
    assert [wb.trace(model, x, precision=p)["r"].underflow for p in ("fp16s", "bf16s")] == [0.25, 0]


@pytest.mark.parametrize("precision", ["fp32", "bf16s"])
def test_a_faulty_kernel_is_told_from_lost_precision(small, x, precision):
    faulty = wb.backend(dropping_a_channel, isolate=False)
    trace = wb.trace(small, x, precision=precision, backend=faulty)
    assert [row.name for row in trace if row.verdict == "fail"] == [trace.first_fault] == ["conv3"]
    assert trace["conv3"].worst_channels[0] == 7
    assert trace["fc"].accumulated_error > 0.05
    assert wb.check(trace.case("conv3"), faulty, precision=precision).failed


def test_a_back_end_that_runs_nothing_is_refused(small, x):
    with pytest.raises(wb.WorkbenchError, match="ran no layer"):
        wb.trace(small, x, precision="fp64", backend="numba")


def test_any_layer_comes_out_as_a_case(small, x):
    trace = wb.trace(small, x)
    assert [trace.case(row.name).output_shapes[0] for row in trace] == [row.shape for row in trace]
    np.testing.assert_allclose(
        wb.run(trace.case("fc"), "reference")[0], wb.run_model(small, x)["out"], atol=1e-5
    )
    assert trace.case("conv3").replace(stride_w=2).output_shapes == ((16, 6, 6),)
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'conv"):
        trace.case("conv")
    with pytest.raises(wb.WorkbenchError, match="no model"):
        replace(trace, model=None, inputs=None).case("fc")


def test_memory_follows_the_live_tensors(written):
    x = np.random.default_rng(0).normal(size=(16, 64, 64))

    def peak(depth):
        model = written("Input x 0 1 b0", *(f"ReLU r{i} 1 1 b{i} b{i + 1}" for i in range(depth)))
        tracemalloc.start()
        wb.trace(model, x)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < 1.3 * peak(4)


def test_inputs_may_be_files_lists_or_read_only(small, x, tmp_path):
    np.save(tmp_path / "x.npy", x)
    expected = wb.run_model(small, {"data": x})["out"]
    for given in (
        tmp_path / "x.npy",
        x.tolist(),
        np.asfortranarray(x, np.float64),
        np.broadcast_to(x, x.shape),
    ):
        np.testing.assert_array_equal(wb.run_model(small, given)["out"], expected)
    assert x.flags.writeable


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros((4, 12, 12)), r"net.param, line 4, Convolution 'conv1'.*\(4, 12, 12\)"),
        (np.zeros((2, 3, 12, 12)), "no batch axis.*list of samples"),
        (np.zeros((3, 14, 12)), "line 13, InnerProduct 'fc'"),
        (np.zeros((3, 0, 12)), "1 or more"),
        ({"dta": np.zeros(1)}, "Did you mean 'data'"),
        ({}, "needs the input 'data'"),
        ([], "at least one sample"),
        ("cat.png", "read_tensor"),
    ],
)
@pytest.mark.parametrize("backend", ["reference", "ncnn"])
def test_a_wrong_input_is_refused_before_anything_runs(small, inputs, message, backend):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.run_model(small, inputs, backend)


def test_a_real_fault_of_ncnn_is_found_in_a_model(written):
    if pytest.importorskip("ncnn").__version__ != "1.0.20261020":
        pytest.skip("later versions may have mended it")
    model = written(
        "Input x 0 1 x", "ReLU r 1 1 x a", "ConvolutionDepthWise d 1 1 a y 0=3 1=5 5=1 6=75 7=3"
    )
    trace = wb.trace(model, np.ones((3, 5, 5)), precision="bf16s", backend="ncnn")
    assert trace.first_fault == "d"


def test_a_trace_goes_on_past_an_overflow_and_its_remedy_works(written):
    model = written(
        "Input x 0 1 x",
        "UnaryOp square 1 1 x a 0=4",
        "UnaryOp root 1 1 a b 0=5",
        "BinaryOp third 1 1 b y 0=3 1=1 2=3.0",
    )
    x = np.linspace(1, 1000, 64)
    trace = wb.trace(model, x)
    assert (trace.error, trace["square"].remedy) == (np.inf, "Keep square, root in fp32.")
    assert 0 < trace["third"].accumulated_error == trace.mended_error < 1e-3
    kept = wb.trace(model, x, keep=trace.mended)
    assert (kept.first_overflow, kept.error) == (None, trace.mended_error)


@pytest.mark.parametrize("backend", ["ncnn", "onnxruntime"])
def test_own_errors_on_a_back_end_are_those_of_float32(small, x, backend):
    pytest.importorskip(backend)
    trace = wb.trace(small, x, precision="fp32", backend=backend)
    assert 0 < max(row.own_error for row in trace) < 1e-5
