"""Floating-point formats, and rounding to them."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from workbench.errors import require
from workbench.numerics.arrays import Array

ROUNDINGS = ("nearest", "away", "truncate")
_EXPONENT_BITS = np.uint64(0x7FF << 52)


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    epsilon: float  # the gap above 1
    smallest_normal: float
    largest: float
    overflow: str = "infinity"  # what a larger value becomes: that, "nan" or "largest"
    has_negative_zero: bool = True

    @property
    def roundoff(self) -> float:
        """The unit roundoff u: the largest relative error of rounding to nearest."""
        return self.epsilon / 2

    @property
    def smallest(self) -> float:
        return self.smallest_normal * self.epsilon

    def ulp(self, values: Any, times: float = 1.0) -> Array:
        """The gap between neighbouring numbers at each value; infinite at inf and NaN."""
        power = (np.asarray(values, np.float64).view(np.uint64) & _EXPONENT_BITS).view(np.float64)
        return np.maximum(power, self.smallest_normal) * (self.epsilon * times)

    def holds_plainly(self, values: Array) -> bool:
        """Each is zero or a normal number of this format."""
        is_normal = (np.abs(values) >= self.smallest_normal) | (values == 0)
        return bool(is_normal.all() and (self.round(values) == values).all())

    def flushes(self, rounding: str | None) -> bool:
        """Whether a store turns subnormals into zero, as ncnn's truncating fp16 cast does."""
        return rounding == "truncate" and self.name == "float16"

    @property
    def extreme_codes(self) -> tuple[int, ...]:
        """Of the lowest, the smallest and the largest number, in a format of at most 8 bits."""
        return tuple(self.codes(np.array([-self.largest, self.smallest, self.largest])).tolist())

    def codes(self, values: Array, rounding: str | None = None) -> Array:
        """One to a byte. They saturate."""
        return self.round(values, rounding, saturate=True).astype(self.name).view(np.uint8)

    def decoded(self, codes: Array) -> Array:
        require(np.all(codes < 2**self.bits), f"Some of the bytes are no code of {self.name}.")
        return codes.astype(np.uint8).view(self.name).astype(np.float64)

    def round(self, values: Array, rounding: str | None = None, saturate: bool = False) -> Array:
        """Round once, from any float type, and hold the result in float32 (float64 in itself)."""
        if saturate:
            values = np.clip(np.asarray(values, np.float64), -self.largest, self.largest)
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
            size = np.where(np.isfinite(size), whole(size / ulp, rounding) * ulp, size)
            beyond = {"infinity": np.inf, "nan": np.nan, "largest": self.largest}[self.overflow]
            size = np.where(size > self.largest, beyond, size)
            if self.flushes(rounding):
                size = np.where(size < self.smallest_normal, 0, size)
            signed = np.copysign(size, values)
            return np.asarray(signed if self.has_negative_zero else signed + 0.0, np.float32)


def whole(values: Array, rounding: str | None = None) -> Array:
    if rounding in (None, "nearest"):
        return np.rint(values)
    cut = np.trunc(values)
    return cut if rounding == "truncate" else cut + np.trunc(2 * (values - cut))


def _format(name: str) -> Format:
    info = ml_dtypes.finfo(name)
    numbers = float(info.eps), float(info.smallest_normal), float(info.max)
    overflow = "largest" if info.bits < 8 else "nan" if "fn" in name else "infinity"
    return Format(name, info.bits, *numbers, overflow, not name.endswith("uz"))


FORMATS = {name: _format(name) for name in ("float16", "bfloat16", "float32", "float64")}
FLOAT16, BFLOAT16, FLOAT32, _ = FORMATS.values()
# Tensor cores multiply in it, and nothing is stored in it.
TF32 = Format("tf32", 19, FLOAT16.epsilon, FLOAT32.smallest_normal, (2 - 2.0**-10) * 2.0**127)
# Their accumulator for float8 products, which truncates.
FP22 = Format("fp22", 22, 2.0**-13, FLOAT32.smallest_normal, (2 - 2.0**-13) * 2.0**127)
ACCUMULATORS = {**FORMATS, FP22.name: FP22}
ARITHMETIC_FORMATS = {"tf32": TF32, **FORMATS}
# Nothing computes in these. Their values are exact in float32, which is how we hold them.
SMALL_FLOATS = {
    name: _format(name)
    for name in (
        *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
        *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
    )
}
E4M3, E5M2, E2M1 = (SMALL_FLOATS[n] for n in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"))
FLOATS = ARITHMETIC_FORMATS | SMALL_FLOATS


def is_float_type(dtype: Any) -> bool:
    """ml_dtypes' types too, which numpy does not count as floats."""
    return dtype is not None and "float" in np.dtype(dtype).name


def rounded_to_type(values: Array, dtype: str) -> Array:
    """In float64. float32 counts as exact: a reference says `.float()` to gain precision."""
    if np.dtype(dtype).itemsize > 2:
        return np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        narrow = FLOATS[dtype].round(values) if dtype in FLOATS else values.astype(dtype)
    return np.asarray(narrow).astype(np.float64)
