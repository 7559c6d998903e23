"""Layers that give a tensor's elements another shape or order."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.errors import require
from workbench.layers.moves import REST, move, named_lengths, refuse, refuse_expressions
from workbench.layers.record import (
    Layer,
    Param,
    Params,
    Shapes,
    check_rank,
    checked_axis,
    flag,
    sample,
)
from workbench.numerics.arrays import Shape, axis_names
from workbench.programs.graph import (
    Node,
)

_IDS = {"w": 0, "h": 1, "d": 11, "c": 2}
_SQUEEZE_FLAGS = {f"squeeze_{name}": id for name, id in _IDS.items()}


def _in_the_same_order(new_shape: Callable[[Params, Shape], Shape], **record: Any) -> Layer:
    def shapes(p: Params, shapes: Shapes) -> Shapes:
        check_rank(shapes[0], 1, 2, 3, 4)
        return [new_shape(p, shapes[0])]

    return move(shapes=shapes, reference=lambda p, x: x.reshape(*new_shape(p, x.shape)), **record)


def _reshape_arity(p: Params) -> int:
    refuse_expressions(p)
    refuse(p, ["permute"], "ncnn has dropped it. Put a Permute before the Reshape")
    return 1


def _reshaped(p: Params, shape: Shape) -> Shape:
    """0 keeps the input's length of that name, and -1 takes what is left."""
    given = {name: p[name] for name in "cdhw" if p[name] != REST}
    text = ", ".join(f"{name}={length}" for name, length in given.items())
    require(
        given and tuple(given) == axis_names(len(given)),
        f"give w; or w and h; or w, h and c; or all four. Got {text or 'none'}.",
    )
    lengths = [length or named_lengths(shape)[name] for name, length in given.items()]
    if lengths.count(-1) == 1:
        lengths[lengths.index(-1)] = math.prod(shape) // -math.prod(lengths)
    require(
        min(lengths) > 0 and math.prod(lengths) == math.prod(shape),
        f"{text} cannot hold exactly the {math.prod(shape)} elements of {shape}.",
    )
    return tuple(lengths)


def _squeezed(p: Params, shape: Shape) -> Shape:
    """A chosen axis that is longer than 1 stays."""
    if p.axes:
        refuse(p, list(_SQUEEZE_FLAGS), "axes already says which to squeeze")
    flagged = [i for i, name in enumerate(axis_names(len(shape))) if p[f"squeeze_{name}"]]
    chosen = [checked_axis(axis, shape) for axis in p.axes] or flagged
    return tuple(n for i, n in enumerate(shape) if n > 1 or i not in chosen) or (1,)


def _expanded(p: Params, shape: Shape) -> Shape:
    rank = len(shape) + len(p.axes)
    new = {axis % rank for axis in p.axes if -rank <= axis < rank}
    require(
        rank <= 4 and len(new) == len(p.axes),
        f"axes={p.axes} must be different axes of the output, which may have up to 4 dimensions;"
        f" the input is {shape}.",
    )
    old = iter(shape)
    return tuple(1 if axis in new else next(old) for axis in range(rank))


def permutation(p: Params, shape: Shape) -> tuple[int, ...]:
    """order_type numbers the orders of numpy's axes as a dictionary would."""
    check_rank(shape, 1, 2, 3, 4)
    orders = list(itertools.permutations(range(len(shape))))
    require(
        p.order_type < len(orders),
        f"order_type={p.order_type} must be from 0 to {len(orders) - 1} for {shape}.",
    )
    return orders[p.order_type]


def tiled_shape(p: Params, shape: Shape) -> tuple[Shape, Shape]:
    """The input's shape at the output's rank, and the repeats along each axis.

    Unlike numpy, ncnn keeps the channels outermost when three dimensions become four.
    """
    check_rank(shape, 1, 2, 3, 4)
    if not p.repeats:
        axis = checked_axis(p.axis, shape)
        return shape, tuple(p.tiles if i == axis else 1 for i in range(len(shape)))
    require((p.axis, p.tiles) == (0, 1), "give either repeats, or axis and tiles.")
    require(len(p.repeats) <= 4, f"repeats={p.repeats} may have up to 4 values.")
    rank = max(len(shape), len(p.repeats))
    lengths = named_lengths(shape)
    return tuple(lengths[name] for name in axis_names(rank)), (1, 1, 1, *p.repeats)[-rank:]


def _tile(p: Params, x: Node) -> Node:
    shape, repeats = tiled_shape(p, x.shape)
    return x.reshape(*shape).move(lambda array: np.tile(array, repeats))


def _shuffle_shapes(p: Params, shapes: Shapes) -> Shapes:
    check_rank(shapes[0], 3, 4)
    require(shapes[0][0] % p.group == 0, f"group={p.group} must divide {shapes[0][0]} channels.")
    return shapes


def _shuffle_channel(p: Params, x: Node) -> Node:
    grid = (-1, p.group) if p.reverse else (p.group, -1)
    return x[np.arange(x.shape[0]).reshape(grid).T.ravel()]


