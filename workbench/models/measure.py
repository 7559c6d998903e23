"""The numbers in a row of a trace."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from workbench.layers.quantization import LARGEST, quantized_rows
from workbench.models.graph import Node, Outputs
from workbench.models.steps import EXACT, Blobs, emulated, step, storage, stored
from workbench.numerics.arrays import Array, error_of
from workbench.numerics.formats import FORMATS
from workbench.options import Options
from workbench.programs.graph import term_shape
from workbench.programs.sums import reach
from workbench.testcases.case import Case
from workbench.testcases.oracle import node_values
from workbench.testcases.placement import place, rounded

# An outlier channel reaches this many times what the median one does, which costs the rest 2.6 bits.
_OUTLIER, _MOST_OUTLIERS = 6, 8


@dataclass
class Sums:
    """What a layer's accumulators did. It is also the runner that finds out."""

    reach: float = 0.0
    multiply_adds: int = 0
    emulate: bool = False
    cases: list[Case] = field(default_factory=list)

    def __call__(self, case: Case, options: Options) -> Outputs:
        self.cases.append(case)
        if self.emulate:
            case = rounded(case, place(case, options))
        program, values = node_values(case, options.declared if self.emulate else None)
        for node in program.sums:
            sums = np.abs(values[node]) if self.emulate else reach(node, values)
            self.reach = float(np.max([self.reach, sums.max()]))
            self.multiply_adds += node.size * math.prod(term_shape(node))
        outputs = [values[node] for node in program.outputs]
        dtype = case.record.output_dtype(case.params, case.dtype)
        return outputs if dtype in FORMATS else [y.astype(dtype) for y in outputs]


def squared_error(expected: Outputs, actual: Outputs) -> float:
    return sum(float(np.vdot(e, e)) for e in map(difference, expected, actual))


def energy(arrays: Outputs) -> float:
    return sum(float(np.vdot(x, x)) for x in map(finite, arrays))


def relative(squared: float, total: float) -> float:
    return 0.0 if squared == 0 else math.sqrt(squared / total) if total else math.inf


def worst_error(expected: Sequence[Blobs], actual: Sequence[Blobs], names: Sequence[str]) -> float:
    """The relative L2 error of the worst of these blobs, each over all the samples."""
    pairs = ([[each[name] for each in side] for side in (expected, actual)] for name in names)
    return float(np.max([relative(squared_error(a, b), energy(a)) for a, b in pairs]))


def difference(expected: Array, actual: Array) -> Array:
    if expected.shape != actual.shape:  # a shape that depends on rounded values
        return np.full(expected.shape, np.inf)
    return error_of(expected, actual)


def finite(array: Array) -> Array:
    wide = np.asarray(array, np.float64)
    return wide if np.isfinite(wide).all() else wide[np.isfinite(wide)]


def value_range(arrays: Outputs) -> tuple[float, float]:
    parts = [x for x in map(finite, arrays) if x.size]
    return min((float(x.min()) for x in parts), default=0.0), max(
        (float(x.max()) for x in parts), default=0.0
    )


def peak(arrays: Outputs) -> float:
    return max(map(abs, value_range([x for x in arrays if x.dtype.kind == "f"])))


def outliers(by_channel: Array) -> tuple[int, ...]:
    """The channels that would set a shared scale far above what the others need, the largest first."""
    if by_channel.ndim < 2 or not by_channel.size:
        return ()
    sizes = (
        np.abs(np.nan_to_num(by_channel, posinf=0, neginf=0)).reshape(len(by_channel), -1).max(1)
    )
    usual = np.median(sizes[sizes > 0]) if sizes.any() else 0
    largest = np.argsort(-sizes, kind="stable")[:_MOST_OUTLIERS]
    return tuple(int(channel) for channel in largest if sizes[channel] > _OUTLIER * usual)


def underflow(arrays: Outputs, options: Options) -> float:
    """The share of non-zero values that are subnormal or lost in storage, or under half an int8 step."""
    least = (
        peak(arrays) / LARGEST / 2
        if options.declared.is_quantized
        else storage(options).smallest_normal
    )
    zeros = sum(int(np.count_nonzero(x == 0)) for x in arrays)
    small = sum(int(np.count_nonzero(np.abs(x, dtype=np.float64) < least)) for x in arrays)
    return max(small - zeros, 0) / max(sum(x.size for x in arrays) - zeros, 1)


def with_rounded_weights(
    node: Node, operands: Outputs, options: Options, cases: Sequence[Case]
) -> Outputs:
    """The outputs if the weights alone were stored at this precision."""

    def run_case(case: Case, options: Options) -> Outputs:
        if not options.declared.is_quantized:
            weights = dict(stored(node, case, options).case.weights)
        else:
            specs = case.record.weights(case.params)
            weights = {
                name: _in_int8(w) if specs[name].tagged else w for name, w in case.weights.items()
            }
        return emulated(node, case.holding(case.inputs, weights), EXACT)

    if cases:
        return step(node, operands, options, run_case)
    with np.errstate(all="ignore"):
        return node.evaluate(operands, storage(options).round, only_weights=True)


def _in_int8(weights: Array) -> Array:
    if weights.dtype.kind != "f":
        return weights
    steps, scales = quantized_rows(weights)
    return (steps.T / scales).T


def reduced(array: Array, most: Sequence[int]) -> Array:
    """By maximum, so that one bad element never vanishes."""
    for axis, (length, limit) in enumerate(zip(array.shape, most, strict=True)):
        if length > limit:
            array = np.maximum.reduceat(array, np.arange(limit) * length // limit, axis)
    with np.errstate(over="ignore"):
        return array.astype(np.float32)
