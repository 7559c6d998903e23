"""From floats to int8, and from int32 sums to either."""

from workbench.errors import require
from workbench.layers.functions import activated, activation_params, check_activation
from workbench.layers.quantization import dequantized, scale_weight, summing_integers, to_int8
from workbench.layers.record import (
    Layer,
    Param,
    Params,
    Shapes,
    Weight,
    per_channel,
    same_shape,
    sample,
)
from workbench.programs.graph import (
    Node,
)

# These spread the generators' values over the range of int8, and saturate some.
_TO_INT8 = (120.0, 170.0)
_FROM_INT32 = (1.1e-4, 1.6e-4)


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    shape = shapes[0]
    channels = shape[0] if len(shape) > 1 else 1
    for name in (name for name in p if name.endswith("_size")):
        require(
            p[name] in (0, 1, channels),
            f"{name}={p[name]} does not fit an input of shape {shape}, which takes 1 value"
            + (f" or {channels}." if channels > 1 else "."),
        )
    if "activation_type" in p:
        check_activation(p)
    return same_shape(p, shapes)


def _bias(p: Params) -> dict[str, Weight]:
    return {"bias_data": Weight((p.bias_data_size,), narrowed=False)} if p.bias_data_size else {}


def _dequantize(p: Params, x: Node, scale_data: Node, bias_data: Node | None = None) -> Node:
    bias = None if bias_data is None else per_channel(bias_data, x)
    return dequantized(x, per_channel(scale_data, x), bias)


def _requantize(
    p: Params,
    x: Node,
    scale_in_data: Node,
    scale_out_data: Node,
    bias_data: Node | None = None,
) -> Node:
    y = activated(_dequantize(p, x, scale_in_data, bias_data), p)
    return to_int8(y, per_channel(scale_out_data, x))


LAYERS = (
    Layer(
        name="Quantize",
        params=(Param("scale_data_size", 0, 1, least=1),),
        shapes=_shapes,
        weights=lambda p: {"scale_data": scale_weight(p.scale_data_size, *_TO_INT8)},
        output_dtype=lambda p, dtype: "int8",
        reference=lambda p, x, scale_data: to_int8(x, per_channel(scale_data, x)),
        samples=(
            sample((16, 5, 7), scale_data_size=16),
            sample((33,)),
            sample((24, 9), scale_data_size=24),
            sample((12, 2, 3, 5), scale_data_size=12),
            sample((13, 3, 3)),
        ),
    ),
    Layer(
        name="Dequantize",
        params=(Param("scale_data_size", 0, 1, least=1), Param("bias_data_size", 1, least=0)),
        shapes=_shapes,
        weights=lambda p: {"scale_data": scale_weight(p.scale_data_size, *_FROM_INT32), **_bias(p)},
        dtypes=lambda p: ("int32",),
        output_dtype=lambda p, dtype: "float32",
        place=summing_integers,
        reference=_dequantize,
        samples=(
            sample((16, 5, 7), scale_data_size=16, bias_data_size=16),
            sample((33,), bias_data_size=1),
            sample((24, 9), scale_data_size=24),
            sample((12, 2, 3, 5), bias_data_size=12),
            sample((13, 3, 3), scale_data_size=13, bias_data_size=1),
        ),
    ),
    Layer(
        name="Requantize",
        params=(
            Param("scale_in_data_size", 0, 1, least=1),
            Param("scale_out_data_size", 1, 1, least=1),
            Param("bias_data_size", 2, least=0),
            *activation_params(3, 4),
        ),
        shapes=_shapes,
        weights=lambda p: {
            "scale_in_data": scale_weight(p.scale_in_data_size, *_FROM_INT32),
            "scale_out_data": scale_weight(p.scale_out_data_size, *_TO_INT8),
            **_bias(p),
        },
        dtypes=lambda p: ("int32",),
        output_dtype=lambda p, dtype: "int8",
        reference=_requantize,
        samples=(
            sample((16, 5, 7), scale_in_data_size=16, scale_out_data_size=16, bias_data_size=16),
            sample((33,), activation_type=1),
            sample((24, 9), scale_in_data_size=24, activation_type=2, activation_params=(0.1,)),
            sample((12, 2, 3, 5), activation_type=3, activation_params=(-0.5, 0.75)),
            sample((13, 3, 3), scale_out_data_size=13, activation_type=4),
            sample((16, 3, 3), bias_data_size=16, activation_type=5),
            sample((7, 9), bias_data_size=1, activation_type=6, activation_params=(0.2, 0.5)),
        ),
    ),
)
