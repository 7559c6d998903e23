"""The operators that onnxruntime's optimiser fuses a transformer into."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import erf, softmax

from workbench.errors import require
from workbench.models.readers.onnx_call import Call
from workbench.numerics.arrays import Array


def _total(*terms: Array | None) -> Any:
    return sum(x for x in terms if x is not None)


def _gelu(call: Call) -> Array:
    x = _total(call[0], call[1])
    return x * (1 + erf(x / math.sqrt(2))) / 2


def _fast_gelu(call: Call) -> Array:
    x = _total(call[0], call[1])
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2


def _normed(call: Call, x: Array, gain: Array, shift: Array | None) -> tuple[Array, ...]:
    mean = x.mean(-1, keepdims=True)
    inverse = 1 / np.sqrt(x.var(-1, keepdims=True) + call.attributes.get("epsilon", 1e-12))
    return _total((x - mean) * inverse * gain, shift), mean, inverse


def _skip_norm(call: Call) -> tuple[Array, ...]:
    x = _total(call[0], call[1], call[4])
    return *_normed(call, x, call[2], call[3]), x


def _embed_norm(call: Call) -> tuple[Array, ...]:
    words, mask = call[0], call[7]
    places = np.arange(words.shape[1]) if call[8] is None else call[8]
    x = _total(call[2][words], call[3][places], None if call[1] is None else call[4][call[1]])
    lengths = np.zeros(len(words)) if mask is None else mask.sum(1)
    return _normed(call, x, call[5], call[6])[0], lengths.astype(np.int32), x


def _attention(call: Call) -> Array:
    given, mask = call.attributes, call[3]
    require(
        call[4] is None and not given.get("do_rotary"),
        "a past state and rotary embeddings are not supported.",
    )
    joined = _total(call[0] @ call[1], call[2])
    batch, length, _ = joined.shape
    sizes = given.get("qkv_hidden_sizes", [joined.shape[-1] // 3] * 3)
    q, k, v = (
        x.reshape(batch, length, given["num_heads"], -1).swapaxes(1, 2)
        for x in np.split(joined, np.cumsum(sizes[:2]), -1)
    )
    scores = _total(q @ k.swapaxes(2, 3) * (given.get("scale") or q.shape[-1] ** -0.5), call[5])
    if mask is not None:
        scores = scores + ~_attended(mask, batch, length) * given.get("mask_filter_value", -1e4)
    if given.get("unidirectional"):
        scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    return (softmax(scores, -1) @ v).swapaxes(1, 2).reshape(batch, length, -1)


def _attended(mask: Array, batch: int, length: int) -> Array:
    """From each sequence's end, and perhaps start; or from a flag for each key, or each pair."""
    if mask.ndim == 1:
        require(len(mask) in (batch, 2 * batch), f"a mask of shape {mask.shape} is not supported.")
        starts = mask[batch:, None] if len(mask) > batch else 0
        mask = (np.arange(length) < mask[:batch, None]) & (np.arange(length) >= starts)
    require(mask.ndim < 4, f"a mask of shape {mask.shape} is not supported.")
    return mask.reshape(batch, 1, -1, length) > 0


def _fused_matmul(call: Call) -> Array:
    given = call.attributes
    require(
        not given.get("transBatchA") and not given.get("transBatchB"),
        "transBatchA and transBatchB are not supported.",
    )
    a, b = (
        x.swapaxes(-1, -2) if given.get(flag) else x
        for x, flag in ((call[0], "transA"), (call[1], "transB"))
    )
    return given.get("alpha", 1.0) * (a @ b)


FUSED: dict[str, Callable[[Call], Any]] = {
    "Attention": _attention,
    "BiasGelu": _gelu,
    "EmbedLayerNormalization": _embed_norm,
    "FastGelu": _fast_gelu,
    "FusedMatMul": _fused_matmul,
    "Gelu": _gelu,
    "SkipLayerNormalization": _skip_norm,
}
