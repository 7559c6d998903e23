"""Quantised and fused files that onnxruntime's own tools make, and what quantising would cost."""

import numpy as np
import pytest

import workbench as wb
from workbench.numerics.arrays import relative_l2

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
helper = onnx.helper


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def saved(path, nodes, x, **constants):
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", kind, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def on_runtime(path, x):
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(path, options).run(["y"], {"x": x})[0]


def node(kind, inputs, output="y", **attributes):
    return helper.make_node(kind, inputs.split(","), output.split(","), output, **attributes)


def fused(kind, inputs, output="y", **attributes):
    return node(kind, inputs, output, domain="com.microsoft", **attributes)


CODES = np.random.default_rng(0).integers(0, 256, (8, 2, 8), np.uint8)
CONSTANTS = {
    "w": normal(32, 96) / 6,
    "b": normal(96),
    "v": normal(32),
    "u": normal(32, seed=1),
    "skip": normal(2, 5, 32, seed=1),
    "lengths": np.int32([5, 3]),
    "flags": np.int32([[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]]),
    "codes": CODES,
    "scales": normal(16),
    "zeros": CODES[:, 0, 0].copy(),
}
BITS = {"K": 32, "N": 8, "block_size": 16, "bits": 4}


@pytest.mark.parametrize(
    "operator",
    [
        fused("FastGelu", "x,v"),
        fused("BiasGelu", "x,v"),
        fused("SkipLayerNormalization", "x,skip,v,u,u", epsilon=0.01),
        fused("SkipLayerNormalization", "x,skip,v", "z,,,y"),
        fused("Attention", "x,w,b", num_heads=4, unidirectional=1),
        fused("Attention", "x,w,b,lengths", num_heads=4),
        fused("Attention", "x,w,b,flags", num_heads=2, scale=0.1),
        fused("FusedMatMul", "x,skip", transB=1, alpha=0.5),
        fused("MatMulNBits", "x,codes,scales", **BITS),
        fused("MatMulNBits", "x,codes,scales,zeros", **BITS),
    ],
    ids=lambda operator: operator.op_type,
)
def test_onnxruntimes_operators(tmp_path, operator):
    x, used = normal(2, 5, 32), {k: v for k, v in CONSTANTS.items() if k in operator.input}
    path = saved(tmp_path / "net.onnx", [operator], x, **used)
    assert relative_l2(on_runtime(path, x), wb.run_model(wb.load_model(path), x)["y"]) < 1e-5


def network(path, loud=1):
    """One channel of `b` is `loud`, and the next layer turns it down again."""
    gains = np.float32([loud] + [1] * 7).reshape(8, 1, 1, 1)
    nodes = [
        node("Conv", "x,w0,bias", "a", pads=[1] * 4),
        node("Relu", "a", "r"),
        node("Conv", "r,w1", "b"),
        node("Conv", "b,w2", "c"),
        node("Add", "c,r", "d"),
        node("Sigmoid", "d", "e"),
        node("Mul", "d,e", "f"),
        node("LeakyRelu", "f", "g"),
        node("Concat", "g,r", "h", axis=1),
        node("AveragePool", "h", "i", kernel_shape=[4, 4], strides=[4, 4]),
        node("Flatten", "i", "j"),
        node("Gemm", "j,w3,last", "k", transB=1),
        node("MatMul", "k,w4"),
    ]
    weights = {
        "w0": normal(8, 3, 3, 3) / 5,
        "bias": normal(8) / 3,
        "w1": normal(8, 8, 1, 1) * gains,
        "w2": normal(8, 8, 1, 1, seed=1) / 4 / gains.reshape(1, 8, 1, 1),
        "w3": normal(8, 144) / 12,
        "w4": normal(8, 32),
        "last": normal(8, seed=1) / 3,
    }
    return saved(path, nodes, normal(4, 3, 12, 12), **weights)


def quantised(source, form):
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        samples = iter([{"x": normal(4, 3, 12, 12, seed=seed)} for seed in range(4)])

        def get_next(self):
            return next(self.samples, None)

    path = source.with_name("quantised.onnx")
    if form == "dynamic":
        q.quantize_dynamic(source, path, weight_type=q.QuantType.QUInt8)
    else:
        types = dict.fromkeys(("activation_type", "weight_type"), q.QuantType.QUInt8)
        # Weights of 7 bits: with 8, onnxruntime's sums saturate on a processor that has AVX2 alone.
        weights = {"per_channel": True, "reduce_range": True}
        q.quantize_static(source, path, Reader(), q.QuantFormat[form], **weights, **types)
    return path


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_file_runs_and_a_diff_says_where_it_loses(tmp_path, form):
    x, source = normal(4, 3, 12, 12), network(tmp_path / "net.onnx")
    path = quantised(source, form)
    model, theirs = wb.load_model(path), on_runtime(path, x)
    loss = relative_l2(on_runtime(source, x), theirs)
    assert relative_l2(theirs, wb.run_model(model, x)["y"]) < loss / 2
    found = wb.diff(source, model, x)
    assert found.first_divergence is None, found
    assert found.error == pytest.approx(loss, rel=0.2)
    assert "wb.diff" in str(wb.trace(model, x))
    assert "nothing was quantised" in str(wb.trace(model, x, precision="q4_0"))

    source = network(tmp_path / "net.onnx", loud=60)
    found = wb.diff(source, quantised(source, form), x)
    assert found.losses[0].source in ("b", "c"), found
    assert found.losses[0].effect > found.error / 2


