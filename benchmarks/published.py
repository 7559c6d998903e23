"""Other engines' kernels, as published and with a fault planted. It prints the table of docs/languages.md.

    LLAMA_CPP=... MNN=... NCNN=... CUDA_SAMPLES=... python -m benchmarks.published [-v] [WORD ...]

Each variable is a checkout. Words choose rows by their titles, and -v prints each report.
"""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import workbench as wb

HALVES = ["fp32", "fp16s", "fp16a"]
NC4HW4 = {"pack": 4, "pad_channels": True}


def rms_norm(source, shape="B N"):
    def reference(x, eps):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)

    def args(k):
        (rows, n), row = k.x.shape, k.x.byte_strides[0]
        tensors = [*k.offset(k.x, 64), *k.offset(k.y, 32)]
        return [*tensors, n, rows, 1, 1, row, 0, 0, k.params["eps"], k.local(4 * 64)]

    sizes = {"sizes": {"B": 5, "N": 256}, "such_that": lambda N: N % 4 == 0}
    case = wb.case(reference, wb.tensor(shape), eps=1e-5, **sizes if shape == "B N" else {})
    return wb.sweep(case, ggml(source, "kernel_rms_norm", args, lambda k: 64 * k.x.c))


def soft_max(source):
    def reference(x, mask, scale):
        e = np.exp((z := x * scale + mask) - z.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    def args(k):  # the input stands for the sinks, to say that there are none
        x, mask, row = k.x, k.inputs[1], (k.x.byte_strides[0], 0, 0)
        tensors = [x, 0, *k.offset(mask, 16), x, 0, *k.offset(k.y, 32)]
        return [*tensors, x.w, *row, 1, 1, *row, *row, k.params["scale"], 0, 1, 1, 1]

    case = wb.case(reference, *[wb.tensor("B N")] * 2, scale=0.5, sizes={"B": 5, "N": 100})
    return wb.sweep(case, ggml(source, "kernel_soft_max", args, lambda k: 64 * k.x.c))


def rope(source):
    def reference(x, positions):
        angles = positions[:, None, None] * 10000.0 ** (-np.arange(0, 64, 2) / 64)
        a, b, cos, sin = x[..., 0::2], x[..., 1::2], np.cos(angles), np.sin(angles)
        return np.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)

    def args(k):
        shape = [*k.x.shape[::-1], 1, *k.x.byte_strides[::-1], 0]
        tensors = [k.x, 0, *k.offset(k.inputs[1], 16), k.x, 0, *k.offset(k.y, 32)]
        return [*tensors, *shape, *shape, 0, 64, 4096, 10000, 1, 0, 1, 32, 1, 0]

    positions = wb.tensor("T", "int32", domain=(0, 4096))
    case = wb.case(reference, wb.tensor("T H 64"), positions, sizes={"T": 7, "H": 3})
    kernel = ggml(source, "kernel_rope_norm_f32", args, lambda k: (64 * k.x.h, k.x.c), (64, 1))
    return wb.sweep(case, kernel)


