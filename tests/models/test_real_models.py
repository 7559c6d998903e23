"""Real pretrained models, against real ncnn and onnxruntime."""

import numpy as np
import pytest

import workbench as wb
from workbench.numerics.arrays import relative_l2

pytest.importorskip("ncnn")


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


NCNN = ["det1", "svtr", *map(full, ["det2", "det3", "ultraface", "realcugan", "ppocr"])]


def error(expected, actual):
    """Of the worst output, over a list of samples."""
    return max(
        relative_l2(
            *(
                np.concatenate([each[name] for each in side], axis=None)
                for side in (expected, actual)
            )
        )
        for name in expected[0]
    )


@pytest.mark.parametrize("name", NCNN)
def test_the_reference_agrees_with_ncnn(real, name):
    model, inputs = real(name)
    assert error(wb.run_model(model, inputs[:1]), wb.run_model(model, inputs[:1], "ncnn")) < 1e-4


@pytest.mark.parametrize("name", ["ultraface.onnx", "yunet.onnx", "svtr.onnx"])
def test_the_reference_agrees_with_onnxruntime(real, name):
    runtime = pytest.importorskip("onnxruntime")
    model, (x, *_) = real(name)
    session = runtime.InferenceSession(model.proto.SerializeToString())
    ours = wb.run_model(model, x)
    for output, theirs in zip(model.outputs, session.run(None, {model.inputs[0]: x}), strict=True):
        # onnxruntime's sigmoid holds an absolute error of one ulp of 1, and two of YuNet's stay near 0.
        assert (
            relative_l2(ours[output], theirs) < 1e-4 or np.abs(ours[output] - theirs).max() < 2**-22
        )


@pytest.mark.full
@pytest.mark.parametrize("size", [64, 416])
def test_the_int8_model_agrees_with_ncnn_layer_by_layer(real, size):
    model, (x, *_) = real("nanodet")
    # Unpacked, since ncnn's packed depthwise kernel dequantises with an approximate reciprocal.
    trace = wb.trace(model, x[:, :size, :size], precision="fp32", backend="ncnn", pack=1)
    assert {row.verdict for row in trace.rows[1:]} <= {"pass", "warn"}, trace
    assert sum(row.precision == "int8" for row in trace) > 100
    assert max(row.own_error for row in trace) < 0.05


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["det1", "det2", "det3", "ultraface", "svtr", "svtr.onnx", "yunet.onnx"]
)
def test_the_kernels_agree_with_the_reference(real, kernels, name):
    model, inputs = real(name)
    assert (
        error(wb.run_model(model, inputs[:1]), wb.run_model(model, inputs[:1], kernels, pack=4))
        < 1e-4
    )


@pytest.mark.parametrize("name", NCNN)
def test_emulated_bf16_predicts_ncnn_within_a_factor_of_two(real, name):
    model, inputs = real(name)
    if name in ("det2", "det3"):  # with two to ten outputs, one error is a matter of luck
        inputs = [np.roll(x, shift, (1, 2)) for x in inputs for shift in range(8)]
    else:
        inputs = inputs[:1]
    exact = wb.run_model(model, inputs, precision="fp64")
    emulated, actual = (
        error(exact, wb.run_model(model, inputs, each, precision="bf16s"))
        for each in ("reference", "ncnn")
    )
    assert 0.5 < emulated / actual < 2


@pytest.mark.parametrize("name", NCNN)
def test_a_saved_plan_halves_the_error_on_ncnn(real, name, tmp_path):
    model, inputs = real(name)
    inputs = inputs[:1]
    exact = wb.run_model(model, inputs, precision="fp64")

    def on_ncnn(keep):
        model.save(tmp_path / "ends.param", keep)
        return error(
            exact,
            wb.run_model(wb.load_model(tmp_path / "ends.param"), inputs, "ncnn", precision="bf16s"),
        )

    target = on_ncnn(()) / 2
    plan = wb.plan(model, inputs, precision="bf16s", target=target, backend="ncnn")
    assert on_ncnn(plan.keep) == pytest.approx(plan.error)
    assert plan.error <= target
    assert name != "ultraface" or len(plan.keep) <= 5
    names = [node.name for node in model.nodes[1:]]
    for count in range(1, len(plan.keep)):
        assert min(on_ncnn(names[:count]), on_ncnn(names[-count:])) > target


