"""From CUDA to a GPU's code, with NVRTC; and what the kernel takes."""

import os
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.devices import c_text
from workbench.backends.devices.device import DID_NOT_BUILD, Kernel, Source, saved
from workbench.backends.devices.parameters import Parameter
from workbench.errors import Crashed, Unsupported

HOW_TO_GET = (
    "It needs NVIDIA's driver, `pip install cuda-bindings`, and the CUDA toolkit or"
    " `pip install 'cuda-toolkit[nvrtc,cudart,cccl,crt]'`."
)
_SCALARS = {
    "bool": "uint8", "char": "int8", "signed char": "int8", "short": "int16", "int": "int32",
    "long": "int64", "long long": "int64", "unsigned char": "uint8", "unsigned short": "uint16",
    "unsigned": "uint32", "unsigned long": "uint64", "unsigned long long": "uint64",
    "float": "float32", "double": "float64", "__half": "float16", "__nv_bfloat16": "bfloat16",
}  # fmt: skip
_TYPES = [
    *((name, dtype, 1) for name, dtype in _SCALARS.items()),
    *((f"{name}{n}", f"{name}32", n) for name in ("float", "int", "uint") for n in (2, 3, 4)),
    *(("__half2", "float16", 2), ("__nv_bfloat162", "bfloat16", 2), ("dim3", "uint32", 3)),
]
# The compiler spells these numbers out in a kernel's mangled name: for each parameter, its size,
# whether it is a pointer, and its place in _TYPES counted from 1.
_TRAITS = """#line 1 "name="
struct __half; struct __half2; struct __nv_bfloat16; struct __nv_bfloat162;
template <class T_> struct wb_id { enum { n_ = 0 }; };
template <class T_> struct wb_id<const T_> : wb_id<T_> {};
template <class T_> struct wb_id<T_ *> { enum { n_ = 100 + wb_id<T_>::n_ * (wb_id<T_>::n_ < 100) }; };
template <class T_> struct wb_id<T_ *__restrict__> : wb_id<T_ *> {};
template <int...> struct wb_list {};
template <class... T_> __device__ wb_list<(1000 * (int)sizeof(T_) + wb_id<T_>::n_)...> wb_of(void (*)(T_...));
template <class T_> __global__ void wb_traits() {}
""" + "".join(
    f"template <> struct wb_id<{each[0]}> {{ enum {{ n_ = {n} }}; }};\n"
    for n, each in enumerate(_TYPES, 1)
)
_MISSING = re.compile(r'(?:cannot|could not) open source file "([^"]+)"')
# NVRTC has none of C's headers, though it has most of their functions. This stands in for each.
_HEADER = """#ifndef WORKBENCH_HEADER
#define WORKBENCH_HEADER
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long uint64_t; typedef unsigned long uintptr_t;
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-07f
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define M_PI 3.14159265358979323846
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FFFFFFF)
#endif
"""


@dataclass(frozen=True)
class Compiled:
    code: bytes
    symbol: bytes


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:
        raise Unsupported(f"NVRTC did not load ({error}). {HOW_TO_GET}") from None
    return nvrtc


@cache
def _folders() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    return [f"-I{x}" for x in map(find_nvidia_header_directory, ("cudart", "cccl")) if x]


def compiled(source: Source, architecture: str) -> Kernel:
    """A file with host code builds too: that is left out, and so are the headers that only it needs."""
    files = saved(c_text.included(source.text, source.flags))
    own = c_text.without(source.text, _is_the_hosts)
    texts = "".join([source.text, *(Path(x).read_text("utf-8", "replace") for x in files)])
    headers: list[str] = []
    while True:
        try:
            return replace(_compiled(replace(source, text=own), architecture, headers), files=files)
        except Crashed as crash:
            missing = next(iter(_MISSING.findall(crash.log)), None)
            if missing in ("cuda_fp16.h", "cuda_bf16.h"):
                raise Unsupported(f"{missing} was not found. {HOW_TO_GET}") from None
            is_standard = missing and "." not in missing.removesuffix(".h") and "/" not in missing
            if (
                not missing
                or missing in headers
                or not (f"<{missing}>" in texts or (is_standard and missing not in texts))
            ):
                raise
            headers.append(missing)


def _is_the_hosts(function: c_text.Definition) -> bool:
    """Unless a macro, which is in capitals, may say otherwise."""
    head = function.head[: function.head.rindex(function.name)]
    return not re.search(
        r"__(?:device|global)__|\bconstexpr\b|\b_*[A-Z][A-Z_]{2,}\b", head + " " + function.name
    )


def _compiled(source: Source, architecture: str, headers: list[str]) -> Kernel:
    nvrtc, name = _nvrtc(), source.function
    flags = [*source.flags, *_folders(), "-lineinfo", "-default-device"]
    if not any(each.startswith(("-arch", "--gpu-architecture")) for each in flags):
        flags.append(f"-arch={architecture}")
    text, file = (source.numbered + _TRAITS).encode(), os.fsencode(source.file)
    stand_ins = [_HEADER.encode()] * len(headers), [each.encode() for each in headers]
    _, program = nvrtc.nvrtcCreateProgram(text, file, len(headers), *stand_ins)
    try:
        asked = [
            f"&{name}".encode(),
            f"&wb_traits<decltype(wb_of(&{name}))>".encode(),
        ]
        for each in asked:
            nvrtc.nvrtcAddNameExpression(program, each)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
        if status:
            log = _fetched(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise Crashed(
                DID_NOT_BUILD, re.sub(r"^(\S.*?)\((\d+)\): ", r"\1:\2: ", log.strip(), flags=re.M)
            )
        symbol, traits = (bytes(nvrtc.nvrtcGetLoweredName(program, each)[1]) for each in asked)
        code = _fetched(program, "CUBIN") or _fetched(program, "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    numbers = map(int, re.findall(rb"Li(\d+)E", traits))
    parameters = [_parameter(f"argument {i} of {name}", n) for i, n in enumerate(numbers)]
    return Kernel(name, Compiled(code, symbol), parameters)


def _fetched(program: Any, what: str) -> bytes:
    room = bytearray(getattr(_nvrtc(), f"nvrtcGet{what}Size")(program)[1])
    if room:
        getattr(_nvrtc(), f"nvrtcGet{what}")(program, room)
    return bytes(room)


def _parameter(what: str, number: int) -> Parameter:
    nbytes, is_pointer, place = number // 1000, number // 100 % 10, number % 100
    name, dtype, lanes = _TYPES[place - 1] if place else ("a type of its own", None, 1)
    text, kind = f"{what} is {name}{'*' * is_pointer}", "pointer" if is_pointer else "value"
    return Parameter(text, kind, np.dtype(dtype) if dtype else None, lanes, nbytes)
