"""Publicly reported kernel faults, written anew from their descriptions.

`faulty` and `mended` take float32 arrays, and do their own rounding. `shapes` are shapes at which the
fault can show. `kinds` are right diagnoses, model-labelled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

F = np.float32


GH = "https://github.com/"


@dataclass
class Case:
    name: str
    url: str
    fault: str
    reference: Callable
    faulty: Callable
    mended: Callable
    shapes: list
    precision: str  # storage: fp32, fp16s or bf16s
    kinds: tuple


CASES = []


def add(*args, **kwargs):
    CASES.append(Case(*args, **kwargs))


def half(x):
    return np.asarray(x, F).astype(np.float16).astype(F)


def bf16(x, truncate=False):
    x = np.array(x, F)
    bits = x.view(np.uint32)
    if not truncate:
        bits = bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)
    return np.where(np.isnan(x), x, (bits & np.uint32(0xFFFF0000)).view(F))


def e4m3(x):
    """Nearest float8 e4m3 value, saturating at 448. Keeps the float type of x."""
    x = np.clip(x, -448, 448)
    step = np.exp2(np.maximum(np.frexp(x)[1] - 1, -6) - 3).astype(x.dtype)
    return np.rint(x / step) * step


def running(x):
    """Sum of the last axis, in order, in x's own type."""
    return np.cumsum(x, -1, dtype=x.dtype)[..., -1:]


