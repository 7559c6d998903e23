"""OpenCL devices: finding one, building for it, and moving guarded buffers to it and back."""

import atexit
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.base import Target
from workbench.backends.devices.pocl_header import with_short_header
from workbench.backends.devices.work_sizes import misfit
from workbench.errors import Crashed, Unsupported, memory_limit
from workbench.interrupts import held
from workbench.tensors.buffer import Buffer
from workbench.tensors.ledger import allocated

HOW_TO_GET_ONE = (
    "Install your GPU's driver, or PoCL for the CPU: `conda install -c conda-forge pocl-cpu`,"
    " or `pip install 'pyopencl[pocl]'` on Linux x86-64."
)
FIRST_LINE = '#line 1 "kernel.cl"\n'
# NVIDIA gives three lines to each step of an expansion, and PoCL names a file that is gone.
_INSIDE_OUR_MACROS = re.compile(
    r"\n<kernel>:\d+:\d+: note: expanded from .*\n.*\n.*|\nnote: \(skipping .*| <Spelling=/[^>\n]*>"
)
_TRIAL = "__kernel void trial(__global int *y) { y[0] = 1; }"
_DRIVER = ", driver "  # in an opened device's name, which must find that device again


@cache
def pyopencl() -> Any:
    # Otherwise PoCL compiles again for every work-group size.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    # Its caches save us nothing, and fail where the home folder is read-only or damaged.
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    _give_pocl_a_cache()
    try:
        import pyopencl
    except Exception as error:
        raise Unsupported(f"pyopencl did not load ({error}). {HOW_TO_GET_ONE}") from error
    return pyopencl


def _give_pocl_a_cache() -> None:
    """Without a folder to write to, it offers no device."""
    caches = os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME", "/tmp"), ".cache")
    usual = Path(os.environ.get("POCL_CACHE_DIR") or Path(caches, "pocl", "kcache"))
    try:
        usual.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=usual, buffering=0) as file:
            file.write(b"The disk may be full.")
    except OSError:
        with suppress(OSError):
            folder = os.environ["POCL_CACHE_DIR"] = tempfile.mkdtemp(prefix="workbench-pocl-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)


@cache
@held()  # the driver's threads start here, and an interrupt must not kill the linker that they run
def all_devices() -> dict[str, Any]:
    """By name, GPUs first. Oclgrind is a simulator, so it comes last."""
    cl, found = pyopencl(), []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return {}
    for platform in platforms:
        try:
            found += platform.get_devices()
        except cl.Error:  # a driver whose hardware is absent
            continue
    found.sort(key=lambda d: ("Oclgrind" in d.name, not d.type & cl.device_type.GPU))
    named: dict[str, Any] = {}
    for device in found:
        name = f"{device.name.strip()} ({device.platform.name.strip()})"
        named[f"{name} #{len(named)}" if name in named else name] = device
    return named


@cache
def find_device(wanted: str | None) -> "Device":
    """The first device whose name, with its platform's, contains `wanted`."""
    devices, part = all_devices(), (wanted or "").partition(_DRIVER)[0]
    if not devices:
        raise Unsupported(f"there is no OpenCL device. {HOW_TO_GET_ONE}")
    for name in sorted(devices, key=lambda name: name != part):
        if part.lower() in name.lower():
            return _opened(name)
    raise Unsupported(f"no OpenCL device matches {wanted!r}. There are: {', '.join(devices)}.")


@cache
def _opened(name: str) -> "Device":
    """It first runs a kernel that cannot be wrong, so that no other is blamed for a broken driver."""
    try:
        device = Device(name, all_devices()[name])
        device.answers(device.build(_TRIAL)["trial"], 1)
    except (Crashed, pyopencl().Error) as error:
        reason = f"{error.cause} {error.log}" if isinstance(error, Crashed) else error
        raise Unsupported(
            f"the OpenCL driver of {name} cannot run even a kernel of one line.{memory_limit()}"
            f" {HOW_TO_GET_ONE} It said: {reason}"
        ) from None
    return device


def _renumbered(log: str, source: str) -> str:
    """In terms of the user's text alone. NVIDIA ignores #line, and counts from the program's top."""
    before = source.partition(FIRST_LINE)[0].count("\n") + 1

    def place(match: re.Match[str]) -> str:
        line = int(match[1]) - before
        return f"kernel.cl:{line}:" if line > 0 else match[0]

    return _INSIDE_OUR_MACROS.sub("", re.sub(r"<kernel>:(\d+):", place, log))


class Device:
    def __init__(self, name: str, device: Any) -> None:
        cl = pyopencl()
        self.name, self.device = name + _DRIVER + device.driver_version, device
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(
            self.context, properties=cl.command_queue_properties.PROFILING_ENABLE
        )
        # Such a device works in the host's memory, so the host's guard pages guard it.
        self.shares_memory = bool(device.type & cl.device_type.CPU)
        # The kernels that are tuned for a GPU need work-groups of 256.
        is_gpu = not self.shares_memory and device.max_work_group_size >= 256
        self.target: Target = "opencl-gpu" if is_gpu else "opencl-cpu"
        self.build = lru_cache(maxsize=1024)(self._build)

    def _build(self, source: str, options: Sequence[str] = ()) -> dict[str, Any]:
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
                log = _renumbered(log, source) or str(error)
                raise Crashed("The kernel did not build.", log) from None
        return {kernel.function_name: kernel for kernel in program.all_kernels()}

    @contextmanager
    def holding(self, buffers: Iterable[Buffer]) -> Iterator[dict[Buffer, Any]]:
        """Device memory for each buffer. Afterwards the host has what the kernels left, guards too."""
        cl, wholes, parts = pyopencl(), {}, {}
        flags = cl.mem_flags.USE_HOST_PTR if self.shares_memory else cl.mem_flags.COPY_HOST_PTR

        def host(buffer: Buffer) -> Any:
            body = buffer.whole[buffer.start :][: buffer.data.nbytes]
            return body if self.shares_memory else buffer.whole

        try:
            for buffer in buffers:
                whole = wholes[buffer] = allocated(
                    f"{buffer.name} on the device",
                    lambda buffer=buffer: cl.Buffer(self.context, flags, hostbuf=host(buffer)),  # type: ignore[misc]
                )
                parts[buffer] = (
                    whole
                    if self.shares_memory
                    else whole.get_sub_region(buffer.start, buffer.data.nbytes)
                )
            yield parts
            for buffer, whole in wholes.items():
                cl.enqueue_copy(self.queue, host(buffer), whole, is_blocking=False)
            self.queue.finish()
        except cl.MemoryError as error:
            raise MemoryError(str(error)) from None
        finally:
            with suppress(cl.Error):  # after a kernel's fault, it would hide the cause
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
        if len(arguments) != kernel.num_args:
            raise Crashed(
                f"{kernel.function_name} takes {kernel.num_args} arguments, but was given"
                f" {len(arguments)}. args= says what to pass, as in args=lambda k: [k.x, k.y, k.x.size]."
            )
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
            event.wait()
        except cl.Error as error:
            raise Crashed(f"The device stopped the kernel ({error}).", bad_address=True) from None
        return (event.profile.end - event.profile.start) * 1e-9
