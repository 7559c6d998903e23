"""Every version of every operator that we accept, against onnxruntime."""

import random
from pathlib import Path

import numpy as np
import pytest

import workbench as wb

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
from onnx import helper, numpy_helper  # noqa: E402

from tests.files.onnx_forms import FORMS, ROWS, X, f  # noqa: E402
from workbench.models.readers.onnx_model import from_proto  # noqa: E402

FIRST, LAST = 7, 28  # the opsets that onnxruntime runs
# These have no kernel there for a version that only added types.
RUNTIME_STOPS_AT = {
    "GlobalLpPool": 21,
    "RoiAlign": 21,
    "QuantizeLinear": 27,
    "DequantizeLinear": 27,
}
RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"}
REFUSED = {"MaxRoiPool", "Multinomial"}
NOT_ARITHMETIC = ("Sequence", "Optional", "String", "Regex", "ImageDecoder")

VERSIONS = {}
for schema in onnx.defs.get_all_schemas_with_history():
    if not schema.domain and schema.since_version <= LAST and not schema.deprecated:
        VERSIONS.setdefault(schema.name, set()).add(max(schema.since_version, FIRST))
VERSIONS["Scan"].remove(8)  # refused


def built(operator, opset, operands, attributes, outputs=1, fed=1):
    """The first `fed` operands are inputs, and the rest are constants."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    node = helper.make_node(operator, names, [f"y{i}" for i in range(outputs)], **attributes)
    given = [(name, x) for name, x in zip(names, operands, strict=True) if name]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given[:fed]
    ]
    constants = [numpy_helper.from_array(x, name) for name, x in given[fed:]]
    graph = helper.make_graph([node], "g", inputs, untyped(node.output), constants)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), dict(given[:fed])


def untyped(names):
    return [helper.make_empty_tensor_value_info(name) for name in names]


def is_admitted(operator, opset, operands, attributes, outputs):
    schema = onnx.defs.get_schema(operator, opset)
    required = {name for name, each in schema.attributes.items() if each.required}
    types = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}

    def fits(x, formal):
        if x is None:
            return formal.option.name == "Optional"
        name = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
        return f"tensor({name})" in types.get(formal.type_str, [formal.type_str])

    return (
        required <= set(attributes) <= set(schema.attributes)
        and schema.min_input <= len(operands) <= schema.max_input
        and schema.min_output <= outputs <= schema.max_output
        and all(map(fits, operands, schema.inputs))
    )


def in_a_branch(proto):
    """There no node becomes one of our layers."""
    (node,) = proto.graph.node
    branch = helper.make_graph([node], "branch", [], untyped(node.output))
    outputs = [f"outer_{name}" for name in node.output]
    choice = helper.make_node("If", ["yes"], outputs, then_branch=branch, else_branch=branch)
    constants = [*proto.graph.initializer, numpy_helper.from_array(np.array(True), "yes")]
    graph = helper.make_graph([choice], "g", proto.graph.input, untyped(outputs), constants)
    return helper.make_model(graph, opset_imports=proto.opset_import)


def ours(proto, inputs):
    outputs = [each.name for each in proto.graph.output]
    return list(wb.run_model(from_proto(proto, Path("g.onnx"), outputs), inputs).values())


def theirs(proto, inputs):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def assert_same(actual, expected, label=""):
    for y, wanted in zip(actual, expected, strict=True):
        assert y.shape == wanted.shape, label
        assert y.dtype == wanted.dtype or y.dtype.kind == wanted.dtype.kind == "f", label
        np.testing.assert_allclose(y.astype(float), wanted.astype(float), 1e-4, 1e-5, err_msg=label)


def compare(operator, most=None):
    for opset in sorted(VERSIONS[operator]):
        forms = [
            form
            for *form, opsets in FORMS[operator]
            if opset in opsets and is_admitted(operator, opset, *form)
        ]
        assert forms, f"no form of {operator} fits opset {opset}"
        for form in random.Random(opset).sample(forms, min(most or len(forms), len(forms))):
            label = f"opset {opset}, {[getattr(x, 'shape', None) for x in form[0]]}, {form[1]}"
            expected = theirs(
                *built(operator, min(opset, RUNTIME_STOPS_AT.get(operator, LAST)), *form)
            )
            proto, inputs = built(operator, opset, *form)
            assert_same(ours(proto, inputs), expected, label)
            if not most:
                assert_same(ours(in_a_branch(proto), inputs), expected, label)
                assert_same(ours(*built(operator, opset, *form, fed=99)), expected, label)


def test_some_forms_of_every_operator():
    for operator in FORMS:
        compare(operator, most=2)


@pytest.mark.full
@pytest.mark.parametrize("operator", FORMS)
def test_every_form(operator):
    compare(operator)


def test_no_operator_is_left_out():
    left = VERSIONS.keys() - FORMS.keys() - RANDOM - REFUSED - {"SwiGLU"}  # onnxruntime lacks it
    assert [name for name in left if not any(word in name for word in NOT_ARITHMETIC)] == []


@pytest.mark.parametrize(
    ("operator", "opset", "operands", "attributes"),
    [
        ("LogSoftmax", 11, [X], {"axis": 1}),
        ("Hardmax", 11, [X], {}),
        ("ConvTranspose", 17, [f(2, 4, 7), f(4, 1, 3), f(4)], {"group": 4}),
        ("ConvTranspose", 17, [X, f(4, 3, 3, 3)], {"strides": (2, 2), "output_shape": (14, 11)}),
        (
            "AveragePool",
            17,
            [X],
            {"kernel_shape": (3, 3), "strides": (2, 2), "ceil_mode": 1, "count_include_pad": 1},
        ),
        ("Resize", 13, [f(1, 10), None, np.float32([1, 0.7])], {}),
        ("GridSample", 20, [X, f(2, 3, 3, 2)], {"mode": "cubic", "padding_mode": "border"}),
        (
            "LSTM",
            14,
            [f(5, 2, 4), f(1, 12, 4), f(1, 12, 3), None, np.int32([3, 5])],
            {"hidden_size": 3},
        ),
    ],
)
def test_forms_that_onnx_reference_gets_wrong(operator, opset, operands, attributes):
    model = built(operator, opset, operands, attributes)
    assert_same(ours(*model), theirs(*model))


@pytest.mark.parametrize("operator", ["Conv", "MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    ("window", "pads"),
    [
        ({"kernel_shape": (2, 3), "dilations": (2, 2)}, (1, 2, 1, 2)),
        ({"kernel_shape": (1, 1), "strides": (4, 6)}, (0, 0, 0, 0)),
    ],
)
def test_same_padding_where_onnxruntime_departs_from_the_standard(operator, window, pads):
    """It leaves a pool's dilation out of the padding, and crops where a stride outruns the kernel."""
    operands = [X, f(2, 4, *window["kernel_shape"])][: 1 + (operator == "Conv")]
    explicit = {**window, "pads": pads}
    same = built(operator, 19, operands, {**window, "auto_pad": "SAME_UPPER"})
    assert_same(ours(*same), theirs(*built(operator, 19, operands, explicit)))


