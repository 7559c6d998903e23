import shutil

import numba
import numpy as np
import pytest

import workbench as wb
from workbench.backends.builtin.opencl import numbered
from workbench.backends.devices.opencl_text import renumbered

CONV = wb.case("Convolution", (6, 7, 9), num_output=10, kernel_w=3, pad_left=1, bias_term=1)
TANH = wb.case("TanH", (8, 3, 5))


@pytest.mark.parametrize("layer", ["Convolution", "Softmax", "Scale"])
def test_built_in_source_is_a_working_start(layer, opencl):
    kernels = [
        wb.opencl_kernel(wb.kernel_source(layer)),
        wb.numba_kernel(wb.kernel_source(layer, "numba")),
    ]
    for report in wb.sweep(wb.cases(layer)[0], kernels, pack=16):
        assert report.verdict == "pass", report


def test_a_kernel_for_another_path_is_skipped(opencl):
    grouped = wb.case("ConvolutionDepthWise", (4, 3, 3), num_output=8, group=2, kernel_w=1)
    report = wb.check(grouped, wb.opencl_kernel(wb.kernel_source("ConvolutionDepthWise")))
    assert report.verdict == "skip"
    assert "convolution, not depthwise" in report.findings[0].message


FOREIGN = """
__kernel void helper(void) {}
__kernel void conv3x3(int2 size, int blocks, __global float4 *out, __global const float4 *in,
                      __global const float4 *filter, __global const float4 *bias, int channels) {
    const int w = get_global_id(0), h = get_global_id(1), o = get_global_id(2);
    if (w >= size.x) return;
    float4 sum = bias[o];
    for (int tap = 0; tap < TAPS; tap++) {
        const int y = h + tap / 3 - 1, x = w + tap % 3 - 1;
        if (x < 0 || y < 0 || x >= size.x || y >= size.y) continue;
        for (int c = 0; c < channels; c++)
            sum += ((__global const float *)(in + (c / 4 * size.y + y) * size.x + x))[c % 4]
                 * filter[(tap * channels + c) * blocks + o];
    }
    out[(o * size.y + h) * size.x + w] = sum;
}
"""


