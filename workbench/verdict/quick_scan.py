"""The search for mismatches in long float32 arrays, compiled. rules.py has the plain form of it."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from workbench.backends.devices.numba_cache import cached_njit
from workbench.numerics.arrays import Array

_STRETCH = 2048
_MARGIN = 1 - 1e-5  # far more than the screen's float32 roundings
_INFINITY = 0x7F800000


@intrinsic
def _bits(_: Any, value: Any) -> Any:
    """Magnitudes are ordered as their bits are, with NaN on top, and an integer maximum vectorises."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(types.int32))

    return types.int32(types.float32), emit


@cached_njit
def screen(expected: Array, actual: Array, relative: float) -> tuple[Array, float]:
    """One pass at the speed of memory.

    Gives each stretch's largest error, leaving out those that `relative` surely allows, and the
    largest finite |expected|.
    """
    errors, largest = np.zeros(-(-len(expected) // _STRETCH), np.int32), np.zeros(1, np.int32)
    factor, zero = np.float32(min(relative, 1.0) * _MARGIN), np.int32(0)
    for index in range(len(errors)):
        wanted, got = expected[index * _STRETCH :][:_STRETCH], actual[index * _STRETCH :][:_STRETCH]
        top_error, top = zero, largest[0]
        for i in range(len(wanted)):
            error, size = abs(got[i] - wanted[i]), abs(wanted[i])
            is_allowed = (error < factor * size) | (got[i] == wanted[i])
            top_error = max(top_error, zero if is_allowed else _bits(error))
            top = max(top, _bits(size) if _bits(size) < _INFINITY else zero)
        errors[index], largest[0] = top_error, top
    return errors.view(np.float32), largest.view(np.float32)[0]


@cached_njit
def mismatches(
    expected: Array, actual: Array, errors: Array, floor: float, relative: float, strict: bool
) -> tuple[int, int]:
    """How many there are, and where the worst is. It looks only where `screen` left a doubt."""
    count, worst, worst_ratio, worst_error = 0, 0, -1.0, -1.0
    for index in range(len(errors)):
        if errors[index] <= floor * _MARGIN:
            continue
        wanted, got = expected[index * _STRETCH :][:_STRETCH], actual[index * _STRETCH :][:_STRETCH]
        for i in range(len(wanted)):
            # numba's float() alone would keep float32.
            e, a = float(np.float64(wanted[i])), float(np.float64(got[i]))
            error, size = abs(a - e), max(abs(e), abs(a))
            if not error < np.inf:
                error = 0.0 if a == e or (a != a and e != e) else np.inf
                size = abs(e) if abs(e) < np.inf else abs(a) if abs(a) < np.inf else 0.0
            allowed = relative * size
            if strict and allowed > 0:
                allowed = np.int64(np.float64(allowed).view(np.int64) - 1).view(np.float64)
            allowed = max(floor, allowed)
            is_bad, ratio = error > allowed, error / allowed
            count += is_bad
            if is_bad & ((ratio > worst_ratio) | ((ratio == worst_ratio) & (error > worst_error))):
                worst, worst_ratio, worst_error = index * _STRETCH + i, ratio, error
    return count, worst
