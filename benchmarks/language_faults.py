"""Faulty kernels in C, NEON, GLSL, CUDA and Triton. Each is an RMS norm of our own with a small edit."""

import linecache
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

import workbench as wb
from benchmarks.faults import Fault

SOURCES = {
    "c": """#include <math.h>
void rms_norm(const real *x, const real *gamma, real *y, int rows, int n, int pack, float eps) {
    for (int row = 0; row < rows; row++) {
        const int first = row / pack * n * pack + row % pack;
        float sum = 0;
        for (int i = 0; i < n; i++) sum += (float)x[first + i * pack] * (float)x[first + i * pack];
        const float scale = 1 / sqrtf(sum / n + eps);
        for (int j = 0; j < n; j++) y[first + j * pack] = x[first + j * pack] * scale * gamma[j];
    }
}""",
    "neon": """#include <arm_neon.h>
#include <math.h>
void rms_norm(const __fp16 *x, const __fp16 *gamma, __fp16 *y, int rows, int n, int pack, float eps) {
    for (int row = 0; row < rows; row++, x += n, y += n) {
        float32x4_t sums = vdupq_n_f32(0);
        int i = 0;
        for (; i + 3 < n; i += 4) {
            const float32x4_t v = vcvt_f32_f16(vld1_f16(x + i));
            sums = vfmaq_f32(sums, v, v);
        }
        float sum = vaddvq_f32(sums);
        for (; i < n; i++) sum += (float)x[i] * x[i];
        const float scale = 1 / sqrtf(sum / n + eps);
        for (int j = 0; j < n; j++) y[j] = x[j] * scale * gamma[j];
    }
}""",
    "glsl": """#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
layout(local_size_x = 16) in;
layout(binding = 0) readonly buffer X { real x[]; };
layout(binding = 1) readonly buffer G { real gamma[]; };
layout(binding = 2) buffer Y { real y[]; };
layout(push_constant) uniform P { int rows, n, pack; float eps; };
void main() {
    const int row = int(gl_GlobalInvocationID.x), first = row / pack * n * pack + row % pack;
    if (row >= rows) return;
    float sum = 0;
    for (int i = 0; i < n; i++) sum += float(x[first + i * pack]) * float(x[first + i * pack]);
    const float scale = inversesqrt(sum / n + eps);
    for (int j = 0; j < n; j++) y[first + j * pack] = real(x[first + j * pack] * scale * gamma[j]);
}""",
    "cuda": """#include <cuda_bf16.h>
#include <cuda_fp16.h>
__global__ void rms_norm(const real *x, const real *gamma, real *y, int rows, int n, int pack, float eps) {
    extern __shared__ float sums[];
    const int t = threadIdx.x, first = blockIdx.x / pack * n * pack + blockIdx.x % pack;
    float sum = 0;
    for (int i = t; i < n; i += 64) sum += (float)x[first + i * pack] * (float)x[first + i * pack];
    sums[t] = sum;
    for (int step = 32; step; step /= 2) {
        __syncthreads();
        if (t < step) sums[t] += sums[t + step];
    }
    __syncthreads();  // before the total is read
    const float scale = rsqrtf(sums[0] / n + eps);
    for (int j = t; j < n; j += 64)
        y[first + j * pack] = (float)x[first + j * pack] * scale * (float)gamma[j];
}""",
    "triton": """import torch
import triton
import triton.language as tl

@triton.jit
def one_row(x, gamma, y, n, eps, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + i
    v = tl.load(x + at, mask=i < n, other=0.0).to(tl.float32)
    scale = 1 / tl.sqrt((v * v).sum() / n + eps)
    tl.store(y + at, v * scale * tl.load(gamma + i, mask=i < n), mask=i < n)

def rms_norm(x, gamma, eps):
    x, gamma = x.contiguous(), gamma.contiguous()
    y, (rows, n) = torch.empty_like(x), x.shape
    one_row[(rows,)](x, gamma, y, n, eps, triton.next_power_of_2(n))
    return y
""",
}
_TYPES = {
    "c": {"float32": "float", "float16": "_Float16"},
    "glsl": {"float32": "float", "float16": "float16_t"},
    "cuda": {"float32": "float", "float16": "half", "bfloat16": "__nv_bfloat16"},
}
PRECISIONS = {
    "c": ("fp32", "fp16s"),
    "neon": ("fp16s",),
    "glsl": ("fp32", "fp16s"),
    "cuda": ("fp32", "fp16s", "bf16s"),
    "triton": ("fp32", "fp16s", "bf16s"),
}


