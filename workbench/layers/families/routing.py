"""Layers that feed, pass on, join and divide tensors."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import require
from workbench.layers.moves import REST, move, refuse
from workbench.layers.record import (
    Layer,
    Param,
    Params,
    Shapes,
    Weight,
    check_rank,
    checked_axis,
    flag,
    same_shape,
    sample,
)
from workbench.numerics.arrays import Shape, axis_names
from workbench.options import PACKS
from workbench.programs.graph import (
    Node,
    joined,
)
from workbench.tensors.placement import Placement

_SIZES = (Param("w", 0), Param("h", 1), Param("d", 11), Param("c", 2))
_SHAPES = ((16, 5, 7), (13,), (24, 9), (12, 3, 2, 5), (3, 3, 3))
_MOST_OUTPUTS = 4096
_VULKAN_PACKING = ("cast_type_from", "cast_type_to", "storage_type_from", "storage_type_to")


def _outputs(count: int) -> dict[str, Any]:
    return {"outputs": count}


def _split_shapes(p: Params, shapes: Shapes) -> Shapes:
    require(p.outputs <= _MOST_OUTPUTS, f"outputs={p.outputs} must be {_MOST_OUTPUTS} or fewer.")
    return list(same_shape(p, shapes)) * p.outputs


def _noop_shapes(p: Params, shapes: Shapes) -> Shapes:
    require(p.outputs <= len(shapes), f"outputs={p.outputs} needs as many inputs or more.")
    for shape in shapes:
        check_rank(shape, 1, 2, 3, 4)
    return shapes[: p.outputs]


def _data_shape(p: Params) -> Shape:
    rank = 4 if p.d else 3 if p.c else 2 if p.h else 1
    for name in axis_names(rank):
        require(p[name] > 0, f"{name}={p[name]} must be 1 or more in data of {rank} dimension(s).")
    return tuple(p[name] for name in axis_names(rank))


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _concat_shapes(p: Params, shapes: Shapes) -> Shapes:
    check_rank(shapes[0], 1, 2, 3, 4)
    axis = checked_axis(p.axis, shapes[0])
    require(
        len({(len(shape), _resized(shape, axis, 0)) for shape in shapes}) == 1,
        f"inputs {', '.join(map(str, shapes))} must agree on every axis but axis={p.axis}.",
    )
    return [_resized(shapes[0], axis, sum(shape[axis] for shape in shapes))]


def _slice_lengths(p: Params, shape: Shape) -> list[int]:
    check_rank(shape, 1, 2, 3, 4)
    total = shape[checked_axis(p.axis, shape)]
    require(p.slices or p.indices, "give slices (the lengths) or indices (the cuts).")
    if p.indices:
        refuse(p, ["slices"], "indices already says where to cut")
        cuts = [0, *(index + total if index < 0 else index for index in p.indices), total]
        lengths = [end - start for start, end in itertools.pairwise(cuts)]
    else:
        lengths = []
        for i, length in enumerate(p.slices):
            share = (total - sum(lengths)) // (len(p.slices) - i)
            lengths.append(share if length == REST else length)
    given = f"indices={p.indices}" if p.indices else f"slices={p.slices}"
    require(
        min(lengths) > 0 and sum(lengths) <= total,
        f"{given} gives parts of {lengths}, which must each be 1 or more and fit in {total}.",
    )
    return lengths


def _slice_shapes(p: Params, shapes: Shapes) -> Shapes:
    shape = shapes[0]
    return [_resized(shape, p.axis % len(shape), n) for n in _slice_lengths(p, shape)]


def _slice(p: Params, x: Node) -> list[Node]:
    ends = itertools.accumulate(_slice_lengths(p, x.shape), initial=0)
    before = (slice(None),) * (p.axis % len(x.shape))
    return [x[(*before, slice(*span))] for span in itertools.pairwise(ends)]


def _packing_shapes(p: Params, shapes: Shapes) -> Shapes:
    refuse(p, _VULKAN_PACKING, "only ncnn's Vulkan uploads use it. Use Cast, or precision=")
    return same_shape(p, shapes)


def _place_packing(p: Params, placement: Placement) -> Placement:
    """Without use_padding, a tensor that the pack does not divide stays as it is."""
    (x,), (y,) = placement.inputs, placement.outputs
    pack = p.out_elempack if p.use_padding or y.channels % p.out_elempack == 0 else x.pack
    dtype = y.dtype
    if placement.precision.packed_only:
        dtype = placement.precision.format_at(pack).name
    return replace(placement, outputs=(replace(y, pack=pack, dtype=dtype),))


LAYERS = (
    # As in ncnn, the sizes are only a hint: the layer passes on whatever it is fed.
    move(
        name="Input",
        params=_SIZES,
        shapes=same_shape,
        reference=lambda p, x: x,
        samples=(sample((8, 5, 7), w=7, h=5, c=8), *map(sample, _SHAPES[1:])),
    ),
    move(
        name="Split",
        params=(Param("outputs", None, 2, least=1),),
        from_blobs=_outputs,
        shapes=_split_shapes,
        reference=lambda p, x: [x] * p.outputs,
        samples=tuple(sample(shape, outputs=1 + (i + 1) % 3) for i, shape in enumerate(_SHAPES)),
    ),
    # Graphs use it to gather their results: inputs beyond the outputs go nowhere.
    move(
        name="Noop",
        params=(Param("outputs", None, 1, least=1),),
        from_blobs=_outputs,
        arity=lambda p: None,
        shapes=_noop_shapes,
        reference=lambda p, *xs: xs[: p.outputs],
        samples=(*map(sample, _SHAPES[:3]), sample(*_SHAPES[:3]), sample(*_SHAPES[3:], outputs=2)),
    ),
    Layer(
        name="MemoryData",
        params=(*_SIZES, flag("load_type", 21, 1)),
        arity=lambda p: 0,
        shapes=lambda p, shapes: [_data_shape(p)],
        weights=lambda p: {"data": Weight(_data_shape(p), tagged=not p.load_type)},
        reference=lambda p, data: data,
        samples=(
            sample(w=7, h=5, c=16),
            sample(w=13),
            sample(w=9, h=24, load_type=0),
            sample(w=5, h=2, d=3, c=12),
            sample(w=3, h=3, c=3),
        ),
    ),
    move(
        name="Concat",
        params=(Param("axis", 0),),
        arity=lambda p: None,
        shapes=_concat_shapes,
        reference=lambda p, *xs: joined(lambda *parts: np.concatenate(parts, p.axis), *xs),
        samples=(
            sample((16, 5, 7), (32, 5, 7)),
            sample((13,), (2,), (9,)),
            sample((3, 5, 3), (8, 5, 3), (5, 5, 3)),
            sample((12, 3, 5), (12, 4, 5), axis=1),
            sample((4, 9), (12, 9)),
            sample((24, 1), (24, 6), axis=-1),
            sample((8, 2, 3, 4), (8, 1, 3, 4), axis=1),
            sample((5, 2, 3, 4), (5, 2, 3, 1), axis=3),
        ),
    ),
    move(
        name="Slice",
        params=(
            Param("slices", 0, (), kind="ints"),
            Param("axis", 1),
            Param("indices", 2, (), kind="ints"),
            Param("outputs", None),
        ),
        from_blobs=_outputs,
        derive=lambda p, shapes: _outputs(len(_slice_lengths(p, shapes[0]))),
        shapes=_slice_shapes,
        reference=_slice,
        samples=(
            sample((32, 5, 7), slices=(REST, REST)),
            sample((13,), slices=(2, REST, REST)),
            sample((24, 3, 5), slices=(3, 8, REST)),
            sample((12, 7, 5), indices=(2, -1), axis=1),
            sample((16, 9), indices=(4,)),
            sample((24, 7), slices=(1, 4), axis=-1),
            sample((8, 5, 3, 4), slices=(REST, 2), axis=1),
            sample((5, 2, 3, 4), indices=(-3,), axis=3),
        ),
    ),
    move(
        name="Packing",
        params=(
            Param("out_elempack", 0, 1, choices=PACKS),
            flag("use_padding", 1),
            *(Param(name, id) for id, name in enumerate(_VULKAN_PACKING, 2)),
        ),
        shapes=_packing_shapes,
        place=_place_packing,
        reference=lambda p, x: x,
        samples=(
            sample((16, 5, 7), out_elempack=4),
            sample((48,), out_elempack=16),
            sample((24, 9)),
            sample((6, 3, 3), out_elempack=4, use_padding=1),
            sample((12, 3, 2, 5), out_elempack=8),
            sample((16, 2, 3, 3), out_elempack=8),
        ),
    ),
)
