"""Interp."""

from workbench.backends.builtin.run import Run
from workbench.layers.families.interp import resizes


def _interp(run: Run) -> None:
    h, w = resizes(run.p, run.case.input_shapes)
    buffers = {"x": run.packed(run.x, run.y.layout.pack), "y": run.y}
    run.launch(
        "interp", buffers, taps=(h.taps, w.taps), step=(h.step, w.step), start=(h.start, w.start)
    )


LAUNCHES = {"Interp": _interp}