@pytest.mark.parametrize("format", ["q4_0", "int4_group32", "mxfp4", "float8_e4m3fn"])
def test_weights_and_activations_are_rounded_along_the_sum(tmp_path, format):
    x, w = normal(5, 64), normal(64, 16)
    model = wb.load_model(saved(tmp_path / "net.onnx", [node("MatMul", "x,w")], x, w=w))
    held = wb.round_to(w.T, format).T
    alone = wb.trace(model, x, precision=format)
    assert alone.error == pytest.approx(relative_l2(x @ w, x @ held), rel=1e-3)
    assert (alone["y"].precision, round(alone["y"].weight_share, 3)) == (format, 1)
    both = wb.trace(model, x, precision=format, activations="q8_0")
    assert both.error == pytest.approx(relative_l2(x @ w, wb.round_to(x, "q8_0") @ held), rel=1e-3)
    assert wb.trace(model, x, precision=format, keep="y").error < 1e-6


def test_calibration_sets_the_scales_and_outliers_are_shown(tmp_path):
    torch = pytest.importorskip("torch")
    x, w = normal(5, 64), normal(64, 16)
    x[:, 7] *= 40
    module = torch.nn.Sequential(torch.nn.Linear(64, 16, bias=False))
    module[0].weight.data = torch.tensor(w.T)
    step = np.abs(x / 2).max() / 127
    by_hand = (np.rint(x / step).clip(-127, 127) * step) @ wb.round_to(w.T, "int8_channel").T
    file = wb.load_model(saved(tmp_path / "net.onnx", [node("MatMul", "x,w")], x, w=w))
    for model in (file, module):
        trace = wb.trace(model, x, precision="int8", calibration=x / 2)
        assert trace.error == pytest.approx(relative_l2(x @ w, by_hand), rel=1e-3)
        assert trace.rows[-1].outliers == (7,) and "outlier channels" in str(trace)
        assert "too hopeful" not in str(trace)
        assert "too hopeful" in str(wb.trace(model, x, precision="int8", calibration=x))
    wb.save(trace, tmp_path / "trace.wb")
    assert wb.load(tmp_path / "trace.wb").quantization == trace.quantization


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"precision": "q4"}, "precision='q4'"),
        ({"activations": "int8"}, "8- or 4-bit precision"),
        ({"precision": "q4_0", "calibration": np.ones(1)}, "needs activations"),
        ({"precision": "q4_0", "backend": "numba"}, "Only the reference"),
    ],
)
def test_mistakes_are_named(small, x, keywords, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.trace(small, x, **keywords)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_reshaped_output_is_paired_and_each_loss_counted_once(tmp_path, form):
    nodes = [
        node("Conv", "x,w", "a"),
        node("Transpose", "a", "b", perm=[0, 2, 3, 1]),
        node("Reshape", "b,shape"),
    ]
    x = normal(4, 3, 12, 12)
    source = saved(tmp_path / "net.onnx", nodes, x, w=normal(8, 3, 1, 1), shape=np.int64([-1, 8]))
    found = wb.diff(source, quantised(source, form), x)
    assert (found.first_divergence, found.notes) == (None, ())
    assert form == "QDQ" or [row.layer for row in found.losses] == ["QLinearConv"]


def test_quick_bf16_runs_keep_the_meaning_of_an_old_opset(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.models.planning.graphs.LARGE", 0)
    nodes = [node("MatMul", "x,w", "a"), node("Softmax", "a", "b"), node("MatMul", "b,v")]
    x = normal(2, 5, 32)
    path = saved(tmp_path / "net.onnx", nodes, x, w=normal(32, 8) / 6, v=normal(8, 4))
    proto = onnx.load(path)
    proto.opset_import[0].version = 11  # whose Softmax is over all the axes but the first
    onnx.save(proto, path)
    plan = wb.plan(wb.load_model(path), x, precision="bf16s", target=0.5)
    assert "onnxruntime" in plan.device and 1e-4 < plan.error < 0.02
