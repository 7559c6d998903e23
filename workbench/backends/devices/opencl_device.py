"""An OpenCL device: building for it, launching on it, and moving guarded buffers to it and back."""

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.base import Target
from workbench.backends.devices import c_text
from workbench.backends.devices.device import (
    DID_NOT_BUILD,
    Device,
    Kernel,
    Memory,
    Source,
    check_count,
    saved,
)
from workbench.backends.devices.opencl_driver import HOW_TO_GET_ONE, all_devices, pyopencl
from workbench.backends.devices.opencl_parameters import parameter
from workbench.backends.devices.opencl_text import FIRST_LINE, buildable, renumbered
from workbench.backends.devices.parameters import Local
from workbench.backends.devices.pocl_header import with_short_header
from workbench.backends.devices.work_sizes import misfit
from workbench.backends.process.serving import in_worker, uncounted
from workbench.errors import Crashed, Unsupported, memory_limit
from workbench.tensors.buffer import Buffer

_TRIAL = "__kernel void trial(__global int *y) { y[0] = 1; }"
CHANNEL_TYPES = {
    "float32": "FLOAT",
    "float16": "HALF_FLOAT",
    "bfloat16": "UNSIGNED_INT16",  # images have no such type, so they hold its bits
    "int32": "SIGNED_INT32",
    "int16": "SIGNED_INT16",
    "int8": "SIGNED_INT8",
    "uint8": "UNSIGNED_INT8",
}
_DRIVER = ", driver "  # in an opened device's name, which must find that device again


@cache
def find_device(wanted: str | None) -> "OpenCLDevice":
    """The first device whose name, with its platform's, contains `wanted`."""
    devices, part = all_devices(), (wanted or "").partition(_DRIVER)[0]
    if not devices:
        raise Unsupported(f"there is no OpenCL device. {HOW_TO_GET_ONE}")
    for name in sorted(devices, key=lambda name: name != part):
        if part.lower() in name.lower():
            return _opened(name)
    raise Unsupported(f"no OpenCL device matches {wanted!r}. There are: {', '.join(devices)}.")


@cache
def _opened(name: str) -> "OpenCLDevice":
    """It first runs a kernel that cannot be wrong, so that no other is blamed for a broken driver."""
    try:
        device = OpenCLDevice(name, all_devices()[name])
        device.answers(device.program(_TRIAL)["trial"], 1)
    except (Crashed, pyopencl().Error) as error:
        reason = f"{error.cause} {error.log}" if isinstance(error, Crashed) else error
        raise Unsupported(
            f"the OpenCL driver of {name} cannot run even a kernel of one line.{memory_limit()}"
            f" {HOW_TO_GET_ONE} It said: {reason}"
        ) from None
    return device


def chosen(kernels: Mapping[str, Any], entry: str | None) -> Any:
    if entry not in kernels and (entry or len(kernels) != 1):
        raise Crashed(
            f"name={entry!r} must be one of the program's kernels: {', '.join(kernels) or 'none'}."
        )
    return kernels[entry or next(iter(kernels))]


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except pyopencl().MemoryError as error:
        raise MemoryError(str(error)) from None