def foreign(taps):
    def padded(array):
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % 4)])

    return wb.opencl_kernel(
        FOREIGN,
        name="conv3x3",
        weights=lambda k: {
            "filter": padded(k.weights["weight_data"].transpose(2, 3, 1, 0)),
            "bias": padded(k.weights["bias_data"]),
        },
        args=lambda k: [
            (k.x.w, k.x.h),
            k.y.blocks,
            k.y,
            k.x,
            k.weights["filter"],
            k.weights["bias"],
            k.x.c,
        ],
        global_size=lambda k: (-(-k.y.w // 4) * 4, k.y.h, k.y.blocks),
        local_size=(4, 1, 1),
        build_options=[f"-DTAPS={taps}"],
    )


def test_a_kernel_from_another_engine_runs_unchanged(opencl):
    assert wb.check(CONV, foreign(9), pack=4, pad_channels=True).verdict == "pass"
    report = wb.check(CONV, foreign(8), pack=4, pad_channels=True)
    assert "tap h=2, tap w=2 is dropped" in report.findings[0].message


def test_a_kernel_that_gets_only_the_input_runs_in_place(opencl):
    source = "kernel void f(global float *x) { x[get_global_id(0)] = tanh(x[get_global_id(0)]); }"
    kernel = wb.opencl_kernel(source, args=lambda k: [k.x], global_size=lambda k: k.x.c * k.x.cstep)
    assert wb.check(TANH, kernel).verdict == "pass"


def test_an_operator_of_ones_own(opencl):
    source = """
    __kernel void gate(INPUT(x), INPUT(x1), OUTPUT(y), const Params p) {
        const int i = get_global_id(1) * y_shape.cstep + get_global_id(0);
        store(y, i, load(x, i) * sin(load(x1, i)) * p.gain);
    }"""
    case = wb.case(
        "Gate", (8, 3, 5), (8, 3, 5), gain=2.0, reference=lambda a, b, gain: a * np.sin(b) * gain
    )
    assert wb.check(case, wb.opencl_kernel(source), pack=4, precision="fp16s").verdict == "pass"
    assert wb.check(
        case, wb.opencl_kernel(source.replace("sin", "tanh")), pack=4, precision="fp16s"
    ).failed


def test_a_compile_error_has_the_users_line_number(opencl):
    source = wb.kernel_source("TanH").replace("const vec value", "const vec = ")
    line = next(n for n, text in enumerate(source.splitlines(), 1) if "const vec = " in text)
    report = wb.check(TANH, wb.opencl_kernel(source))
    assert report.verdict == "crash"
    assert f"kernel.cl:{line}:" in report.log


def test_nvidias_log_isrenumbered():
    source = "// two lines\n// before\n" + numbered("fine\noops")
    log = renumbered("<kernel>:5:1: error\n<kernel>:2:4: note", source)
    assert log == "kernel.cl:2:1: error\n<kernel>:2:4: note"


NVIDIA_LOG = """<kernel>:5:2: error: array subscript is not an integer
 load(x, x);
 ^       ~
<kernel>:2:24: note: expanded from macro 'load'
#define load(t, index) JOIN(t##_format, _load)(t, index)
                       ^                          ~~~~~
note: (skipping 1 expansions in backtrace; use -fmacro-backtrace-limit=0 to see all)
<kernel>:1:24: note: expanded from macro 'VLOAD'
#define VLOAD(i, p) (p)[i]
                       ^~
<kernel>:6:2: error: expected expression"""


def test_a_log_does_not_go_into_our_macros(opencl):
    lines = renumbered(NVIDIA_LOG, "// two lines\n// before\n" + numbered("")).splitlines()
    assert [line[:12] for line in lines[::3]] == ["kernel.cl:2:", "kernel.cl:3:"]
    kernel = wb.opencl_kernel("kernel void f(INPUT(x), OUTPUT(y)) { load(x, x); }")
    log = wb.check(TANH, wb.backend(kernel, device=opencl.device)).log
    assert "kernel.cl:1:" in log and "Spelling" not in log and "#define" not in log


def test_printf_comes_back(opencl):
    source = wb.kernel_source("TanH").replace(
        "store(y", 'if (position + block == 0) printf("c=%d\\n", x_shape.c); store(y'
    )
    assert wb.check(TANH, wb.opencl_kernel(source)).log == "c=8\n"


def test_an_endless_kernel_is_stopped(opencl):
    source = "kernel void f(volatile global float *y) { while (y[0] != 1) y[0] = 2; }"
    kernel = wb.backend(
        wb.opencl_kernel(source, args=lambda k: [k.y]), timeout=1, device="Portable"
    )
    assert "out of time" in wb.check(TANH, kernel).findings[0].message


def test_mistakes_in_the_call_are_named(opencl):
    source = "kernel void f(global float *y, int n) {}"
    for args, words in ((None, "takes 2 arguments"), (lambda k: [k.y, b"1"], "Argument 1")):
        assert words in wb.check(TANH, wb.opencl_kernel(source, args=args)).findings[0].message
    with pytest.raises(wb.WorkbenchError, match="helper, conv3x3"):
        wb.opencl_kernel(FOREIGN)


def test_a_numba_kernel_on_plain_arrays_follows_its_helpers():
    def made(function):
        helper = numba.njit(lambda v: function(v))

        @numba.njit
        def loop(x, y):
            for i in range(len(y)):
                y[i] = helper(x[i])

        return wb.numba_kernel(loop, args=lambda k: [k.x, k.y])

    assert [wb.check(TANH, made(f), pack=4).verdict for f in (np.sin, np.tanh)] == ["fail", "pass"]


def test_a_numba_typing_error_is_a_crash():
    report = wb.check(
        TANH, wb.numba_kernel("def f(y):\n    y[0] = missing\n", args=lambda k: [k.y])
    )
    assert (report.verdict, "missing" in report.log) == ("crash", True)


needs_oclgrind = pytest.mark.skipif(
    not shutil.which("oclgrind"), reason="Oclgrind is not installed"
)


@needs_oclgrind
@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (
            "block * x_shape.cstep + position",
            "block * x_shape.cstep + position + 9",
            "out_of_bounds",
        ),
        (
            "block * y_shape.cstep + position",
            "block * y_shape.cstep + position / 2",
            "nondeterministic",
        ),
    ],
)
def test_oclgrind_gives_the_source_line(old, new, kind):
    source = wb.kernel_source("TanH").replace(old, new)
    report = wb.check(TANH, wb.opencl_kernel(source), pack=4, memory="oclgrind")
    assert report.verdict == "fail", report
    assert any(each.kind == kind and new in each.message for each in report.findings), report


@needs_oclgrind
def test_oclgrind_passes_a_correct_kernel(opencl):
    assert wb.check(CONV, opencl, pack=4, precision="fp16s", memory="oclgrind").verdict == "pass"
    assert wb.check(CONV, "numba", memory="oclgrind").verdict == "skip"


@pytest.mark.parametrize(("over_read", "verdict"), [(0, "pass"), (1, "fail")])
def test_a_kernel_may_count_on_aligned_buffers_but_not_on_room_after(opencl, over_read, verdict):
    source = """
    kernel void relu(volatile global const float *x, global float *y, int n, int over_read) {
        const int i = get_global_id(0);
        if (i < n / 4) ((global float4 *)y)[i] = fmax(((global const float4 *)x)[i], 0.0f);
        else for (int j = 4 * i; j < n; j++) y[j] = fmax(x[j], 0.0f);
        x[(n - 1) + 16 * over_read];
    }"""
    kernel = wb.opencl_kernel(source, args=lambda k: [k.x, k.y, 33, over_read], global_size=9)
    assert (
        wb.check(wb.case("ReLU", (33,)), wb.backend(kernel, device="Portable")).verdict == verdict
    )


