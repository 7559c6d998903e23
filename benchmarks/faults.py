"""A catalogue of faulty kernels. Each is a built-in kernel with a small edit."""

from dataclasses import dataclass, field
from typing import Any

import workbench as wb
from workbench.reports.report import Report
from workbench.testcases.case import Case

PRECISIONS = ("fp32", "fp16s", "fp16a", "bf16s")
SHORT = ("fp16s", "bf16s")


@dataclass(frozen=True)
class Fault:
    name: str
    kind: str
    language: str
    case: Case
    edits: tuple[str, ...]  # old, new, old, new, ...
    options: dict[str, Any] = field(default_factory=dict)
    precisions: tuple[str, ...] = PRECISIONS  # those at which the edit changes the result
    verdicts: tuple[str, ...] = ("fail", "crash")  # those that count as caught

    def kernel(self) -> Any:
        source = wb.kernel_source(self.case, self.language)
        for old, new in zip(self.edits[::2], self.edits[1::2], strict=True):
            assert old in source, f"{self.name}: the kernel has no {old!r}"
            source = source.replace(old, new)
        return wb.opencl_kernel(source) if self.language == "opencl" else wb.numba_kernel(source)

    def check(self, kernel: Any, precision: str, **settings: Any) -> Report:
        return wb.check(
            self.case, kernel, precision=precision, **{"pack": 8} | self.options | settings
        )


def cl(name: str, kind: str, case: Case, *edits: str, **rest: Any) -> Fault:
    return Fault(name, kind, "opencl", case, edits, **rest)


def nb(name: str, kind: str, case: Case, *edits: str, **rest: Any) -> Fault:
    return Fault(name, kind, "numba", case, edits, **rest)


CONV = wb.case("Convolution", (16, 9, 7), num_output=24, kernel_w=3, pad_left=1, bias_term=1)
WIDE = CONV.replace(num_output=32)
DEEP = wb.case("Convolution", (256, 5, 5), num_output=16, kernel_w=3, bias_term=1)
ODD = wb.case("Convolution", (13, 6, 7), num_output=16, kernel_w=3, bias_term=1)
RELU6 = CONV.replace(activation_type=3, activation_params=(0, 6))
DEPTHWISE = wb.case(
    "ConvolutionDepthWise",
    (16, 9, 11),
    num_output=16,
    group=16,
    kernel_w=3,
    pad_left=1,
    bias_term=1,
)
AVERAGE = wb.case("Pooling", (16, 9, 9), pooling_type=1, kernel_w=3, pad_left=1)
MAXIMUM = wb.case("Pooling", (16, 8, 8), kernel_w=2, stride_w=2)
GLOBAL = wb.case("Pooling", (8, 64, 64), pooling_type=1, global_pooling=1)
SOFTMAX = wb.case("Softmax", (24, 5, 7))
ROWS = wb.case("Softmax", (16, 40), axis=1)
TANH = wb.case("TanH", (16, 5, 7))
SCALE = wb.case("Scale", (24, 5, 7), bias_term=1)
LEAKY = wb.case("ReLU", (16, 5, 7), slope=0.1)

CL_TERM = "total = R(total + value * load(weight_data, term + i));"
CL_STORE = "store(y, block * out.cstep + position,"
CL_RESULT = "activate(total, p.activation, p.alpha, p.beta)"
CL_BIAS = "vec total = load(bias_data, block);"
CL_POINT = "store(y, block * y_shape.cstep + position,"
CL_TANH = "#define OPERATION(a, b, c, d) R(tanh(a))"
NB_TERM = "total = fma(value, load(weight_data, term + i), total)"
NB_RESULT = "activate(total, p.activation, p.alpha, p.beta)"
NB_UNARY = "evaluate(operation, value, alpha, beta)"
NB_MORE = (
    "from typing import Any",
    "from typing import Any\nfrom workbench.kernels.cpu.simd import *",
)
UNPACKED = {"pack": 1}

