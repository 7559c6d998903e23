"""What is known of one tensor argument of a user's function."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from workbench.errors import one_of, require, whole_number
from workbench.layers.domain import Domain
from workbench.numerics.arrays import Array, Shape, as_array, checked_shape, cycled, type_name
from workbench.numerics.catalog import format_name, held, scaled_format
from workbench.numerics.formats import FLOATS, FORMATS, SMALL_FLOATS, is_float_type
from workbench.numerics.scaled import Parts, Scaled
from workbench.numerics.tiles import copied
from workbench.programs.index_slips import HIDES
from workbench.tensors.strides import overlaps, restrided
from workbench.testcases.literals import keywords, literal

_DTYPES = (
    *FLOATS,
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)
# As a `device`, each says that the kernel gets that library's arrays. The reference gets numpy's.
OTHER_LIBRARIES = ("cupy", "jax")
_GLANCE = 64  # elements, which show that most tensors are no mask


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Spec:
    """Make one with `tensor`. A length of 0 is that of a named axis which has no size yet."""

    shape: Shape
    dtype: str
    axes: tuple[str, ...]  # "" where one has no name
    values: Array | None = None  # the example's; floats of under 32 bits are held in float32
    domain: tuple[float, float | str] | None = None
    fixed: bool = False
    library: str = ""  # "numpy" or "torch", if anything has said so
    device: str = "cpu"
    strides: Shape | None = None  # in elements, unless it is contiguous
    offset: int = 0
    requires_grad: bool = False
    name: str = ""
    parts: Parts = ()  # of a scaled format: what the kernel gets, and `values` stands for

    @property
    def scaled(self) -> Scaled | None:
        return scaled_format(self.dtype)

    @property
    def plain(self) -> str:
        """Its type, or float32 for a format that is no type of numpy's."""
        return "float32" if self.scaled or self.dtype == "tf32" else self.dtype

    @property
    def is_narrow(self) -> bool:
        """Its format is one that no kernel computes in."""
        return is_float_type(self.plain) and self.dtype not in FORMATS

    @property
    def varies(self) -> bool:
        """A check may give it other values."""
        is_free = not self.fixed and not overlaps(self.shape, self.strides)
        return is_free and is_float_type(self.plain)

    @cached_property
    def hidden(self) -> float | None:
        """What it adds where it hides, if the example is an additive mask."""
        if self.values is None or self.dtype not in FORMATS:
            return None
        if ((first := self.values.flat[:_GLANCE]) > HIDES)[first != 0].any():
            return None
        low = self.values.min()
        is_a_mask = low <= HIDES and ((self.values == low) | (self.values == 0)).all()
        return float(low) if is_a_mask else None

    @property
    def is_an_example(self) -> bool:
        """It has values, and others would do as well."""
        return self.values is not None and self.varies and self.hidden is None

    def bounds(self, sizes: Mapping[str, int]) -> Domain:
        if self.domain is None:  # wide integers are positions and indices, as a rule
            return Domain(0) if self.dtype in ("int32", "int64") else Domain()
        low, high = self.domain
        if isinstance(high, str):
            return Domain(low, sizes[one_of("the end of domain", high, sizes)] - 1)
        return Domain(low, high)

    def stored(self, values: Array) -> Array:
        """Rounded to its type, and held as `values` is. A scaled format is left to `holding`."""
        if self.scaled:
            return values
        format = FLOATS.get(self.dtype)
        return format.round(values) if format else values.astype(self.dtype)

    def holding(self, values: Array) -> Spec:
        """With other data, as near as its format allows. Unchanged if it has no room for that."""
        values = values.reshape(self.shape)
        if self.scaled:
            other = self.with_parts(self.scaled.encode(values))
            return other if np.isfinite(values + other.values).all() else self
        if format := FLOATS.get(self.dtype) if self.is_narrow else None:
            values = values if format.overflow == "infinity" else np.nan_to_num(values)
            values = np.where(np.isinf(values), values, format.round(values, saturate=True))
        return replace(self, values=values.astype(np.float32) if self.is_narrow else values)

    def with_parts(self, parts: Parts) -> Spec:
        assert self.scaled is not None
        values = self.scaled.decode(parts)
        return replace(self, parts=parts, values=values, shape=values.shape)

    def drawn(self, values: Array) -> tuple[Spec, Array]:
        """For generated data: itself with any bytes, and the values that it keeps."""
        if not self.is_narrow or self.values is not None:
            return self, values
        other = _typed(replace(self, values=values, parts=()), self.dtype)
        assert other.values is not None
        return replace(self, parts=other.parts), other.values

    def lent(self, values: Array) -> Parts:
        """The bytes of a scaled format or a small float, for a kernel that has no type for it."""
        small = SMALL_FLOATS.get(self.dtype)
        return (values.astype(small.name).view(np.uint8),) if small else self.parts

    def with_shape(self, shape: Shape) -> Spec:
        """An example is cut or repeated, and a view stays the same kind of view."""
        require(
            len(shape) == len(self.shape), f"{self.name} has {len(self.shape)} axes, not {shape}."
        )
        if shape == self.shape:
            return self
        values, strides = self.values, self.strides and restrided(self.shape, self.strides, shape)
        if values is not None and self.scaled:
            return self.with_parts(self.scaled.resized(self.parts, checked_shape(self.name, shape)))
        if values is not None:
            values = cycled(values, shape)
        return replace(self, shape=checked_shape(self.name, shape), values=values, strides=strides)

    def source(self, spell: Any = literal) -> str:
        names = " ".join(axis or str(n) for axis, n in zip(self.axes, self.shape, strict=True))
        has_names = any(self.axes)
        first = self.values if self.values is not None else names if has_names else self.shape
        given = {
            "axes": names if has_names and self.values is not None else None,
            "domain": self.domain,
            "fixed": self.fixed,
            "device": self.device if self.library == "torch" or self.device != "cpu" else None,
            "strides": self.strides,
            "offset": self.offset,
            "requires_grad": self.requires_grad,
        }
        rest = keywords({name: value for name, value in given.items() if value})
        text = spell(first)
        if self.scaled and self.values is not None:
            text = ", ".join(map(spell, self.parts))
            text = f"({text})" if len(self.parts) > 1 else text
        return f"wb.tensor({', '.join([text, literal(self.dtype), *rest])})"

    def __repr__(self) -> str:
        return self.source(
            lambda x: f"<array {x.shape}>" if isinstance(x, np.ndarray) else literal(x)
        )


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def tensor(
    source: Any,
    dtype: Any = None,
    *,
    axes: str | None = None,
    domain: tuple[float, float | str] | None = None,
    fixed: bool = False,
    device: Any = None,
    strides: Sequence[int] | None = None,
    offset: int = 0,
    requires_grad: bool = False,
) -> Spec:
    """A tensor argument: names of axes such as "B N", a shape, or an example array.

    A check resizes named axes; `axes` names an example's. Added data stays within `domain`, whose
    end may be an axis's name for indices. `fixed` data is never replaced. A `device` makes it PyTorch's,
    unless it is "cupy" or "jax".
    In a small float, or a scaled format such as "q4_0", the example may be the values or the bytes.
    """
    name = None if dtype is None else format_name("dtype", dtype, _DTYPES)
    if name and scaled_format(name) and (spec := _from_parts(source, name)):
        name = None
    else:
        spec = _example(source) if not isinstance(source, str | tuple) else _blank(source)
    spec = _named(spec, axes) if axes is not None else spec
    if name in SMALL_FLOATS and spec.dtype == "uint8" and spec.values is not None:
        spec = replace(spec, values=SMALL_FLOATS[name].decoded(spec.values))
    if name is not None:
        spec = _typed(spec, name)
    require(
        not spec.scaled or (strides is None and not offset and not requires_grad),
        f"A {spec.dtype} tensor is plain bytes, and takes no strides, offset or requires_grad.",
    )
    if isinstance(device, str) and device in OTHER_LIBRARIES:
        spec = replace(spec, library="numpy", device=device)
    elif device is not None or requires_grad or type(dtype).__module__ == "torch":
        spec = replace(spec, library="torch", device=str(device or spec.device))
    if strides is not None:
        require(
            np.shape(strides) == (len(spec.shape),), f"strides={strides!r} needs one for each axis."
        )
        spec = replace(spec, strides=tuple(map(int, strides)))
    if domain is not None:
        is_a_pair = isinstance(domain, tuple | list) and len(domain) == 2
        require(
            is_a_pair
            and isinstance(domain[0], Real)
            and (
                isinstance(domain[1], str)
                or (isinstance(domain[1], Real) and domain[0] < domain[1])
            ),
            f"domain={domain!r} must be (low, high), such as (0, 1), (0, np.inf) or (0, 'V').",
        )
    return replace(
        spec,
        domain=domain and (domain[0], domain[1]),
        fixed=one_of("fixed", fixed, (False, True)),
        offset=whole_number("offset", offset, 0) or spec.offset,
        requires_grad=requires_grad or spec.requires_grad,
    )


