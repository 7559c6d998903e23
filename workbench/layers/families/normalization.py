"""Normalisations: one mean and variance, over groups that each layer draws in its own way."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from workbench.errors import require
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
from workbench.numerics.arrays import Shape
from workbench.programs.graph import (
    Node,
    apply,
    mean,
)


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


def _standardised(x: Node, eps: float, centred: bool) -> Node:
    """By a two-pass variance, whose allowance has no room for the cancellation of a one-pass one."""
    along = {1: "index in the group"}
    if centred:
        centre = mean(x, along)
        x = (x - centre).via(centre)  # x * gain - mean * gain is as usual, and rounds both products
    variance = mean(x * x, along)
    return x * apply("rsqrt", lambda v: v**-0.5, variance + eps, ulps=4, fast=0)


def _reference(
    form: Form,
    p: Params,
    x: Node,
    gamma_data: Node | None = None,
    beta_data: Node | None = None,
) -> Node:
    groups = form.groups(p, x.shape)
    y = _standardised(x.reshape(-1, groups.size), p.eps, form.centred)
    if groups.per_channel:
        y = y.reshape(*x.shape)
    if gamma_data is not None:
        y = y * (per_channel(gamma_data, y) if groups.per_channel else gamma_data)
    if beta_data is not None:
        y = y + (per_channel(beta_data, y) if groups.per_channel else beta_data)
    return y.reshape(*x.shape)


def _layer(name: str, sizes: tuple[Param, ...], *samples: Sample) -> Layer:
    form, eps_id = FORMS[name], len(sizes)
    return Layer(
        name=name,
        params=(*sizes, Param("eps", eps_id, 0.001, kind="float"), flag("affine", eps_id + 1, 1)),
        derive=partial(_derive, form),
        shapes=_shapes,
        weights=partial(_weights, form),
        reference=partial(_reference, form),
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
