"""What the scaled formats share: a value is scale × (level − zero point) + minimum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.errors import require
from workbench.numerics.arrays import Array, Shape, cycled
from workbench.numerics.formats import Format

Parts = tuple[Array, ...]  # as a kernel gets them
# Unpacked. "codes" has the tensor's shape, and the others have a shorter last axis.
Fields = dict[str, Array]


@dataclass(frozen=True)
class Terms:
    """All but `levels` have one number for each group. Each is exact in float64."""

    levels: Array
    scales: Array
    zeros: Array | None = None
    minimums: Array | None = None

    def spread(self, by_group: Array) -> Array:
        return np.repeat(by_group, self.levels.shape[-1] // by_group.shape[-1], -1)

    @property
    def values(self) -> Array:
        with np.errstate(all="ignore"):
            levels = self.levels if self.zeros is None else self.levels - self.spread(self.zeros)
            scaled = levels * self.spread(self.scales)
            whole = scaled if self.minimums is None else scaled + self.spread(self.minimums)
            return whole.astype(np.float32)

    @property
    def offsets(self) -> Array:
        """What the zero point and the minimum add to each value."""
        return replace(self, levels=np.zeros(self.levels.shape)).values


@dataclass(frozen=True, kw_only=True, eq=False)
class Scaled:
    """A format whose codes share scales, in groups along the last axis."""

    name: str
    block: int  # a stored row is a multiple of this long
    ranges: dict[str, tuple[int, ...]]  # the extreme values of each field of integers
    tiny: float  # values of this size get a scale near the low end of its type
    element: Format | None = None  # of a code; None for integers
    has_exact_scales: bool = False  # they are powers of two

    @property
    def nibble_run(self) -> int:
        """How far apart the two codes of a byte are, or 0 if it has one."""
        raise NotImplementedError

    def quantize(self, values: Array, rounding: str | None = None) -> Fields:
        raise NotImplementedError

    def terms(self, fields: Fields) -> Terms:
        raise NotImplementedError

    def pack(self, fields: Fields) -> Parts:
        raise NotImplementedError

    def unpack(self, parts: Parts) -> Fields:
        raise NotImplementedError

    def shape_of(self, codes: Array) -> Shape:
        """Of the values, from the first of the parts."""
        raise NotImplementedError

    def as_codes(self, parts: Sequence[Array]) -> Parts:
        """A part that holds float8 codes may come as the numbers that they stand for."""
        return tuple(parts)

    def check(self, shape: Shape, multiple: int | None = None) -> None:
        multiple = multiple or self.block
        require(
            shape and all(shape),
            f"{self.name} needs a last axis, and values along it, not shape {shape}.",
        )
        require(
            shape[-1] % multiple == 0,
            f"{self.name} needs a last axis whose length is a multiple of {multiple}, and the"
            f" shape is {shape}.",
        )

    def round(self, values: Array, rounding: str | None = None) -> Array:
        """The values that it keeps, in float32."""
        return self.terms_of(values, rounding).values[..., : values.shape[-1]]

    def terms_of(self, values: Array, rounding: str | None = None) -> Terms:
        return self.terms(self.quantize(self._padded(values), rounding))

    def _padded(self, values: Array) -> Array:
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % self.block)])

    def steps(self, values: Array) -> Array:
        """The gap between neighbouring values of the format, at each of these."""
        terms = self.terms_of(values)
        gaps = self.element.ulp(terms.levels) if self.element else np.ones(terms.levels.shape)
        return np.abs(gaps * terms.spread(terms.scales))[..., : values.shape[-1]]

    def sets_scale(self, values: Array) -> Array:
        """Which values are the ends of their group."""
        terms, x = self.terms_of(values), self._padded(values)
        groups = grouped(x, x.shape[-1] // terms.scales.shape[-1])
        shared = (*(axis for axis, n in enumerate(terms.scales.shape) if n == 1), x.ndim)
        is_centred = terms.minimums is None and "zeros" not in self.ranges
        sides = (np.abs(groups),) if is_centred else (groups, -groups)
        ends = np.any([each == each.max(shared, keepdims=True) for each in sides], 0)
        return joined(ends)[..., : values.shape[-1]]

    def encode(self, values: Array) -> Parts:
        self.check(values.shape)
        return self.pack(self.quantize(values))

    def decode(self, parts: Parts) -> Array:
        return self.terms(self.unpack(parts)).values

    def resized(self, parts: Parts, shape: Shape) -> Parts:
        """Cut or repeated. Quantising its values again could give other codes."""
        self.check(shape)
        old, new = self.unpack(parts), self.quantize(np.zeros(shape, np.float32))
        return self.pack({name: cycled(old[name], each.shape) for name, each in new.items()})

    def checked_parts(self, parts: Parts) -> Parts:
        """A copy, if they have the types and shapes that `encode` gives."""
        shape, parts = self.shape_of(parts[0]), self.as_codes(parts)
        wanted = self.encode(np.zeros(shape, np.float32))

        def described(arrays: Parts) -> str:
            return ", ".join(f"{each.dtype} {each.shape}" for each in arrays)

        require(
            described(parts) == described(wanted),
            f"{self.name} of shape {shape} is held as {described(wanted)}, not {described(parts)}.",
        )
        return tuple(np.array(each, order="C") for each in parts)


def grouped(values: Array, length: int) -> Array:
    return values.reshape(*values.shape[:-1], -1, length)


def joined(groups: Array) -> Array:
    return groups.reshape(*groups.shape[:-2], -1)


def packed_bits(codes: Array, bits: int, run: int) -> Array:
    """`run` bytes take the next `run` codes in their low bits, the next above those, and so on."""
    lanes = codes.astype(np.uint8).reshape(*codes.shape[:-1], -1, 8 // bits, run) & (2**bits - 1)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return joined(np.bitwise_or.reduce(lanes << shifts, -2))


def unpacked_bits(data: Array, bits: int, run: int) -> Array:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    lanes = grouped(data, run)[..., None, :] >> shifts & (2**bits - 1)
    return lanes.reshape(*data.shape[:-1], -1)


def divided(a: Any, b: Array) -> Array:
    """Zero where the divisor is, as in a block of zeros."""
    with np.errstate(all="ignore"):
        return np.where(b == 0, 0, a / b)
