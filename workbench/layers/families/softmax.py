"""Softmax along any axis."""

import numpy as np
from numpy.random import Generator

from workbench.errors import require
from workbench.layers.functions import softmax
from workbench.layers.probes import Probe
from workbench.layers.record import Layer, Param, Params, Shapes, checked_axis, same_shape, sample
from workbench.numerics.arrays import Array, axis_names
from workbench.testcases.case import Case

_ABSENT = -64.0  # its exp adds nothing to a sum of ones
_SHARES = 32  # one more term changes an equal share by several bfloat16 ulps


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    checked_axis(p.axis, shapes[0])
    require(p.fixbug0 or p.axis == 0, f"axis={p.axis} needs fixbug0=1 (1=1 in a .param file).")
    return same_shape(p, shapes)


def _probe(case: Case) -> Probe:
    shape = case.input_shapes[0]
    axis = checked_axis(case.params.axis, shape)
    spread = [n if i == axis else 1 for i, n in enumerate(shape)]

    def make(chosen: Array, rng: Generator, sign: int) -> Case:
        x = np.where(chosen.reshape(spread), 0, np.full(shape, _ABSENT, np.float32))
        return case.holding([x], {})

    return Probe(
        (shape[axis],), (f"input {axis_names(len(shape))[axis]}",), make, _SHARES, is_divisor=True
    )


LAYERS = (
    Layer(
        name="Softmax",
        params=(Param("axis", 0), Param("fixbug0", 1, 1, choices=(0, 1), in_file=0)),
        shapes=_shapes,
        reference=lambda p, x: softmax(x, p.axis),
        probe=_probe,
        samples=(
            sample((16, 5, 7)),
            sample((1,)),
            sample((48,)),
            sample((2, 1, 3)),
            sample((24, 17), axis=1),
            sample((13, 9)),
            sample((12, 6, 5), axis=1, data="large"),
            sample((32, 3, 9), axis=-1, data="offset"),
            sample((8, 3, 4, 5), axis=1),
            sample((15, 2, 3, 4), axis=2),
        ),
    ),
)
