"""Fit the values in `args` to what an OpenCL kernel declares. The driver checks only their sizes."""

import re
from collections.abc import Mapping
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from workbench.backends.devices.opencl_device import Device, pyopencl
from workbench.backends.user.call import Local
from workbench.errors import Crashed, Unsupported
from workbench.tensors.buffer import Buffer

_TYPES = {
    "char": "int8", "short": "int16", "int": "int32", "long": "int64",
    "uchar": "uint8", "ushort": "uint16", "uint": "uint32", "ulong": "uint64",
    "half": "float16", "float": "float32", "double": "float64",
}  # fmt: skip
_PLAIN = re.compile(rf"({'|'.join(_TYPES)})(\d*)")
_PROBE = """
__kernel void probe_of_type(__global int *traits) {{
    union {{ {0} value; uchar bytes[sizeof({0})]; }} one = {{({0})1}}, least = {{max(({0})-1, ({0})0)}};
    traits[0] = sizeof({0}) / vec_step({0});
    traits[1] = vec_step({0});
    traits[2] = one.bytes[0] != 1 ? 'f' : least.bytes[0] ? 'u' : 'i';
}}"""


class Parameter:
    """One that a kernel declares. `dtype` is None for what is not made of numbers, such as a struct."""

    def __init__(self, device: Device, kernel: Any, index: int, program: tuple[str, Any]) -> None:
        cl = pyopencl()
        name, declared, space = (
            kernel.get_arg_info(index, getattr(cl.kernel_arg_info, each))
            for each in ("NAME", "TYPE_NAME", "ADDRESS_QUALIFIER")
        )
        name, declared = name.strip("\0 "), declared.strip("\0 ").replace("unsigned ", "u")
        self.text = f"argument {index} of {kernel.function_name}, {name}, is {declared}"
        self.is_pointer = declared.endswith("*")
        self.is_local = space == cl.kernel_arg_address_qualifier.LOCAL
        self.is_object = declared.startswith(("image", "sampler_t"))
        self.dtype, self.lanes = _resolved(device, *program, declared.rstrip("* "))

    def refusal(self, reason: str) -> Crashed:
        return Crashed(f"The call does not fit the kernel: {self.text}, but {reason}.")

    def fitted(self, value: Any, memory: Mapping[Buffer, Any]) -> Any:
        if self.is_object and isinstance(value, Buffer):
            raise self.refusal("args can pass only buffers. Wrap the launch in a Python function")
        if self.is_local != isinstance(value, Local | pyopencl().LocalMemory):
            raise self.refusal(
                "in local memory: pass k.local(nbytes)" if self.is_local else "args gives k.local()"
            )
        if isinstance(value, Local):
            return pyopencl().LocalMemory(value.nbytes)
        if isinstance(value, Buffer):
            self._check_buffer(value)
            return memory[value]
        if not self.is_pointer:
            return self._numbers(value)
        if value is not None and not self.is_local:
            raise self.refusal(f"args gives {value!r:.60}, not a tensor or an array")
        return value

    def _check_buffer(self, buffer: Buffer) -> None:
        if not self.is_pointer:
            raise self.refusal(f"args gives a buffer, {buffer.name}")
        if self.dtype is None or buffer.role == "scratch":
            return
        given = np.dtype(buffer.layout.dtype)
        if self.dtype.kind == "f" and self.dtype != given:
            # A kernel that declares floats of one size was not written for the other.
            raise Unsupported(f"{self.text}, but {buffer.name} is {given}")
        # Bytes and words often stand for packed bits. But int64 is only numpy's default.
        sizes = {given.itemsize, self.dtype.itemsize}
        if given.kind in "iu" and self.lanes == 1 and sizes in ({8, 4}, {8, 2}):
            raise self.refusal(f"{buffer.name} is {given}: use .astype('{self.dtype}') or .view()")

    def _numbers(self, value: Any) -> Any:
        value = value[()] if isinstance(value, np.ndarray) else value
        if isinstance(value, bytes | np.void) or self.is_object:
            return value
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
        if dtype.kind == "f":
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


@lru_cache(maxsize=256)
def _resolved(device: Device, source: str, options: Any, name: str) -> tuple[Any, int]:
    """A type's numbers and how many it has. Only the compiler knows what a typedef stands for."""
    if plain := _PLAIN.fullmatch(name):
        return np.dtype(_TYPES[plain[1]]), int(plain[2] or 1)
    is_typedef = re.search(rf"typedef[\w\s]*\b{re.escape(name)}\s*;", source)
    if not is_typedef and not (name.isidentifier() and "#include" in source):
        return None, 1
    try:
        probe = device.build(source + _PROBE.format(name), options)["probe_of_type"]
    except Crashed:
        return None, 1
    size, lanes, kind = device.answers(probe, 3)
    return np.dtype(f"{chr(kind)}{size}"), int(lanes)
