"""MNN and onnxruntime as back ends: what they run, that it means what ncnn's does, and the audit."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from workbench.backends.choose import call
from workbench.backends.engines.translated import TRANSLATIONS
from workbench.cli import main
from workbench.layers.registry import records
from workbench.testcases.variations import varied, with_each_choice

pytest.importorskip("onnx")
PAGE = (Path(__file__).parents[2] / "docs" / "engines.md").read_text("utf-8")
ROW = re.compile(r"^\| \*\*(.*?)\.\*\*.* \| (.*) \| `(.*)` \|$", re.M)  # title, operators, replay
ENGINES = {"mnn": "MNN", "onnxruntime": "onnxruntime"}
NEED_INFINITIES = {"Convolution", "Deconvolution", "ReLU", "LRN"}
PACKED = {"mnn": 4, "onnxruntime": 16}
CONV = wb.case("Convolution", (16, 13, 11), num_output=24, kernel_w=3, pad_left=1, bias_term=1)


def device(engine):
    report = wb.check(wb.case("ReLU", (4,)), engine, probe=False)
    if report.verdict == "skip":
        pytest.skip(report.findings[0].message)
    return report.ran.device


@pytest.fixture(params=ENGINES)
def engine(request):
    device(request.param)
    return request.param


def section(engine):
    """The manual's faults, if they are those of the installed version."""
    version, text = re.search(
        rf"## Faults in ({ENGINES[engine]} \S+)\n(.*?)(?=\n## |\Z)", PAGE, re.S
    ).groups()
    if not device(engine).startswith(f"{version},"):
        pytest.skip(f"the faults listed are those of {version}")
    return text


def listed_operators(engine):
    return {name for _, names, _ in ROW.findall(section(engine)) for name in names.split(", ")}


def assert_agrees(engine, cases, listed, **options):
    """A failure must run an operator whose fault is in the manual."""
    reports = wb.sweep(cases, engine, pack=[1, PACKED[engine]], memory=None, **options)
    for report in reports:
        ran = report.ran.operators if report.ran else [report.case.layer]
        assert not report.failed or listed & set(ran), report
    return reports


def test_every_layer_is_translated_but_those_about_layouts():
    assert records().keys() - TRANSLATIONS.keys() == {"CopyBuffer", "Packing"}


def test_the_first_sample_of_each_layer_passes(engine):
    cases = [wb.cases(layer)[0] for layer in TRANSLATIONS]
    reports = wb.sweep(cases, engine, pack=PACKED[engine], probe=False, memory=None)
    others = {each.case.layer: each.verdict for each in reports if each.verdict != "pass"}
    assert others == ({"Cast": "skip"} if engine == "mnn" else {})


@pytest.mark.full
@pytest.mark.parametrize("layer", TRANSLATIONS)
def test_a_translation_means_what_the_layer_does(engine, layer):
    samples, rng = wb.cases(layer), np.random.default_rng(0)
    neighbours = [varied(each, rng) for each in itertools.islice(itertools.cycle(samples), 20)]
    ties = [each.replace(data="ties") for each in (*samples, *with_each_choice(samples))]
    listed = listed_operators(engine) - NEED_INFINITIES
    reports = assert_agrees(engine, samples + neighbours + ties, listed, probe=False)
    assert any(each.verdict == "pass" for each in reports)


@pytest.mark.parametrize(
    "case",
    [
        wb.case("UnaryOp", np.arange(-3.5, 4, 0.5), op_type=18),  # ties go to even
        wb.case("Elemwise", [-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5], mode="ROUND"),  # and away
        wb.case("Quantize", [-200.0, -2.5, 0.5, 126.5], weights={"scale_data": [1.0]}),
        wb.case("BinaryOp", (5, 5), (5,), op_type=1),  # the vector goes down the rows
        wb.case("Gemm", (3, 4), (4, 5), (5,), alpha=2.0),  # alpha scales C too
        wb.case("Pooling", (4, 5, 6), pooling_type=1, kernel_w=2, pad_mode=2),  # it counts padding
        # ONNX divides a coordinate by 4 / 14, which rounds, and ncnn multiplies it by 3.5.
        wb.case("Interp", (1, 14, 3), resize_type=2, output_height=4, output_width=67),
        wb.case("LRN", (6, 2, 2), local_size=4),  # an even window leans backwards
        wb.case("Deconvolution", (2, 3, 3), num_output=2, kernel_w=2, output_pad_right=3),
        wb.case("SDPA", (1, 2, 4), (1, 3, 4), (1, 3, 4), [[-np.inf] * 3, [0, 0, 0]], attn_mask=1),
    ],
    ids=lambda case: case.layer,
)
def test_a_convention_is_not_a_fault(engine, case):
    report = wb.check(case, engine, probe=False)
    assert report.verdict == "pass", report


