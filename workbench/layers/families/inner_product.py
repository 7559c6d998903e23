"""The fully connected layer."""

import math
from typing import Any

from workbench.layers.bounded import Bounded
from workbench.layers.functions import activated, activation_params, check_activation
from workbench.layers.probes import weighted_sum_probe
from workbench.layers.record import Layer, Param, Params, Shapes, Weight, check_rank, flag, sample
from workbench.layers.sums import matmul
from workbench.tensors.arrays import Shape


def _is_batch(p: Params, shape: Shape) -> bool:
    """A matrix is a batch of rows, unless there are weights for all of it, flattened."""
    return len(shape) == 2 and (
        shape[0] == 1 or p.weight_data_size != p.num_output * math.prod(shape)
    )


def _derive(p: Params, shapes: Shapes) -> dict[str, Any]:
    shape = shapes[0]
    check_rank(shape, 1, 2, 3, 4)
    terms = shape[1] if _is_batch(p, shape) else math.prod(shape)
    return {"weight_data_size": p.num_output * terms}


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    check_activation(p)
    return [(shapes[0][0], p.num_output) if _is_batch(p, shapes[0]) else (p.num_output,)]


def _weights(p: Params) -> dict[str, Weight]:
    shape = (p.num_output, p.weight_data_size // p.num_output)
    weights = {"weight_data": Weight(shape, tagged=True)}
    if p.bias_term:
        weights["bias_data"] = Weight((p.num_output,))
    return weights


def _reference(
    p: Params, x: Bounded, weight_data: Bounded, bias_data: Bounded | None = None
) -> Bounded:
    y = matmul(x.reshape(-1, weight_data.shape[1]), weight_data.transpose(1, 0), bias_data)
    return activated(y if _is_batch(p, x.shape) else y[0], p)


def _fused(kind: int, *values: float) -> dict[str, Any]:
    return {"bias_term": 1, "activation_type": kind, "activation_params": values}


LAYERS = (
    Layer(
        name="InnerProduct",
        params=(
            Param("num_output", 0, least=1),
            flag("bias_term", 1),
            Param("weight_data_size", 2),
            *activation_params(),
        ),
        derive=_derive,
        shapes=_shapes,
        weights=_weights,
        reference=_reference,
        probe=lambda case: weighted_sum_probe(case, ("input",)),
        samples=(
            sample((16, 3, 5), num_output=32, bias_term=1),
            sample((1,), num_output=1),
            sample((48,), num_output=24, **_fused(1)),
            sample((12, 17), num_output=9, **_fused(2, 0.1)),
            sample((8, 2, 3, 3), num_output=16, **_fused(3, 0, 6)),
            sample((13, 3, 3), num_output=32, **_fused(4)),
            sample((8, 5), num_output=15, weight_data_size=600, **_fused(5)),
            sample((16, 24), num_output=8, **_fused(6, 0.2, 0.5)),
            sample((1, 7), num_output=12),
        ),
    ),
)
