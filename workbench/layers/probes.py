"""Probes: the same layer and shapes, on data that cannot round, so that every term shows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from workbench.numerics.arrays import Array, Shape, axis_names
from workbench.testcases.case import Case

# Sums of this many terms of ±1 stay exact in float16, and nearly all of them in bfloat16.
EXACT_TERMS = 4096
_TERMS_UNDER_ACTIVATION = 256
# Loops go wrong at their ends. The others find a lost warp or stretch.
_FIRST_WINNERS, _LAST_WINNERS, _OTHER_WINNERS = 16, 48, 64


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
    # Cases for what the terms' data leaves at zero. They round, so only their limit counts.
    extras: Sequence[Case] = ()
    # Where a transform may be in use: a probe with every sum multiplied by a factor.
    scaled: Callable[[Case, float], Case] | None = None

    @property
    def terms(self) -> int:
        return int(np.prod(self.shape)) + self.bias


@dataclass(frozen=True)
class Contest:
    """For a maximum or a minimum, in which only the winner shows.

    `make(winners)` gives a case of one value in each row, of the sign that a wrong start hides. Row
    r also has a winner at the flat position `winners[r % len(winners)]` of `shape`, if any are given.
    """

    shape: Shape
    axes: tuple[str, ...]
    make: Callable[[Sequence[int]], Case]
    rows: int
    positions: Sequence[int]  # those that should win in turn


def contest(case: Case, over: Sequence[int], sign: int, has_turns: bool = True) -> Contest:
    """For a layer that takes the largest (`sign=1`) or smallest input along the axes `over`."""
    shape, last = case.input_shapes[0], range(-len(over), 0)
    box = tuple(shape[axis] for axis in over)
    size = math.prod(box)
    rows = math.prod(shape) // size

    def make(winners: Sequence[int]) -> Case:
        x = np.repeat(-8 - np.arange(rows, dtype=np.float32) % 17, size).reshape(rows, size)
        if winners:
            x[np.arange(rows), np.resize(winners, rows)] += 4
        others = [n for axis, n in enumerate(shape) if axis not in over]
        return case.holding([np.moveaxis(sign * x.reshape(*others, *box), last, over).copy()], {})

    some = np.random.default_rng(0).integers(size, size=_OTHER_WINNERS).tolist()
    turns = sorted({*range(size)[:_FIRST_WINNERS], *range(size)[-_LAST_WINNERS:], *some})
    axes = tuple(f"input {axis_names(len(shape))[axis]}" for axis in over)
    return Contest(box, axes, make, rows, turns if has_turns else ())


def distinct(rng: Generator, shape: Shape) -> Array:
    """Small whole numbers, none zero, of which 16 in a row all differ: a neighbour's bias shows."""
    count = math.prod(shape)
    values = np.tile(np.r_[-8:0, 1:9], (-(-count // 16), 1))
    return rng.permuted(values, axis=1).ravel()[:count].reshape(shape).astype(np.float32)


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
            weights["bias_data"] = distinct(rng, shape[:1]) * chosen[-1] * unit + 0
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
