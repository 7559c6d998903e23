"""Every format by its name, and rounding to any of them."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, one_of, require
from workbench.numerics.arrays import Array, as_array, type_name
from workbench.numerics.blocks import BLOCKS
from workbench.numerics.formats import FLOATS, ROUNDINGS, Format
from workbench.numerics.planes import NVFP4, Planes, planes
from workbench.numerics.scaled import Scaled

# The others follow the same pattern, with any length of group.
_PLANES = ("int8_tensor", "int8_channel", "int8_row", "int4_group32", "int4_group128_zp")
SCALED_NAMES = (*BLOCKS, NVFP4.name, *_PLANES, "float8_e4m3fn_row")
_SPELLINGS = {name.lower(): name for name in SCALED_NAMES} | {"int4": "int4_tensor"}
_PATTERN = (
    "A scaled format is int8, int4 or a float8; then _tensor, _channel, _row or _group<length>;"
    " then _zp if it has a zero point."
)
# It takes the place of `rounded_array` while a reference is recorded.
RECORDER: ContextVar[Callable[..., Any] | None] = ContextVar("recorder", default=None)


@lru_cache(maxsize=256)
def scaled_format(name: str) -> Scaled | None:
    """None for any other name. Plain "int8" is a type of its own, and so is not one."""
    name = _SPELLINGS.get(name.lower(), name)
    return NVFP4 if name == NVFP4.name else BLOCKS.get(name) or planes(name)


def format_name(argument: str, value: Any, others: Any) -> Any:
    """One of `others`, or a scaled format as it is usually spelt."""
    value = type_name(value)
    if isinstance(value, str) and (scaled := scaled_format(value)):
        return scaled.name
    try:
        return one_of(argument, value, (*others, *SCALED_NAMES))
    except WorkbenchError as error:
        raise WorkbenchError(f"{error} {_PATTERN}") from None


def format_of(name: Any) -> Format | Scaled:
    name = format_name("format", name, (*(n for n in FLOATS if n != "float64"), "int8"))
    return scaled_format("int8_tensor" if name == "int8" else name) or FLOATS[name]


def round_to(x: Any, format: Any, rounding: str = "nearest", *, saturate: bool = False) -> Array:
    """The values that a format keeps of `x`, in float32. docs/formats.md lists the formats.

    `nearest` breaks ties to even and `away` away from zero. `truncate` drops the low bits, and in
    float16 also flushes subnormals to zero. What is too large becomes infinite, or NaN where the
    format has no infinity, unless it is to `saturate`.
    """
    record = format_of(format)
    one_of("rounding", rounding, ROUNDINGS)
    one_of("saturate", saturate, (False, True))
    return (RECORDER.get() or rounded_array)(x, record, rounding, saturate)


def rounded_array(x: Any, record: Format | Scaled, rounding: str, saturate: bool) -> Array:
    values = as_array("x", x)
    if isinstance(record, Format):
        require(
            record.overflow != "largest" or not np.isnan(values).any(),
            f"x has NaN, which {record.name} cannot hold.",
        )
        return record.round(values, rounding, saturate)
    is_planes = isinstance(record, Planes)
    require(
        rounding == "nearest" or is_planes,
        f"{record.name} has its own way of rounding, so rounding={rounding!r} is not accepted.",
    )
    per = getattr(record, "per", record.block)
    record.check(values.shape, per if isinstance(per, int) else 1)
    return held(record, values, record.round(values, rounding))


def held(format: Scaled, given: Array, kept: Array) -> Array:
    """`kept`, unless the format had no room for what was given."""
    require(np.isfinite(given).all(), f"{format.name} cannot hold NaN or infinity.")
    require(
        np.isfinite(kept).all(),
        f"Values of up to {np.abs(given).max():.3g} are too large for the scales of {format.name}.",
    )
    return kept
