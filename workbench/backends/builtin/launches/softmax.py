"""Softmax."""

import math

from workbench.backends.builtin.run import Run
from workbench.tensors.buffer import Buffer


def softmax(run: Run, x: Buffer, y: Buffer, axis: int, attention: bool = False) -> None:
    layout = y.layout
    axis %= len(layout.shape)
    length = layout.shape[axis] if axis else layout.blocks
    run.launch(
        "softmax",
        {"x": run.packed(x, layout.pack), "y": y},
        work=(layout.blocks * layout.size // length,),
        across=axis == 0,
        length=length,
        inner=math.prod(layout.shape[axis + 1 :]),
        attention=attention,
    )


LAUNCHES = {"Softmax": lambda run: softmax(run, run.x, run.y, run.p.axis)}
