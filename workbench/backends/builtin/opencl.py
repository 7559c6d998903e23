"""The OpenCL back end: puts a launch's constants before its kernel, builds it and runs it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, ClassVar

import numpy as np

from workbench.backends.base import Backend, Job, Result
from workbench.backends.builtin.planning import plan
from workbench.backends.builtin.run import Launch, Run, dimensions
from workbench.backends.devices.opencl_device import OpenCLDevice, find_device
from workbench.backends.devices.opencl_text import FIRST_LINE
from workbench.backends.process.serving import running
from workbench.errors import Unsupported
from workbench.tensors.buffer import Buffer


@dataclass(frozen=True, kw_only=True)
class OpenCL(Backend):
    name: str = "opencl"
    isolate: bool = False
    device: str | None = None
    built_in: ClassVar[bool] = True
    guarded: ClassVar[bool] = True

    def execute(self, job: Job) -> Result:
        device = self.opened(job)
        ran, run = self.ran(job), Run(job, target=device.target)
        plan(run)
        with device.holding(run.buffers) as memory:
            seconds = sum(self.launch(device, each, memory, job) for each in run.launches)
        return run.result(ran, seconds)

    def device_name(self) -> str:
        return find_device(self.device).name

    def opened(self, job: Job) -> OpenCLDevice:
        if job.options.threads != 1:
            raise Unsupported("an OpenCL device chooses its own threads")
        return find_device(self.device)

    def launch(
        self, device: OpenCLDevice, launch: Launch, memory: Mapping[Buffer, Any], job: Job
    ) -> float:
        source = program(launch, job, kernel_file(launch.kernel))
        kernel = device.program(source)[launch.kernel.removeprefix("gpu/")]
        with running(self.timeout):
            return device.enqueue(
                kernel, launch_arguments(launch, memory), launch.work, launch.local
            )

    def source(self) -> str:
        return f'wb.backend("opencl", device={self.device!r})' if self.device else '"opencl"'


@cache
def kernel_file(name: str) -> str:
    """With its #include lines filled in, since not every driver can be given a folder to search."""
    text = (files("workbench.kernels") / "opencl" / f"{name}.cl").read_text("utf-8")
    return re.sub(r'#include "(.*)\.cl"', lambda line: kernel_file(line[1]), text)


def numbered(source: str) -> str:
    """So that the compiler's log has the line numbers that the author sees."""
    return FIRST_LINE + source


def program(launch: Launch, job: Job, source: str) -> str:
    narrows = any(b.layout.dtype in ("float16", "bfloat16") for b in launch.buffers.values())
    constants: dict[str, Any] = {
        "PACK": launch.pack,
        "INTEGER": int(launch.arithmetic == "int"),
        "HALF": int(launch.arithmetic == "half"),
        "ROUNDING": (job.placement.rounding if narrows else "nearest").upper(),
        **(launch.constants or {}),
    }
    for name, buffer in launch.buffers.items():
        literal = f"((Shape){{{', '.join(map(str, dimensions(buffer.layout)))}}})"
        constants[f"{name}_format"] = buffer.layout.dtype.replace("bool", "bool8")
        constants[f"{name}_shape"] = literal if job.options.shape_hint else f"{name}_given"
    if launch.operation:
        constants["OPERATION"] = f"op_{launch.operation}"
    parts = [f"#define {name} {value}" for name, value in constants.items()]
    parts += [_struct(launch.scalars.dtype), kernel_file("common")]
    if launch.operation:
        parts.append(kernel_file("operations"))
    return "\n".join([*parts, numbered(source)])


def launch_arguments(launch: Launch, memory: Mapping[Buffer, Any]) -> list[Any]:
    arguments = []
    for buffer in launch.buffers.values():
        arguments += [memory[buffer], np.array(dimensions(buffer.layout), np.int32).tobytes()]
    return [*arguments, launch.scalars.tobytes()]


@cache
def _struct(dtype: np.dtype[Any]) -> str:
    def member(name: str) -> str:
        kind = "float" if dtype[name].base.kind == "f" else "int"
        return f"{kind} {name}{''.join(f'[{n}]' for n in dtype[name].shape)};"

    return f"typedef struct {{ {' '.join(map(member, dtype.names or ()))} }} Params;"