class OpenCLDevice(Device):
    def __init__(self, name: str, device: Any) -> None:
        super().__init__()
        cl = pyopencl()
        self.name, self.device = name + _DRIVER + device.driver_version, device
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(
            self.context, properties=cl.command_queue_properties.PROFILING_ENABLE
        )
        # Such a device works in the host's memory, so the host's guard pages guard it.
        self.shares_memory = self.is_fenced = bool(device.type & cl.device_type.CPU)
        # The kernels that are tuned for a GPU need work-groups of 256.
        is_gpu = not self.shares_memory and device.max_work_group_size >= 256
        self.target: Target = "opencl-gpu" if is_gpu else "opencl-cpu"
        self._is_pocl = self.shares_memory and "PoCL" in device.platform.version
        self._started: set[int] = set()
        self.program = lru_cache(maxsize=1024)(self._program)

    def _program(self, source: str, options: Sequence[str] = ()) -> dict[str, Any]:
        """The program's kernels, by name. pyopencl's own cache is left out: the drivers have theirs."""
        cl = pyopencl()
        if self.shares_memory and "PoCL 7." in self.device.platform.version:
            source, options = with_short_header(source, options)
        program = cl.Program(self.context, source)
        with warnings.catch_warnings(action="ignore"):
            program.get_info(cl.program_info.NUM_DEVICES)  # once it exists, it is built uncached
            try:
                program.build(["-w", *options])  # PoCL prints its warnings
            except cl.Error as error:
                log = program.get_build_info(self.device, cl.program_build_info.LOG).strip()
                log = renumbered(log, source) or str(error)
                raise Crashed(DID_NOT_BUILD, log) from None
        return {kernel.function_name: kernel for kernel in program.all_kernels()}

    def build(self, source: Source) -> Kernel:
        flags = ("-cl-kernel-arg-info", *source.flags)
        files = saved(c_text.included(source.text, source.flags))
        headers = [Path(each).read_text("utf-8", "replace") for each in files]
        words = " ".join([source.text, *flags, *headers])
        # The drivers' caches, and ours, must see that an included file has changed.
        stamp = f"// {sum(files.values())}\n" if files else ""
        text = stamp + FIRST_LINE + source.text
        text = buildable(text, source.entry, flags, words, self.device, self.program)
        kernel = chosen(self.program(text, flags), source.entry)

        def ask(probe: str) -> list[int]:
            return self.answers(self.program(probe, flags)["probe_of_type"], 3)

        parameters = [parameter(kernel, i, text, words, ask) for i in range(kernel.num_args)]
        return Kernel(kernel.function_name, kernel, parameters, files)

    def allocate(self, buffer: Buffer, cleanup: ExitStack) -> Memory:
        cl = pyopencl()
        flags = cl.mem_flags.USE_HOST_PTR if self.shares_memory else cl.mem_flags.COPY_HOST_PTR
        cleanup.callback(self._finish)
        with _memory_errors():
            if buffer.texels:
                image = self._image(buffer, flags)
                return Memory(image, image)
            whole = cl.Buffer(self.context, flags, hostbuf=self._host(buffer))
            if self.shares_memory:
                return Memory(whole, whole)
            return Memory(whole.get_sub_region(buffer.origin, buffer.given.nbytes), whole)

    def read(self, buffer: Buffer, memory: Memory) -> None:
        box = {"origin": (0, 0), "region": buffer.texels} if buffer.texels else {}
        with _memory_errors():
            pyopencl().enqueue_copy(self.queue, self._host(buffer), memory.whole, **box)

    def launch(self, kernel: Kernel, values: Sequence[Any], sizes: Mapping[str, Any]) -> float:
        values = [pyopencl().LocalMemory(x.nbytes) if isinstance(x, Local) else x for x in values]
        return self.enqueue(kernel.handle, values, sizes["global_size"], sizes["local_size"])

    def _host(self, buffer: Buffer) -> Any:
        return buffer.given if self.shares_memory or buffer.texels else buffer.whole

    def _image(self, buffer: Buffer, flags: int) -> Any:
        cl, dtype = pyopencl(), buffer.layout.dtype
        if not self.device.image_support or dtype not in CHANNEL_TYPES:
            raise Unsupported(f"{self.name} has no images of {dtype}")
        most = (self.device.image2d_max_width, self.device.image2d_max_height)
        if any(n > limit for n, limit in zip(buffer.texels or (), most, strict=True)):
            raise Unsupported(f"an image of {buffer.texels} texels is over this device's {most}")
        format = cl.ImageFormat(
            cl.channel_order.RGBA, getattr(cl.channel_type, CHANNEL_TYPES[dtype])
        )
        return cl.create_image(self.context, flags, format, buffer.texels, hostbuf=buffer.given)

    def _finish(self) -> None:
        with suppress(pyopencl().Error):  # after a kernel's fault, it would hide the cause
            self.queue.finish()

    def answers(self, kernel: Any, count: int) -> list[int]:
        """The ints that one work-item writes to its only argument."""
        cl, values = pyopencl(), np.zeros(count, np.int32)
        buffer = cl.Buffer(self.context, cl.mem_flags.WRITE_ONLY, values.nbytes)
        self.enqueue(kernel, [buffer], (1,), None)
        cl.enqueue_copy(self.queue, values, buffer)
        return values.tolist()

    def enqueue(self, kernel: Any, arguments: Sequence[Any], work: Any, local: Any) -> float:
        """Run a kernel to its end, and give the seconds that it took."""
        cl = pyopencl()
        check_count(kernel.function_name, kernel.num_args, len(arguments))
        info = cl.kernel_work_group_info
        wanted = max(
            kernel.get_work_group_info(info.LOCAL_MEM_SIZE, self.device),
            sum(each.size for each in arguments if isinstance(each, cl.LocalMemory)),
        )
        if wanted > self.device.local_mem_size:  # PoCL would not say so
            raise Crashed(
                f"{kernel.function_name} needs {wanted:,} bytes of local memory, but this device"
                f" has {self.device.local_mem_size:,}."
            )
        for index, argument in enumerate(arguments):
            try:
                kernel.set_arg(index, argument)
            except cl.Error as error:
                raise Crashed(
                    f"Argument {index} of {kernel.function_name} has the wrong type: {error}"
                ) from None
        try:
            event = cl.enqueue_nd_range_kernel(self.queue, kernel, work, local)
        except (cl.Error, ValueError) as error:
            most, required = (
                kernel.get_work_group_info(each, self.device)
                for each in (info.WORK_GROUP_SIZE, info.COMPILE_WORK_GROUP_SIZE)
            )
            reason = misfit(work, local, self.device, most, tuple(required))
            if reason is None and isinstance(error, cl.MemoryError):
                raise Unsupported(f"the device has too little memory free: {error}") from None
            raise Crashed(
                reason or f"The driver refused global_size={work}, local_size={local}: {error}"
            ) from None
        try:
            self._await_start(kernel, event)
            event.wait()
        except cl.Error as error:
            raise Crashed(f"The device stopped the kernel ({error}).", bad_address=True) from None
        return (event.profile.end - event.profile.start) * 1e-9

    def _await_start(self, kernel: Any, event: Any) -> None:
        """PoCL ends a kernel's build only at its first launch, and that must not count as its time."""
        if self._is_pocl and in_worker() and kernel.int_ptr not in self._started:
            self._started.add(kernel.int_ptr)
            self.queue.flush()
            with uncounted():
                while event.command_execution_status > pyopencl().command_execution_status.RUNNING:
                    time.sleep(0.001)
