"""Cast, whose parameters decide its formats whatever the precision."""

from dataclasses import replace

from workbench.errors import require
from workbench.layers.record import Layer, Param, Params, Shapes, same_shape, sample
from workbench.numerics.precision import Precision
from workbench.tensors.placement import Placement

# 0 is whatever the precision stores.
TYPES = {0: None, 1: "float32", 2: "float16", 3: "int8", 4: "bfloat16"}
_CASTS = ((1, 2), (2, 1), (1, 4), (4, 1), (3, 1))


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    require(
        p.type_from == p.type_to or (p.type_from, p.type_to) in _CASTS,
        f"ncnn has no cast from type_from={p.type_from} to type_to={p.type_to}. It casts float32"
        " (1) to and from float16 (2) and bfloat16 (4), and int8 (3) to float32. Quantize makes int8.",
    )
    return same_shape(p, shapes)


def _place(p: Params, placement: Placement) -> Placement:
    source, target = TYPES[p.type_from], TYPES[p.type_to]
    if not (source and target):
        return placement
    return replace(
        placement,
        inputs=(replace(placement.inputs[0], dtype=source),),
        outputs=(replace(placement.outputs[0], dtype=target),),
        precision=Precision(rounding=placement.precision.rounding),
    )


LAYERS = (
    Layer(
        name="Cast",
        params=(
            Param("type_from", 0, choices=tuple(TYPES)),
            Param("type_to", 1, choices=tuple(TYPES)),
        ),
        shapes=_shapes,
        dtypes=lambda p: ("int8",) if TYPES[p.type_from] == "int8" else ("float32",),
        output_dtype=lambda p, dtype: "int8" if TYPES[p.type_to] == "int8" else "float32",
        place=_place,
        reference=lambda p, x: x,
        samples=(
            sample((16, 5, 7), type_from=1, type_to=2),
            sample((33,), type_from=1, type_to=4),
            sample((24, 9), type_from=2, type_to=1),
            sample((12, 2, 3, 5), type_from=4, type_to=1),
            sample((13, 3, 3), type_from=3, type_to=1),
        ),
    ),
)
