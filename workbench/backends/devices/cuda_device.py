"""NVIDIA's GPUs, through the driver's own interface."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from workbench.backends.devices.device import Device, Kernel, Memory, Source
from workbench.backends.devices.nvrtc import HOW_TO_GET, compiled
from workbench.backends.process.serving import retire
from workbench.errors import Crashed, Unsupported
from workbench.tensors.buffer import Buffer

# Set under compute-sanitizer, which would take the guards for part of the buffer.
WITHOUT_GUARDS = "WORKBENCH_CUDA_WITHOUT_GUARDS"
_BAD_ADDRESSES = ("ILLEGAL_ADDRESS", "INVALID_ADDRESS_SPACE")
_USUAL_SHARED = 48 << 10  # bytes; a kernel must ask for more


class _Refused(Exception):
    """The driver's name for what went wrong."""


@cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except Exception as error:
        raise Unsupported(
            f"CUDA did not load ({str(error).splitlines()[0]}). {HOW_TO_GET}"
        ) from None
    if status:
        raise Unsupported(f"there is no CUDA device ({status.name}). {HOW_TO_GET}")
    return driver


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError("the GPU's memory is full")
    if status:
        raise _Refused(status.name.removeprefix("CUDA_ERROR_"))
    return results[0] if results else None


@cache
def cuda_device(wanted: str | None) -> "CUDADevice":
    """The first whose name, such as "cuda:0 NVIDIA H100", contains `wanted`."""
    handles = [_call("cuDeviceGet", i) for i in range(_call("cuDeviceGetCount"))]
    own = (_call("cuDeviceGetName", 128, each).partition(b"\0")[0].decode() for each in handles)
    names = [f"cuda:{i} {name}" for i, name in enumerate(own)]
    for name, handle in zip(names, handles, strict=True):
        if (wanted or "").lower() in name.lower():
            return CUDADevice(name, handle)
    raise Unsupported(f"no CUDA device matches {wanted!r}. There are: {', '.join(names)}.")


class CUDADevice(Device):
    def __init__(self, name: str, handle: Any) -> None:
        super().__init__()
        self.name, self._handle, self._is_spent = name, handle, False
        self._context = _call("cuDevicePrimaryCtxRetain", handle)

    def allocate(self, buffer: Buffer, cleanup: ExitStack) -> Memory:
        self._enter()
        host = _host(buffer)
        address = _call("cuMemAlloc", host.nbytes)
        cleanup.callback(_driver().cuMemFree, address)
        _call("cuMemcpyHtoD", address, host.ctypes.data, host.nbytes)
        return Memory(int(address) + buffer.given.ctypes.data - host.ctypes.data, address)

    def read(self, buffer: Buffer, memory: Memory) -> None:
        _call("cuMemcpyDtoH", _host(buffer).ctypes.data, memory.whole, _host(buffer).nbytes)

    def build(self, source: Source) -> Kernel:
        self._enter()
        major, minor = (self._limit(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        kernel = compiled(source, f"sm_{major}{minor}")
        code = np.frombuffer(kernel.handle.code, np.uint8)
        try:
            module = _call("cuModuleLoadData", code.ctypes.data)
        except _Refused as error:
            raise Unsupported(f"the driver cannot load what NVRTC built ({error})") from None
        return replace(kernel, handle=_call("cuModuleGetFunction", module, kernel.handle.symbol))

    def launch(self, kernel: Kernel, values: Sequence[Any], sizes: Mapping[str, Any]) -> float:
        grid, block = ((*sizes[name], 1, 1)[:3] for name in ("grid", "block"))
        words = [
            np.frombuffer(x, np.uint8) if isinstance(x, bytes) else np.array([x or 0], np.uint64)
            for x in values
        ]
        pointers, shared = np.array([x.ctypes.data for x in words], np.uint64), sizes["shared"]
        with ExitStack() as cleanup:
            start, end = events = [_call("cuEventCreate", 0) for _ in range(2)]
            for each in events:
                cleanup.callback(_driver().cuEventDestroy, each)
            try:
                if shared > _USUAL_SHARED:
                    _call(
                        "cuFuncSetAttribute",
                        kernel.handle,
                        _about("MAX_DYNAMIC_SHARED_SIZE_BYTES"),
                        shared,
                    )
                _call("cuEventRecord", start, 0)
                _call(
                    "cuLaunchKernel",
                    kernel.handle,
                    *grid,
                    *block,
                    shared,
                    0,
                    pointers.ctypes.data,
                    0,
                )
            except (_Refused, OverflowError) as error:
                raise Crashed(self._misfit(kernel, sizes, error)) from None
            try:
                _call("cuEventRecord", end, 0)
                _call("cuCtxSynchronize")
            except _Refused as error:
                self._is_spent = True
                retire()
                cause = f"The device stopped the kernel ({str(error).lower().replace('_', ' ')})."
                raise Crashed(cause, bad_address=str(error) in _BAD_ADDRESSES) from None
            return _call("cuEventElapsedTime", start, end) * 1e-3

    def _enter(self) -> None:
        if self._is_spent:
            raise Unsupported(
                "after a kernel's fault, CUDA needs a new process. Leave isolate=True"
            )
        _call("cuCtxSetCurrent", self._context)

    def _limit(self, name: str) -> int:
        which = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call("cuDeviceGetAttribute", which, self._handle)

    def _misfit(self, kernel: Kernel, sizes: Mapping[str, Any], error: Exception) -> str:
        most = _call("cuFuncGetAttribute", _about("MAX_THREADS_PER_BLOCK"), kernel.handle)
        if math.prod(sizes["block"]) > most:
            return f"block={sizes['block']} has more threads than this kernel can have, {most:,}."
        for name in ("grid", "block"):
            limits = tuple(self._limit(f"MAX_{name.upper()}_DIM_{axis}") for axis in "XYZ")
            if any(n > limit for n, limit in zip(sizes[name], limits, strict=False)):
                return f"{name}={sizes[name]} is over this device's limit for each axis, {limits}."
        room = self._limit("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        room -= _call("cuFuncGetAttribute", _about("SHARED_SIZE_BYTES"), kernel.handle)
        if sizes["shared"] > room:
            return (
                f"shared={sizes['shared']:,} is more than the {room:,} bytes that a block has left."
            )
        return f"The driver refused the launch, {dict(sizes)}: {error}."


def _about(name: str) -> Any:
    return getattr(_driver().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


def _host(buffer: Buffer) -> Any:
    return buffer.given if WITHOUT_GUARDS in os.environ else buffer.whole
