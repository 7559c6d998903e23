"""Floating-point formats, and rounding to them."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from workbench.errors import one_of
from workbench.numerics.arrays import Array, as_array, dtype_name

ROUNDINGS = ("nearest", "away", "truncate")
_EXPONENT_BITS = np.uint64(0x7FF << 52)


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    epsilon: float  # the gap above 1
    smallest_normal: float
    largest: float

    @property
    def roundoff(self) -> float:
        """The unit roundoff u: the largest relative error of rounding to nearest."""
        return self.epsilon / 2

    @property
    def smallest(self) -> float:
        return self.smallest_normal * self.epsilon

    def ulp(self, values: Any) -> Array:
        """The gap between neighbouring numbers at each value; infinite at inf and NaN."""
        power = (np.asarray(values, np.float64).view(np.uint64) & _EXPONENT_BITS).view(np.float64)
        return np.maximum(power, self.smallest_normal) * self.epsilon

    def holds_plainly(self, values: Array) -> bool:
        """Each is zero or a normal number of this format."""
        is_normal = (np.abs(values) >= self.smallest_normal) | (values == 0)
        return bool(is_normal.all() and (self.round(values) == values).all())

    def flushes(self, rounding: str | None) -> bool:
        """Whether a store turns subnormals into zero, as ncnn's truncating fp16 cast does."""
        return rounding == "truncate" and self.name == "float16"

    def round(self, values: Array, rounding: str | None = None) -> Array:
        """Round once, from any float type, and hold the result in float32 (float64 in itself)."""
        if self.name == "float64":
            return values.astype(np.float64)
        if self.name not in FORMATS:
            return self._exactly(values, rounding)
        with np.errstate(all="ignore"):
            # ml_dtypes goes from float64 to bfloat16 through float32, which rounds twice.
            rounds_once = self.name != "bfloat16" or values.dtype == np.float32
            if rounding in (None, "nearest") and rounds_once:
                return values.astype(self.name).astype(np.float32, copy=False)
            if self.name != "bfloat16" or rounding == "truncate" or not values.ndim:
                return self._exactly(values, rounding)
            # The tie rule, and rounding twice, matter only where float32 is on a tie.
            single = values.astype(np.float32)
            ties, rounded = single.view(np.uint32) & 0xFFFF == 0x8000, self.round(single)
            rounded[ties] = self._exactly(values[ties], rounding)
            return rounded

    def _exactly(self, values: Array, rounding: str | None) -> Array:
        with np.errstate(all="ignore"):
            size = np.abs(values, dtype=np.float64)
            ulp = self.ulp(size)
            steps = size / ulp
            whole = np.floor(steps)
            if rounding == "away":
                whole += steps - whole >= 0.5
            elif rounding != "truncate":
                whole = np.rint(steps)
            size = np.where(np.isfinite(size), whole * ulp, size)
            size = np.where(size > self.largest, np.inf, size)
            if self.flushes(rounding):
                size = np.where(size < self.smallest_normal, 0, size)
            return np.copysign(size, values).astype(np.float32)


def _format(name: str) -> Format:
    info = ml_dtypes.finfo(name)
    return Format(name, info.bits, float(info.eps), float(info.smallest_normal), float(info.max))


FORMATS = {name: _format(name) for name in ("float16", "bfloat16", "float32", "float64")}
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = FORMATS.values()
# Tensor cores multiply in it, and nothing is stored in it.
TF32 = Format("tf32", 19, FLOAT16.epsilon, FLOAT32.smallest_normal, (2 - 2.0**-10) * 2.0**127)
ARITHMETIC_FORMATS = {"tf32": TF32, **FORMATS}


def is_float_type(dtype: Any) -> bool:
    """ml_dtypes' types too, which numpy does not count as floats."""
    return dtype is not None and "float" in np.dtype(dtype).name


def rounded_to_type(values: Array, dtype: str) -> Array:
    """In float64. float32 counts as exact: a reference says `.float()` to gain precision."""
    if np.dtype(dtype).itemsize > 2:
        return np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        narrow = FORMATS[dtype].round(values) if dtype in FORMATS else values.astype(dtype)
    return np.asarray(narrow).astype(np.float64)


def round_to(x: Any, format: Any, rounding: str = "nearest") -> Array:
    """The float32 values of `x` rounded to "float16", "bfloat16" or "float32".

    `nearest` breaks ties to even and `away` away from zero. `truncate` drops the low bits, and in
    float16 also flushes subnormals to zero. All three overflow to infinity, and keep NaN and the
    sign of zero.
    """
    name = dtype_name(format)
    one_of("format", name, ("float16", "bfloat16", "float32"))
    one_of("rounding", rounding, ROUNDINGS)
    return FORMATS[name].round(as_array("x", x), rounding)
