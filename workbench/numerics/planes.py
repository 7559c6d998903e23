"""Scaled formats whose codes, scales and zero points are arrays of their own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import E2M1, E4M3, SMALL_FLOATS, Format, is_float_type, whole
from workbench.numerics.scaled import (
    Fields,
    Parts,
    Scaled,
    Terms,
    divided,
    grouped,
    packed_bits,
    unpacked_bits,
)

_NAME = re.compile(r"(int[48]|float8_\w+?)_(tensor|channel|row|group([1-9]\d{0,8}))(_zp)?")


@dataclass(frozen=True, kw_only=True, eq=False)
class Planes(Scaled):
    """Two 4-bit codes share a byte, with the first in its low half."""

    width: int  # of a code, in bits
    per: str | int  # "tensor", "channel", "row", or a group's length

    def over_groups(self, reduce: Any, values: Array) -> Array:
        if isinstance(self.per, int):
            return reduce(grouped(values, self.per), -1)
        first = {"tensor": 0, "channel": min(1, values.ndim - 1), "row": values.ndim - 1}[self.per]
        return reduce(values, tuple(range(first, values.ndim)), keepdims=True)

    def quantize(self, values: Array, rounding: str | None = None) -> Fields:
        x, top = values.astype(np.float64), self.ranges["codes"][-1]
        with np.errstate(all="ignore"):
            fields = self.scales_for(x)
            terms = self.terms(fields | {"codes": np.zeros(x.shape, np.uint8)})
            levels = divided(x, terms.spread(terms.scales))
            if self.element:
                return fields | {"codes": self.element.codes(levels, rounding)}
            levels = whole(np.nan_to_num(levels), rounding)
        if terms.zeros is None:
            return fields | {"codes": levels.clip(-top, top).astype(np.int8)}
        return fields | {"codes": (levels + terms.spread(terms.zeros)).clip(0, top).astype("u1")}

    def scales_for(self, x: Array) -> Fields:
        top = self.element.largest if self.element else self.ranges["codes"][-1]
        if "zeros" not in self.ranges:
            return {"scales": (self.over_groups(np.max, np.abs(x)) / top).astype(np.float32)}
        # The range takes in zero, so that zero is exact.
        low, high = self.over_groups(np.min, x).clip(max=0), self.over_groups(np.max, x).clip(min=0)
        scales = ((high - low) / top).astype(np.float32)
        return {"scales": scales, "zeros": np.rint(divided(-low, scales)).clip(0, top).astype("u1")}

    def terms(self, fields: Fields) -> Terms:
        codes = fields["codes"]
        levels = self.element.decoded(codes) if self.element else codes.astype(np.float64)
        return Terms(levels, fields["scales"].astype(np.float64), fields.get("zeros"))

    @property
    def nibble_run(self) -> int:
        return int(self.width == 4)

    @property
    def others(self) -> tuple[str, ...]:
        return ("scales", "zeros") if "zeros" in self.ranges else ("scales",)

    def pack(self, fields: Fields) -> Parts:
        codes = packed_bits(fields["codes"], 4, 1) if self.width == 4 else fields["codes"]
        return codes, *(fields[name] for name in self.others)

    def unpack(self, parts: Parts) -> Fields:
        codes = unpacked_bits(parts[0], 4, 1) if self.width == 4 else parts[0]
        if self.width == 4 and min(self.ranges["codes"]) < 0:
            codes = (codes ^ 8).astype(np.int8) - 8
        return {"codes": codes, **dict(zip(self.others, parts[1:], strict=True))}

    def as_codes(self, parts: Sequence[Array]) -> Parts:
        return (_float8_codes(self.element, parts[0]) if self.element else parts[0], *parts[1:])

    def shape_of(self, codes: Array) -> Shape:
        return (*codes.shape[:-1], *(n * 8 // self.width for n in codes.shape[-1:]))


@dataclass(frozen=True, kw_only=True, eq=False)
class _TwoScales(Planes):
    """NVFP4: each group has an e4m3 scale, and the tensor has a float32 one."""

    def scales_for(self, x: Array) -> Fields:
        needed = self.over_groups(np.max, np.abs(x)) / E2M1.largest
        overall = (needed.max(keepdims=True).ravel() / E4M3.largest).astype(np.float32)
        return {"scales": E4M3.codes(divided(needed, overall)), "overall": overall}

    def terms(self, fields: Fields) -> Terms:
        return Terms(
            E2M1.decoded(fields["codes"]), E4M3.decoded(fields["scales"]) * fields["overall"]
        )

    @property
    def others(self) -> tuple[str, ...]:
        return "scales", "overall"

    def as_codes(self, parts: Sequence[Array]) -> Parts:
        return (parts[0], *(_float8_codes(E4M3, each) for each in parts[1:2]), *parts[2:])


def _float8_codes(format: Format, part: Array) -> Array:
    """A number that has no code gets NaN's."""
    if not is_float_type(part.dtype):
        return part
    values = part.astype(np.float64)
    return format.codes(np.where(format.round(values) == values, values, np.nan))


NVFP4 = _TwoScales(
    name="nvfp4",
    block=16,
    ranges={"codes": E2M1.extreme_codes, "scales": (1, E4M3.extreme_codes[-1])},
    tiny=2.0**-30,
    width=4,
    per=16,
    element=E2M1,
)


def planes(name: str) -> Planes | None:
    """For a name such as "int8_channel" or "int4_group128_zp"."""
    if not (found := _NAME.fullmatch(name)):
        return None
    kind, per, group, has_zeros = found.groups()
    element, width = SMALL_FLOATS.get(kind), 4 if kind == "int4" else 8
    if kind.startswith("float") and (has_zeros or not element):
        return None
    ranges = {"codes": element.extreme_codes if element else (-(2**width) // 2, 2**width // 2 - 1)}
    if has_zeros:
        ranges = dict.fromkeys(("codes", "zeros"), (0, 2**width - 1))
    return Planes(
        name=name,
        block=int(np.lcm(int(group or 1), 8 // width)),
        ranges=ranges,
        tiny=2.0**-30,
        width=width,
        per=int(group) if group else per,
        element=element,
    )
