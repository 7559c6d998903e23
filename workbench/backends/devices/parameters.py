"""Fit the values in `args` to what a kernel declares. A driver checks only their sizes, and C nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from workbench.errors import Crashed, Unsupported
from workbench.numerics.formats import is_float_type
from workbench.tensors.buffer import Buffer


@dataclass(frozen=True)
class Local:
    """OpenCL local memory."""

    nbytes: int


class Number(bytes):
    """An argument's bytes. C passes them in one kind of register or another, by their type."""

    dtype: np.dtype[Any] | None


@dataclass(frozen=True)
class Parameter:
    """One that a kernel declares. `dtype` is None for what is not made of numbers, such as a struct."""

    text: str  # "argument 1 of f, n, is int"
    kind: str  # "value", "pointer", "local", "image" or "sampler"
    dtype: np.dtype[Any] | None = None
    lanes: int = 1
    nbytes: int | None = None  # of a value, if the device will not check it

    @staticmethod
    def like(value: Any) -> "Parameter":
        """Where nothing is declared, a numpy number keeps its type, and Python's float is a float."""
        if value is None or isinstance(value, Buffer):
            return Parameter("an argument is a pointer", "pointer")
        usual = np.float32 if isinstance(value, float) else np.int64
        dtype = np.dtype(value.dtype if isinstance(value, np.generic) else usual)
        return Parameter(f"an argument is taken as {dtype}", "value", dtype)

    def refusal(self, reason: str) -> Crashed:
        return Crashed(f"The call does not fit the kernel: {self.text}, but {reason}.")

    def fitted(self, value: Any, memory: Mapping[Buffer, Any]) -> Any:
        is_local = self.kind == "local"
        # A program may bring pyopencl's own LocalMemory.
        if is_local != (isinstance(value, Local) or type(value).__name__ == "LocalMemory"):
            raise self.refusal(
                "in local memory: pass k.local(nbytes)" if is_local else "args gives k.local()"
            )
        if (self.kind == "image") != (isinstance(value, Buffer) and value.texels is not None):
            is_image = self.kind == "image"
            raise self.refusal(
                "args gives no image: pass k.image(k.x)" if is_image else "args gives an image"
            )
        if isinstance(value, Buffer):
            self._check_buffer(value)
            return memory[value]
        if self.kind == "value":
            number = Number(self._sized(self._numbers(value)))
            number.dtype = self.dtype
            return number
        if value is not None and self.kind == "pointer":
            raise self.refusal(f"args gives {value!r:.60}, not a tensor or an array")
        return value

    def _check_buffer(self, buffer: Buffer) -> None:
        if self.kind not in ("pointer", "image"):
            raise self.refusal(f"args gives a buffer, {buffer.name}")
        given = np.dtype(buffer.layout.dtype)
        if self.kind == "image":  # a device converts only these two to the floats that it reads
            if self.dtype is not None and given.name not in ("float32", "float16"):
                raise Unsupported(f"{self.text}, but {buffer.name} is {given}")
            return
        if self.dtype is None or buffer.role == "scratch":
            return
        # A kernel that declares floats of one size was not written for the other.
        is_other = is_float_type(self.dtype) and self.dtype != given
        is_written = buffer.role in ("output", "in place")
        if is_other or (is_written and (self.dtype.name, given.name) == ("uint16", "float32")):
            raise Unsupported(f"{self.text}, but {buffer.name} is {given}")
        # Bytes and words often stand for packed bits. But int64 is only numpy's default.
        sizes = {given.itemsize, self.dtype.itemsize}
        if given.kind in "iu" and self.lanes == 1 and sizes in ({8, 4}, {8, 2}):
            raise self.refusal(f"{buffer.name} is {given}: use .astype('{self.dtype}') or .view()")

    def _sized(self, value: bytes) -> bytes:
        if self.nbytes is None:
            return value
        if self.dtype is None and len(value) != self.nbytes:
            raise self.refusal(f"args gives {len(value)} bytes for its {self.nbytes}")
        return value[: self.nbytes].ljust(self.nbytes, b"\0")

    def _numbers(self, value: Any) -> bytes:
        value = value[()] if isinstance(value, np.ndarray) else value
        if isinstance(value, bytes | np.void):
            return value if isinstance(value, bytes) else value.tobytes()
        values = list(value) if isinstance(value, tuple | list) else [value]
        if not all(isinstance(each, Real | np.generic) and _is_number(each) for each in values):
            raise self.refusal(f"args gives {value!r:.60}, which is not a number")
        if self.dtype is None:  # a struct or an enum: each member goes as int or float
            return b"".join(_as_member(each).tobytes() for each in values)
        room = 4 if self.lanes == 3 else self.lanes
        if len(values) not in (self.lanes, room) and not (len(values) == 3 and room == 4):
            raise self.refusal(f"args gives {len(values)} number(s), {value!r:.60}")
        return np.resize([self._number(each, self.dtype) for each in values], room).tobytes()

    def _number(self, value: Any, dtype: np.dtype[Any]) -> Any:
        if is_float_type(dtype):
            with np.errstate(over="ignore"):
                return dtype.type(value)
        is_bits = isinstance(value, np.generic) and value.itemsize == dtype.itemsize
        if is_bits and (value.dtype.kind in "iu" or dtype.itemsize == 2):  # or a half, as ushort
            return value.view(dtype)
        if not float(value).is_integer():
            raise self.refusal(f"args gives {value}, which is not a whole number")
        if not np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max:
            raise self.refusal(f"args gives {value}, which is out of its range")
        return dtype.type(int(value))


def _is_number(value: Any) -> bool:
    return not isinstance(value, np.generic) or np.can_cast(value.dtype, np.float64)


def _as_member(value: Any) -> Any:
    if isinstance(value, np.generic) and value.itemsize <= 4:
        return value
    return np.array(value).astype(np.float32 if isinstance(value, float) else np.int32)
