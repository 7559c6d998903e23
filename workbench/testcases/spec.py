"""What is known of one tensor argument of a user's function."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, one_of, require, whole_number
from workbench.layers.domain import Domain
from workbench.numerics.arrays import Array, Shape, as_array, checked_shape, type_name
from workbench.numerics.formats import FORMATS, is_float_type, rounded_to_type
from workbench.testcases.literals import keywords, literal

_DTYPES = (
    *FORMATS,
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "bool"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)
_HIDES = -1e4  # the least that an additive mask adds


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

    @property
    def varies(self) -> bool:
        """A check may give it other values."""
        return self.dtype in FORMATS and not self.fixed and not _overlaps(self.shape, self.strides)

    @property
    def hidden(self) -> float | None:
        """What it adds where it hides, if the example is an additive mask."""
        if self.values is None or self.dtype not in FORMATS:
            return None
        low = self.values.min()
        is_a_mask = low <= _HIDES and ((self.values == low) | (self.values == 0)).all()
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
        """Rounded to its type, and held as `values` is."""
        if not is_float_type(self.dtype) or self.dtype == "float64":
            return values.astype(self.dtype)
        with np.errstate(over="ignore"):
            return rounded_to_type(values, self.dtype).astype(np.float32)

    def with_shape(self, shape: Shape) -> Spec:
        """An example is cut or repeated, and a view stays the same kind of view."""
        require(
            len(shape) == len(self.shape), f"{self.name} has {len(self.shape)} axes, not {shape}."
        )
        if shape == self.shape:
            return self
        values, strides = self.values, self.strides and _restrided(self.shape, self.strides, shape)
        if values is not None:
            values = values[
                np.ix_(*(np.arange(n) % m for n, m in zip(shape, self.shape, strict=True)))
            ]
        return replace(self, shape=checked_shape(self.name, shape), values=values, strides=strides)

    def source(self, spell: Any = literal) -> str:
        names = " ".join(axis or str(n) for axis, n in zip(self.axes, self.shape, strict=True))
        has_names = any(self.axes)
        first = self.values if self.values is not None else names if has_names else self.shape
        given = {
            "axes": names if has_names and self.values is not None else None,
            "domain": self.domain,
            "fixed": self.fixed,
            "device": self.device if self.library == "torch" else None,
            "strides": self.strides,
            "offset": self.offset,
            "requires_grad": self.requires_grad,
        }
        rest = keywords({name: value for name, value in given.items() if value})
        return f"wb.tensor({', '.join([spell(first), literal(self.dtype), *rest])})"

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
    end may be an axis's name for indices. `fixed` data is never replaced. A `device` makes it PyTorch's.
    """
    spec = _example(source) if not isinstance(source, str | tuple) else _blank(source)
    spec = _named(spec, axes) if axes is not None else spec
    if dtype is not None:
        spec = _typed(spec, one_of("dtype", type_name(dtype), _DTYPES))
    if device is not None or requires_grad or type(dtype).__module__ == "torch":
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
    if hasattr(source, "__cuda_array_interface__") and not is_torch(source):
        raise WorkbenchError(
            f"A {type(source).__module__} array is not accepted. Use torch.as_tensor(x, device='cuda')."
        )
    values = np.array(as_array("the tensor", source), order="C")
    shape = values.shape and checked_shape("the tensor", values.shape)
    dtype = one_of("dtype", type_name(getattr(source, "dtype", values.dtype)), _DTYPES)
    spec = Spec(shape=shape, dtype=dtype, axes=("",) * len(shape), library="numpy")
    if is_torch(source):
        strides = None if source.is_contiguous() else source.stride()
        spec = replace(spec, library="torch", device=str(source.device), strides=strides)
        spec = replace(spec, offset=source.storage_offset(), requires_grad=source.requires_grad)
    elif isinstance(source, np.ndarray) and not source.flags.c_contiguous:
        spec = replace(spec, strides=tuple(step // source.itemsize for step in source.strides))
    return replace(spec, values=spec.stored(values))


def _typed(spec: Spec, dtype: str) -> Spec:
    typed = replace(spec, dtype=dtype)
    if spec.values is None:
        return typed
    with np.errstate(invalid="ignore"):
        values = typed.stored(spec.values)
    require(
        is_float_type(dtype) or np.array_equal(values, spec.values),
        f"The tensor has values that {dtype} cannot hold.",
    )
    return replace(typed, values=values)


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _overlaps(shape: Shape, strides: Shape | None) -> bool:
    reach = 0
    for step, length in sorted(zip(map(abs, strides or ()), shape, strict=False)):
        if length > 1 and step <= reach:
            return True
        reach += step * (length - 1)
    return False


def _restrided(old: Shape, strides: Shape, new: Shape) -> Shape:
    """The same order of axes, and the same gaps."""
    found, was, now = list(strides), 0, 0
    for axis in sorted(range(len(old)), key=lambda axis: (abs(strides[axis]), old[axis] != 1)):
        if step := abs(strides[axis]):
            grown = now + max(step - was, 0)
            found[axis] = grown if strides[axis] > 0 else -grown
            was, now = step * old[axis], grown * new[axis]
    return tuple(found)
