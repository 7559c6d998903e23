"""Where a value stops fitting its format, and what to do about it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.models import measure
from workbench.models.devices import Seen
from workbench.models.graph import INPUT, Graph, Node, Outputs
from workbench.models.steps import step, storage
from workbench.models.trace import FAULTY, Row
from workbench.numerics.formats import Format
from workbench.options import Options

# A constant of this size stands for infinity, as in an attention mask. Its value does not matter.
MASK = 1e9


def ceiling(format: Format) -> float:
    """What such a constant is clamped to. It leaves room for the scores that are added to it."""
    return 10.0 ** math.floor(math.log10(format.largest))


def fits(value: float, format: Format, rounding: str | None = None) -> bool:
    return not np.isinf(format.round(np.array(value), rounding))


def clamping(value: float, format: Format) -> str:
    return (
        f"Its constant {value:.2g} does not fit {format.name}:"
        f" clamp it to {math.copysign(ceiling(format), value):.0e}."
    )


def keeping(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"Keep {', '.join(names[:5])}{more} in fp32."


def clamped(model: Graph, format: Format, keep: Sequence[str] = ()) -> tuple[Graph, dict[str, str]]:
    """The model as its converters would leave its masks, and what they did to each layer."""
    nodes, remedies = list(model.nodes), {}
    for index, node in enumerate(nodes if model.converters_clamp and format.bits == 16 else ()):
        for name, w in node.weights.items() if node.name not in keep else ():
            size = max(-w.min(initial=0), w.max(initial=0))
            if MASK <= size < math.inf and not fits(size, format):
                value = float(w.flat[np.abs(w).argmax()])
                remedies[node.name] = (
                    f"{clamping(value, format)} Converters do, so the errors here assume it."
                )
                held = np.where(np.abs(w) < MASK, w, np.sign(w) * ceiling(format)).astype(w.dtype)
                nodes[index] = replace(node, weights={**nodes[index].weights, name: held})
    return replace(model, nodes=tuple(nodes)) if remedies else model, remedies


def overflow_in(
    node: Node, row: Row, options: Options, operands: Outputs, exact: Outputs, seen: Seen
) -> str:
    """Where a value stopped fitting in this layer, if the layer was given numbers."""
    if node.layer == INPUT or not all(
        np.isfinite(x).all() for x in operands if x.dtype.kind == "f"
    ):
        return ""
    format = storage(options)

    def too_large(arrays: Outputs) -> bool:
        return not fits(measure.peak(arrays), format, options.rounding)

    if row.precision != "int8" and too_large(node.stored_weights):
        return "weights"
    if too_large(operands):
        return "input"
    if (
        not too_large(exact)
        and options.declared.accumulator == "float16"
        and row.accumulator > format.largest / 2
    ):
        # The output may hide it: a norm whose variance is infinite gives zeros.
        sums = measure.Sums(emulate=True)
        step(node, operands, options, sums)
        if not math.isfinite(sums.reach):
            return "accumulator"
    pairs = zip(exact, seen.outputs, strict=True)
    is_lost = any(a.shape == b.shape and (np.isfinite(a) & ~np.isfinite(b)).any() for a, b in pairs)
    return "output" if is_lost and seen.verdict not in FAULTY else ""