def test_an_operators_names_are_its_own(opencl):
    source = """
    kernel void f(INPUT(x), OUTPUT(y), const Params p) {
        put(y, get_global_id(1), get(x, get_global_id(1)) * p.operation + p.work);
    }"""
    numbers = {"operation": 2, "work": np.float32(0.5)}
    case = wb.case(
        "Mine", (8,), **numbers, reference=lambda x, operation, work: x * operation + work
    )
    assert wb.check(case, wb.opencl_kernel(source)).verdict == "pass"
    case = wb.case("Mine", (8,), weights={"y": np.ones(8)}, reference=lambda x, y: x * y)
    assert "'y' cannot be a name" in wb.check(case, wb.opencl_kernel(source)).findings[0].message


DEPTHWISE = wb.case(
    "ConvolutionDepthWise", (12, 9, 10), num_output=12, group=12, kernel_w=3, pad_left=1
)
FIRST_DRAFT = """
kernel void depthwise(global const float4 *x, global const float4 *w, global float4 *y, int2 size) {
    const int i = get_global_id(0), block = get_global_id(1);
    float4 sum = 0;
    for (int tap = 0; tap < 9; tap++) {
        const int2 at = (int2)(i % size.x + tap % 3 - 1, i / size.x + tap / 3 - 1);
        if (all(at >= 0) && all(at < size))
            sum += x[(block * size.y + at.y) * size.x + at.x] * w[block * 9 + tap];
    }
    y[block * size.x * size.y + i] = sum;
}"""


def drafted(source=FIRST_DRAFT, **keywords):
    return wb.opencl_kernel(
        source, args=lambda k: [k.x, k.weights["weight_data"], k.y, (k.x.w, k.x.h)], **keywords
    )


def test_weights_that_were_left_unpacked_are_named_even_beside_another_fault(opencl):
    for source in (FIRST_DRAFT, FIRST_DRAFT.replace("all(at >= 0)", "at.x > 0 && at.y >= 0")):
        finding = wb.check(DEPTHWISE, drafted(source), pack=4).findings[0]
        assert finding.kind == "layout" and "weight_data read as packed by 4" in finding.message


def test_a_kernel_is_not_blamed_for_what_it_was_not_written_for(opencl):
    def packed(k):
        return k.weights["weight_data"].reshape(-1, 4, 9).transpose(0, 2, 1)

    kernel = drafted(weights=packed, global_size=lambda k: (k.y.size, k.y.c // 4))
    assert wb.check(DEPTHWISE, kernel, pack=4).verdict == "pass"
    narrow = wb.check(DEPTHWISE, kernel, pack=4, precision="bf16s")
    assert narrow.verdict == "skip" and "float4*, but input 0 is bfloat16" in str(narrow)
    assert "only for pack 4" in str(wb.check(DEPTHWISE, kernel, pack=1))


ROW_MAJOR = """
kernel void center(global const float4 *x, global float4 *y, int quads) {
    const int row = get_global_id(0) * quads;
    float4 sum = 0;
    for (int i = 0; i < quads; i++) sum += exp(x[row + i]);
    for (int i = 0; i < quads; i++) y[row + i] = exp(x[row + i]) / (sum.x + sum.y + sum.z + LAST);
}"""


@pytest.mark.parametrize(("last", "pack"), [("0", 1), ("sum.w", 8)])
def test_a_row_major_kernel_with_vectors_is_not_told_to_pack(opencl, last, pack):
    kernel = wb.opencl_kernel(
        ROW_MAJOR.replace("LAST", last),
        args=lambda k: [k.x, k.y, k.x.w // 4],
        global_size=lambda k: k.x.c,
    )
    report = wb.check(wb.case("Softmax", (8, 16), axis=1), kernel, pack=pack)
    assert report.failed and "pack=4" not in str(report)


def test_a_flat_kernel_that_drops_its_tail_is_not_told_to_pack(opencl):
    source = "kernel void f(global float4 *x) { x[get_global_id(0)] = tanh(x[get_global_id(0)]); }"
    kernel = wb.opencl_kernel(
        source, args=lambda k: [k.x], global_size=lambda k: k.x.blocks * k.x.pack * k.x.size // 4
    )
    case = wb.case("TanH", (3, 7))
    assert wb.check(case, kernel, pack=4, pad_channels=True).verdict == "pass"
    report = wb.check(case, kernel)
    assert report.failed and "pack=4" not in str(report)
