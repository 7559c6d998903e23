"""This machine's processor as a device. A kernel works in the host's own buffers."""

import ctypes
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.devices.c_compiler import ENTRY, Compiler, Library, features
from workbench.backends.devices.device import Device, Kernel, Memory, Source
from workbench.backends.devices.parameters import Number
from workbench.errors import Crashed, Unsupported
from workbench.tensors.buffer import Buffer

_HOW_TO_GET = "On Debian or Ubuntu: `apt install g++`. CC and CXX name another."
_MACHINES = {"x86_64": "x64", "aarch64": "AArch64"}
_loaded: set[str] = set()


def processor() -> "Processor":
    return _processor(os.environ.get("CC") or "cc", os.environ.get("CXX") or "c++")


@cache
def _processor(c: str, cpp: str) -> "Processor":
    machine = _MACHINES.get(platform.machine())
    return Processor(Compiler(c, cpp, "-march=native", machine, _HOW_TO_GET))


class Processor(Device):
    is_fenced = True

    def __init__(self, compiler: Compiler) -> None:
        super().__init__()
        self.compiler = compiler

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        try:
            return f"{platform.machine()}, {self.compiler.version()}"
        except Unsupported:  # a built library needs none
            return platform.machine()

    def allocate(self, buffer: Buffer, cleanup: ExitStack) -> Memory:
        return Memory(buffer.given.ctypes.data)

    def read(self, buffer: Buffer, memory: Memory) -> None:
        pass

    def build(self, source: Source) -> Kernel:
        kernel = self.compiler.built(source)
        if chosen := tuple(each for each in source.flags if each.startswith("-m")):
            command = tuple(self.compiler.command("c"))
            own = features((*command, self.compiler.architecture))
            if lacking := features((*command, *chosen)) - own:
                raise Unsupported(f"this processor lacks {', '.join(sorted(lacking))}")
        with on_disk(kernel.handle) as path, _float_modes_kept():
            try:
                library = ctypes.CDLL(path)
                symbol = library[ENTRY if kernel.handle.content else kernel.name]
            except (OSError, AttributeError) as error:
                raise Crashed("The kernel could not be loaded.", str(error)) from None
        address: Any = ctypes.cast(symbol, ctypes.c_void_p).value
        if kernel.handle.content:
            address = ctypes.c_void_p.from_address(address).value
        return replace(kernel, handle=address)

    def launch(self, kernel: Kernel, values: Sequence[Any], sizes: Mapping[str, Any]) -> float:
        words = [as_word(each) for each in values]
        types = [ctypes.c_double if is_float else ctypes.c_uint64 for is_float, _ in words]
        arguments = [t.from_buffer_copy(word) for t, (_, word) in zip(types, words, strict=True)]
        function = ctypes.CFUNCTYPE(None, *types)(kernel.handle)
        with _float_modes_kept():
            start = time.perf_counter()
            function(*arguments)
            return time.perf_counter() - start


def as_word(value: Number | int | None) -> tuple[bool, bytes]:
    """Whether it goes in a float register, and its 8 bytes. A narrower float takes the low ones."""
    if not isinstance(value, bytes):
        return False, np.uint64(value or 0).tobytes()
    if value.dtype is not None and value.dtype.kind == "i":
        return False, np.frombuffer(value, value.dtype).astype(np.int64).tobytes()
    return value.dtype is not None and value.dtype.kind != "u", value.ljust(8, b"\0")


@contextmanager
def on_disk(library: Library) -> Iterator[str]:
    """A path that has not been loaded before: the loader would give the old library again."""
    if library.content is None and library.path not in _loaded:
        _loaded.add(library.path)
        yield library.path
        return
    with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
        path = Path(folder, "kernel.so")
        if library.content is None:
            shutil.copy(library.path, path)
        else:
            path.write_bytes(library.content)
        yield str(path)


@contextmanager
def _float_modes_kept() -> Iterator[None]:
    """-ffast-math, or a kernel, may turn subnormals off, which must not reach the next kernel."""
    maths, modes = _maths(), ctypes.create_string_buffer(256)
    maths.fegetenv(modes)
    try:
        yield
    finally:
        maths.fesetenv(modes)


@cache
def _maths() -> ctypes.CDLL:
    return ctypes.CDLL(None)  # Python itself is linked to libm
