"""A user's OpenCL kernel."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from workbench.backends.base import Backend, Job, Result, variable_name
from workbench.backends.opencl import OpenCL, launch_arguments, numbered, program
from workbench.backends.opencl_device import Device, pyopencl
from workbench.backends.user_kernel import (
    Call,
    Local,
    built_in_launches,
    check_functions,
    own_arguments,
)
from workbench.backends.worker import running
from workbench.errors import Crashed, require
from workbench.tensors.buffer import Buffer

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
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
                values = [_argument(each, memory) for each in arguments]
                seconds = self._enqueue(
                    device, numbered(self.text), call, values, (call.y.size, call.y.blocks)
                )
            return run.result(ran, seconds)
        run, call, replaced = built_in_launches(
            job, self.entry or "".join(_names(self.text)[:1]), self.weights
        )
        with device.holding(run.buffers) as memory:
            for launch in run.launches:
                if launch.kernel == replaced:
                    source, values = (
                        program(launch, job, self.text),
                        launch_arguments(launch, memory),
                    )
                    seconds += self._enqueue(
                        device, source, call, values, launch.work, launch.local
                    )
                else:
                    seconds += self.launch(device, launch, memory, job)
        return run.result(ran, seconds)

    def _enqueue(
        self,
        device: Device,
        source: str,
        call: Call,
        values: list[Any],
        work: Any,
        local: Any = None,
    ) -> float:
        options = call.evaluated(self.build_options)
        kernels = device.build(source, (options,) if isinstance(options, str) else tuple(options))
        if self.entry not in kernels and (self.entry or len(kernels) != 1):
            raise Crashed(
                f"name={self.entry!r} must be one of the program's kernels: {', '.join(kernels) or 'none'}."
            )
        sizes = (
            usual if given is None else tuple(map(int, np.atleast_1d(given)))
            for given, usual in (
                (call.evaluated(self.global_size), work),
                (call.evaluated(self.local_size), local),
            )
        )
        with running(self.timeout):
            return device.enqueue(kernels[self.entry or next(iter(kernels))], values, *sizes)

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