def conv3(x, w, stride=1):
    p = np.pad(x, ((0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(p, (3, 3), (1, 2))[:, ::stride, ::stride]
    return np.einsum("chwij,ocij->ohw", windows, w)


def conv_read_flat(x, w):
    y = conv3(x, w, 2)
    area = y[0].size
    memory = np.zeros((len(y), -(-area // 4) * 4), F)
    memory[:, :area] = y.reshape(len(y), -1)
    return memory.ravel()[: y.size].reshape(y.shape)


add(
    "cstep_ignored",
    GH + "Tencent/ncnn/issues/1014",
    "aligned channels read as one flat array",
    partial(conv3, stride=2),
    conv_read_flat,
    partial(conv3, stride=2),
    [(3, 18, 18), (4, 3, 3, 3)],
    "fp32",
    ("layout",),
)


def ceil_average(x, always_nine=False):
    _, h, w = x.shape
    rows, columns = (-(-(n - 1) // 2) + 1 for n in (h, w))
    p = np.pad(x, ((0, 0), (1, 3), (1, 3)))
    y = np.empty((len(x), rows, columns), x.dtype)
    for i in range(rows):
        for j in range(columns):
            count = 9 if always_nine else min(3, h + 2 - 2 * i) * min(3, w + 2 - 2 * j)
            y[:, i, j] = p[:, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3].sum((1, 2)) / count
    return y


add(
    "ceil_pool_divisor",
    GH + "microsoft/onnxruntime/issues/16203",
    "divisor counts cells beyond the padding",
    ceil_average,
    partial(ceil_average, always_nine=True),
    ceil_average,
    [(8, 10, 10)],
    "fp32",
    ("border",),
)


def global_mean(x, accumulator):
    return half(running(x.reshape(len(x), -1).astype(accumulator))[:, 0].astype(F) / F(x[0].size))


add(
    "fp16_sum_stalls",
    GH + "ROCm/MIOpen/issues/2109",
    "float16 running sum stops at 2048",
    lambda x: x.mean((1, 2)),
    partial(global_mean, accumulator=np.float16),
    partial(global_mean, accumulator=F),
    [(4, 255, 255)],
    "fp16s",
    ("overflow",),
)


def rms(x, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + x.dtype.type(eps))


def rms_half_squares(x):
    return half(x / np.sqrt(half(half(x * x).mean(-1, keepdims=True)) + F(1e-5)))


add(
    "rms_squares_overflow",
    GH + "microsoft/onnxruntime/issues/29034",
    "squares overflow float16; rows become 0",
    rms,
    rms_half_squares,
    lambda x: half(rms(x)),
    [(8, 64)],
    "fp16s",
    ("overflow",),
)


def layer_norm(x, one_pass=False):
    n = x.dtype.type(x.shape[-1])
    mean = running(x) / n
    variance = running(x * x) / n - mean * mean if one_pass else running((x - mean) ** 2) / n
    return (x - mean) / np.sqrt(variance + x.dtype.type(1e-5))


add(
    "one_pass_variance",
    GH + "microsoft/onnxruntime/issues/21935",
    "E[x^2] - E[x]^2 cancels",
    layer_norm,
    partial(layer_norm, one_pass=True),
    layer_norm,
    [(8, 256)],
    "fp32",
    ("formula",),
)


def log_softmax(x):
    z = x - x.max(-1, keepdims=True)
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def log_of_clamped_softmax(x):
    e = np.exp(np.maximum(x - x.max(-1, keepdims=True), F(-87)))
    return np.log(e / e.sum(-1, keepdims=True))


add(
    "log_softmax_floor",
    GH + "alibaba/MNN/issues/1585",
    "log of a softmax whose exp clamps at -87",
    log_softmax,
    log_of_clamped_softmax,
    log_softmax,
    [(8, 40)],
    "fp32",
    ("formula",),
)


def attention(q, k, v, mask=None, allowed=None):
    """Reference. A row with no key left is zero."""
    k, v = (np.repeat(t, len(q) // len(k), 0) for t in (k, v))
    s = q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])
    if mask is not None:
        s = s + mask
    if allowed:
        s = np.where(allowed(*s.shape[1:]), s, -np.inf)
    top = s.max(-1, keepdims=True)
    e = np.exp(s - np.where(top == -np.inf, 0, top))
    return e @ v / np.maximum(e.sum(-1, keepdims=True), 1e-300)


def flash(q, k, v, mask=None, allowed=None, store=half, guard=True, head=None, tile=32):
    """Online softmax over tiles of keys."""
    heads = np.arange(len(q))
    index = head(heads, len(q), len(k)) if head else heads // (len(q) // len(k))
    k, v = k[index], v[index]
    s = q @ k.transpose(0, 2, 1) * F(q.shape[-1] ** -0.5)
    if mask is not None:
        s = s + mask
    if allowed:
        s = np.where(allowed(*s.shape[1:]), s, F(-np.inf))
    top = np.full((*q.shape[:2], 1), -np.inf, F)
    total, out = np.zeros_like(top), np.zeros(q.shape[:2] + v.shape[2:], F)
    for j in range(0, s.shape[-1], tile):
        part = s[..., j : j + tile]
        new = np.maximum(top, part.max(-1, keepdims=True))
        shift = np.where(new == -np.inf, F(0), new) if guard else new
        p, shrink = np.exp(part - shift), np.exp(top - shift)
        total = total * shrink + p.sum(-1, keepdims=True)
        out = out * shrink + p @ v[:, j : j + tile]
        top = new
    return store(out / (np.where(total == 0, F(1), total) if guard else total))


QKV = [(4, 16, 32), (4, 64, 32), (4, 64, 32)]


add(
    "fully_masked_row",
    GH + "iree-org/iree/pull/24178",
    "a fully masked row gives NaN, not 0",
    attention,
    partial(flash, guard=False),
    flash,
    [*QKV, (16, 64)],
    "fp16s",
    ("formula",),
)


def causal(rows, columns, corner="bottom"):
    return np.tri(rows, columns, columns - rows if corner == "bottom" else 0, bool)


add(
    "causal_alignment",
    GH + "NVIDIA/cutlass/issues/2336",
    "causal mask anchored top-left when q is shorter than k",
    partial(attention, allowed=causal),
    partial(flash, allowed=partial(causal, corner="top")),
    partial(flash, allowed=causal),
    QKV,
    "fp16s",
    ("term",),
)


add(
    "gqa_head_index",
    GH + "PSAL-POSTECH/ONNXim/issues/33",
    "kv head = head / kv heads, not head / group size",
    attention,
    partial(flash, head=lambda h, n, kv: h // kv),
    flash,
    [(8, 5, 16), (4, 24, 16), (4, 24, 16)],
    "fp16s",
    ("broadcast", "layout"),
)


def rope(x, first, angles=None, store=lambda y: y):
    n = x.shape[-1] // 2
    position = (first + np.arange(x.shape[-2]))[:, None].astype(x.dtype)
    frequency = (10000.0 ** (-np.arange(n) / n)).astype(x.dtype)
    angle = angles(angles(position) * angles(frequency)) if angles else position * frequency
    a, b, c, s = x[..., :n], x[..., n:], np.cos(angle), np.sin(angle)
    return store(np.concatenate([a * c - b * s, b * c + a * s], -1))


add(
    "rope_bf16_angles",
    GH + "huggingface/candle/pull/3520",
    "positions and angles are formed in bfloat16",
    partial(rope, first=0),
    partial(rope, first=0, angles=bf16, store=bf16),
    partial(rope, first=0, store=bf16),
    [(4, 32, 64)],
    "bf16s",
    ("rounding", "formula"),
)


def rms_of_transposed(x, honour):
    memory, rows = x.T.ravel(), len(x)  # the caller's tensor is a transposed view
    i, j = np.indices(x.shape)
    values = memory[i + j * rows]
    factor = 1 / np.sqrt((values * values).mean(-1, keepdims=True) + F(1e-5))
    return half((values if honour else memory[i + j]) * factor)


add(
    "stride_dropped",
    GH + "ModelTC/LightLLM/issues/1467",
    "RMS norm's second pass ignores the column stride",
    rms,
    partial(rms_of_transposed, honour=False),
    partial(rms_of_transposed, honour=True),
    [(8, 64)],
    "fp16s",
    ("layout",),
)


def rms_by_offset(x, index):
    starts = np.arange(len(x), dtype=index) * index(x.shape[1])
    return bf16(rms(x.ravel()[starts[:, None].astype(np.int64) + np.arange(x.shape[1])]))


add(
    "int32_offset",
    GH + "linkedin/Liger-Kernel/issues/1483",
    "row * stride wraps at 2^31 elements",
    rms,
    partial(rms_by_offset, index=np.int32),
    partial(rms_by_offset, index=np.int64),
    [(64, 256)],
    "bf16s",
    ("tail", "out_of_bounds"),
)


add(
    "hard_coded_eps",
    GH + "apache/tvm/pull/15856",
    "RMS norm uses eps 1e-6 where 1e-5 was asked",
    rms,
    lambda x: half(rms(x, 1e-6)),
    lambda x: half(rms(x)),
    [(8, 256)],
    "fp16s",
    ("scale", "formula"),
)


def tiled_product(x, w, bound):
    """x @ w.T in tiles of 32 along K. Unbounded, the last tile runs on into the next row."""
    k = x.shape[1]
    span = np.arange(k if bound else -(-k // 32) * 32)
    a, b = (np.append(t, np.zeros(32, F))[np.arange(len(t))[:, None] * k + span] for t in (x, w))
    return half(a @ b.T)


add(
    "k_tail_overread",
    GH + "ml-explore/mlx/pull/3912",
    "last K tile is not bounded when K % 32 = 16",
    lambda x, w: x @ w.T,
    partial(tiled_product, bound=False),
    partial(tiled_product, bound=True),
    [(12, 1040), (16, 1040)],
    "fp16s",
    ("term", "out_of_bounds"),
)


def fp8_round_trip(x, floor=1e-12, top=448):
    blocks = x.reshape(len(x), -1, 128)
    scale = np.maximum(
        np.abs(blocks).max(-1, keepdims=True) / x.dtype.type(top), x.dtype.type(floor)
    )
    return (e4m3(blocks / scale) * scale).reshape(x.shape)


add(
    "fp8_zero_block",
    GH + "huggingface/kernels-community/issues/681",
    "an all-zero block has scale 0, and 0/0 is NaN",
    fp8_round_trip,
    lambda x: bf16(fp8_round_trip(x, floor=0)),
    lambda x: bf16(fp8_round_trip(x)),
    [(8, 256)],
    "bf16s",
    ("formula",),
)
