import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import workbench as wb

onnx = pytest.importorskip("onnx")
from workbench.models.readers.onnx_layers import MAPPINGS  # noqa: E402
from workbench.models.readers.onnx_model import from_proto  # noqa: E402


@pytest.fixture(scope="module")
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases() if len(case.model.graph.node) == 1]


def check_node_case(case):
    """Whether it ran on our layers."""
    model = from_proto(case.model, Path(case.name))
    inputs, expected = case.data_sets[0]
    fed = dict(zip(model.inputs, map(np.asarray, inputs), strict=True))
    node = model.nodes[-1]
    if node.params.get("ceil_mode") and node.params.get("count_include_pad"):
        # One of these was made by onnx.reference, which counts what lies beyond the padding too.
        runtime = pytest.importorskip("onnxruntime")
        expected = runtime.InferenceSession(case.model.SerializeToString()).run(None, fed)
    for actual, wanted in zip(wb.run_model(model, fed).values(), expected, strict=True):
        assert actual.shape == wanted.shape, case.name
        np.testing.assert_allclose(
            actual, wanted, case.rtol, max(case.atol, 1e-6), err_msg=case.name
        )
    return node.work([fed[name] for name in node.inputs]) is not None


@pytest.mark.parametrize("operator", MAPPINGS)
def test_onnxs_own_node_cases(node_cases, operator):
    cases = [case for case in node_cases if case.model.graph.node[0].op_type == operator]
    mapped = [
        check_node_case(case) for case in cases if all(np.size(x) for x in case.data_sets[0][0])
    ]
    assert sum(mapped) >= len(mapped) / 2


def parsed(body, signature="(float[N,4,7,6] x) => (float[] y)", opset=17, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g {signature} {{ {body} }}'
    )
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        values = rng.uniform(0.2, 1, shape) * (1 if name == "v" else rng.choice([-1, 1], shape))
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(values.astype(np.float32), name)
        )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


X = np.random.default_rng(1).normal(size=(2, 4, 7, 6)).astype(np.float32)


@pytest.mark.parametrize(
    ("body", "opset", "weights", "layer"),
    [
        (
            "y = Conv<pads=[0,1,2,0], strides=[2,1], dilations=[1,2]>(x, w, b)",
            17,
            {"w": (5, 4, 3, 2), "b": (5,)},
            "Convolution",
        ),
        (
            'y = Conv<group=2, auto_pad="SAME_LOWER">(x, w)',
            17,
            {"w": (6, 2, 2, 2)},
            "ConvolutionDepthWise",
        ),
        (
            "y = ConvTranspose<group=2, strides=[2,3], pads=[1,0,0,1], output_padding=[1,2]>(x, w, b)",
            17,
            {"w": (4, 3, 3, 2), "b": (6,)},
            "DeconvolutionDepthWise",
        ),
        ("y = MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(x)", 17, {}, "Pooling"),
        (
            "y = AveragePool<kernel_shape=[3,3], pads=[1,0,2,1], count_include_pad=1>(x)",
            17,
            {},
            "Pooling",
        ),
        ('y = AveragePool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(x)', 17, {}, "Pooling"),
        ("y = GlobalAveragePool(x)", 17, {}, "Pooling"),
        ("y = ReduceMean<axes=[1,-1], keepdims=0>(x)", 17, {}, "Reduction"),
        ("y = Softmax<axis=2>(x)", 11, {}, "Softmax"),
        ("y = Softmax<axis=2>(x)", 13, {}, "Softmax"),
        ("y = MatMul(x, w)", 17, {"w": (6, 5)}, "InnerProduct"),
        ("y = MatMul(w, x)", 17, {"w": (4, 3, 7)}, "MatMul"),
        (
            "f = Flatten(x) y = Gemm<transB=1>(f, w, b)",
            17,
            {"w": (5, 168), "b": (5,)},
            "InnerProduct",
        ),
        (
            "f = Flatten(x) y = Gemm<alpha=0.5, beta=2.0>(f, w, b)",
            17,
            {"w": (168, 5), "b": (2, 1)},
            "Gemm",
        ),
        (
            "y = BatchNormalization<momentum=0.9>(x, s, b, m, v)",
            9,
            dict.fromkeys("sbmv", (4,)),
            "onnx.BatchNormalization",
        ),
        ("y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)", 17, {}, "onnx.MaxPool"),
    ],
)
def test_against_onnxruntime(body, opset, weights, layer):
    proto = parsed(body, opset=opset, **weights)
    session = pytest.importorskip("onnxruntime").InferenceSession(proto.SerializeToString())
    model = from_proto(proto, Path("g.onnx"))
    (expected,) = session.run(None, {"x": X})
    np.testing.assert_allclose(wb.run_model(model, X)["y"], expected, 1e-5, 1e-5, strict=True)
    trace = wb.trace(model, X, precision="bf16s")
    assert 1e-4 < trace.error < 1e-2
    case = trace.case(trace.rows[-1].name)
    assert case.layer == layer
    assert wb.check(case, "reference").verdict == "pass"


