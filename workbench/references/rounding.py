"""`wb.round_to` inside a reference: one step of the program, whose near ties are known."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array
from workbench.numerics.catalog import RECORDER, rounded_array
from workbench.numerics.formats import Format
from workbench.numerics.scaled import Scaled
from workbench.programs.graph import Node, apply
from workbench.programs.primitives import Quantize
from workbench.references import rules
from workbench.references.tracer import Tracer


@contextmanager
def recording_round_to(tracer: Tracer, traces: bool) -> Iterator[None]:
    def recorded(x: Any, format: Format | Scaled, rounding: str, saturate: bool) -> Any:
        x = tracer.unwrapped(x)
        if not tracer.is_tensor(x):
            return rounded_array(x, format, rounding, saturate)
        values = rounded_array(tracer.array(x), format, rounding, saturate)
        result = tracer.tensor(np.array(values, np.float64))
        if traces:
            with tracer.at_line():
                tracer.bind(result, _step(tracer.node(x), format, rounding, saturate))
        return tracer.wrapped(result, traces)

    token = RECORDER.set(recorded)
    try:
        yield
    finally:
        RECORDER.reset(token)


def stored_in(format: Format, x: Node) -> Node:
    """Nothing says whether this store saturates, so a value that is too large is left open."""
    name = f"the cast to {format.name}"

    def stored(values: Array) -> Array:
        return np.nan_to_num(format.round(values), nan=np.nan, posinf=np.nan, neginf=np.nan)

    return x if getattr(x.op, "name", "") == name else apply(name, stored, x)


def _step(x: Node, format: Format | Scaled, rounding: str, saturate: bool) -> Node:
    if isinstance(format, Scaled):
        return Node(Quantize(format, rounding), (x,), x.shape)
    x = rules.clip(x, -format.largest, format.largest) if saturate else x
    return apply(f"the cast to {format.name}", lambda v: format.round(v, rounding), x)
