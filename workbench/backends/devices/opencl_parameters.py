"""What an OpenCL kernel declares, as its driver tells it."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.backends.devices.opencl_driver import pyopencl
from workbench.backends.devices.parameters import Parameter
from workbench.errors import Crashed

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
Ask = Callable[[str], list[int]]  # runs `probe_of_type` from a program


def parameter(kernel: Any, index: int, source: str, words: str, ask: Ask) -> Parameter:
    """`words` has the program's flags and headers too."""
    cl = pyopencl()
    name, declared, space = (
        kernel.get_arg_info(index, getattr(cl.kernel_arg_info, each))
        for each in ("NAME", "TYPE_NAME", "ADDRESS_QUALIFIER")
    )
    name, declared = name.strip("\0 "), declared.strip("\0 ").replace("unsigned ", "u")
    text = f"argument {index} of {kernel.function_name}, {name}, is {declared}"
    if space == cl.kernel_arg_address_qualifier.LOCAL:
        return Parameter(text, "local")
    if kind := re.fullmatch(r"(image)\dd\w*_t|(sampler)_t", declared):
        if kind[1] and declared != "image2d_t":
            raise Parameter(text, "image").refusal("k.image makes only an image2d_t")
        if kind[1] and not re.search(r"(read|write)_image(u?i\b|\s*##)", words):
            return Parameter(f"{text} of floats", "image", np.dtype("float32"))
        return Parameter(text, kind[1] or kind[2])
    numbers = _resolved(declared.rstrip("* "), source, ask)
    return Parameter(text, "pointer" if declared.endswith("*") else "value", *numbers)


def _resolved(name: str, source: str, ask: Ask) -> tuple[Any, int]:
    """A type's numbers and how many it has. Only the compiler knows what a typedef stands for."""
    if plain := _PLAIN.fullmatch(name):
        return np.dtype(_TYPES[plain[1]]), int(plain[2] or 1)
    is_typedef = re.search(rf"typedef[\w\s]*\b{re.escape(name)}\s*;", source)
    if not is_typedef and not (name.isidentifier() and "#include" in source):
        return None, 1
    try:
        size, lanes, kind = ask(source + _PROBE.format(name))
    except Crashed:
        return None, 1
    return np.dtype(f"{chr(kind)}{size}"), int(lanes)
