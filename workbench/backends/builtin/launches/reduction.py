"""Reduction and LRN: sums over a box of the input."""

import math

from workbench.backends.builtin.run import Run
from workbench.layers.families.lrn import ACROSS_CHANNELS
from workbench.layers.families.reduction import MEAN, reduced_axes


def _reduction(run: Run) -> None:
    p, shape, layout = run.p, run.x.layout.shape, run.y.layout
    axes = reduced_axes(p, shape)
    box = [n if axis in axes else 1 for axis, n in enumerate(shape)]
    across, x, y = 0 in axes, run.x, run.y
    if not across:
        x = run.packed(x, layout.pack)
    elif layout.pack > 1:
        y = run.scratch(layout.shape)  # the kernel makes one element at a time
    run.launch(
        "reduction",
        {"x": x, "y": y},
        work=(layout.size * (layout.channels if across else layout.blocks),),
        pack=x.layout.pack,
        kind=p.operation,
        across=across,
        box=(1, 1, 1, *box[1:])[-3:],
        count=math.prod(box) if p.operation == MEAN else 1,
        coeff=p.coeff,
    )
    if y is not run.y:
        run.launch("repack", {"x": y, "y": run.y})


def _lrn(run: Run) -> None:
    p, across = run.p, run.p.region_type == ACROSS_CHANNELS
    run.launch(
        "lrn",
        {"x": run.packed(run.x, run.y.layout.pack), "y": run.y},
        across=across,
        size=p.local_size,
        scale=p.alpha / p.local_size ** (1 if across else 2),
        bias=p.bias,
        beta=p.beta,
    )


LAUNCHES = {"Reduction": _reduction, "LRN": _lrn}