FAULTS = [
    cl(
        "last lane of sixteen left out",
        "lane",
        WIDE,
        CL_RESULT,
        "(LANE_IDS == 15 ? (vec)0 : total)",
        options={"pack": 16},
    ),
    cl(
        "a lane takes its neighbour's weight",
        "lane",
        CONV,
        CL_TERM,
        "vec k = load(weight_data, term + i); k.s7 = k.s6; total = R(total + value * k);",
    ),
    cl("two lanes swapped", "lane", TANH, "OPERATION(value,", "OPERATION(value.s01324567,"),
    cl(
        "upper half of a pack repeats the lower",
        "lane",
        MAXIMUM,
        "position, result)",
        "position, result.s01230123)",
    ),
    nb(
        "one lane is off by 10%",
        "lane",
        DEPTHWISE,
        *NB_MORE,
        NB_RESULT,
        "where(lane_ids(y) == 2, total * 1.1, total)",
    ),
    nb(
        "one lane misses its bias",
        "lane",
        SCALE,
        *NB_MORE,
        "load(c, block)",
        "where(lane_ids(y) == 0, 0.0, load(c, block))",
    ),
    nb("no loop over the last columns", "tail", DEPTHWISE, "range(y.w)", "range(y.w // 4 * 4)"),
    nb("no loop over the last positions", "tail", TANH, "range(y.size)", "range(y.size // 4 * 4)"),
    cl(
        "the remainder has no activation",
        "tail",
        RELU6,
        CL_RESULT,
        f"(ow < out.w / 4 * 4 ? {CL_RESULT} : total)",
    ),
    cl(
        "the last partial block is zero",
        "tail",
        CONV.replace(num_output=20),
        CL_RESULT,
        "(block < out.c / PACK ? total : (vec)0)",
        options={"pad_channels": True},
    ),
    nb(
        "the odd last row reads the row above",
        "tail",
        DEPTHWISE.replace(pad_left=0),
        "h = oh * p.stride_h",
        "h = min(oh, y.h // 2 * 2 - 1) * p.stride_h",
    ),
    cl(
        "padding counted in the average",
        "border",
        AVERAGE,
        "p.count ? p.count : (ds.y - ds.x) * (hs.y - hs.x) * (ws.y - ws.x)",
        "p.kernel_h * p.kernel_w",
    ),
    cl("padding is one, not zero", "border", CONV, "(real)p.pad_value", "1.0f"),
    cl("the first column counts as padding", "border", DEPTHWISE, "w >= 0", "w > 0"),
    nb(
        "the last column counts as padding", "border", DEPTHWISE, "0 <= w < x.w", "0 <= w < x.w - 1"
    ),
    nb(
        "rows wrap around at the edge",
        "border",
        DEPTHWISE,
        "0 <= w < x.w",
        "0 <= h * x.w + w < x.size",
    ),
    cl(
        "every block takes the first block's scales",
        "broadcast",
        SCALE,
        "load(b, block)",
        "load(b, 0)",
    ),
    nb(
        "every channel takes the first one's scale",
        "broadcast",
        SCALE,
        "load(b, block)",
        "load(b, 0)",
        options=UNPACKED,
    ),
    cl(
        "the input's cstep is ignored",
        "layout",
        CONV,
        "offset(x, first_input + i, source)",
        "(first_input + i) * in.size + source",
        options=UNPACKED,
    ),
    cl(
        "a packed input is read as NCHW",
        "layout",
        CONV,
        "offset(x, first_input + i, source)",
        "(first_input + i) * in.size + source",
    ),
    nb(
        "the input is read as NHWC",
        "layout",
        CONV,
        "offset(x, first_input + i, source)",
        "source * x.c + i",
    ),
    nb(
        "the output's cstep is ignored",
        "layout",
        DEPTHWISE,
        "block * y.cstep",
        "block * y.size",
        options=UNPACKED,
    ),
    cl(
        "cstep is ignored in place",
        "layout",
        TANH,
        "x_shape.cstep",
        "x_shape.size",
        "y_shape.cstep",
        "y_shape.size",
        options=UNPACKED,
    ),
    cl(
        "the filter is transposed",
        "layout",
        DEPTHWISE,
        "kh * p.kernel_w + kw",
        "kw * p.kernel_h + kh",
    ),
    cl(
        "one tap of 2,304 is dropped",
        "term",
        DEEP,
        CL_TERM,
        f"if (i != 200 || kh != 1 || kw != 2) {CL_TERM}",
    ),
    nb(
        "one tap of 2,304 is doubled",
        "term",
        DEEP,
        NB_TERM,
        "total = fma(value * (2 if i == 77 and tap == 4 else 1), load(weight_data, term + i), total)",
    ),
    cl(
        "one tap of one channel is dropped",
        "term",
        DEEP,
        CL_TERM,
        "total = R(total + (LANE_IDS + block * PACK == 5 && (ivec)(i + 256 * (kh * 3 + kw)) =="
        " 1000 ? (vec)0 : value) * load(weight_data, term + i));",
    ),
    cl(
        "input channels past a multiple of 4 are dropped",
        "term",
        ODD,
        "i < inputs;",
        "i < inputs / 4 * 4;",
    ),
    cl("the bias is missing", "term", DEEP, CL_BIAS, "vec total = 0;"),
    nb(
        "the bias is added twice",
        "term",
        DEPTHWISE,
        "load(bias_data, block)",
        "load(bias_data, block) * 2",
    ),
    nb(
        "the last column of taps is dropped",
        "term",
        DEPTHWISE,
        "range(p.kernel_w)",
        "range(p.kernel_w - 1)",
    ),
    cl(
        "softmax leaves an element out of its sum",
        "term",
        ROWS,
        "total = channels < out.c ?",
        "total = channels < (i == 17 ? 0 : out.c) ?",
    ),
    nb(
        "a global mean skips one element",
        "term",
        GLOBAL,
        "for w in range(w0, w1):",
        "for w in range(w0 + (h == 40), w1):",
    ),
    cl("the output is halved", "scale", DEEP, CL_RESULT, "total * 0.5f"),
    nb("the output is 5% high", "scale", DEEP, NB_RESULT, "total * 1.05"),
    cl(
        "the mean divides by one too many",
        "scale",
        AVERAGE.replace(pad_left=0),
        "(float)count",
        "(float)(count + 1)",
    ),
    nb("tanh is 3% low", "scale", TANH, NB_UNARY, f"{NB_UNARY} * 0.97"),
    cl(
        "one element is never stored",
        "unwritten",
        CONV,
        CL_STORE,
        f"if (position != 30 || block != 1) {CL_STORE}",
        options=UNPACKED,
    ),
    nb(
        "the first block is skipped",
        "unwritten",
        MAXIMUM,
        "range(first, last)",
        "range(first + 1, last)",
    ),
    cl(
        "one row is skipped in place",
        "unwritten",
        TANH,
        CL_POINT,
        f"if (position / 7 != 2) {CL_POINT}",
    ),
    cl(
        "one pack is written past the end",
        "out_of_bounds",
        CONV,
        CL_STORE,
        f"if (position == 0 && block == 0) float32_put((__global float *)(y + out.blocks *"
        f" out.cstep * PACK), 0, (vec)1); {CL_STORE}",
    ),
    nb(
        "a loop runs one too far",
        "out_of_bounds",
        TANH,
        "range(y.size)",
        "range(y.size + (block == last - 1))",
    ),
    cl(
        "a read past the end is thrown away",
        "out_of_bounds",
        DEPTHWISE,
        CL_BIAS,
        f"{CL_BIAS} if (get(x, in.blocks * in.cstep * PACK) == 12345.0f) total = 0;",
    ),
    nb(
        "the input is used as scratch",
        "out_of_bounds",
        SOFTMAX,
        "        for i in range(p.length):\n            store(",
        "        for i in range(p.length):\n            if i:\n                store(x, source,"
        " total)\n            store(",
    ),
    cl(
        "a wild index",
        "out_of_bounds",
        MAXIMUM,
        CL_STORE,
        "store(y, block * out.cstep + position + (position == 3) * 9000,",
    ),
    cl(
        "the sum starts from the output",
        "stale_memory",
        CONV,
        CL_BIAS,
        "vec total = load(bias_data, block) + load(y, block * out.cstep + position);",
    ),
    cl(
        "softmax reads padding lanes",
        "stale_memory",
        SOFTMAX.replace(inputs=[(21, 5, 7)]),
        "channels < out.c ?",
        "channels < 1000 ?",
        options={"pad_channels": True},
    ),
    nb(
        "a global mean runs into the gap",
        "stale_memory",
        GLOBAL.replace(inputs=[(5, 7, 7)]),
        "for w in range(w0, w1):",
        "for w in range(w0, w1 + (h == h1 - 1)):",
        options=UNPACKED,
    ),
    nb(
        "a value comes from an unseeded generator",
        "nondeterministic",
        CONV,
        "from typing import Any",
        "from typing import Any\nimport numpy as np",
        NB_RESULT,
        "total + (np.random.random() < 0.05)",
    ),
    nb(
        "a second thread skips its first block",
        "unwritten",
        WIDE,
        "range(first, last)",
        "range(first + (first > 0), last)",
        options={"threads": 2},
    ),
    cl(
        "a float16 accumulator overflows",
        "overflow",
        GLOBAL.replace(inputs=[(8, 12, 12)], data="offset"),
        "R(result + value)",
        "(result + value > 65504.0f ? (vec)INFINITY : result + value)",
        precisions=("fp32", "fp16s", "bf16s"),
    ),
    cl(
        "a float16 sum stops growing",
        "overflow",
        GLOBAL.replace(data="positive"),
        "R(result + value)",
        "as_fvec((as_ivec(result + value) + 0x1000) & ~0x1FFF)",
        precisions=("fp32", "fp16s"),
    ),
    cl(
        "tanh as inf / inf",
        "formula",
        TANH.replace(data="large"),
        CL_TANH,
        "#define OPERATION(a, b, c, d) ((exp(2 * a) - 1) / (exp(2 * a) + 1))",
    ),
    nb(
        "softmax without its maximum",
        "formula",
        SOFTMAX.replace(inputs=[(8, 5, 7)], data="large"),
        " - top)",
        ")",
    ),
    cl(
        "tanh clamps its input at 1",
        "formula",
        TANH.replace(data="normal"),
        CL_TANH,
        "#define OPERATION(a, b, c, d) tanh(clamp(a, -1.0f, 1.0f))",
    ),
    nb("the slope is ignored", "formula", LEAKY, "splat(y, p.alpha)", "splat(y, 0.0)"),
    cl("ReLU6 does not clamp", "formula", RELU6, CL_RESULT, "fmax(total, 0.0f)"),
    cl(
        "the store truncates",
        "rounding",
        CONV,
        CL_RESULT,
        "as_fvec(as_ivec(total) & (sizeof(*y) == 2 && y_is_bfloat ? ~0xFFFF : ~0x1FFF))",
        "__kernel",
        "#define float16_flag 0\n#define bfloat16_flag 1\n#define y_is_bfloat JOIN(y_format,"
        " _flag)\n__kernel",
        precisions=SHORT,
        verdicts=("warn", "fail"),
    ),
    cl(
        "the accumulator is float16",
        "rounding",
        CONV,
        CL_TERM,
        "total = as_fvec((as_ivec(total + value * load(weight_data, term + i)) + 0x1000) & ~0x1FFF);",
        precisions=("fp32",),
        verdicts=("warn", "fail"),
    ),
    cl(
        "one element is off by one",
        "mismatch",
        CONV,
        CL_RESULT,
        "(LANE_IDS + block * PACK + 100 * position == 3111 ? total + 1 : total)",
    ),
    nb(
        "the maximum starts from zero", "formula", MAXIMUM, "0.0 if p.average else -math.inf", "0.0"
    ),
]
