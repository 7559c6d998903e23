"""Products, attention, norms and reductions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.backends.engines.network import Network, Value
from workbench.backends.engines.translations import composed
from workbench.backends.engines.translations.pointwise import activated, dequantized, to_int8
from workbench.layers.families import attention, gemm, normalization, reduction
from workbench.layers.quantization import LARGEST, inverse
from workbench.layers.record import Params
from workbench.numerics.arrays import Array

# In the order of Reduction's operation.
_REDUCTIONS = "Sum L1 SumSquare Mean Max Min Prod L1 L2 LogSum LogSumExp"


def _inner_product(n: Network, p: Params, x: Array, weight_data: Array, **w: Array) -> Value:
    rows, bias = x.reshape(-1, weight_data.shape[1]), w.get("bias_data")
    if not p.int8_scale_term:
        return activated(n, n.Dense(rows, weight_data, bias), p)
    scale = w["bottom_blob_int8_scales"]
    sums = n.MatMulInteger(rows if x.dtype == np.int8 else to_int8(n, rows, scale), weight_data.T)
    return activated(
        n, dequantized(n, sums, inverse(scale * w["weight_data_int8_scales"]), bias), p
    )


def _in_int8(n: Network, x: Value, scales: Array | None, axes: Any) -> tuple[Value, Value]:
    """A constant comes with its scales. An input gets them from its largest magnitude."""
    if scales is not None:
        return x, scales.reshape(-1, 1)
    top = n.ReduceMax(n.Abs(x), axes)
    found = n.Div(LARGEST, n.Where(n.Equal(top, 0), LARGEST, top))
    return to_int8(n, x, found), found


def _gemm(n: Network, p: Params, *inputs: Array, **w: Array) -> Value:
    found = gemm.operands(p, [x.shape for x in inputs])
    a, b = (x.reshape(len(x), -1) for x in (found[name].among(inputs, w) for name in "AB"))
    c = None
    if "C" in found:
        c = found["C"].among(inputs, w)
        c = c.reshape(len(c) if "m" in found["C"].axes else 1, -1)
    if p.quantize_term:
        a, b = (n.Transpose(x, perm=(1, 0)) if t else x for x, t in ((a, p.transA), (b, p.transB)))
        a, a_scales = _in_int8(n, a, w.get("A_data_int8_scales"), (1,))
        b, b_scale = _in_int8(n, b, w.get("B_data_int8_scales"), (0, 1))
        factors = n.Reciprocal(n.Mul(a_scales, b_scale))
        bias = None if c is None else composed.times(n, c, p.beta)
        y = composed.times(n, dequantized(n, n.MatMulInteger(a, b), factors, bias), p.alpha)
    else:  # ncnn's alpha scales C too
        y = n.Gemm(a, b, c, alpha=p.alpha, beta=p.alpha * p.beta, transA=p.transA, transB=p.transB)
    return n.Transpose(y, perm=(1, 0)) if p.output_transpose else y


def _matmul(n: Network, p: Params, a: Array, b: Array) -> Value:
    a = a[None] if a.ndim == 1 else a
    if b.ndim == 1:
        return n.MatMul(a, b[:, None])
    swap = (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)
    return n.MatMul(a, n.Transpose(b, perm=swap) if p.transB else b)


def _attend(n: Network, q: Value, k: Value, v: Value, mask: Any, scale: float) -> Value:
    mask = None if mask is None else mask.reshape(1, -1, *mask.shape[-2:])
    if "Attention" in n.native and scale > 0:  # ONNX scales q and k by its root
        return n.Attention(q, k, v, mask, scale=scale)
    return composed.attention(n, q, k, v, mask, scale)


def _sdpa(n: Network, p: Params, q: Array, k: Array, v: Array, mask: Any = None) -> Value:
    scale = attention.sdpa_scale(p, q.shape[2])
    if "Attention" not in n.native or scale < 0:
        k, v = (x.repeat(len(q) // len(k), 0) for x in (k, v))
    return _attend(n, q[None], k[None], v[None], mask, scale)


def _multi_head(n: Network, p: Params, *inputs: Array, **w: Array) -> Value:
    def project(name: str, x: Value) -> Value:
        return n.Dense(x, w[f"{name}_weight_data"], w[f"{name}_bias_data"])

    q, k, v = (
        n.Transpose(n.Reshape(project(name, x), (1, len(x), p.num_heads, -1)), perm=(0, 2, 1, 3))
        for name, x in zip("qkv", attention.sources(p, inputs), strict=True)
    )
    mixed = _attend(n, q, k, v, inputs[-1] if p.attn_mask else None, p.scale)
    return project("out", n.Reshape(n.Transpose(mixed, perm=(0, 2, 1, 3)), (-1, p.embed_dim)))


def _rotary(n: Network, p: Params, x: Array, *caches: Array) -> Value:
    cosines, sines = (cache[None, : x.shape[1]] for cache in caches)
    is_half = 2 * sines.shape[2] == x.shape[2]
    turn = n.RotaryEmbedding if is_half else partial(composed.rotation, n)
    return turn(x[None], cosines, sines, interleaved=p.interleaved)


def _norm(layer: str, n: Network, p: Params, x: Array, **w: Array) -> Value:
    form = normalization.FORMS[layer]
    ones, size = np.ones(p[form.size_param]), form.groups(p, x.shape).size
    gamma, beta = w.get("gamma_data", ones), w.get("beta_data", 0 * ones)
    if layer == "LayerNorm":
        y = n.LayerNormalization(x.reshape(-1, size), gamma, beta, epsilon=p.eps)
    elif layer == "RMSNorm":
        y = n.RMSNormalization(x.reshape(-1, size), gamma, epsilon=p.eps)
    else:
        groups = {"num_groups": p.group} if layer == "GroupNorm" else {}
        planes = x.reshape(1, len(x), -1, 1)
        y = n.add(f"{layer}alization", planes, gamma, beta, epsilon=p.eps, **groups)
    return n.Reshape(y, x.shape)


def _reduction(n: Network, p: Params, x: Array) -> Value:
    y = n.add(f"Reduce{_REDUCTIONS.split()[p.operation]}", x, reduction.reduced_axes(p, x.shape))
    return composed.times(n, y, p.coeff)


TRANSLATIONS: dict[str, Callable[..., Value]] = {
    **{layer: partial(_norm, layer) for layer in normalization.FORMS},
    "InnerProduct": _inner_product,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "SDPA": _sdpa,
    "MultiHeadAttention": _multi_head,
    "RotaryEmbed": _rotary,
    "Softmax": lambda n, p, x: n.Softmax(x[None], axis=1 + p.axis % x.ndim),
    "Reduction": _reduction,
}
