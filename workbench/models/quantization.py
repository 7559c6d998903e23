"""A what-if: the products of a float model with weights, and perhaps inputs, in 8 or 4 bits."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, require
from workbench.models.graph import Graph, Node, Outputs
from workbench.models.load import Sample, samples
from workbench.models.steps import EXACT, advance, operands_of, step
from workbench.numerics.arrays import Array
from workbench.numerics.catalog import format_name, format_of
from workbench.numerics.formats import SMALL_FLOATS, Format
from workbench.numerics.precision import PRECISIONS, Precision


@dataclass(frozen=True)
class Quantization:
    weights: str
    activations: str | None = None
    # By layer, the least and the largest input in the calibration data.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __str__(self) -> str:
        if not self.activations:
            return f"{self.weights} weights"
        scales = "calibrated" if self.ranges else "scaled at run time"
        return f"{self.weights} weights, {self.activations} activations ({scales})"

    def of_weights(self, w: Array, outputs: int) -> Array:
        """`outputs` is the axis of the output channels. Blocks and groups run along the rest."""
        rows = np.moveaxis(w, outputs, 0)
        held = _rounded(rows.reshape(len(rows), -1), self.weights)
        return np.moveaxis(held.reshape(rows.shape), 0, outputs)

    def of_input(self, layer: str, x: Array, channels: int) -> Array:
        if not self.activations or not x.size or not x.ndim:
            return x
        moved = np.moveaxis(x, channels, -1)
        if layer in self.ranges:
            low, high = self.ranges[layer]
            if not self.activations.endswith("_zp"):
                low, high = -max(-low, high), max(-low, high)
            ends = np.array([low, high])  # among the values, so that they set the scale
            held = _rounded(np.append(moved.clip(*ends), ends), self.activations)[:-2]
        else:
            held = _rounded(moved.reshape(-1, moved.shape[-1]), self.activations)
        return np.moveaxis(held.reshape(moved.shape), -1, channels)

    def bytes_of(self, w: Array, outputs: int) -> int:
        format, rows = format_of(self.weights), w.shape[outputs]
        if isinstance(format, Format):
            return w.size * format.bits // 8
        length = -(-w.size // rows // format.block) * format.block
        one, two = (sum(x.nbytes for x in format.encode(np.ones((n, length)))) for n in (2, 3))
        return one + (two - one) * (rows - 2)

    def calibrated(self, inputs: Iterable[tuple[str, Array]]) -> "Quantization":
        ranges: dict[str, tuple[float, float]] = {}
        for layer, x in inputs:
            low, high = ranges.get(layer, (0.0, 0.0))
            usable = x[np.isfinite(x)]
            ranges[layer] = (float(usable.min(initial=low)), float(usable.max(initial=high)))
        return replace(self, ranges=ranges)


def _rounded(rows: Array, name: str) -> Array:
    """A row that does not fill its last block is padded with zeros."""
    format = format_of(name)
    with np.errstate(all="ignore"):
        return format.round(rows, None, True) if isinstance(format, Format) else format.round(rows)


def quantization_for(
    precision: Any, activations: Any, calibration: Any, has_int8_form: bool
) -> Quantization | None:
    """None for a float precision, and for "int8" alone where layers have an int8 form of their own."""
    is_plain = activations is None and calibration is None
    if precision == "int8" and not (is_plain and has_int8_form):
        precision, activations = "int8_channel", activations or "int8"
    if isinstance(precision, Precision) or (isinstance(precision, str) and precision in PRECISIONS):
        require(
            is_plain,
            f"activations and calibration go with an 8- or 4-bit precision, not {precision}.",
        )
        return None
    weights = format_name("precision", precision, (*PRECISIONS, *SMALL_FLOATS))
    if activations is not None:
        activations = format_name("activations", activations, ("fp32", "int8", *SMALL_FLOATS))
        activations = {"fp32": None, "int8": "int8_tensor"}.get(activations, activations)
    if calibration is not None and "_tensor" not in (activations or ""):
        raise WorkbenchError(
            "calibration fixes one scale for each layer's input, so it needs activations such as"
            ' "int8" or "int8_tensor_zp". Other formats work out their scales as they run.'
        )
    return Quantization(weights, activations)


def for_model(
    quantization: Quantization | None, model: Graph, judged: list[Sample], calibration: Any
) -> tuple[Quantization | None, tuple[str, ...]]:
    """With its scales, and any note on where they came from."""
    if quantization is None or calibration is None:
        return quantization, ()
    fed = samples(model, calibration)
    notes = shared_samples(*([each.values() for each in side] for side in (fed, judged)))
    return quantization.calibrated(_products_inputs(model, fed)), notes


def _products_inputs(model: Graph, fed: list[Sample]) -> Iterator[tuple[str, Array]]:
    for sample in fed:
        blobs = dict(sample)
        for node in model.nodes:
            operands = operands_of(node, blobs)
            if node.matrices:
                yield node.name, operands[0]
            advance(model, node, blobs, step(node, operands, EXACT))


def shared_samples(
    calibration: Iterable[Collection[Array]], judged: Iterable[Collection[Array]]
) -> tuple[str, ...]:
    """A note, if any sample is in both."""
    seen = {tuple(x.tobytes() for x in sample) for sample in calibration}
    if any(tuple(x.tobytes() for x in sample) in seen for sample in judged):
        return ("a sample is in the calibration data too, so this error is too hopeful",)
    return ()


class Quantizer:
    """Gives each node with matrices as it would be quantised, with its operands."""

    def __init__(self, quantization: Quantization) -> None:
        self.quantization, self._nodes = quantization, dict[str, Node]()

    def node(self, node: Node) -> Node:
        if node.name not in self._nodes:
            held = {
                name: self.quantization.of_weights(node.weights[name], axis)
                for name, axis in node.matrices.items()
            }
            self._nodes[node.name] = replace(node, weights={**node.weights, **held})
        return self._nodes[node.name]

    def __call__(self, node: Node, operands: Outputs) -> tuple[Node, Outputs]:
        if not node.matrices:
            return node, operands
        x = self.quantization.of_input(node.name, operands[0], node.input_channels)
        return self.node(node), [x, *operands[1:]]