def test_other_nodes_are_rounded_one_by_one_and_integers_never():
    body = "a = Mul(x, x) s = Shape(a) b = Sqrt(a) y = Reshape(b, s)"
    model = from_proto(parsed(body, "(float[N] x) => (float[] y)"), Path("g.onnx"))
    x = np.full(2049, 300, np.float32)
    assert wb.trace(model, x).first_overflow == "Mul_a"
    assert wb.plan(model, x).keep == ("Mul_a", "Sqrt_b")


def test_a_subgraph_reads_the_outer_graph():
    branches = "then_branch = t () => (float[] p) { p = Neg(a) },"
    branches += "else_branch = e () => (float[] q) { q = Abs(a) }"
    proto = parsed(f"a = Relu(x) y = If<{branches}>(c)", "(float[2] x, bool c) => (float[] y)")
    outputs = wb.run_model(from_proto(proto, Path("g.onnx")), {"x": [1.0, -1.0], "c": True})
    assert list(outputs["y"]) == [-1, 0]


def test_bad_models_and_inputs_are_named(tmp_path):
    path, data = tmp_path / "g.onnx", parsed("y = Conv(x, w)", w=(5, 4, 3, 3)).SerializeToString()
    for content, message in [
        (data[:-200], "not a whole ONNX model"),
        (b"", "not a whole ONNX model"),
        (
            parsed("y = Frobnicate(x)").SerializeToString(),
            "Frobnicate 'Frobnicate_y'.*does not know it",
        ),
        (parsed("y = Relu(z)").SerializeToString(), "no node makes its input 'z'"),
    ]:
        path.write_bytes(content)
        with pytest.raises(wb.WorkbenchError, match=f"g.onnx.*{message}"):
            wb.load_model(path)
    path.write_bytes(data)
    with pytest.raises(wb.WorkbenchError, match=r"\(4, 7, 6\), but must be \('N', 4, 7, 6\)"):
        wb.run_model(wb.load_model(path), X[0])


def test_a_damaged_file_runs_or_is_refused(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "g.onnx"
    data = parsed("a = Conv<strides=[2,2]>(x, w) y = Relu(a)", w=(1, 4, 1, 1)).SerializeToString()
    for _ in range(400):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(256)
        path.write_bytes(damaged)
        with suppress(wb.WorkbenchError):
            wb.run_model(wb.load_model(path), X)


def on_onnxruntime(path, x):
    return pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"x": x})[0]


BRANCHES = """c = Constant<value = bool {1}>() y = If<
    then_branch = t () => (float[N,5,5,4] q) { k = Constant<value = float {3}>() p = Mul(r, k) q = Neg(p) },
    else_branch = e () => (float[N,5,5,4] n) { n = Abs(r) }>(c)"""


