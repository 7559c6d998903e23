"""A layer's tensors as a row of a trace, and the rows of several samples as one."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.models import measure
from workbench.models.graph import Outputs
from workbench.models.trace import VERDICTS, Maps, Row
from workbench.numerics.arrays import Array

_WORST_CHANNELS = 3
_CHANNELS, _OVERVIEW, _PLANE = (256,), (64, 32), (32, 32)
_POOLED = ("own_error", "accumulated_error", "weight_error", "activation_error")

ChannelsFirst = Callable[[Array], Array]


def measured(
    exact: Outputs, own: Outputs, by_weights: Outputs, real: Outputs, channels_first: ChannelsFirst
) -> dict[str, Any]:
    """The fields of a row that follow from its outputs alone."""
    energy = measure.energy(exact)

    def error(expected: Outputs, actual: Outputs) -> float:
        return measure.relative(measure.squared_error(expected, actual), energy)

    low, high = measure.value_range(exact)
    return {
        "shape": exact[0].shape,
        "own_error": error(exact, own),
        "accumulated_error": error(exact, real),
        "weight_error": error(exact, by_weights),
        "activation_error": error(by_weights, own),
        "low": low,
        "high": high,
        "energy": energy,
        "own": maps(exact[0], own[0], channels_first),
        "accumulated": maps(exact[0], real[0], channels_first),
    }


def maps(exact: Array, actual: Array, channels_first: ChannelsFirst) -> Maps:
    error = np.atleast_1d(channels_first(measure.difference(exact, actual)))
    if not error.size:
        error = np.zeros(1)
    error = error.reshape(len(error), -1, error.shape[-1] if error.ndim > 2 else 1)
    with np.errstate(all="ignore"):
        error = error / (math.sqrt(measure.energy([exact]) / error.size) or 1)
        channels = np.sqrt(np.mean(error**2, (1, 2)))
    order = np.argsort(-channels, kind="stable")[:_WORST_CHANNELS]
    return Maps(
        channels=measure.reduced(channels, _CHANNELS),
        overview=measure.reduced(error.max(2), _OVERVIEW),
        plane=measure.reduced(error[order[0]], _PLANE),
        worst=tuple(int(channel) for channel in order if channels[channel]),
        shape=error.shape,
    )


def add_row(rows: dict[str, Row], row: Row) -> None:
    rows[row.name] = _pooled(rows[row.name], row) if row.name in rows else row


def _pooled(a: Row, b: Row) -> Row:
    """Two samples as one: errors over all their elements, and the worse of everything else."""
    energy = a.energy + b.energy

    def pool(name: str) -> float:
        errors = [getattr(row, name) for row in (a, b)]
        if not energy or math.inf in errors:
            return max(errors)
        return math.sqrt((errors[0] ** 2 * a.energy + errors[1] ** 2 * b.energy) / energy)

    judged = max(a, b, key=lambda row: VERDICTS.index(row.verdict))
    changes: dict[str, Any] = {name: pool(name) for name in _POOLED}
    changes |= {
        name: max(getattr(a, name), getattr(b, name))
        for name in ("high", "accumulator", "peak", "underflow")
    }
    return replace(
        max(a, b, key=lambda row: row.accumulated_error),
        **changes,
        low=min(a.low, b.low),
        overflow=a.overflow or b.overflow,
        remedy=a.remedy or b.remedy,
        outliers=tuple(dict.fromkeys((*a.outliers, *b.outliers))),
        verdict=judged.verdict,
        finding=judged.finding,
        energy=energy,
    )
