"""Sums of float8 products on tensor cores, which keep 14 bits and cut off the rest.

An instruction takes 32 products and the total so far, and cuts each to the ulp of the largest.
Libraries move the total to float32 every 128 terms, unless they are asked for fast accumulation.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.arrays import Array
from workbench.numerics.formats import E4M3, FP22
from workbench.numerics.precision import Precision
from workbench.numerics.scaled import divided
from workbench.programs.errors import Error
from workbench.programs.graph import Node, is_sum
from workbench.programs.quantized import held_as

_AT_ONCE, _PROMOTED = 32, 128  # terms
_SAMPLE = 16  # rows and columns
_ELEMENTS = 1 << 18  # products in one step of the emulation


def has_float8_factors(node: Node, precision: Precision) -> bool:
    if not (is_sum(node) and getattr(node.op, "has_factors", False)):
        return False
    types = [precision.operands or held_as(x) for x in node.operands[:2]]
    return all("float8" in each or "mxfp8" in each for each in types)


def fast_product(a: Array, b: Array, start: Array | None) -> Array:
    total = _product(a, b, a.shape[-1])
    return total if start is None else total + start


def cut_sums(node: Node, xs: Sequence[Array], precision: Precision) -> Error:
    is_fast = precision.accumulator == FP22.name
    deviation = node.op.function(*xs[:2], None, partial(_deviation, is_fast))
    return Error(deviation**2, calibration.SIGMAS * deviation)


def _deviation(is_fast: bool, a: Array, b: Array, start: None) -> Array:
    """Each term loses up to an ulp, toward zero, so the losses of one sign add up."""
    count = a.shape[-1]
    run = count if is_fast else _PROMOTED
    total: Array = np.zeros(())
    lean = variance = total
    for k in range(0, count, _AT_ONCE):
        x, y = a[..., k : k + _AT_ONCE], b[..., k : k + _AT_ONCE, :]
        before = total * bool(k % run)
        total = before + x @ y
        ulp = FP22.ulp(
            np.maximum(np.fmax(np.abs(before), np.abs(total)), np.sqrt((x * x) @ (y * y)))
        )
        terms = np.abs(np.sign(x)) @ np.abs(np.sign(y))
        lean = lean + ulp * (np.sign(x) @ np.sign(y) + np.sign(total) * (terms > 0)) / 2
        variance = variance + ulp * ulp * (terms + (terms > 0)) / 3
    # A product has only 8 bits, so many lose nothing. A few rows and columns tell how many.
    rows, columns = (slice(None, None, -(-n // _SAMPLE)) for n in lean.shape[-2:])
    a, b = a[..., rows, :], b[..., columns]
    lost, most = map(np.linalg.norm, (_product(a, b, run) - a @ b, lean[..., rows, columns]))
    share = np.clip(divided(lost, np.asarray(most)), calibration.LEAST_CUT, 1)
    return np.sqrt((share * lean) ** 2 + share * variance)


def _power(x: Array) -> Array:
    """The power of two at or below each size, and zero for zero."""
    return np.ldexp(np.float32(x != 0), np.frexp(x)[1] - 1)


def _unscaled(x: Array) -> tuple[Array, Array]:
    """Rows as float8 values, and their scales. A row's largest value has one of eight mantissas."""
    top = np.abs(x).max(-1, keepdims=True)
    scales = np.where(top > 0, _power(top), 1)
    for mantissa in range(8, 16):
        steps = np.frexp(divided(x, top) * mantissa)[0] * 2 / E4M3.epsilon
        fits = (np.abs(steps - np.rint(steps)) < 1e-4).all(-1, keepdims=True)
        scales = np.where(fits & (top > 0), top / mantissa, scales)
    return (x / scales).astype(np.float32), scales


def _product(a: Array, b: Array, run: int) -> Array:
    (a, row_scales), (b, column_scales) = _unscaled(a), _unscaled(b.mT)
    step = max(_ELEMENTS // (b.size // b.shape[-1] * _AT_ONCE), 1)
    rows = [
        sum(
            _run(a[..., i : i + step, None, k : k + run], b[..., None, :, k : k + run])
            for k in range(0, a.shape[-1], run)
        )
        for i in range(0, a.shape[-2], step)
    ]
    return np.concatenate(rows, -2) * row_scales * column_scales.mT


def _run(a: Array, b: Array) -> Array:
    def cut(values: Array, largest: Array) -> Array:
        ulp = np.maximum(largest * FP22.epsilon, np.float32(FP22.smallest_normal))
        return np.trunc(values / ulp) * ulp

    total = np.zeros((), np.float32)
    for k in range(0, a.shape[-1], _AT_ONCE):
        x, y = a[..., k : k + _AT_ONCE], b[..., k : k + _AT_ONCE]
        largest = np.maximum((_power(x) * _power(y)).max(-1), _power(total))
        total = cut(x * y, largest[..., None]).sum(-1) + cut(total, largest)
        total = cut(total, _power(total))
    return total.astype(np.float64)
