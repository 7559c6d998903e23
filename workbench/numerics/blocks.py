"""Formats whose blocks hold their own scales: GGUF's, byte for byte, and the MX ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from workbench.errors import require
from workbench.numerics import block_scales
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import E2M1, E4M3, E5M2, Format
from workbench.numerics.scaled import (
    Fields,
    Parts,
    Scaled,
    Terms,
    grouped,
    joined,
    packed_bits,
    unpacked_bits,
)


@dataclass(frozen=True)
class _Bits:
    """Some bits of each code, from `first` up, laid out as `packed_bits` does."""

    first: int
    count: int
    run: int


_BYTES, _NIBBLES, _FIFTH = _Bits(0, 8, 1), _Bits(0, 4, 16), _Bits(4, 1, 1)
_SIX_BITS = "six bits"  # q4_K's eight scales and eight minimums, in twelve bytes


@dataclass(frozen=True, kw_only=True, eq=False)
class Blocks(Scaled):
    """A kernel gets one array of bytes, whose last axis has a row's blocks end to end."""

    # In the order of the bytes: a field with its type and count, or some bits of the codes.
    members: tuple[Any, ...]
    choose: Callable[[Array], Fields]  # from float32 blocks, one to a row
    zero: int = 0

    @cached_property
    def struct(self) -> np.dtype[Any]:
        def field(index: int, member: Any) -> tuple[str, str, Shape]:
            if isinstance(member, _Bits):
                return f"codes{index}", "u1", (self.block * member.count // 8,)
            return (member, "u1", (12,)) if member == _SIX_BITS else (*member[:2], member[2:])

        return np.dtype([field(*each) for each in enumerate(self.members)])

    def quantize(self, values: Array, rounding: str | None = None) -> Fields:
        with np.errstate(all="ignore"):
            x = values if self.element else values.astype(np.float32)
            fields = self.choose(x.reshape(-1, self.block))
            types = {name: kind for name, kind, _ in filter(_is_field, self.members)}
            types["codes"] = "i1" if min(self.ranges["codes"]) < 0 else "u1"
            return {
                name: each.astype(types.get(name, "u1")).reshape(*values.shape[:-1], -1)
                for name, each in fields.items()
            }

    def terms(self, fields: Fields) -> Terms:
        with np.errstate(invalid="ignore"):
            wide = {name: each.astype(np.float64) for name, each in fields.items()}
        if self.element:
            scales = np.where(wide["e"] == 255, np.nan, 2.0 ** (wide["e"] - 127))
            return Terms(self.element.decoded(fields["codes"]), scales)

        def times(outer: str, inner: str) -> Array:
            each = wide.get(inner, np.ones(wide[outer].shape))
            with np.errstate(invalid="ignore"):
                return each * np.repeat(wide[outer], each.size // wide[outer].size, -1)

        scales = times("d", "scales")
        minimums = -times("dmin", "mins") if "dmin" in wide else wide.get("m")
        zeros = np.full(scales.shape, self.zero) if self.zero else None
        return Terms(wide["codes"], scales, zeros, minimums)

    @property
    def nibble_run(self) -> int:
        return sum(each.run for each in self.members if getattr(each, "count", 0) == 4)

    def pack(self, fields: Fields) -> Parts:
        codes = grouped(fields["codes"], self.block)
        blocks = np.zeros(codes.shape[:-1], self.struct)
        for name, member in zip(self.struct.names or (), self.members, strict=True):
            if isinstance(member, _Bits):
                blocks[name] = packed_bits(codes >> member.first, member.count, member.run)
            elif member == _SIX_BITS:
                both = np.stack([grouped(fields[each], 8) for each in ("scales", "mins")], -2)
                first, last = joined(both[..., :4]), joined(both[..., 4:])
                low = packed_bits(last, 4, 4)
                blocks[name] = np.concatenate([first | last >> 4 << 6, low], -1)
            elif name == "sums":
                blocks[name] = grouped(codes, 16).sum(-1)
            else:
                blocks[name] = grouped(fields[name], member[2])
        return (blocks.view(np.uint8),)

    def unpack(self, parts: Parts) -> Fields:
        blocks = np.ascontiguousarray(parts[0]).view(self.struct)
        codes: Array = np.zeros((), np.uint8)
        fields: Fields = {}
        for name, member in zip(self.struct.names or (), self.members, strict=True):
            data = blocks[name]
            if isinstance(member, _Bits):
                codes = codes | unpacked_bits(data, member.count, member.run) << member.first
            elif member == _SIX_BITS:
                last = unpacked_bits(data[..., 8:], 4, 4) | data[..., :8] >> 6 << 4
                both = np.concatenate([grouped(data[..., :8] & 63, 4), grouped(last, 4)], -1)
                fields |= {"scales": joined(both[..., 0, :]), "mins": joined(both[..., 1, :])}
            else:
                fields[name] = joined(data)
        is_signed = min(self.ranges["codes"]) < 0
        return fields | {"codes": joined(codes.view(np.int8) if is_signed else codes)}

    def shape_of(self, codes: Array) -> Shape:
        size = self.struct.itemsize
        require(
            codes.ndim and codes.shape[-1] % size == 0,
            f"A {self.name} block has {size} bytes, and the bytes given have shape {codes.shape}.",
        )
        return (*codes.shape[:-1], codes.shape[-1] // size * self.block)


def _is_field(member: Any) -> bool:
    return isinstance(member, tuple)


def _gguf(name: str, choose: Any, codes: tuple[int, int], *members: Any, **more: Any) -> Blocks:
    ranges = {"codes": codes, **more.pop("ranges", {})}
    settings = {"block": 32, "tiny": 2.0**-17 * codes[1], **more}  # a subnormal float16 scale
    return Blocks(name=name, members=members, choose=choose, ranges=ranges, **settings)


def _mx(name: str, element: Format) -> Blocks:
    return Blocks(
        name=name,
        block=32,
        members=(("e", "u1", 1), _NIBBLES if element.bits == 4 else _BYTES),
        choose=partial(block_scales.power_of_two, element),
        ranges={"codes": element.extreme_codes},
        tiny=2.0**-60,
        element=element,
        has_exact_scales=True,
    )


_D, _M = ("d", "<f2", 1), ("m", "<f2", 1)
_ALL = (
    _gguf("q4_0", partial(block_scales.centred, 8), (0, 15), _D, _NIBBLES, zero=8),
    _gguf("q4_1", partial(block_scales.spanning, 15), (0, 15), _D, _M, _NIBBLES),
    _gguf("q5_0", partial(block_scales.centred, 16), (0, 31), _D, _FIFTH, _NIBBLES, zero=16),
    _gguf("q5_1", partial(block_scales.spanning, 31), (0, 31), _D, _M, _FIFTH, _NIBBLES),
    _gguf("q8_0", block_scales.q8_0, (-128, 127), _D, _BYTES),
    _gguf(
        "q4_K",
        block_scales.q4_k,
        (0, 15),
        *(_D, ("dmin", "<f2", 1), _SIX_BITS, _Bits(0, 4, 32)),
        block=256,
        ranges={"scales": (0, 63), "mins": (0, 63)},
    ),
    _gguf(
        "q6_K",
        block_scales.q6_k,
        (0, 63),
        *(_Bits(0, 4, 64), _Bits(4, 2, 32), ("scales", "i1", 16), _D),
        block=256,
        zero=32,
        ranges={"scales": (-128, 127)},
        tiny=2.0**-8,
    ),
    # What llama.cpp quantises activations to, beside the other K formats.
    _gguf(
        "q8_K",
        block_scales.q8_k,
        (-127, 127),
        *(("d", "<f4", 1), _BYTES, ("sums", "<i2", 16)),
        block=256,
    ),
    _mx("mxfp8", E4M3),
    _mx("mxfp8_e5m2", E5M2),
    _mx("mxfp4", E2M1),
)
BLOCKS = {each.name: each for each in _ALL}
