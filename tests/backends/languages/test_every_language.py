"""What holds in each language, on one RMS norm."""

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb
from benchmarks.language_faults import (
    FUNCTION,
    LANGUAGE_FAULTS,
    LAYER,
    PRECISIONS,
    SOURCES,
    arguments,
    kernel,
    reference,
)
from workbench.backends.process.worker import WORKER

COMPILED = ["c", pytest.param("neon", marks=pytest.mark.full), "glsl", "cuda"]
QUICK = ("c: the sum starts at 1", "neon: the sum has no tail", "glsl: a store starts at -1")


@pytest.fixture(params=COMPILED)
def language(request, needs):
    needs(request.param)
    return request.param


def test_it_passes_a_layer_and_a_function_at_each_pack_and_precision(language):
    sweep = wb.sweep(
        [LAYER, FUNCTION], kernel(language), pack=[1, 4], precision=["fp32", "fp16s", "bf16s"]
    )
    for report in sweep:
        is_meant = report.options.precision in PRECISIONS[language]
        is_meant &= language != "neon" or report.options.pack == 1
        assert report.verdict == ("pass" if is_meant else "skip"), report


@pytest.mark.full
def test_it_is_tried_at_other_sizes(language):
    tensors = wb.tensor("B N", "float16"), wb.tensor("N", "float16")
    report = wb.assert_matches(
        kernel(language), reference, *tensors, sizes={"B": 4, "N": 64}, eps=1e-3
    )
    assert "other sizes" in str(report)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(x, marks=[pytest.mark.full] * (x.name not in QUICK), id=x.name)
        for x in LANGUAGE_FAULTS
    ],
)
def test_a_fault_is_named(fault, needs):
    needs(fault.language)
    report = fault.check(fault.kernel(), fault.precisions[0])
    assert report.failed and report.findings[0].kind == fault.kind, report


def test_a_compile_error_has_the_users_line(language):
    source = SOURCES[language].replace("const float scale =", "const float scale = mistyped *")
    line = source[: source.index("mistyped")].count("\n") + 1
    report = wb.check(LAYER, kernel(language, source), precision="fp16s")
    assert report.verdict == "crash" and f"{report.backend.file}:{line}:" in report.log, report


@pytest.mark.full
def test_a_failure_becomes_a_test(language, tmp_path):
    faulty = kernel(language, SOURCES[language].replace("+ eps", "+ 1"))
    wb.check(LAYER, faulty, precision="fp16s").to_test(tmp_path / "test_it.py")
    names = {"__name__": "__main__"}
    exec((tmp_path / "test_it.py").read_text(), names)
    with pytest.raises(AssertionError, match="FAIL"):
        names["test_rmsnorm"]()


