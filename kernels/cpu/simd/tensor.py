"""A packed buffer as a numba type, with its loads and stores.

The pack, the formats and any shape hint are part of the type. So one plain function serves every
option, and numba compiles it once for each.
"""

from __future__ import annotations

from struct import pack as packed
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, lower_getattr_generic, models, register_model, unbox

from .maths import where
from .vector import F16, F32, I32, I64, SCALAR, Traceable, Vec, llvm_type, traced, unified

FIELDS = ("c", "d", "h", "w", "size", "cstep", "pack", "blocks")
_RAW = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}


class Traits(NamedTuple):
    """What is fixed when a kernel compiles."""

    dtype: str
    width: int  # of the kernel's vectors
    arithmetic: str  # a kind of Vec
    rounding: str
    hint: tuple[int, ...] | None  # the FIELDS, if they are compiled in

    @property
    def raw(self) -> np.dtype[Any]:
        return np.dtype(_RAW.get(self.dtype, self.dtype))


class Tensor:
    """A kernel's argument. In the kernel, `data` points to raw elements: uint16 for 16-bit floats."""

    data: Any
    c: int
    d: int
    h: int
    w: int
    size: int
    cstep: int
    pack: int
    blocks: int

    def __init__(self, type_: TensorType, address: int, sizes: tuple[int, ...]) -> None:
        # As it is in memory: code to unbox nine attributes would be slow to compile.
        self._numba_type_, self.words = type_, packed("9q", address, *sizes)


class TensorType(Traceable):
    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        super().__init__(f"Tensor{tuple(traits)}")

    def enter(self, builder: ir.IRBuilder, value: ir.Value) -> _Traced:
        return _Traced(builder, value, self.traits)


@register_model(TensorType)
class _TensorModel(models.StructModel):
    def __init__(self, manager: Any, type_: TensorType) -> None:
        super().__init__(manager, type_, [(name, types.int64) for name in ("data", *FIELDS)])


@unbox(TensorType)
def _unbox(type_: TensorType, tensor: Any, c: Any) -> NativeValue:
    words = c.pyapi.object_getattr_string(tensor, "words")
    pointer = c.context.get_value_type(type_).as_pointer()
    value = c.builder.load(c.builder.bitcast(c.pyapi.bytes_as_string(words), pointer), align=1)
    c.pyapi.decref(words)
    return NativeValue(value)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = TensorType

    def generic_resolve(self, type_: TensorType, name: str) -> Any:
        if name == "data":
            return types.CPointer(from_dtype(type_.traits.raw))
        return types.int64 if name in FIELDS else None


@lower_getattr_generic(TensorType)
def _attribute(
    context: Any, builder: ir.IRBuilder, type_: TensorType, value: Any, name: str
) -> Any:
    tensor = type_.enter(builder, value)
    return tensor.pointer if name == "data" else getattr(tensor, name).value


class _Traced:
    """A tensor as traced functions see it."""

    def __init__(self, builder: ir.IRBuilder, struct: ir.Value, traits: Traits) -> None:
        self.builder, self.struct, self.traits = builder, struct, traits
        self.element = F32 if traits.dtype == "float32" else ir.IntType(8 * traits.raw.itemsize)

    def __getattr__(self, name: str) -> Vec:
        index, hint = FIELDS.index(name), self.traits.hint
        value = I64(hint[index]) if hint else self.builder.extract_value(self.struct, 1 + index)
        return Vec(self.builder, value, "index", SCALAR)

    @property
    def pointer(self) -> ir.Value:
        address = self.builder.extract_value(self.struct, 0)
        return self.builder.inttoptr(address, self.element.as_pointer())

    def place(self, element: Vec, width: int) -> ir.Value:
        pointer = self.builder.gep(self.pointer, [element.to("index").value])
        return self.builder.bitcast(pointer, llvm_type(self.element, width).as_pointer())

    def read(self, element: Vec, width: int) -> Vec:
        return self.decode(self.builder.load(self.place(element, width), align=1), width)

    def write(self, element: Vec, x: Vec) -> None:
        self.builder.store(self.encode(x), self.place(element, x.width), align=1)

    def decode(self, raw: ir.Value, width: int) -> Vec:
        builder, dtype = self.builder, self.traits.dtype
        if dtype == "float16":
            raw = builder.fpext(builder.bitcast(raw, llvm_type(F16, width)), llvm_type(F32, width))
        elif dtype not in ("float32", "int32"):
            extend = builder.zext if self.traits.raw.kind == "u" else builder.sext
            raw = extend(raw, llvm_type(I32, width))
        x = Vec(builder, raw, "float" if dtype in ("float16", "float32") else "int", width)
        return ((x << 16).bitcast("float") if dtype == "bfloat16" else x).to(self.traits.arithmetic)

    def encode(self, x: Vec) -> ir.Value:
        builder, dtype, raw = self.builder, self.traits.dtype, llvm_type(self.element, x.width)
        if dtype == "float32":
            return x.to("float").value
        if dtype == "float16":
            exact = _ready_for_half(x.to("float"), self.traits.rounding).value
            return builder.bitcast(builder.fptrunc(exact, llvm_type(F16, x.width)), raw)
        if dtype == "bfloat16":
            x = _bfloat16_bits(x.to("float"), self.traits.rounding)
        x = (x.to("bool") if dtype == "bool" else x).to("int")
        return x.value if dtype == "int32" else builder.trunc(x.value, raw)


