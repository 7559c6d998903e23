"""Probes: the same layer and shapes, on data that cannot round, so that every term shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from workbench.layers.case import Case
from workbench.tensors.arrays import Array, Shape

# Sums of this many terms of ±1 stay exact in float16, and nearly all of them in bfloat16.
EXACT_TERMS = 4096
_TERMS_UNDER_ACTIVATION = 256


@dataclass(frozen=True)
class Probe:
    """The terms of a layer's sums, numbered over `shape`, with one more for a bias.

    `make(chosen, rng, sign)` gives the case in which only the chosen terms (a flat mask) are not
    zero. `sign=-1` must negate every sum, so that a term hidden by an activation shows.
    """

    shape: Shape
    axes: tuple[str, ...]  # what an index along each axis is called
    make: Callable[[Array, Generator, int], Case]
    width: int = EXACT_TERMS  # the most terms among which a single one still shows
    bias: bool = False
    signs: tuple[int, ...] = (1,)
    is_divisor: bool = False  # the sum divides the outputs, as in softmax
    # Where a transform may be in use: a probe with every sum multiplied by a factor.
    scaled: Callable[[Case, float], Case] | None = None

    @property
    def terms(self) -> int:
        return int(np.prod(self.shape)) + self.bias


def units(rng: Generator, shape: Shape) -> Array:
    """Random values of ±1."""
    return rng.integers(0, 2, shape, np.int8).astype(np.float32) * 2 - 1


def weighted_sum_probe(case: Case, axes: Sequence[str]) -> Probe:
    """For a layer with weight_data (out, *terms), maybe bias_data, and a fused activation."""
    shape, has_bias = case.weights["weight_data"].shape, "bias_data" in case.weights
    activated = bool(case.params.get("activation_type"))

    def make(chosen: Array, rng: Generator, sign: int) -> Case:
        # A power of two that keeps sums near 1, where no activation is flat.
        unit = sign * 2.0 ** -(int(chosen.sum()).bit_length() // 2)
        mask = chosen[: chosen.size - has_bias].reshape(shape[1:])
        weights = {**case.weights, "weight_data": units(rng, shape) * mask * unit + 0}
        if has_bias:
            weights["bias_data"] = units(rng, shape[:1]) * chosen[-1] * unit + 0
        return case.holding([units(rng, x.shape) for x in case.inputs], weights)

    width, signs = (_TERMS_UNDER_ACTIVATION, (1, -1)) if activated else (EXACT_TERMS, (1,))
    return Probe(shape[1:], tuple(axes), make, width, has_bias, signs)


def input_sum_probe(case: Case, summed: Sequence[int], axes: Sequence[str]) -> Probe:
    """For a layer that adds up its input along the axes `summed`."""
    shape = case.input_shapes[0]
    spread = [n if axis in summed else 1 for axis, n in enumerate(shape)]

    def make(chosen: Array, rng: Generator, sign: int) -> Case:
        # 16, so that one term's share of a long mean is still a normal float16.
        return case.holding([16 * units(rng, shape) * chosen.reshape(spread) + 0], case.weights)

    return Probe(tuple(shape[axis] for axis in summed), tuple(axes), make)
