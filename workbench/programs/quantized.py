"""The noise that scaled formats bring: in an input, in a product's factors, and in a quantiser."""

from collections.abc import Sequence

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.arrays import Array, error_of
from workbench.numerics.catalog import scaled_format
from workbench.numerics.formats import ACCUMULATORS, FLOAT16, FLOAT32
from workbench.numerics.precision import Precision
from workbench.numerics.scaled import Parts, Scaled
from workbench.programs.errors import Error, Model
from workbench.programs.graph import Node
from workbench.programs.primitives import Input, Move, Multiply, Quantize

_SUMMED = 32  # activations, of which a quantiser may store the sum


def held_as(node: Node) -> str:
    """The type that a factor comes in, if it is only moved or scaled on the way."""
    match node.op:
        case Input():
            return node.op.dtype
        case Quantize():
            return node.op.format.name
        case Move() | Multiply():
            return held_as(node.operands[0])
    return getattr(node.op, "name", "").partition("the cast to ")[2]


def offset_doubt(format: Scaled, parts: Parts, precision: Precision) -> Array | None:
    """A kernel may find Σ code·x and Σ x apart, and so round at the size of the zero point.

    If it quantises x, it may keep each block's Σ x in float16, as llama.cpp's q8_1 does.
    """
    terms = format.terms(format.unpack(parts))
    if terms.zeros is None and terms.minimums is None:
        return None
    group = terms.levels.shape[-1] // terms.scales.shape[-1]
    share = group * ACCUMULATORS[precision.accumulator].roundoff
    share += _SUMMED**0.5 * FLOAT16.roundoff if precision.scaled_operands else 0
    return np.abs(terms.offsets) * min(share, calibration.GROSS)


def kept(format: Scaled, values: Array, rounding: str | None = None) -> Array:
    """In float64, and NaN where the format has no room."""
    found = format.round(values, rounding).astype(np.float64)
    return np.where(np.isfinite(found + values), found, np.nan)


def to_quantize(node: Node) -> list[bool]:
    """For each factor of a product. One that is in a scaled format already stays as it is."""
    return [not scaled_format(held_as(x)) for x in node.operands[:2]]


def quantized_factors(node: Node, format: Scaled, a: Array, b: Array) -> tuple[Array, Array]:
    """For `a @ b`. Blocks run along the axis that is summed."""
    first, second = to_quantize(node)
    return kept(format, a) if first else a, kept(format, b.mT).mT if second else b


def activation_of(node: Node) -> int | None:
    """In `x * w`, as a sum of products may be written: which is x, if w is in a scaled format."""
    if not isinstance(node.op, Multiply) or sum(to_quantize(node)) != 1:
        return None
    index = to_quantize(node).index(True)
    return index if node.operands[index].shape[-1:] == node.shape[-1:] != (1,) else None


def quantization_doubt(format: Scaled, x: Array) -> Array:
    half = np.fmin(format.steps(x) / 2, np.abs(x)) + np.abs(x) * FLOAT16.roundoff
    if format.name == "q8_0":  # as q8_1, it has a sum for each block, which may overflow
        half = half + np.where(np.abs(x) * _SUMMED > FLOAT16.largest, np.nan, 0)
    return np.maximum(half, np.abs(kept(format, x) - x))


def operand_noise(node: Node, format: Scaled, xs: Sequence[Array]) -> Error:
    """Each factor may be half a step off. Like values round alike, so the real error counts too."""

    def doubt(x: Array, is_quantized: bool) -> Array:
        return quantization_doubt(format, x) if is_quantized else np.zeros(x.shape)

    def product(power: int, a: Array, b: Array, start: None) -> Array:
        first, second = to_quantize(node)
        da, db = doubt(a, first) ** power, doubt(b.mT, second).mT ** power
        return da @ (np.abs(b) ** power + db) + np.abs(a) ** power @ db

    def real(a: Array, b: Array, start: None) -> Array:
        return np.matmul(*quantized_factors(node, format, a, b)) - a @ b

    arranged = node.op.function
    bound = arranged(*xs[:2], None, lambda *each: product(1, *each))
    variance = arranged(*xs[:2], None, lambda *each: product(2, *each)) / 3
    return Error(np.maximum(variance, arranged(*xs[:2], None, real) ** 2), bound)


def near_ties(op: Quantize, y: Array, x: Array, error: Error, model: Model) -> Error:
    """Either neighbour is right where a code, or the scale, is within rounding of a tie."""
    format, size = op.format, np.abs(x)
    slack = calibration.TIE_ULPS * model.arithmetic.epsilon
    terms = format.terms_of(x)
    reach = error.bound + slack * (size + np.abs(terms.offsets[..., : x.shape[-1]]))
    # The ends of a group set its scale, so the codes are tried with those left alone.
    sets_scale = format.sets_scale(x)

    def spread(*changes: Array) -> Array:
        moved = (kept(format, x + sign * each, op.rounding) for each in changes for sign in (1, -1))
        return np.max([error_of(y, each) for each in moved], axis=0)

    # A power of two is chosen without rounding.
    of_scale = error.bound + np.zeros(x.shape) if format.has_exact_scales else reach
    bound = spread(np.where(sets_scale, 0, reach)) + spread(of_scale, of_scale * np.sign(x))
    bound = bound + FLOAT32.ulp(y) * (y != 0)
    return Error(bound * bound, np.where(np.isfinite(bound + y), bound, np.nan))