def test_nodes_in_any_order(tmp_path):
    proto = parsed(f"a = Conv(x, w) r = Relu(a) {BRANCHES}", w=(5, 4, 3, 3))
    onnx.save(proto, tmp_path / "g.onnx")
    order = [node.name for node in wb.load_model(tmp_path / "g.onnx").nodes]
    assert order == ["x", "Conv_a", "Relu_r", "If_y"]
    proto.graph.node[-1].attribute[0].g.node.reverse()
    proto.graph.node.reverse()
    onnx.save(proto, tmp_path / "reversed.onnx")
    y = wb.run_model(wb.load_model(tmp_path / "reversed.onnx"), X)["y"]
    np.testing.assert_allclose(y, on_onnxruntime(tmp_path / "g.onnx", X), 1e-5, 1e-5)
    with pytest.raises(wb.WorkbenchError, match=r"circle: (a -> y -> a|y -> a -> y)"):
        from_proto(parsed("a = Add(x, y) y = Relu(a)"), Path("g.onnx"))


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_what_the_float16_converter_writes(tmp_path, keep_io_types):
    converter = pytest.importorskip("onnxruntime.transformers.float16")
    proto = parsed(f"a = Conv(x, w) r = Sigmoid(a) {BRANCHES}", w=(5, 4, 3, 3))
    wb.save_model(from_proto(proto, Path("g.onnx")), tmp_path / "named.onnx")
    half = converter.convert_float_to_float16(
        onnx.load(tmp_path / "named.onnx"),
        keep_io_types=keep_io_types,
        node_block_list=["Sigmoid_r"],
    )
    onnx.save(half, tmp_path / "half.onnx")
    y = wb.run_model(wb.load_model(tmp_path / "half.onnx"), X)["y"]
    np.testing.assert_allclose(y, on_onnxruntime(tmp_path / "named.onnx", X), 5e-3)


@pytest.fixture
def external(tmp_path):
    """A model with its weights in another file, and its output."""
    path, proto = tmp_path / "g.onnx", parsed("y = Conv(x, w, b)", w=(5, 4, 3, 3), b=(5,))
    onnx.save(proto, path, save_as_external_data=True, location="g.data", size_threshold=0)
    return path, on_onnxruntime(path, X)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_external_data_behind_links(tmp_path, external, link):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for name, digest in (("g.onnx", "0a1b"), ("g.data", "2c3d")):
        link(tmp_path / "snapshot" / name, (tmp_path / name).rename(tmp_path / "blobs" / digest))
    model = wb.load_model(tmp_path / "snapshot" / "g.onnx")
    np.testing.assert_allclose(wb.run_model(model, X)["y"], external[1], 1e-5, 1e-5)
    wb.save_model(model, tmp_path / "whole.onnx")
    np.testing.assert_array_equal(on_onnxruntime(tmp_path / "whole.onnx", X), external[1])


def test_external_data_beside_the_file_that_a_link_leads_to(tmp_path, external):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "net.onnx").symlink_to(external[0])
    y = wb.run_model(wb.load_model(tmp_path / "mine" / "net.onnx"), X)["y"]
    np.testing.assert_allclose(y, external[1], 1e-5, 1e-5)


def test_external_data_that_is_short_missing_or_elsewhere(tmp_path, external):
    path, data = external[0], tmp_path / "g.data"
    proto = onnx.load(path, load_external_data=False)
    (tmp_path / "inner").mkdir()
    for location in ("../g.data", str(data)):
        proto.graph.initializer[0].external_data[0].value = location
        (tmp_path / "inner" / "g.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(wb.WorkbenchError, match="outside the model's folder"):
            wb.load_model(tmp_path / "inner" / "g.onnx")
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(wb.WorkbenchError, match=r"g\.data: it is truncated"):
        wb.load_model(path)
    data.unlink()
    with pytest.raises(wb.WorkbenchError, match=r"external data, .*g\.data: No such file"):
        wb.load_model(path)


def test_a_quantised_model_as_onnxruntime_writes_it(tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")

    class Calibration(quantization.CalibrationDataReader):
        samples = iter([{"x": X}])

        def get_next(self):
            return next(self.samples, None)

    onnx.save(parsed("y = Conv(x, w, b)", w=(5, 4, 3, 3), b=(5,)), tmp_path / "g.onnx")
    # Weights of 7 bits: with 8, onnxruntime's sums saturate on a processor that has AVX2 alone.
    quantization.quantize_static(
        tmp_path / "g.onnx", tmp_path / "q.onnx", Calibration(), per_channel=True, reduce_range=True
    )
    y = wb.run_model(wb.load_model(tmp_path / "q.onnx"), X)["y"]
    np.testing.assert_allclose(y, on_onnxruntime(tmp_path / "q.onnx", X), 1e-5, 1e-5)
