"""Sums of products, and maxima, over Bounded values."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.layers.bounded import Arithmetic, Bounded, joined
from workbench.numerics.arrays import Array

_PARTS = 8


def matmul(a: Bounded, b: Bounded, bias: Bounded | None = None) -> Bounded:
    """a @ b + bias, with numpy's batching, summed in any order, with or without FMA."""
    arithmetic = a.arithmetic
    start: Any = 0.0 if bias is None else bias.value
    if arithmetic.mode == "emulate":
        return Bounded(_in_order(a.value, b.value, start, arithmetic), arithmetic)
    value = a.value @ b.value + start
    if arithmetic.mode == "value":
        if arithmetic.watch:
            magnitudes = np.abs(a.value) @ np.abs(b.value) + np.abs(start)
            arithmetic.watch((magnitudes + np.abs(value)) / 2, a.shape[-1])
        return Bounded(value, arithmetic)
    size_a, size_b = np.abs(a.value), np.abs(b.value)
    magnitudes = size_a @ size_b + np.abs(start)
    squares = (size_a * size_a) @ (size_b * size_b) + start * start
    # Adding zero is exact, so only the other terms count.
    terms = (size_a != 0).astype(np.float32) @ (size_b != 0).astype(np.float32) + (start != 0)
    budget: Any = 0.0 if bias is None else bias.budget
    limit: Any = 0.0 if bias is None else bias.limit
    if not a.is_exact:
        budget, limit = budget + a.budget @ size_b, limit + a.limit @ size_b
    if not b.is_exact:
        budget = budget + (size_a + a.budget) @ b.budget
        limit = limit + (size_a + a.limit) @ b.limit
    result = _summed(value, magnitudes, squares, terms, budget, limit, arithmetic)
    if _may_split(a.shape[-1], arithmetic):
        parts = (a.value[..., part] @ b.value[..., part, :] for part in _parts(a.shape[-1]))
        result = result.loosened(
            limit=_split_limit(parts, value, magnitudes, squares, terms, arithmetic)
        )
    if bias is None or arithmetic.staging is None:
        return result
    # The bias may be added in a pass of its own.
    return result.loosened(limit=Bounded(value - start, arithmetic).staged().limit)


def total(x: Bounded, axis: int | tuple[int, ...]) -> Bounded:
    """The sum along `axis`, which is kept with length 1."""
    arithmetic = x.arithmetic

    def add(values: Array) -> Array:
        return np.broadcast_to(values, x.shape).sum(axis, keepdims=True, dtype=np.float64)

    value = add(x.value)
    if arithmetic.mode == "value":
        if arithmetic.watch:
            arithmetic.watch((add(np.abs(x.value)) + np.abs(value)) / 2, x.value.size // value.size)
        return Bounded(value, arithmetic)

    def rows() -> Array:
        axes = np.atleast_1d(axis).tolist()
        return np.moveaxis(x.value, axes, range(-len(axes), 0)).reshape(value.size, -1)

    count = x.value.size // value.size
    if arithmetic.mode == "emulate":
        sums = _in_order(rows(), np.ones((count, 1)), 0.0, arithmetic)
        return Bounded(sums.reshape(value.shape), arithmetic)
    magnitudes, squares, terms = add(np.abs(x.value)), add(x.value**2), add(x.value != 0)
    result = _summed(value, magnitudes, squares, terms, add(x.budget), add(x.limit), arithmetic)
    if not _may_split(count, arithmetic):
        return result
    parts = np.add.reduceat(rows(), [part.start for part in _parts(count)], 1).T
    return result.loosened(
        limit=_split_limit(
            parts.reshape(-1, *value.shape), value, magnitudes, squares, terms, arithmetic
        )
    )


def mean(x: Bounded, axis: int | tuple[int, ...]) -> Bounded:
    """The mean along `axis`, which is kept with length 1."""
    sums = total(x, axis)
    return divided(sums, x.value.size // sums.value.size)


def divided(sums: Bounded, count: Any) -> Bounded:
    """Divide by a count, or multiply by its reciprocal: the limit admits both."""
    return sums / sums.coefficient(count)


def largest(x: Bounded, axis: int | tuple[int, ...]) -> Bounded:
    """The maximum along `axis`, which is kept with length 1. It is off by no more than its terms."""
    return joined(lambda array: array.max(axis, keepdims=True), x)


def _summed(
    value: Array,
    magnitudes: Array,
    squares: Array,
    terms: Array,
    budget: Any,
    limit: Any,
    arithmetic: Arithmetic,
) -> Bounded:
    format, root = arithmetic.format, np.sqrt(terms, dtype=np.float64)
    size = np.abs(value)
    worst = terms * (format.roundoff * (magnitudes + limit) + format.smallest_normal)
    usual = 4 * root * format.roundoff * (np.sqrt(squares) + size) + root * format.smallest
    # The terms of one sign may all come first.
    fits = (magnitudes + size) / 2 + limit <= format.largest * (1 - format.roundoff * root)
    limit = np.where(fits, limit + worst, np.inf)
    return Bounded(value, arithmetic, budget + np.minimum(usual, worst), limit)


def _may_split(terms: int, arithmetic: Arithmetic) -> bool:
    return terms > 2 and arithmetic.staging not in (None, arithmetic.format)


def _parts(terms: int) -> list[slice]:
    count = min(terms, _PARTS)
    return [slice(terms * i // count, terms * (i + 1) // count) for i in range(count)]


def _split_limit(
    parts: Iterable[Array],
    value: Array,
    magnitudes: Array,
    squares: Array,
    terms: Array,
    arithmetic: Arithmetic,
) -> Array:
    """A sum may be made in parts that are stored, one by one or as a running total.

    These parts stand for sorted data. The rest covers any other division of terms that cancel at random.
    """
    assert arithmetic.staging
    stores = sum(Bounded(part, arithmetic).staged().limit for part in parts)
    roundoff = arithmetic.staging.roundoff
    usual = stores + roundoff * (3 * np.sqrt(squares) + 2 * np.abs(value))
    at_every_term = np.maximum(terms - 1, 0) * (
        roundoff * magnitudes + arithmetic.staging.smallest_normal
    )
    return np.where(np.isinf(stores), np.inf, np.minimum(usual, at_every_term))


def _in_order(a: Array, b: Array, start: Any, arithmetic: Arithmetic) -> Array:
    rounded = arithmetic.format.round
    a, b, sums = a.astype(np.float32), b.astype(np.float32), np.asarray(start, np.float32)
    for k in range(a.shape[-1]):
        sums = rounded(sums + rounded(a[..., :, k, None] * b[..., None, k, :]))
    if arithmetic.watch:
        arithmetic.watch(np.abs(sums), a.shape[-1])
    return sums.astype(np.float64)