@pytest.mark.parametrize(
    ("language", "rest"),
    [("c", ""), ("glsl", ", global_size=8"), ("cuda", ", grid=8, block=64, shared=256")],
)
def test_it_has_a_cell_magic(language, rest, needs):
    needs(language)
    shell = InteractiveShell(user_ns={"case": LAYER, "arguments": arguments})
    wb.load_ipython_extension(shell)
    settings, source = f"args=arguments, flags='-Dreal=float'{rest}", SOURCES[language]
    assert shell.run_cell(f"%%{language} mine case, {settings}\n{source}").result.verdict == "pass"
    assert shell.run_cell(f"%%{language} mine {settings}\n{source}").success
    source = source.replace("sum = 0", "sum = oops")
    error = shell.run_cell(f"%%{language} mine {settings}\n{source}").error_in_exec
    assert f":{source[: source.index('oops')].count(chr(10)) + 2}:" in str(error)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: wb.c_kernel(3, args=arguments), "not int"),
        (lambda: wb.c_kernel("missing.cpp", args=arguments), "is not a file"),
        (lambda: wb.c_kernel("", args=[1]), "must be a function"),
        (lambda: wb.c_kernel("", args=None), "args= must say"),
        (lambda: wb.c_kernel("", args=arguments, target="arm"), "aarch64"),
        (lambda: wb.cuda_kernel("", args=arguments, include="no/such"), "not a folder"),
        (lambda: wb.glsl_kernel("", args=arguments, padding="zeros"), "Did you mean 'zero'"),
    ],
)
def test_a_mistake_in_the_call_is_named(call, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        call()


@pytest.mark.parametrize(
    ("language", "words"), [("c", "apt install g++"), ("neon", "qemu-user"), ("glsl", "install")]
)
@pytest.mark.full
def test_without_its_tools_it_says_what_to_install(language, words, monkeypatch):
    WORKER.stop()
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    report = wb.check(LAYER, kernel(language))
    WORKER.stop()
    assert report.verdict == "skip" and words in report.findings[0].message


HALVES = """#include <arm_neon.h>
void halves(const _Float16 *a, const _Float16 *b, _Float16 *y, int n) {
    for (int i = 0; i < n; i += 8) {
        const float16x8_t u = vld1q_f16((const __fp16 *)a + i), v = vld1q_f16((const __fp16 *)b + i);
        vst1q_f16((__fp16 *)y + i, vaddq_f16(vmulq_f16(u, v), u));
    }
}"""


@pytest.mark.full
def test_half_arithmetic_has_the_bits_of_a_real_processor(needs, opencl):
    """Our fp16a, and `half` on a device without it, against aarch64's own instructions."""
    needs("neon")
    random = np.random.default_rng(0)
    a, b = (random.normal(size=(2, 4096)) * 2.0 ** random.integers(-14, 6, (2, 4096))).astype("f2")
    case = wb.case("Mine", a.astype("f4"), b.astype("f4"), reference=lambda a, b: a * b + a)

    def args(k):
        return [*k.inputs, k.y, k.y.numel]

    real = wb.c_kernel(HALVES, args=args, flags="-ffp-contract=off", target="aarch64")
    ours = """kernel void f(INPUT(x), INPUT(x1), OUTPUT(y), const Params p) {
        const int i = get_global_id(1);
        store(y, i, R(R(load(x, i) * load(x1, i)) + load(x, i)));
    }"""
    theirs = """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
    #pragma OPENCL FP_CONTRACT OFF
    kernel void f(global half *a, global half *b, global half *y, int n) {
        const int i = get_global_id(1);
        y[i] = a[i] * b[i] + a[i];
    }"""
    (wanted,) = wb.run(case, real, precision="fp16a")
    assert (wanted != (a.astype("f4") * b + a).astype("f2")).any()  # rounding once would show
    for other in (wb.opencl_kernel(ours), wb.opencl_kernel(theirs, args=args)):
        (got,) = wb.run(case, wb.backend(other, device=opencl.device), precision="fp16a")
        assert got.tobytes() == wanted.tobytes()
    assert wb.check(case, real, precision="fp16a").verdict == "pass"


@pytest.mark.full
@pytest.mark.parametrize(
    ("op_type", "name"), [(0, "vaddq_f16"), (2, "vmulq_f16"), (3, "vdivq_f16")]
)
def test_built_in_fp16a_agrees_with_neon_on_every_half(needs, opencl, op_type, name):
    needs("neon")
    every = np.arange(1 << 16, dtype="u2").view("f2")
    a = np.where(np.isnan(every), 1, every).astype("f4")
    case = wb.case("BinaryOp", a, np.random.default_rng(0).permutation(a), op_type=op_type)
    source = HALVES.replace("vaddq_f16(vmulq_f16(u, v), u)", f"{name}(u, v)")
    real = wb.c_kernel(source, args=lambda k: [*k.inputs, k.y, k.y.numel], target="aarch64")
    (wanted,) = wb.run(case, real, precision="fp16a")
    for ours in (opencl, "numba"):
        np.testing.assert_array_equal(wb.run(case, ours, precision="fp16a")[0], wanted)


@pytest.mark.full
@pytest.mark.parametrize("language", ["c", "glsl", "opencl"])
def test_a_slow_build_does_not_count_against_the_timeout(language, needs, request):
    """Software drivers compile at the first launch. No cache of theirs has seen these numbers."""
    numbers = np.random.default_rng().random(250 if language == "glsl" else 1000)
    steps = (f"v = sin(v * {a:f}f) + x[{i} % n];" for i, a in enumerate(numbers))
    body = f"{{ float v = x[0]; if (n < 0) {{ {''.join(steps)} }} y[0] = 3 * v; }}"
    heads = {
        "c": "#include <math.h>\nvoid f(const float *x, float *y, int n)",
        "opencl": "kernel void f(global const float *x, global float *y, int n)",
        "glsl": """layout(binding = 0) buffer X { float x[]; }; layout(binding = 1) buffer Y { float y[]; };
        layout(push_constant) uniform P { int n; }; void main()""",
    }
    (request.getfixturevalue if language == "opencl" else needs)(language)
    slow = getattr(wb, f"{language}_kernel")(heads[language] + body, args=lambda k: [k.x, k.y, 1])
    report = wb.check(wb.case(lambda x: 3 * x, (1,)), wb.backend(slow, timeout=0.3))
    assert report.verdict == "pass", report