def test_versions_that_onnxruntime_lacks_agree_with_those_that_it_has():
    x, scale, bias = f(2, 4, 4, 4), f(4), f(4)
    for lacked, known in [
        (
            ("Add", 6, [x, bias], {"broadcast": 1, "axis": 1}),
            ("Add", 7, [x, bias[:, None, None]], {}),
        ),
        (("SwiGLU", 28, [x, np.ones_like(x)], {"alpha": 0.5}), ("Swish", 24, [x], {"alpha": 0.5})),
        (("PRelu", 6, [x, scale], {}), ("PRelu", 7, [x, scale[:, None, None]], {})),
        (
            ("GroupNormalization", 18, [x, scale[:2], bias[:2]], {"num_groups": 2}),
            (
                "GroupNormalization",
                21,
                [x, scale[:2].repeat(2), bias[:2].repeat(2)],
                {"num_groups": 2},
            ),
        ),
    ]:
        assert_same(ours(*built(*lacked)), theirs(*built(*known)))


def test_a_recurrence_with_its_batch_first():
    """onnxruntime has no layout=1."""
    x, w, r, h = f(5, 2, 4), f(2, 9, 4), f(2, 9, 3), f(2, 2, 3)
    given = {"hidden_size": 3, "direction": "bidirectional"}
    y, last = theirs(*built("GRU", 14, [x, w, r, None, None, h], given, 2))
    operands = [x.swapaxes(0, 1), w, r, None, None, h.swapaxes(0, 1)]
    actual = ours(*built("GRU", 14, operands, given | {"layout": 1}, 2))
    assert_same(actual, [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])


@pytest.mark.parametrize("operator", sorted(RANDOM))
def test_a_random_draw_is_the_same_in_every_run(operator):
    x = np.full(64, 0.5, np.float32)
    form = ([], {"shape": (64,)}) if operator in ("RandomNormal", "RandomUniform") else ([x], {})
    first, second = (ours(*built(operator, 17, *form)) for _ in range(2))
    assert first[0].std() > 0.1
    assert_same(first, second)


@pytest.mark.parametrize("operator", sorted(REFUSED))
def test_what_cannot_be_evaluated_is_refused_by_name(operator):
    with pytest.raises(wb.WorkbenchError, match=f"{operator} '"):
        ours(*built(operator, 20, [ROWS], {}))