def _ready_for_half(x: Vec, rounding: str) -> Vec:
    """Round in float32, so that the processor's conversion, which is to nearest, is exact."""
    if rounding == "nearest":
        return x
    bits = x.bitcast("int")
    if rounding == "away":
        scaled = x * 2.0**24
        bits, small = bits + 0x1000, scaled.holding(scaled.intrinsic("round")) * 2.0**-24
    else:
        small = x * 0.0
    return where(x != x, x, where(abs(x) < 2.0**-14, small, (bits & ~0x1FFF).bitcast("float")))


def _bfloat16_bits(x: Vec, rounding: str) -> Vec:
    bits = x.bitcast("int")
    if rounding != "truncate":
        bits = bits + (0x8000 if rounding == "away" else ((bits >> 16) & 1) + 0x7FFF)
    return where(x != x, 0x7FC0, bits >> 16)


def _divmod(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """Of indices. Unsigned 32-bit division is the quickest."""
    builder = a.builder
    quotient = builder.udiv(builder.trunc(a.value, I32), builder.trunc(b.value, I32))
    whole = a.holding(builder.zext(quotient, I64))
    return whole, a - whole * b


@traced
def splat(tensor: _Traced, value: Any) -> Vec:
    """A vector of the kernel's width and arithmetic, with `value` in every lane."""
    return unified(value, tensor.c)[0].to(tensor.traits.arithmetic).spread(tensor.traits.width)


@traced
def lane_ids(tensor: _Traced) -> Vec:
    """The integers 0, 1, 2, ..., one in each lane."""
    width = tensor.traits.width
    return Vec(tensor.builder, ir.VectorType(I32, width)(list(range(width))), "int", width)


@traced
def load(tensor: _Traced, index: Vec) -> Vec:
    """The pack at `index`, which counts packs: block * cstep + position."""
    return tensor.read(index * tensor.traits.width, tensor.traits.width)


@traced
def store(tensor: _Traced, index: Vec, x: Vec) -> None:
    """Round and write a pack. Lanes past the last channel are written as zero."""
    width, last = tensor.traits.width, tensor.blocks - 1
    real = where(index >= last * tensor.cstep, tensor.c - last * width, width)
    _store_lanes(tensor, index, x, real)


@traced
def store_in(tensor: _Traced, block: Vec, position: Vec, x: Vec) -> None:
    """As `store`, but which lanes are padding is worked out once for a whole loop over positions."""
    real = tensor.c - block * tensor.traits.width
    _store_lanes(tensor, block * tensor.cstep + position, x, real)


def _store_lanes(tensor: _Traced, index: Vec, x: Vec, real: Vec) -> None:
    x = unified(x, lane_ids(tensor) < 0)[0]
    if tensor.traits.width > 1:
        x = where(lane_ids(tensor) < real, x, x.holding(x.value.type(None)))
    tensor.write(index * tensor.traits.width, x)


@traced
def load_at(tensor: _Traced, element: Vec) -> Vec:
    """A vector of the elements from this one on."""
    return tensor.read(element, tensor.traits.width)


@traced
def store_at(tensor: _Traced, element: Vec, x: Vec) -> None:
    """Round and write a vector from this element on. It knows nothing of padding lanes."""
    tensor.write(element, x.spread(tensor.traits.width))


@traced
def offset(tensor: _Traced, channel: Vec, position: Vec) -> Vec:
    """Where an element is, whatever the tensor's pack."""
    pack = tensor.pack  # a power of two
    shift = pack.holding(tensor.builder.cttz(pack.value, ir.IntType(1)(1)))
    block, lane = channel >> shift, channel & (pack - 1)
    return (block * tensor.cstep + position) * tensor.pack + lane


@traced
def at(tensor: _Traced, flat: Vec) -> Vec:
    """Where an element is, given its index in the unpacked, flattened tensor."""
    return offset(tensor, *_divmod(flat, tensor.size))


@traced
def get(tensor: _Traced, element: Vec) -> Vec:
    """One element, as a vector of one lane."""
    return tensor.read(element, 1)


@traced
def put(tensor: _Traced, element: Vec, x: Vec) -> None:
    """Round and write the first lane of `x` as one element."""
    tensor.write(element, x.spread(1))


@traced
def entry(table: _Traced, index: Vec) -> Vec:
    """An element of a table of integers, as a plain number."""
    return Vec(table.builder, table.builder.load(table.place(index, SCALAR)), "int", SCALAR).to(
        "index"
    )


@traced
def gather(tensor: _Traced, flat: Vec) -> Vec:
    """For each lane, the element with that index in the unpacked tensor; zero for a negative one."""
    builder, width = tensor.builder, flat.width
    raw = cgutils.alloca_once_value(builder, ir.VectorType(tensor.element, width)(None))
    with cgutils.for_range(builder, I64(width)) as loop:
        index = Vec(builder, builder.extract_element(flat.value, loop.index), "int", SCALAR)
        with builder.if_then((index >= 0).value):
            element = builder.load(tensor.place(at(tensor, index.to("index")), SCALAR))
            builder.store(builder.insert_element(builder.load(raw), element, loop.index), raw)
    return tensor.decode(builder.load(raw), width)


@traced
def prefetch(tensor: _Traced, element: Vec) -> None:
    """Start fetching an element's cache line. It is only a hint, so any address will do."""
    builder, byte = tensor.builder, ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [byte, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    address = builder.bitcast(tensor.place(element, SCALAR), byte)
    builder.call(function, [address, I32(0), I32(3), I32(1)])  # to read; into every level; data
