"""Kernels for the tests of formats. They unpack with gguf, or by hand."""

import gguf
import numpy as np

import workbench as wb


def linear(x, w):
    return x @ w.T


def product_case(format, k=256, activations="float32", rows=4, **settings):
    return wb.case(
        linear, wb.tensor((rows, k), activations), wb.tensor((16, k), format), **settings
    )


def here(kernel):
    return wb.backend(kernel, isolate=False)


def by_gguf(data, format):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[format.upper()])


def to_gguf(values, format):
    with np.errstate(all="ignore"):
        return gguf.quantize(np.asarray(values, "f4"), gguf.GGMLQuantizationType[format.upper()])


def q4_0_parts(w):
    """Each block's scale, and its low and high nibbles."""
    blocks = w.reshape(len(w), -1, 18)
    scales = blocks[..., :2].copy().view(np.float16).astype(np.float32)
    return scales, (blocks[..., 2:] & 15).astype(np.float32), (blocks[..., 2:] >> 4).astype("f4")


def q4_0_product(
    scale=lambda d: d, order=lambda *halves: np.concatenate(halves, -1), zero=8, read=lambda x: x
):
    def kernel(x, w):
        scales, low, high = q4_0_parts(w)
        return read(x) @ ((order(low, high) - zero) * scale(scales)).reshape(len(w), -1).T

    return here(kernel)


def through_q8_0(x):
    return by_gguf(to_gguf(x, "q8_0"), "q8_0")