def q4_0_product(source, rows=12):
    def args(k):
        (m, n), tensors = k.x.shape, [*k.offset(k.x, 36), *k.offset(k.inputs[1], 16), k.y, 0]
        return [*tensors, n, m, 1, n, 1, m, 1, 1, 1]

    case = wb.case(lambda w, x: w @ x, wb.tensor((rows, 512), "q4_0"), (512,))
    size = 16 * -(-rows // 4)  # a sub-group of 16 for each 4 rows
    return wb.sweep(case, ggml(source, "kernel_mul_mat_q4_0_f32", args, size, 16))


def ggml(source, name, args, global_size, local_size=64):
    return wb.opencl_kernel(source, name, args, None, global_size, local_size, "-cl-std=CL3.0")


def mnn_convolution(source):
    def weights(k):
        w, bias = k.weights["weight_data"], k.weights["bias_data"]
        w = np.pad(w, [(0, 3), (0, 3), (0, 0), (0, 0)]).reshape(4, 4, 16, 3, 3)
        return {"w": w.transpose(2, 0, 3, 4, 1), "bias": np.pad(bias, (0, 3))}

    def args(k):
        x, y = k.x, k.y
        tensors = [x, k.weights["w"], k.weights["bias"], y]
        window = [(y.h, y.w), (3, 3), (1, 1), (1, 1), (1, 1), y.w, y.blocks, y.h, 0]
        return [*size(k), *tensors, (x.h, x.w), x.c, x.blocks, 1, *window]

    def size(k):
        return k.y.blocks * k.y.w, k.y.h

    case = wb.case("Convolution", (13, 7, 9), num_output=13, kernel_w=3, pad_left=1, bias_term=1)
    layout = {"build_options": mnn_flags, "padding": "zero", "gaps": False}
    kernel = wb.opencl_kernel(source, "conv_2d_c4h1w1", args, weights, size, **layout)
    return wb.sweep(case, kernel, precision=HALVES, **NC4HW4)


def mnn_pooling(source):
    def args(k):
        x, y = k.image(k.x), k.image(k.y)
        return [*size(k), x, (k.x.h, k.x.w), k.y.h, (1, 1), (2, 2), (3, 3), y, y]

    def size(k):
        return k.y.blocks, k.y.w, k.y.h

    case = wb.case("Pooling", (13, 7, 9), kernel_w=3, stride_w=2, pad_left=1, pad_mode=1)
    kernel = wb.opencl_kernel(source, "pooling", args, None, size, None, mnn_flags, padding="zero")
    return wb.sweep(case, kernel, precision=HALVES, **NC4HW4)


def mnn_flags(k):
    """The macros that MNN's runtime defines."""
    stored = "half" if k.x.dtype == "float16" else "float"
    types = {
        "FLOAT": stored,
        "COMPUTE_FLOAT": "half" if k.options.precision == "fp16a" else "float",
    }
    flags = [f"-DRI_F=read_image{stored[0]} -DWI_F=write_image{stored[0]}"]
    for name, kind in types.items():
        for n in ("", 2, 3, 4, 8, 16):
            flags.append(f"-D{name}{n}={kind}{n} -DCONVERT_{name}{n}=convert_{kind}{n}")
    return flags + ["-DMNN_SUPPORT_FP16"] * (stored == "half")


def ncnn_rms_norm(source):
    def args(k):  # it works in place, on one row of packs
        gamma = k.weights["gamma_data"].astype("float32")
        return [k.x, gamma, k.params["eps"], k.x.w, k.x.pack]

    cases = {n: wb.case("RMSNorm", (n, 67), affine_size=67, eps=1e-3) for n in (1, 4, 8)}
    src = checkout("NCNN") / "src"
    with tempfile.TemporaryDirectory() as built:  # the two headers that CMake makes
        platform = re.sub(
            r"#cmakedefine01 (\w+)", r"#define \1 0", (src / "platform.h.in").read_text()
        )
        platform = re.sub("#cmakedefine.*", "", platform).replace("ARM82 0", "ARM82 1")
        Path(built, "platform.h").write_text(platform)
        Path(built, "ncnn_export.h").write_text("#define NCNN_EXPORT")
        include = [built, src, src / "layer", src / "layer/arm"]
        kernel = wb.c_kernel(
            source, "ncnn::rmsnorm_fp16s", args=args, include=include, target="aarch64"
        )
        return [wb.check(case, kernel, pack=n, precision="fp16s") for n, case in cases.items()]


def ncnn_inner_product(source):
    def args(k):
        w = k.weights["weight_data"].reshape(k.y.blocks, 4, k.x.blocks, 4).transpose(0, 2, 1, 3)
        shapes = [n for x in (k.x, k.y) for n in (1, x.blocks, 1, 1, x.blocks)]
        return [k.x, k.y, w, k.weights["bias_data"], *shapes]

    kernel = wb.glsl_kernel(
        source,
        args=args,
        constants={"bias_term": 1},
        global_size=lambda k: k.y.blocks,
        local_size=32,
        preamble=ncnn_preamble,
        include=checkout("NCNN") / "src/layer/vulkan/shader",
    )
    case = wb.case("InnerProduct", (72,), num_output=20, bias_term=1)
    return wb.sweep(case, kernel, precision=HALVES, pack=4)


def ncnn_preamble(k):
    """The macros that ncnn's runtime defines."""
    storage, arithmetic = k.x.dtype == "float16", k.options.precision == "fp16a"
    lines = ["#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require"]
    for name, is_half, mode in (("sfp", storage, "storage"), ("afp", arithmetic, "arithmetic")):
        lines += [f"#define {name}{x} {'f16' * is_half}{x}" for x in ("vec4", "mat4")]
        lines += [
            f"#define {name} float{'16_t' * is_half}",
            f"#define NCNN_fp16_{mode} {is_half:d}",
        ]
    lines += [
        "#define buffer_ld4(b, i) afpvec4(b[i])",
        "#define buffer_st4(b, i, v) b[i] = sfpvec4(v)",
    ]
    return "\n".join([*lines, "#define psc(x) (x == 0 ? p.x : x)"])


def cuda_product(source):
    def args(k):
        return [k.y, *k.inputs, k.x.w, k.y.w]

    def grid(k):
        return k.y.w // 16, k.y.c // 16

    kernel = wb.cuda_kernel(source, "MatrixMulCUDA<16>", args=args, grid=grid, block=(16, 16))
    return wb.sweep(wb.case(lambda a, b: a @ b, (32, 80), (80, 48)), kernel)


def cuda_pooling(source, name, reduce):
    def reference(x):  # NHWC, by windows of 2 × 2
        return reduce(x.reshape(2, 3, 2, 5, 2, 8), axis=(2, 4))

    kernel = wb.cuda_kernel(
        source,
        f"MNN::CUDA::{name}<__nv_bfloat16>",
        args=lambda k: [k.x, k.y, 2, 8, 6, 10, 3, 5, 0, 0, 2, 2, 2, 2],
        flags="-DENABLE_CUDA_BF16 -include=cuda_bf16.h",
        include=checkout("MNN") / "source/backend/cuda/execution/bf16",
    )
    return wb.sweep(wb.case(reference, wb.tensor((2, 6, 10, 8), "bfloat16")), kernel)


@dataclass(frozen=True)
class Row:
    title: str
    file: str  # a checkout's variable, and a pattern within it
    checked: Callable[[Any], Any]  # from a source to its reports
    fault: tuple[str, str, str] | None = (
        None  # its name, a piece of the source, and what replaces that
    )


GGML = "LLAMA_CPP/ggml/src/ggml-opencl/kernels/"
MNN_OPENCL = "MNN/source/backend/opencl/execution/cl/"
MNN_POOLING = "MNN/source/backend/cuda/execution/bf16/PoolBf16.cuh"
ROWS = [
    Row("llama.cpp, OpenCL `kernel_rms_norm`; N a multiple of 4",
        GGML + "rms_norm.cl", rms_norm,
        ("eps outside the root", "sqrt(mean + eps)", "(sqrt(mean) + eps)")),
    Row("`kernel_rms_norm`; one row of 67",
        GGML + "rms_norm.cl", partial(rms_norm, shape=(1, 67))),
    Row("`kernel_soft_max`",
        GGML + "softmax_f32.cl", soft_max,
        ("No maximum", "sub_group_reduce_max(lmax)", "0")),
    Row("`kernel_rope_norm_f32`",
        GGML + "rope.cl", rope,
        ("The sine's sign", "sin(theta)", "-sin(theta)")),
    Row("`kernel_mul_mat_q4_0_f32`; 12 rows",
        GGML + "mul_mv_q4_0_f32.cl", q4_0_product,
        ("The last block dropped", "ib < nb;", "ib < nb - 1;")),
    Row("`kernel_mul_mat_q4_0_f32`; 13 rows",
        GGML + "mul_mv_q4_0_f32.cl", partial(q4_0_product, rows=13)),
    Row("MNN, OpenCL `conv_2d_c4h1w1`, 13 channels; fp32, fp16s, fp16a",
        MNN_OPENCL + "conv_2d_buf.cl", mnn_convolution,
        ("The last block of channels dropped", "< in_c_blocks", "< in_c_blocks - 1")),
    Row("Image `pooling`; the same precisions",
        MNN_OPENCL + "pooling.cl", mnn_pooling,
        ("A maximum from 0", "-FLT_MAX", "0")),
    Row("ncnn, NEON `rmsnorm_fp16s`; packs 1, 4, 8",
        "NCNN/src/layer/arm/rmsnorm_arm_asimdhp.cpp", ncnn_rms_norm,
        ("The sum starts one pack late", "ptr0 = ptr;\n\n        int i = 0;",
         "ptr0 = ptr + elempack; int i = elempack;")),
    Row("GLSL `innerproduct_pack4`; fp32, fp16s, fp16a",
        "NCNN/src/layer/vulkan/shader/innerproduct_pack4.comp", ncnn_inner_product,
        ("The last pack dropped", "i < psc(w)", "i < psc(w) - 1")),
    Row("NVIDIA's samples, CUDA `MatrixMulCUDA<16>`",
        "CUDA_SAMPLES/*/0_Introduction/matrixMul/matrixMul.cu", cuda_product,
        ("The last tile dropped", "a <= aEnd;", "a <= aEnd - aStep;")),
    Row("MNN, CUDA `avgpool_C8_BF16`",
        MNN_POOLING, partial(cuda_pooling, name="avgpool_C8_BF16", reduce=np.mean),
        ("A wrong divisor", "(ey-sy)", "(ey-sy+1)")),
    Row("CUDA `maxpool_C8_BF16`",
        MNN_POOLING, partial(cuda_pooling, name="maxpool_C8_BF16", reduce=np.max)),
]  # fmt: skip


def checkout(variable: str) -> Path:
    return Path(os.environ[variable])


def outcome(reports: Any, is_verbose: bool) -> str:
    """Each different verdict, with its first finding."""
    if is_verbose:
        print(*reports, sep="\n", file=sys.stderr)
    words = (f"{x.verdict}: `{x.findings[0].kind}`" if x.findings else x.verdict for x in reports)
    return "; ".join(dict.fromkeys(words))


def cells(row: Row, is_verbose: bool) -> list[str]:
    variable, _, pattern = row.file.partition("/")
    file = next(checkout(variable).glob(pattern), None) if variable in os.environ else None
    if file is None:
        return [f"${row.file} was not found", "", ""]
    published, text = outcome(row.checked(file), is_verbose), file.read_text("utf-8")
    if row.fault is None:
        return [published, "", ""]
    name, old, new = row.fault
    if old not in text:
        return [published, name, f"the file has no {old!r}"]
    return [published, name, outcome(row.checked(text.replace(old, new)), is_verbose)]


def main(arguments: list[str]) -> None:
    words = [each for each in arguments if each != "-v"]
    print("| Kernel | As published | Planted fault | With it |\n|---|---|---|---|")
    for row in ROWS:
        if not words or any(word in row.title for word in words):
            print("|", " | ".join([row.title, *cells(row, "-v" in arguments)]), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