def reference(x, gamma, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gamma


LAYER = wb.case("RMSNorm", (8, 67), affine_size=67, eps=1e-3)
FUNCTION = wb.case(reference, (8, 67), (67,), eps=1e-3)


def arguments(k):
    gamma = k.weights["gamma_data"] if k.weights else k.inputs[1]
    return [k.x, gamma, k.y, k.x.c, k.x.w, k.x.pack, k.params["eps"]]


def kernel(language: str, source: str | None = None) -> Any:
    source = source or SOURCES[language]

    def flags(k):
        return f"-Dreal={_TYPES[language].get(k.x.dtype) or k.skip(f'no {k.x.dtype}')}"

    def unpacked(k):
        return arguments(k) if k.x.pack == 1 else k.skip("only pack 1")

    match language:
        case "c":
            return wb.c_kernel(source, args=arguments, flags=flags)
        case "neon":
            return wb.c_kernel(source, args=unpacked, target="aarch64")
        case "glsl":
            return wb.glsl_kernel(source, args=arguments, flags=flags, global_size=lambda k: k.x.c)
        case "cuda":
            sizes = {"grid": lambda k: k.x.c, "block": 64, "shared": 256}
            return wb.cuda_kernel(source, args=arguments, flags=flags, **sizes)
    return defined(source)["rms_norm"]


def defined(source: str) -> dict[str, Any]:
    """As a notebook's cell is run: its text is in no file."""
    file, names = f"cell-{hash(source) % 10**8}.py", {"__name__": "__main__"}
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    return names


def lacking(language: str) -> str | None:
    """Why this machine cannot run it."""
    if language == "triton":
        return None if find_spec("triton") and find_spec("torch") else "Triton is not installed"
    report = wb.check(LAYER, kernel(language), precision=PRECISIONS[language][0], probe=False)
    return report.findings[0].message if report.verdict == "skip" else None


@dataclass(frozen=True)
class LanguageFault(Fault):
    def kernel(self) -> Any:
        source = SOURCES[self.language]
        for old, new in zip(self.edits[::2], self.edits[1::2], strict=True):
            assert old in source, f"{self.name}: the kernel has no {old!r}"
            source = source.replace(old, new)
        return kernel(self.language, source)


def fault(language: str, name: str, kind: str, *edits: str, pack: int = 1) -> Fault:
    case = FUNCTION if language == "triton" else LAYER
    name, options = f"{language}: {name}", {"pack": pack}
    return LanguageFault(name, kind, language, case, edits, options, PRECISIONS[language])


LANGUAGE_FAULTS = [
    fault("c", "one element is written past the end", "out_of_bounds", "j < n", "j <= n"),
    fault(
        "c",
        "a prefetch reads before the start",
        "out_of_bounds",
        "float sum = 0;",
        "float sum = 0; ((volatile const real *)x)[first - 1];",
    ),
    fault("c", "the sum starts at 1", "term", "int i = 0", "int i = 1"),
    fault("c", "the last row is left out", "unwritten", "row < rows", "row < rows - 1"),
    fault(
        "c",
        "a pack's last lane has no gamma",
        "lane",
        "* gamma[j]",
        "* (row % 4 == 3 ? 1 : gamma[j])",
        pack=4,
    ),
    fault(
        "neon", "the sum has no tail", "term", "for (; i < n; i++) sum += (float)x[i] * x[i];", ""
    ),
    fault("neon", "the last load is a whole vector", "out_of_bounds", "i + 3 < n", "i < n"),
    fault("neon", "the first column is left out", "unwritten", "int j = 0", "int j = 1"),
    fault("glsl", "idle invocations do not return", "out_of_bounds", "row >= rows", "row > rows"),
    fault(
        "glsl", "a store starts at -1", "out_of_bounds", "int j = 0", "int j = row == 0 ? -1 : 0"
    ),
    fault("glsl", "the sum stops early", "term", "i < n;", "i < n - 1;"),
    fault("glsl", "the mean divides by n - 1", "scale", "sum / n", "sum / (n - 1)"),
    fault("cuda", "the tree skips its last step", "term", "step; step", "step > 1; step"),
    fault("cuda", "one element is written past the end", "out_of_bounds", "j < n", "j <= n"),
    fault("cuda", "each thread stores only once", "tail", "j += 64", "j += n"),
    fault(
        "triton",
        "the store has no mask",
        "out_of_bounds",
        "mask=i < n), mask=i < n)",
        "mask=i < n))",
    ),
    fault("triton", "the mean divides by the block", "scale", "/ n + eps", "/ BLOCK + eps"),
    fault("triton", "the grid is one short", "unwritten", "(rows,)", "(rows - 1,)"),
]


def runnable() -> list[Fault]:
    """Those whose compiler and device this machine has."""
    languages = {each for each in SOURCES if not lacking(each)}
    return [each for each in LANGUAGE_FAULTS if each.language in languages]