def _pixel_shuffle_shapes(p: Params, shapes: Shapes) -> Shapes:
    check_rank(shapes[0], 3)
    (c, h, w), factor = shapes[0], p.upscale_factor
    require(c % factor**2 == 0, f"the square of upscale_factor={factor} must divide {c} channels.")
    return [(c // factor**2, h * factor, w * factor)]


def _pixel_shuffle(p: Params, x: Node) -> Node:
    (_, h, w), factor = x.shape, p.upscale_factor
    if p.mode:
        pixels = x.reshape(factor, factor, -1, h, w).transpose(2, 3, 0, 4, 1)
    else:
        pixels = x.reshape(-1, factor, factor, h, w).transpose(0, 3, 1, 4, 2)
    return pixels.reshape(-1, h * factor, w * factor)


LAYERS = (
    _in_the_same_order(
        _reshaped,
        name="Reshape",
        params=(
            *(Param(name, id, REST) for name, id in _IDS.items()),
            Param("permute", 3),
            Param("shape_expr", 6, "", kind="text"),
            # 233 means none: tensors here have no batch.
            Param("input_batch_axis", 12, 233, choices=(233,)),
            Param("output_batch_axis", 13, 233, choices=(233,)),
        ),
        arity=_reshape_arity,
        samples=(
            sample((16, 5, 6), w=15, h=-1),
            sample((3, 5, 3), w=-1),
            sample((24, 3, 5), w=5, h=3, d=3, c=-1),
            sample((12, 3, 5), w=-1, h=5, c=0),
            sample((48,), w=1, h=1, c=-1),
            sample((8, 2, 3, 4), w=0, h=-1, c=3),
            sample((7, 16), w=-1, h=16),
        ),
    ),
    _in_the_same_order(
        lambda p, shape: (math.prod(shape),),
        name="Flatten",
        samples=tuple(map(sample, ((16, 5, 7), (13,), (24, 9), (12, 3, 2, 5), (3, 3, 8)))),
    ),
    _in_the_same_order(
        _squeezed,
        name="Squeeze",
        params=(
            *(flag(name, id) for name, id in _SQUEEZE_FLAGS.items()),
            Param("axes", 3, (), kind="ints"),
        ),
        samples=(
            sample((16, 1, 7), squeeze_h=1),
            sample((1, 1, 1), squeeze_w=1, squeeze_h=1, squeeze_c=1),
            sample((1, 24, 5), axes=(0,)),
            sample((12, 1, 3, 1), axes=(1, 2, -1)),
            sample((1, 8, 1, 3), squeeze_c=1, squeeze_d=1),
            sample((13, 1), squeeze_w=1),
        ),
    ),
    _in_the_same_order(
        _expanded,
        name="ExpandDims",
        params=(Param("axes", 3, (), kind="ints"),),
        samples=(
            sample((16, 7), axes=(1,)),
            sample((13,), axes=(0, -1)),
            sample((24, 5), axes=(0,)),
            sample((12, 3, 5), axes=(2,)),
            sample((8,), axes=(1, 2, 3)),
        ),
    ),
    move(
        name="Permute",
        params=(Param("order_type", 0, choices=tuple(range(24))),),
        shapes=lambda p, shapes: [tuple(shapes[0][i] for i in permutation(p, shapes[0]))],
        reference=lambda p, x: x.transpose(*permutation(p, x.shape)),
        samples=(
            sample((16, 8, 7), order_type=3),
            sample((13, 9), order_type=1),
            sample((24, 5, 3), order_type=1),
            sample((3, 5, 12), order_type=5),
            sample((8, 3, 4, 16), order_type=19),
            sample((12, 2, 3, 5), order_type=4),
            sample((5, 8, 3, 2), order_type=9),
            sample((8,)),
        ),
    ),
    move(
        name="Tile",
        params=(
            Param("axis", 0, least=0),
            Param("tiles", 1, 1, least=1),
            Param("repeats", 2, (), kind="ints", least=1),
        ),
        shapes=lambda p, shapes: [tuple(map(int.__mul__, *tiled_shape(p, shapes[0])))],
        reference=_tile,
        samples=(
            sample((16, 3, 5), axis=2, tiles=3),
            sample((13,), tiles=2),
            sample((3, 3, 5), repeats=(8, 1, 2)),
            sample((12, 5), repeats=(2, 2, 1)),
            sample((8, 2, 3, 2), repeats=(2, 1, 3)),
            sample((4, 2, 3), repeats=(2, 3, 1, 2)),
        ),
    ),
    move(
        name="ShuffleChannel",
        params=(Param("group", 0, 1, least=1), flag("reverse", 1)),
        shapes=_shuffle_shapes,
        reference=_shuffle_channel,
        samples=(
            sample((16, 5, 7), group=2),
            sample((15, 3, 3), group=3),
            sample((24, 3, 5), group=2, reverse=1),
            sample((12, 4, 3), group=2),
            sample((48, 2, 3), group=3),
            sample((32, 2, 3, 2), group=4),
        ),
    ),
    move(
        name="PixelShuffle",
        params=(Param("upscale_factor", 0, 1, least=1), flag("mode", 1)),
        shapes=_pixel_shuffle_shapes,
        reference=_pixel_shuffle,
        samples=(
            sample((64, 3, 5), upscale_factor=2),
            sample((27, 2, 3), upscale_factor=3),
            sample((32, 3, 5), upscale_factor=2, mode=1),
            sample((36, 3, 2), upscale_factor=3, mode=1),
            sample((16, 4, 3), upscale_factor=4),
            sample((8, 2, 2)),
        ),
    ),
)
