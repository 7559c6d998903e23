"""Normalisations: one mean and variance, over groups that each layer draws in its own way."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from workbench.errors import require
from workbench.layers.bounded import Bounded, apply
from workbench.layers.probes import Probe, distinct, units
from workbench.layers.record import (
    Layer,
    Param,
    Params,
    Sample,
    Shapes,
    Weight,
    check_rank,
    flag,
    per_channel,
    sample,
)
from workbench.layers.sums import mean
from workbench.numerics.arrays import Array, Shape
from workbench.testcases.case import Case

_SHARES = 32  # one term more or less changes the variance of this many by several bfloat16 ulps
_MOST_PROBES = 64


@dataclass(frozen=True)
class Groups:
    """Each group is `length` positions in a row, of `channels` channels."""

    channels: int
    length: int
    per_channel: bool  # gamma and beta go by channel, and otherwise by position in the group

    @property
    def size(self) -> int:
        return self.channels * self.length


@dataclass(frozen=True)
class Form:
    groups: Callable[[Params, Shape], Groups]
    size_param: str  # the parameter that gives the length of gamma and beta
    centred: bool = True


def _trailing_axes(p: Params, shape: Shape) -> Groups:
    """As in ncnn, a group is all of a channel unless affine_size says less."""
    check_rank(shape, 1, 2, 3, 4)
    sizes = [math.prod(shape[axis:]) for axis in range(1, len(shape))] or [shape[0]]
    require(
        p.affine_size in (0, *sizes),
        f"affine_size={p.affine_size} must be the size of the last axes of {shape}:"
        f" one of {sorted(set(sizes))}.",
    )
    if len(shape) == 1:
        return Groups(shape[0], 1, per_channel=True)
    return Groups(1, p.affine_size or sizes[0], per_channel=False)


def _instances(p: Params, shape: Shape) -> Groups:
    check_rank(shape, 3, 4)
    return Groups(1, math.prod(shape[1:]), per_channel=True)


def _channel_groups(p: Params, shape: Shape) -> Groups:
    check_rank(shape, 1, 2, 3, 4)
    require(shape[0] % p.group == 0, f"group={p.group} must divide the {shape[0]} channels.")
    return Groups(shape[0] // p.group, math.prod(shape[1:]), per_channel=True)


FORMS = {
    "LayerNorm": Form(_trailing_axes, "affine_size"),
    "RMSNorm": Form(_trailing_axes, "affine_size", centred=False),
    "InstanceNorm": Form(_instances, "channels"),
    "GroupNorm": Form(_channel_groups, "channels"),
}


def _derive(form: Form, p: Params, shapes: Shapes) -> dict[str, Any]:
    groups = form.groups(p, shapes[0])
    return {form.size_param: shapes[0][0] if groups.per_channel else groups.length}


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    require(p.eps >= 0, f"eps={p.eps} must be 0 or more.")
    return shapes


def _weights(form: Form, p: Params) -> dict[str, Weight]:
    names = ("gamma_data", "beta_data")[: p.affine * (1 + form.centred)]
    return dict.fromkeys(names, Weight((p[form.size_param],)))


def _standardised(rows: Bounded, eps: float, centred: bool) -> Bounded:
    """By a two-pass variance, whose allowance has no room for the cancellation of a one-pass one."""
    arithmetic = rows.arithmetic
    if centred:
        centre = mean(rows, 1).staged()
        rows = (rows - centre).staged()
    variance = mean((rows * rows).staged(), 1).staged()
    # However wrong a sum of squares is, it is not negative. Only a flushed eps leaves less than eps.
    smallest = (arithmetic.staging or arithmetic.format).smallest_normal
    least = eps / 2 if eps >= smallest else 0.0
    gain = apply(lambda v: np.maximum(v, least) ** -0.5, variance + eps, ulps=4, cheap=True)
    if centred:
        # x * gain - mean * gain is as usual as (x - mean) * gain, and rounds both products.
        shift = Bounded(centre.value, arithmetic).staged() * 1.0
        rows = rows.loosened(2 * arithmetic.format.roundoff * abs(centre.value), 2 * shift.limit)
    return rows * gain.staged()


def _reference(
    form: Form,
    p: Params,
    x: Bounded,
    gamma_data: Bounded | None = None,
    beta_data: Bounded | None = None,
) -> Bounded:
    groups = form.groups(p, x.shape)
    y = _standardised(x.reshape(-1, groups.size), p.eps, form.centred)
    if groups.per_channel:
        y = y.reshape(*x.shape)
    if gamma_data is not None:
        y = y.staged() * (per_channel(gamma_data, y) if groups.per_channel else gamma_data)
    if beta_data is not None:
        beta = beta_data.staged()  # it may be folded into a stored coefficient
        y = y.staged() + (per_channel(beta, y) if groups.per_channel else beta)
    return y.reshape(*x.shape)


def _probe(form: Form, case: Case) -> Probe:
    shape = case.input_shapes[0]
    size = form.groups(case.params, shape).size

    def make(chosen: Array, rng: Generator, sign: int) -> Case:
        # Alternate signs cancel, which leaves no small squares for a float16 sum to lose.
        row = np.where(chosen, np.cumsum(chosen) % 2 * 8 - 4, 0).astype(np.float32)
        x = units(rng, (math.prod(shape) // size, 1)) * row + 0
        weights = {
            name: units(rng, array.shape) * (name == "gamma_data") + 0
            for name, array in case.weights.items()
        }
        return case.holding([x.reshape(shape)], weights)

    def uneven(row: Array) -> Case:
        """Each group has its own spread, and each gamma and beta its own value."""
        rng, scales = np.random.default_rng(0), 2 ** (np.arange(math.prod(shape) // size) % 3)
        weights = {name: distinct(rng, array.shape) / 4 for name, array in case.weights.items()}
        return case.holding([np.outer(scales, row).astype(np.float32).reshape(shape)], weights)

    # Two terms leave the limit tight in float16. Half of them give a mean as large as the spread.
    index = np.arange(size)
    extras = [uneven(4.0 * (index == 0) - 4.0 * (index == size - 1)), uneven(index % 2 * 0.5)]
    width = max(_SHARES, size // _MOST_PROBES)
    return Probe((size,), ("index in the group",), make, width, is_divisor=True, extras=extras)


def _layer(name: str, sizes: tuple[Param, ...], *samples: Sample) -> Layer:
    form, eps_id = FORMS[name], len(sizes)
    return Layer(
        name=name,
        params=(*sizes, Param("eps", eps_id, 0.001, kind="float"), flag("affine", eps_id + 1, 1)),
        derive=partial(_derive, form),
        shapes=_shapes,
        weights=partial(_weights, form),
        reference=partial(_reference, form),
        probe=partial(_probe, form),
        in_place=True,
        samples=samples,
    )


_TRAILING_SAMPLES = (
    sample((16, 40), affine_size=40),
    sample((1,)),
    sample((48,), eps=1e-5),
    sample((12, 5, 7), affine_size=7),
    sample((13, 3, 5), affine_size=15, affine=0),
    sample((32, 33), data="offset"),
    sample((8, 2, 3, 4), affine_size=12, eps=0.1),
    sample((4, 3, 2, 3), affine=0),
    sample((17,), affine=0),
)

LAYERS = (
    _layer("LayerNorm", (Param("affine_size", 0, least=0),), *_TRAILING_SAMPLES),
    _layer("RMSNorm", (Param("affine_size", 0, least=0),), *_TRAILING_SAMPLES),
    _layer(
        "InstanceNorm",
        (Param("channels", 0, least=0),),
        sample((16, 5, 7)),
        sample((1, 1, 1)),
        sample((24, 2, 3, 5), eps=1e-5),
        sample((12, 3, 3), affine=0),
        sample((15, 1, 17), eps=0.1),
        sample((32, 6, 6), data="offset"),
    ),
    _layer(
        "GroupNorm",
        (Param("group", 0, 1, least=1), Param("channels", 1, least=0)),
        sample((32, 5, 7), group=4),
        sample((1,)),
        sample((24, 9), group=8, eps=1e-5),
        sample((12, 2, 3, 5), group=2, affine=0),
        sample((40,), group=2),
        sample((48, 3, 3), group=2, data="offset"),
        sample((15, 3, 5), group=3, eps=0.1),
        sample((8, 4, 3), group=8),
    ),
)