def _blank(source: str | Shape) -> Spec:
    if isinstance(source, tuple):
        shape = source and checked_shape("the tensor", source)
        return Spec(shape=shape, dtype="float32", axes=("",) * len(shape))
    count = len(source.replace(",", " ").split())
    return _named(Spec(shape=(0,) * count, dtype="float32", axes=("",) * count), source)


def _named(spec: Spec, text: str) -> Spec:
    words = str(text).replace(",", " ").split()
    require(
        len(words) == len(spec.shape) and all(w.isidentifier() or w.isdecimal() for w in words),
        f"The axes {text!r} must be {len(spec.shape)} names or lengths, such as 'B N' or 'B 3 H W'.",
    )
    shape = tuple(int(w) if w.isdecimal() else n for w, n in zip(words, spec.shape, strict=True))
    require(
        not any(spec.shape) or shape == spec.shape, f"The axes {text!r} do not fit {spec.shape}."
    )
    return replace(spec, shape=shape, axes=tuple("" if w.isdecimal() else w for w in words))


def _example(source: Any) -> Spec:
    if isinstance(source, Spec):
        return source
    values = as_array("the tensor", source)
    shape = values.shape and checked_shape("the tensor", values.shape)
    dtype = one_of("dtype", type_name(getattr(source, "dtype", values.dtype)), _DTYPES)
    spec = Spec(shape=shape, dtype=dtype, axes=("",) * len(shape), library="numpy")
    if is_torch(source):
        strides = None if source.is_contiguous() else source.stride()
        spec = replace(spec, library="torch", device=str(source.device), strides=strides)
        spec = replace(spec, offset=source.storage_offset(), requires_grad=source.requires_grad)
    elif isinstance(getattr(source, "strides", None), tuple) and not source.flags.c_contiguous:
        spec = replace(spec, strides=tuple(step // source.itemsize for step in source.strides))
    home = type(source).__module__.partition(".")[0].removesuffix("lib")
    spec = replace(spec, device=home) if home in OTHER_LIBRARIES else spec
    return replace(spec, values=copied(values, spec.stored(values.flat[:1]).dtype))


def _from_parts(source: Any, dtype: str) -> Spec | None:
    """None unless it is an array of bytes, or a tuple that starts with one."""
    given = source if isinstance(source, tuple) and source else (source,)
    if isinstance(given[0], Spec) or not hasattr(given[0], "dtype") or not np.ndim(given[0]):
        return None
    if not isinstance(source, tuple) and type_name(source.dtype) not in ("uint8", "int8"):
        return None
    first = _example(given[0])
    spec = replace(first, dtype=dtype, strides=None, offset=0)
    assert spec.scaled is not None
    parts = spec.scaled.checked_parts(tuple(as_array("the tensor", each) for each in given))
    return spec.with_parts(parts)


def _typed(spec: Spec, dtype: str) -> Spec:
    if spec.scaled and spec.dtype == dtype and spec.parts and spec.values is not None:
        return spec
    typed = replace(spec, dtype=dtype, parts=())
    if format := typed.scaled:
        typed = replace(typed, strides=None, offset=0, requires_grad=False)
        if spec.values is None:
            format.check(tuple(n or format.block for n in spec.shape))
            return typed
        typed = typed.with_parts(format.encode(spec.values))
        return replace(typed, values=held(format, spec.values, typed.values))  # type: ignore[arg-type]
    if spec.values is None:
        return typed
    with np.errstate(invalid="ignore"):
        values = typed.stored(spec.values)
    require(
        np.array_equal(values, spec.values)
        or (
            dtype in FLOATS and (FLOATS[dtype].overflow != "largest" or not np.isnan(values).any())
        ),
        f"The tensor has values that {dtype} cannot hold.",
    )
    return replace(typed, values=values)