@pytest.mark.full
def test_an_onnx_plan_holds_in_onnxruntimes_converter(real, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model, (x,) = real("svtr.onnx")
    x = x * 100  # the squares in its first norm overflow
    plan = wb.plan(model, x, precision="fp16s", target=0.01)
    wb.save_model(model, tmp_path / "named.onnx", plan=plan)

    def converted_error(keep):
        half = convert_float_to_float16(
            onnx.load(tmp_path / "named.onnx"), keep_io_types=True, node_block_list=list(keep)
        )
        # Not onnxruntime's own session: it computes float16 nodes in float32, which hides overflow.
        onnx.save(half, tmp_path / "half.onnx")
        runtime.InferenceSession(tmp_path / "half.onnx")
        with np.errstate(all="ignore"):
            (y,) = onnx.reference.ReferenceEvaluator(sorted_model(half)).run(
                None, {model.inputs[0]: x}
            )
        return relative_l2(wb.run_model(model, x)[model.outputs[0]], y)

    def sorted_model(proto):
        from onnxruntime.transformers.onnx_model import OnnxModel

        # The converter leaves a pair of casts between two blocked nodes, which runtimes drop.
        OnnxModel(proto).remove_cascaded_cast_nodes()
        OnnxModel(proto).topological_sort()
        return proto

    assert len(plan.keep) < 30
    assert not converted_error(()) < 0.1
    assert converted_error(plan.keep) < 0.01


@pytest.mark.full
def test_every_graph_loads_with_the_shapes_that_ncnn_recorded(models):
    from workbench.files.ncnn_param import SHAPE_HINTS, read_lines
    from workbench.layers.registry import POST_PROCESSORS
    from workbench.models.load import samples

    def hinted(line):
        hints = np.reshape(line.values[SHAPE_HINTS], (len(line.tops), -1))
        return [tuple(hint[1 : 1 + hint[0]][::-1]) for hint in hints]

    compared = 0
    for path in sorted((models / "ncnn_graphs").glob("*.param")):
        lines = list(read_lines(path).values())
        first = next(line for line in lines if line.layer == "Input")
        if path.stem.startswith(("vgg", "alex", "vision")) or SHAPE_HINTS not in first.values:
            continue  # hundreds of megabytes of weights, or nothing to compare with
        priors = {"mbox_priorbox"}
        ends = [
            blob
            for line in lines
            if "DetectionOutput" in line.layer
            for blob in line.bottoms
            if blob not in priors
        ]
        model = wb.load_model(path, seed=0, outputs=ends or None)
        (sample,) = samples(model, np.zeros(hinted(first)[0]))
        shapes = model.shapes({name: x.shape for name, x in sample.items()})
        for line in lines:
            if (
                SHAPE_HINTS in line.values
                and line.tops[0] in shapes
                and line.layer not in POST_PROCESSORS
            ):
                assert [shapes[blob] for blob in line.tops] == hinted(line), (path.name, line.name)
                compared += 1
    assert compared > 2000


@pytest.mark.parametrize(
    "backend", [("ncnn", "bf16s"), full(("ncnn-vulkan", "fp16s")), full(("ncnn-vulkan", "fp16a"))]
)
def test_a_trace_of_a_saved_plan_gives_what_ncnn_does(real, tmp_path, backend):
    backend, precision = backend
    if backend not in [each.name for each in wb.devices()]:
        pytest.skip("no Vulkan device")
    model, (x, *_) = real("ultraface" if backend == "ncnn" else "det1")
    exact = [wb.run_model(model, x, precision="fp64")]
    if backend == "ncnn":
        model.save(tmp_path / "kept.param", ["245", "247", "250", "251"])
    else:
        target = 0.6 * error(exact, wb.run_model(model, [x], backend, precision=precision))
        plan = wb.plan(model, x, precision=precision, target=target, backend=backend)
        wb.save_model(model, tmp_path / "kept.param", plan=plan)
    saved = wb.load_model(tmp_path / "kept.param")
    real_error = error(exact, wb.run_model(saved, [x], backend, precision=precision))
    if backend == "ncnn":
        assert wb.trace(saved, x, precision=precision).error == pytest.approx(real_error, rel=0.15)
    else:
        assert 0 < len(plan.keep) < plan.layers and real_error == pytest.approx(plan.error)
