"""activate(x * scale_in + bias) * scale_out, with one of each for a channel; then maybe to int8."""

from typing import Any

from .simd import Tensor, activate, fma, load, maximum, minimum, store, where
from .simd.special import round_away


def rescale(
    x: Tensor,
    scale_in: Tensor,
    bias: Tensor,
    scale_out: Tensor,
    y: Tensor,
    p: Any,
    first: int,
    last: int,
) -> None:
    for block in range(first, last):
        before, shift, after = load(scale_in, block), load(bias, block), load(scale_out, block)
        for position in range(y.size):
            value = fma(load(x, block * x.cstep + position), before, shift)
            value = activate(value, p.activation, p.alpha, p.beta) * after
            if p.saturate:
                value = where(value == value, minimum(maximum(round_away(value), -127), 127), 0)
            store(y, block * y.cstep + position, value)