@pytest.mark.parametrize(
    ("kernel", "size", "algorithm"),
    [
        (3, (32, 36, 36), "Winograd8"),
        *((k, (32, 20, 20), "Winograd8") for k in (2, 4, 5, 7)),
        (1, (512, 32, 32), "Strassen"),
    ],
)
@pytest.mark.full
def test_mnns_fast_convolutions_pass_and_a_slip_among_their_noise_does_not(kernel, size, algorithm):
    device("mnn")
    case = wb.case("Convolution", size, num_output=max(48, size[0]), kernel_w=kernel, data="sparse")
    report = wb.check(case, "mnn", pack=4, memory=None)
    assert (report.verdict, report.arithmetic.algorithm) == ("pass", algorithm), report
    assert wb.judge(case, report.actual[0] * 1.05, precision=report.arithmetic).failed


def test_mnns_winograd_switch_changes_what_runs():
    device("mnn")
    on, off = (wb.check(CONV, wb.backend("mnn", winograd=w), probe=False) for w in (True, False))
    assert (on.verdict, off.verdict, off.arithmetic.algorithm) == ("pass", "pass", "direct")
    assert on.relative_error > 2 * off.relative_error
    assert 'wb.backend("mnn", winograd=False)' in off.replay


def test_mnns_report_says_what_ran():
    device("mnn")
    relu = wb.case("ReLU", (6, 2, 2))
    assert [wb.check(relu, "mnn", pack=pack).ran.pack for pack in (1, 4)] == [1, 4]
    report = wb.check(CONV, wb.backend("mnn", mode="high"), probe=False)
    assert (report.ran.pack, report.ran.operators) == (4, ("Convolution",))
    assert "ran as pack 4" in report.headline and "precision mode high" in str(report)
    assert not call(report.backend, lambda: any("MNN.tools" in name for name in sys.modules))[0]


def test_onnxruntimes_report_says_what_ran():
    device("onnxruntime")
    case = CONV.replace(activation_type=1)
    plain = wb.check(case, wb.backend("onnxruntime", optimization="none"), pack=16, probe=False)
    assert (plain.ran.pack, plain.ran.operators) == (1, ("Conv", "Relu"))
    assert 'optimization="none"' in plain.replay
    assert wb.check(case, "onnxruntime", probe=False).ran.operators == ("FusedConv",)
    blocked = wb.check(case, "onnxruntime", pack=16, probe=False)
    assert blocked.ran.pack in (8, 16) and "ReorderOutput" in blocked.ran.operators
    half = wb.check(case, "onnxruntime", precision="fp16s", probe=False)
    assert (half.verdict, half.ran.precision) == ("pass", "fp16s") and half.relative_error > 1e-5
    assert wb.check(case, "onnxruntime", precision="int8", probe=False).verdict == "pass"


@pytest.mark.parametrize(
    ("engine", "case", "options", "words"),
    [
        ("mnn", CONV, {"pack": 8}, "NC4HW4"),
        ("mnn", CONV, {"precision": "fp16s"}, "fp16a"),
        ("mnn", CONV, {"precision": "int8"}, "ConvInteger"),
        ("mnn", CONV, {"rounding": "truncate"}, "rounding"),
        ("mnn", wb.case(np.negative, np.ones(3)), {}, "no layer"),
        ("onnxruntime", CONV, {"pack": 4}, "cannot be held to 4"),
        ("onnxruntime", CONV, {"precision": "fp16a"}, "fp16s"),
        ("onnxruntime", CONV, {"precision": "bf16s"}, "NOT_IMPLEMENTED"),
        ("onnxruntime", wb.case("Elemwise", (3,), mode="LOG1P"), {}, "no operator Log1p"),
        (wb.backend("onnxruntime", provider="Nope"), CONV, {}, "CPUExecutionProvider"),
    ],
)
def test_what_an_engine_cannot_do_is_a_skip_with_its_reason(engine, case, options, words):
    device(getattr(engine, "name", engine))
    report = wb.check(case, engine, **options)
    assert report.verdict == "skip" and words in report.findings[0].message, report


def test_a_setting_is_checked():
    for name, settings in (
        ("mnn", {"mode": "fast"}),
        ("onnxruntime", {"optimization": 2}),
        ("mnn", {"provider": "CPU"}),
    ):
        with pytest.raises(wb.WorkbenchError, match=next(iter(settings))):
            wb.backend(name, **settings)


def test_a_report_is_saved_with_its_operators(engine, tmp_path):
    report = wb.check(wb.case("TanH", (4,)), engine, probe=False)
    wb.save(report, tmp_path / "report.wb")
    assert wb.load(tmp_path / "report.wb").ran.operators == ("Tanh",)


def relative(expected, actual):
    return max(np.linalg.norm(y - actual[k]) / np.linalg.norm(y) for k, y in expected.items())


