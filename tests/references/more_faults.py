"""Slips of the kinds that get reported. Each function is right, unless it is given a `slip`."""

import numpy as np

import workbench as wb

QKV = (2, 40, 16), (2, 40, 16), (2, 40, 16)
RNG = np.random.default_rng(0)


def softmax(x, slip=None):
    top = x.max(-1, keepdims=True)
    e = np.exp(x - (np.maximum(top, -1e4) if slip == "a finite start" else top))
    return e / e.sum(-1, keepdims=True)


def attention(q, k, v, slip=None):
    scores = q @ k.transpose(0, 2, 1) / 4
    scores = scores if slip == "no cap" else 30 * np.tanh(scores / 30)
    i, j = np.indices(scores.shape[1:])
    keep = (j <= i) & (i - j < 16 + (slip == "a window of one more"))
    return softmax(np.where(keep, scores, -np.inf)) @ v


def causal(q, k, v, slip=None):
    hidden = -1e4 if slip else -np.inf
    return softmax(np.where(np.tri(40, dtype=bool), q @ k.transpose(0, 2, 1) / 4, hidden)) @ v


def online_softmax(x, slip=None):
    top, total = x[:, :1], 0
    for part in np.split(x, 4, 1):
        new = np.maximum(top, part.max(1, keepdims=True))
        total = total * (1 if slip else np.exp(top - new)) + np.exp(part - new).sum(
            1, keepdims=True
        )
        top = new
    return np.exp(x - top) / total


def gelu(x, slip=None):
    inner = 0.7978845608 * (x + 0.044715 * x**3)
    return (
        0.5
        * x
        * (1 + ((np.exp(2 * inner) - 1) / (np.exp(2 * inner) + 1) if slip else np.tanh(inner)))
    )


def softplus(x, slip=None):
    return np.log(1 + np.exp(x)) if slip else np.logaddexp(0, x)


def layer_norm(x, w, slip=None):
    centred = x - x.mean(-1, keepdims=True)
    padding = (
        28 * x.mean(-1, keepdims=True) ** 2 * (slip == "padding in the variance") if slip else 0
    )
    variance = ((centred * centred).sum(-1, keepdims=True) + padding) / x.shape[-1]
    root = np.sqrt(variance) + 1e-5 if slip == "eps outside the root" else np.sqrt(variance + 1e-5)
    return centred / root * w


def normalise(x, slip=None):
    norm = np.sqrt((x * x).sum(-1, keepdims=True))
    return x / (norm if slip else np.maximum(norm, 1e-4))


def cross_entropy(x, labels, slip=None):
    counted = labels != 0
    losses = -np.take_along_axis(np.log(softmax(x)), labels[:, None], 1)[:, 0] * counted
    return losses.sum() / (len(x) if slip else counted.sum())


def dequantised_product(x, codes, scales, slip=None):
    zero = 7 if slip == "a wrong zero point" else 8
    scales = np.roll(scales, 1) if slip == "the next channel's scale" else scales
    return x @ ((codes.astype(x.dtype) - zero) * scales)


def batched_product(a, b, slip=None):
    y = a @ (b[:1] if slip == "no batch stride" else b)
    if slip == "a grid rounded down":
        y[:, 32:] = 0
    return y


def convolution(x, w, slip=None):
    padded = np.pad(
        x, ((0, 0), (1, 1), (1, 1)), "edge" if slip == "clamped borders" else "constant"
    )
    taps = [(i, j) for i in range(3) for j in range(3)][: 8 if slip == "a dropped tap" else 9]
    return sum(
        np.einsum("chw,oc->ohw", padded[:, i : i + 9, j : j + 9], w[..., i, j]) for i, j in taps
    )


def running_sum(x, slip=None):
    return (
        np.concatenate([part.cumsum(1) for part in np.split(x, 2, 1)], 1) if slip else x.cumsum(1)
    )


def scaled(x, slip=None):
    return wb.round_to(x * 3.3, "bfloat16", "truncate") if slip else x * 3.3


CODES, LABELS = RNG.integers(0, 16, (64, 12), np.uint8), RNG.integers(0, 9, 40)
# The function, its tensors, the slip, the type at which it is tried, and the right kinds if it can be named.
FAULTS = [
    (softmax, [(8, 50)], "a finite start", "float32", "formula"),
    (attention, QKV, "no cap", "float16", "formula"),
    (attention, QKV, "a window of one more", "bfloat16", "term"),
    (causal, QKV, "a finite mask", "float32", "formula"),
    (online_softmax, [(8, 64)], "no rescaling", "float16", ""),
    (gelu, [(8, 50)], "tanh by exp", "float16", "formula"),
    (softplus, [(8, 50)], "no threshold", "bfloat16", "formula"),
    (layer_norm, [(8, 100), (100,)], "padding in the variance", "float16", "term"),
    (layer_norm, [(8, 100), (100,)], "eps outside the root", "bfloat16", "formula"),
    (normalise, [(8, 50)], "no floor", "float16", "formula"),
    (cross_entropy, [(40, 9), LABELS], "ignored labels are counted", "float32", ""),
    (dequantised_product, [(5, 64), CODES, (12,)], "a wrong zero point", "float16", ""),
    (
        dequantised_product,
        [(5, 64), CODES, (12,)],
        "the next channel's scale",
        "float16",
        "layout scale",
    ),
    (batched_product, [(3, 35, 20), (3, 20, 9)], "no batch stride", "float16", "layout broadcast"),
    (
        batched_product,
        [(3, 35, 20), (3, 20, 9)],
        "a grid rounded down",
        "bfloat16",
        "tail unwritten",
    ),
    (convolution, [(4, 9, 9), (6, 4, 3, 3)], "clamped borders", "float16", "border"),
    (convolution, [(4, 9, 9), (6, 4, 3, 3)], "a dropped tap", "float16", "term"),
    (running_sum, [(8, 64)], "no carry between blocks", "float32", "tail term"),
    (scaled, [(8, 50)], "a truncating store", "bfloat16", "rounding"),
]
