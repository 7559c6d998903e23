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
    """Its form follows from the terms. Its size is that of an emulation, on a few rows and columns."""
    count = a.shape[-1]
    run = count if is_fast else min(count, _PROMOTED)
    signs, terms = np.sign(a) @ np.sign(b), np.abs(np.sign(a)) @ np.abs(np.sign(b))
    partial_sum = np.abs(a @ b) * run / count + np.sqrt((a * a) @ (b * b) * run / count)
    # Every term loses toward zero, so losses of one sign add up.
    form = FP22.roundoff * partial_sum * np.hypot(signs + terms / _AT_ONCE, np.sqrt(terms))
    rows, columns = (slice(None, None, -(-n // _SAMPLE)) for n in form.shape[-2:])
    a, b, usual = a[..., rows, :], b[..., columns], form[..., rows, columns]
    shares = (_product(a, b, run) - a @ b)[usual > 0] / usual[usual > 0]
    size = np.sqrt(np.mean(shares**2)) if shares.size else 0
    return form * np.fmax(size, calibration.LEAST_CUT)


def _power(x: Array) -> Array:
    """The power of two at or below each size, and zero for zero."""
    return np.ldexp(np.float32(x != 0), np.frexp(x)[1] - 1)


def _unscaled(x: Array) -> tuple[Array, Array]:
    """Rows as float8 values, and their scales. A row's largest value has one of eight mantissas."""
    top = np.abs(x).max(-1, keepdims=True)
    scales = np.where(top > 0, _power(top), 1)
    for mantissa in range(8, 16):
        steps = np.frexp(x / top * mantissa)[0] * 2 / E4M3.epsilon
        fits = (np.abs(steps - np.rint(steps)) < 1e-4).all(-1, keepdims=True)
        scales = np.where(fits, top / mantissa, scales)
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
