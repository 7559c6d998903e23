"""A user's OpenCL kernel."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from workbench.backends.base import Backend, Job, Result, variable_name
from workbench.backends.builtin.opencl import OpenCL, launch_arguments, numbered, program
from workbench.backends.devices.opencl_device import Device, pyopencl
from workbench.backends.process.worker import running
from workbench.backends.user.call import (
    Call,
    Local,
    built_in_launches,
    check_functions,
    own_arguments,
)
from workbench.errors import Crashed, Unsupported, require
from workbench.tensors.buffer import Buffer
from workbench.tensors.placement import Placement

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_VECTOR_POINTER = re.compile(r"\b(?:float|half)(4|8|16)\s*\*")
_FLOATS = {"float": "float32", "half": "float16"}
_KERNEL = re.compile(r"\b(?:__)?kernel\b[^;{]*?\bvoid\s+(\w+)\s*\(")


@dataclass(frozen=True, kw_only=True, eq=False)
class OpenCLKernel(OpenCL):
    isolate: bool = True
    text: str
    entry: str | None  # None for the program's only kernel
    args: Callable[[Call], Sequence[Any]] | None
    weights: Any
    global_size: Any
    local_size: Any
    build_options: Any
    built_in: ClassVar[bool] = False

    __eq__, __hash__ = object.__eq__, object.__hash__

    def functions(self) -> tuple[Any, ...]:
        return self.args, self.weights, self.global_size, self.local_size, self.build_options

    def execute(self, job: Job) -> Result:
        device = self.opened(job)
        ran, seconds = self.ran(job), 0.0
        if self.args is not None:
            run, call, arguments = own_arguments(job, self.args, self.weights)
            with device.holding(run.buffers) as memory:
                try:
                    kernel = self._built(device, numbered(self.text), call, "-cl-kernel-arg-info")
                    _check_types(kernel, arguments)
                except Crashed:  # with that option, NVIDIA cannot build a kernel of no arguments
                    kernel = self._built(device, numbered(self.text), call)
                values = [_argument(each, memory) for each in arguments]
                seconds = self._enqueue(device, kernel, call, values, (call.y.size, call.y.blocks))
            return run.result(ran, seconds)
        run, call, replaced = built_in_launches(
            job, self.entry or "".join(_names(self.text)[:1]), self.weights
        )
        with device.holding(run.buffers) as memory:
            for launch in run.launches:
                if launch.kernel == replaced:
                    kernel = self._built(device, program(launch, job, self.text), call)
                    values = launch_arguments(launch, memory)
                    seconds += self._enqueue(
                        device, kernel, call, values, launch.work, launch.local
                    )
                else:
                    seconds += self.launch(device, launch, memory, job)
        return run.result(ran, seconds)

    def _built(self, device: Device, source: str, call: Call, *ours: str) -> Any:
        options = call.evaluated(self.build_options)
        kernels = device.build(
            source, (*ours, *([options] if isinstance(options, str) else options))
        )
        if self.entry not in kernels and (self.entry or len(kernels) != 1):
            raise Crashed(
                f"name={self.entry!r} must be one of the program's kernels: {', '.join(kernels) or 'none'}."
            )
        return kernels[self.entry or next(iter(kernels))]

    def _enqueue(
        self,
        device: Device,
        kernel: Any,
        call: Call,
        values: list[Any],
        work: Any,
        local: Any = None,
    ) -> float:
        sizes = (
            usual if given is None else tuple(map(int, np.atleast_1d(given)))
            for given, usual in (
                (call.evaluated(self.global_size), work),
                (call.evaluated(self.local_size), local),
            )
        )
        with running(self.timeout):
            return device.enqueue(kernel, values, *sizes)

    def advice(self, placement: Placement) -> tuple[str, ...]:
        widths = set(_VECTOR_POINTER.findall(_COMMENT.sub("", self.text)))
        packs = {str(layout.pack) for layout in (*placement.inputs, *placement.outputs)}
        if self.args is None or len(widths) != 1 or packs == widths:
            return ()
        (width,) = widths
        return (
            f"The kernel points to vectors of {width}, but here the tensors are packed by"
            f" {' and '.join(sorted(packs))}. If it is only for pack {width}, say pack={width},"
            " pad_channels=True; or call k.skip() in args.",
        )

    def source(self) -> str:
        return variable_name(self)


def opencl_kernel(
    source: str,
    name: str | None = None,
    args: Callable[[Call], Sequence[Any]] | None = None,
    weights: Callable[[Call], Any] | None = None,
    global_size: Any = None,
    local_size: Any = None,
    build_options: Any = (),
) -> Backend:
    """A back end that runs your OpenCL source on real packed buffers, in the worker.

    Without `args` it is called as the layer's built-in kernel is (see `kernel_source`). With `args`
    the source is built as it stands. docs/kernels.md describes the record that the functions take.
    """
    require(isinstance(source, str), f"source must be OpenCL text, not {type(source).__name__}.")
    require(isinstance(name, str | None), f"name={name!r} must be the name of a kernel function.")
    check_functions(args=args, weights=weights)
    names = _names(source)
    require(
        name or len(set(names)) < 2,
        f"The source has the kernels {', '.join(names)}: choose one with name=.",
    )
    return OpenCLKernel(
        name=f"{name or (*names, 'kernel')[0]}.cl",
        text=source.removeprefix("\ufeff"),
        entry=name,
        args=args,
        weights=weights,
        global_size=global_size,
        local_size=local_size,
        build_options=build_options,
    )


def _names(source: str) -> list[str]:
    return _KERNEL.findall(_COMMENT.sub("", source))


def _check_types(kernel: Any, arguments: Sequence[Any]) -> None:
    """A kernel that declares floats of one size was not written for the other."""
    for index, each in enumerate(arguments[: kernel.num_args]):
        if isinstance(each, Buffer) and each.role != "scratch":
            declared = kernel.get_arg_info(index, pyopencl().kernel_arg_info.TYPE_NAME)
            wanted = _FLOATS.get(declared.rstrip("0123456789* \0"), each.layout.dtype)
            if wanted != each.layout.dtype:
                raise Unsupported(
                    f"argument {index} of {kernel.function_name} is {declared}, but {each.name}"
                    f" is {each.layout.dtype}"
                )


def _argument(value: Any, memory: Mapping[Buffer, Any]) -> Any:
    """Python's numbers go as int and float, tuples of them as vectors, and numpy's as they are."""
    if isinstance(value, Buffer):
        return memory[value]
    if isinstance(value, Local):
        return pyopencl().LocalMemory(value.nbytes)
    if isinstance(value, int | float | tuple) and not isinstance(value, np.generic):
        array = np.array(value)
        array = np.resize(array, 4) if array.size == 3 else array  # a 3-vector takes the room of 4
        return array.astype(np.float32 if array.dtype.kind == "f" else np.int32).tobytes()
    return value
