"""Tensors from files: arrays saved by numpy or PyTorch, raw dumps, printed numbers and images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, product
from operator import mul
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, one_of, require
from workbench.files.archives import ARCHIVES, read_archive, read_npy
from workbench.files.images import IMAGES, read_image
from workbench.files.kinds import SHAPED, check_raw, kind_of
from workbench.files.narrow_dump import is_narrow, read_narrow
from workbench.files.paths import as_path, check_size, naming, read_text
from workbench.files.text_dump import SHEETS, TEXT, Printed, parse_numbers
from workbench.numerics.arrays import (
    MAX_ELEMENTS,
    Array,
    Shape,
    as_array,
    checked_shape,
    dtype_name,
)
from workbench.numerics.formats import FORMATS
from workbench.options import PACKS
from workbench.tensors.convert import LANES
from workbench.tensors.layout import CHANNEL_ALIGNMENT, Layout, widened, widest_pack

DTYPES = ("float32", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "float64")
_BLOCKS = {"NCHW": 1, "NHWC": 1, **LANES}
LAYOUTS = (*_BLOCKS, "ncnn")

_SPELLINGS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_MAX_TEXT_BYTES = 2**30


@dataclass(frozen=True)
class Reading:
    """One way to take a flat buffer as a tensor."""

    shape: Shape
    dtype: str
    layout: str
    pack: int

    @property
    def _mat(self) -> Layout:
        return Layout(self.shape, self.dtype, widest_pack(self.shape[0], self.pack))

    @property
    def _batch_channels(self) -> tuple[int, int]:
        return (self.shape[0], self.shape[1]) if len(self.shape) > 3 else (1, self.shape[0])

    @property
    def counts(self) -> tuple[int, ...]:
        """The numbers of elements that the buffer may have, the usual one first."""
        if self.layout == "ncnn":
            mat, width = self._mat, np.dtype(self.dtype).itemsize
            aligned = mat.nbytes + -mat.nbytes % CHANNEL_ALIGNMENT
            without_last_gap = mat.nbytes - (mat.cstep - mat.size) * mat.elemsize
            return tuple(size // width for size in (mat.nbytes, aligned, without_last_gap))
        channels = self._batch_channels[1]
        return (math.prod(self.shape) // channels * (channels + -channels % _BLOCKS[self.layout]),)

    def arranged(self, flat: Array) -> Array:
        if self.layout == "ncnn":
            return self._mat.read(np.resize(flat, self.counts[0]))
        batch, channels = self._batch_channels
        block = channels if self.layout == "NHWC" else _BLOCKS[self.layout]
        blocks = flat.reshape(batch, -(-channels // block), -1, block).transpose(0, 1, 3, 2)
        return blocks.reshape(batch, -1, blocks.shape[-1])[:, :channels].reshape(self.shape)

    def __str__(self) -> str:
        pack = f", pack={self.pack}" if self.pack > 1 else ""
        return f'dtype="{self.dtype}", layout="{self.layout}"{pack}'


def read_tensor(
    path: Any,
    shape: Any = None,
    dtype: Any = None,
    layout: str = "NCHW",
    *,
    pack: int = 1,
    mean: Any = None,
    norm: Any = None,
    bgr: bool = False,
    key: str | None = None,
) -> Array:
    """A tensor from a .npy, .npz, .safetensors or .pt file, printed numbers, an image or raw bytes.

    `shape` is the unpacked shape, channels first. `dtype` and `layout` say how the file holds it;
    layout "ncnn" is a Mat's memory, with its channel stride and `pack`. An image is resized to
    `shape` and becomes (pixel - mean) * norm. 16-bit floats are widened to float32. `key` chooses
    among the tensors of a file that holds several.
    """
    path = as_path("path", path)
    if path.suffix.lower() not in IMAGES:
        require(
            mean is None and norm is None and not bgr,
            f"mean, norm and bgr are for images ({', '.join(IMAGES)}), not for {path}.",
        )
        return read_dump(path, shape, dtype, layout, pack, key)[0]
    require(
        (dtype, layout, pack, key) == (None, "NCHW", 1, None),
        "dtype, layout, pack and key are not for images.",
    )
    with naming(path):
        return read_image(path, _shape(shape), mean, norm, bgr)


def read_dump(
    path: Path,
    shape: Any = None,
    dtype: Any = None,
    layout: str = "NCHW",
    pack: int = 1,
    key: str | None = None,
    usual_key: str | None = None,
) -> tuple[Array, Printed | None]:
    """The tensor and, if the file is text, how it was printed.

    `usual_key` is taken from a file of several tensors if there is no `key`.
    """
    shape, printed = _shape(shape), None
    is_swapped = isinstance(dtype, np.dtype) and not dtype.isnative
    dtype = dtype_name(dtype)
    if is_narrow(dtype):
        require(
            (layout, pack, key) == ("NCHW", 1, None), f"layout, pack and key are not for {dtype}."
        )
        with naming(path):
            return read_narrow(path, shape, dtype), None
    dtype = one_of("dtype", _SPELLINGS.get(str(dtype), dtype), (None, *DTYPES))
    one_of("layout", layout, LAYOUTS)
    require(
        one_of("pack", pack, PACKS) == 1 or layout == "ncnn", f'pack={pack} needs layout="ncnn".'
    )
    require(shape or layout == "NCHW", f"layout={layout!r} needs shape=, such as (3, 224, 224).")
    require(isinstance(key, str | None), f"key={key!r} must be a tensor's name.")
    reading = Reading(shape, dtype or "float32", layout, pack) if shape else None
    with naming(path):
        kind = kind_of(path)
        require(key is None or kind in ARCHIVES, f"a key is for {', '.join(ARCHIVES)} files.")
        if kind in TEXT:
            text = read_text(path, _MAX_TEXT_BYTES)
            printed = parse_numbers(text, kind in SHEETS, reading.counts if reading else ())
            stored = _converted(printed, dtype or "float32")
        elif kind in SHAPED:
            held = read_archive(path, kind, key, usual_key) if kind in ARCHIVES else read_npy(path)
            stored = _typed(held, dtype)
            reading = reading and replace(reading, dtype=stored.dtype.name)
        else:
            stored = _raw(path, reading, dtype)
            stored = stored.byteswap() if is_swapped else stored
        if reading:
            _check_fit(reading, stored.size, "values", [reading.dtype])
            _check_axes(reading, stored.shape, printed, kind in SHEETS)
            stored = reading.arranged(stored.ravel())
        return np.array(widened(stored), order="C"), printed


def _shape(shape: Any) -> Shape | None:
    require(
        isinstance(shape, tuple | list | None),
        f"shape={shape!r} must be a tuple, such as (3, 8, 8).",
    )
    return None if shape is None else checked_shape("shape", shape)


def _converted(printed: Printed, dtype: str) -> Array:
    """16-bit floats get their bits back if the digits tell them, and otherwise stay as printed."""
    values = printed.values
    if dtype in ("float16", "bfloat16"):
        size = np.abs(values[values != 0])
        if (printed.resolution(size) > FORMATS[dtype].ulp(size) / 2).any():
            dtype = "float32"
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    require(
        "float" in dtype or np.array_equal(converted, values),
        f"it has values that {dtype} cannot hold.",
    )
    return converted


def _typed(stored: Array, dtype: str | None) -> Array:
    checked_shape("the array", stored.shape or (1,))
    if not stored.dtype.isnative:
        stored = stored.astype(stored.dtype.newbyteorder("="))
    if stored.dtype.name == "bfloat16" and dtype in (None, "bfloat16"):
        return stored
    is_bits = stored.dtype.name in ("void16", "int16", "uint16")
    if is_bits and dtype in ("float16", "bfloat16"):
        return stored.view(dtype)
    require(
        stored.dtype.name != "void16", 'its two-byte elements have no type. Try dtype="bfloat16".'
    )
    require(
        dtype in (None, stored.dtype.name), f"it holds {stored.dtype.name}, not dtype={dtype!r}."
    )
    return as_array("the array", stored)


def _raw(path: Path, reading: Reading | None, dtype: str | None) -> Array:
    element = np.dtype(dtype or "float32")
    size = check_size(path, element.itemsize * MAX_ELEMENTS)
    fits = reading is not None and size / element.itemsize in reading.counts
    check_raw(path, bool(reading or dtype), fits, element.itemsize)
    if reading:
        _check_fit(reading, size, "bytes", DTYPES[:4])
    require(
        size and size % element.itemsize == 0,
        f"its {size:,} bytes are not a whole number of {element.name} values, 1 or more.",
    )
    return np.fromfile(path, element)


def _check_fit(asked: Reading, size: int, unit: str, dtypes: Any) -> None:
    def sizes(reading: Reading) -> list[int]:
        width = np.dtype(reading.dtype).itemsize if unit == "bytes" else 1
        return [count * width for count in reading.counts]

    if size in sizes(asked):
        return
    fitting = [str(each) for each in _alternatives(asked, dtypes) if size in sizes(each)]
    advice = "No other type or layout fits that shape."
    if fitting:
        advice = f"These readings would fit: {'; '.join(fitting[:6])}."
    elif (
        size % (channel := sizes(replace(asked, layout="NCHW"))[0] // asked.shape[0]) == 0 and size
    ):
        advice += f" shape={(size // channel, *asked.shape[1:])} would."
    raise WorkbenchError(
        f"it has {size:,} {unit}, but shape {asked.shape} with {asked} needs {sizes(asked)[0]:,}. {advice}"
    )


def _alternatives(asked: Reading, dtypes: Any) -> Iterator[Reading]:
    """Another type alone first; then the layouts whose padding makes a difference."""
    yield from (replace(asked, dtype=dtype) for dtype in dtypes)
    for dtype, layout, pack in product(dtypes, LAYOUTS, PACKS):
        other = Reading(asked.shape, dtype, layout, pack)
        is_real = pack == 1 or (layout == "ncnn" and asked.shape[0] % pack == 0)
        is_padded = other.counts[0] > math.prod(asked.shape)
        if (
            is_real
            and (is_padded or layout in ("NCHW", "NHWC"))
            and (layout, pack) != (asked.layout, asked.pack)
        ):
            yield other


def _check_axes(reading: Reading, stored: Shape, printed: Printed | None, is_sheet: bool) -> None:
    """A file may know its own axes. Reshaping against them would scramble it silently."""
    lead = int(len(reading.shape) > 3)
    moved = (*reading.shape[:lead], *reading.shape[lead + 1 :], reading.shape[lead])
    has, *forms = ([n for n in shape if n != 1] for shape in (stored, reading.shape, moved))
    if len(has) <= 1 or reading.layout not in ("NCHW", "NHWC"):
        return

    def fits(form: list[int]) -> bool:
        """Text often has several axes printed as one."""
        fewer, more = sorted((set(accumulate(each, mul)) for each in (has, form)), key=len)
        return form == has or (printed is not None and fewer < more)

    fitting = [name for name, form in zip(("NCHW", "NHWC"), forms, strict=True) if fits(form)]
    if reading.layout in fitting:
        return
    advice = f' layout="{fitting[0]}" would fit.' if fitting else ""
    if printed and not printed.is_nested:
        # A printer may wrap its lines at any length, but a length that is an axis's is no accident.
        columns, last = has[1], forms[reading.layout == "NHWC"][-1]
        is_aligned = not (columns % last and last % columns)
        if not fitting and columns not in reading.shape and (is_aligned or not is_sheet):
            return
        advice += " If its lines only wrap, read it without a shape and reshape that."
    raise WorkbenchError(
        f"it has shape {stored}, which is not {reading.shape} in layout {reading.layout}.{advice}"
    )
