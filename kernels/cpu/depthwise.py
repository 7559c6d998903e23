"""Convolution of each channel by itself. weight_data is (channels, taps), packed like x and y."""

from typing import Any

from .simd import Tensor, activate, fma, load, splat, store


def depthwise(
    x: Tensor, weight_data: Tensor, bias_data: Tensor, y: Tensor, p: Any, first: int, last: int
) -> None:
    for block in range(first, last):
        for oh in range(y.h):
            for ow in range(y.w):
                total = load(bias_data, block)
                for kh in range(p.kernel_h):
                    h = oh * p.stride_h + kh * p.dilation_h - p.pad_h
                    for kw in range(p.kernel_w):
                        w = ow * p.stride_w + kw * p.dilation_w - p.pad_w
                        value = splat(y, p.pad_value)
                        if 0 <= h < x.h and 0 <= w < x.w:
                            value = load(x, block * x.cstep + h * x.w + w)
                        weight = load(weight_data, block * weight_data.cstep + kh * p.kernel_w + kw)
                        total = fma(value, weight, total)
                total = activate(total, p.activation, p.alpha, p.beta)
                store(y, block * y.cstep + oh * y.w + ow, total)
