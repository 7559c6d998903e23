"""Pooling."""

import math
from typing import Any

from workbench.backends.builtin.launches.scalars import window_scalars
from workbench.backends.builtin.run import Run
from workbench.layers.families.pooling import counts_padding, windows
from workbench.programs.convolution import Window


def _pooling(run: Run) -> None:
    p, shape = run.p, run.x.layout.shape
    adaptive = p.global_pooling or p.adaptive_pooling
    geometry = [Window(length, 0) for length in shape[1:]] if adaptive else windows(p, shape)
    count = math.prod(window.kernel for window in geometry) if counts_padding(p) else 0
    scalars: dict[str, Any] = window_scalars(geometry)
    buffers = {"x": run.packed(run.x, run.y.layout.pack), "y": run.y}
    run.launch("pooling", buffers, average=p.pooling_type, count=count, **scalars)


LAUNCHES = dict.fromkeys(("Pooling", "Pooling3D"), _pooling)