@pytest.fixture
def onnx_model(tmp_path):
    import onnx.parser

    text = """<ir_version: 8, opset_import: ["": 17]> net (float[1, 2, 3] x) => (float[1, 2, 3] y)
        <float[1] k = {1.7}, int64 axis = {1}> { a = Mul(x, k) b = Softmax(a) y = CumSum(b, axis) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_onnxruntime_runs_a_model_whole(onnx_model):
    device("onnxruntime")
    x = np.linspace(-1, 1, 6).reshape(1, 2, 3)
    for outputs in (None, ["b"]):
        model = wb.load_model(onnx_model, outputs=outputs)
        exact = wb.run_model(model, x)
        assert relative(exact, wb.run_model(model, x, "onnxruntime")) < 1e-6
    model = wb.load_model(onnx_model)
    assert (
        1e-6
        < relative(wb.run_model(model, x), wb.run_model(model, x, "onnxruntime", precision="fp16s"))
        < 2e-3
    )
    with pytest.raises(wb.KernelError, match="fp32 or fp16s"):
        wb.run_model(model, x, "onnxruntime", precision="bf16s")


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NC4HW4"])
def test_mnn_runs_a_file_of_its_own_whole(layout, tmp_path):
    device("mnn")
    path = str(tmp_path / "net.mnn")

    def write():
        from MNN import expr

        x = expr.placeholder([1, 3, 2, 5], getattr(expr, layout))
        y = expr.square(expr.relu(x))
        x.name, y.name = "x", "y"
        expr.save([y], path)

    call(wb.backend("mnn"), write)
    model, x = wb.load_model(path), np.arange(-9.0, 21).reshape(1, 3, 2, 5)
    np.testing.assert_array_equal(wb.run_model(model, x, "mnn")["y"], np.maximum(x, 0) ** 2)
    with pytest.raises(wb.WorkbenchError, match="must be"):
        wb.run_model(model, x[0], "mnn")
    for use in (wb.run_model, wb.trace):
        with pytest.raises(wb.WorkbenchError, match="only runs whole"):
            use(model, x)


def test_a_damaged_mnn_file_is_refused(tmp_path):
    device("mnn")
    (tmp_path / "net.mnn").write_bytes(b"no model" * 9)
    with pytest.raises(wb.WorkbenchError, match=r"net\.mnn.*MNN cannot load it"):
        wb.load_model(tmp_path / "net.mnn")


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("onnx_ultraface_rfb320/version-RFB-320.onnx", (1, 3, 240, 320)),
        ("ncnn_ultraface_rfb320/RFB-320.param", (3, 240, 320)),
    ],
)
def test_a_real_model_runs(engine, name, shape, models):
    model, x = wb.load_model(models / name), np.random.default_rng(0).uniform(-1, 1, shape)
    assert relative(wb.run_model(model, x), wb.run_model(model, x, engine)) < 1e-4


def audited(engine, layers, tmp_path, capsys):
    options = ["--variations", "0", "--json", "--html", str(tmp_path / "audit.html")]
    status = main(["audit", engine, *options, "--layer", *layers])
    faults = json.loads(capsys.readouterr().out)["faults"]
    assert status == bool(faults)
    assert all(eval(fault["replay"], {"wb": wb, "np": np}).failed for fault in faults)
    return {fault["cause"]: fault["layers"] for fault in faults}


@pytest.mark.full
def test_the_audit_of_mnn_groups_by_cause_across_layers(tmp_path, capsys):
    section("mnn")
    found = audited(
        "mnn", ["UnaryOp", "ReLU", "TanH", "InnerProduct", "Convolution"], tmp_path, capsys
    )
    assert {cause: sorted(layers) for cause, layers in found.items()} == {
        "Expm1 in fp32: wrong results": ["UnaryOp"],
        "Log1p in fp32: wrong results": ["UnaryOp"],
        "ReLU in fp32: NaN from an input that is not finite": ["ReLU"],
        "Convolution, ReLU in fp32: wrong numbers from an input that is not finite": [
            "Convolution",
            "InnerProduct",
        ],
    }


@pytest.mark.full
def test_the_audit_of_onnxruntime_finds_a_fault_and_accuses_nothing_else(tmp_path, capsys):
    section("onnxruntime")
    found = audited("onnxruntime", ["LRN", "TanH", "Convolution1D"], tmp_path, capsys)
    assert found and all(cause.startswith("LRN") for cause in found)


def faults():
    for engine, name in ENGINES.items():
        text = PAGE.split(f"## Faults in {name} ")[1].split("\n## ")[0]
        start, *parts = re.search("```py\n(.*?)```", text, re.S)[1].split("\n\n# ")
        for (title, _, line), part in zip(ROW.findall(text), parts, strict=True):
            assert part.startswith(title)
            yield pytest.param(engine, line, f"{start}\n# {part}", id=f"{engine}: {title}")


@pytest.mark.parametrize(("engine", "line", "code"), list(faults()))
def test_each_listed_fault_replays(engine, line, code):
    section(engine)
    assert eval(line, {"wb": wb, "np": np}).failed


@pytest.mark.full
@pytest.mark.parametrize(("engine", "line", "code"), list(faults()))
def test_each_listed_fault_shows_with_the_engine_alone(engine, line, code):
    section(engine)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "workbench" not in code and ("assert" in code or "SIGSEGV" in code)
    assert done.returncode == (-11 if "SIGSEGV" in code else 0), done.stderr


def test_an_audits_neighbours_stay_small_though_their_inputs_broadcast():
    case, rng = wb.case("Elemwise", (32, 1, 32, 1), (1, 32, 1, 1)), np.random.default_rng(0)
    assert max(np.prod(varied(case, rng).output_shapes[0]) for _ in range(30)) < 50_000
