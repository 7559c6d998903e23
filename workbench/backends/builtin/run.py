"""One run on packed buffers: its memory, and the kernel launches that fill its outputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from workbench.backends.base import Job, Ran, Result, Target
from workbench.backends.process.serving import in_worker
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import FORMATS
from workbench.tensors.buffer import Buffer
from workbench.tensors.layout import Layout, widened


@dataclass(frozen=True)
class Launch:
    """A call of the kernel in kernels/cpu/<kernel>.py or kernels/opencl/<kernel>.cl."""

    kernel: str
    buffers: Mapping[str, Buffer]  # in the order of the kernel's arguments
    scalars: Any  # a numpy record, which the kernel gets as `p`
    work: Shape  # OpenCL's global size; numba kernels get a range of its last axis
    pack: int  # the width of the kernel's vectors
    arithmetic: str  # "float", "half" or "int"
    operation: str | None = None  # a line of the table of pointwise operations
    local: Shape | None = None
    constants: Mapping[str, int] | None = None  # defined before an OpenCL kernel


class Run:
    """What a layer's launch function works with. It allocates, and records launches to run later.

    `target` lets it choose a tuned kernel. A user's kernel stands in for a plain one, so has none.
    """

    def __init__(
        self, job: Job, in_place: bool = True, target: Target | None = None, fenced: bool = True
    ) -> None:
        self.fenced = fenced and in_worker()
        self.job, self.case, self.p, self.target = job, job.case, job.case.params, target
        self.buffers: list[Buffer] = []
        self.launches: list[Launch] = []
        inputs, outputs = job.placement.inputs, job.placement.outputs
        in_place = in_place and job.case.record.in_place and inputs[0] == outputs[0]
        self.inputs = [
            self.allocate(f"input {i}", "in place" if in_place and i == 0 else "input", layout, x)
            for i, (layout, x) in enumerate(zip(inputs, job.case.inputs, strict=True))
        ]
        self.outputs = [
            self.x if in_place and i == 0 else self.allocate(f"output {i}", "output", layout)
            for i, layout in enumerate(outputs)
        ]

    @property
    def x(self) -> Buffer:
        return self.inputs[0]

    @property
    def y(self) -> Buffer:
        return self.outputs[0]

    def allocate(self, name: str, role: str, layout: Layout, values: Array | None = None) -> Buffer:
        self.buffers.append(Buffer(name, role, layout, self.job.fill, self.fenced, values))
        return self.buffers[-1]

    def constant(self, name: str, values: Array, pack: int = 1, dtype: str | None = None) -> Buffer:
        """Weights, packed along their first axis. Floats go in the weights' format by default."""
        if dtype is None:
            dtype = self.job.placement.weights if values.dtype.kind == "f" else values.dtype.name
        return self.allocate(name, "weight", Layout(values.shape, dtype, pack), values)

    def weight_or_zeros(self, name: str, length: int, pack: int) -> Buffer:
        return self.constant(name, self.case.weights.get(name, np.zeros(length, np.float32)), pack)

    def scratch(self, shape: Shape, dtype: str = "float32", pack: int = 1) -> Buffer:
        return self.allocate("scratch memory", "scratch", Layout(shape, dtype, pack))

    def packed(self, buffer: Buffer, pack: int) -> Buffer:
        """The buffer, or a copy of it, with this pack: a kernel's vector loads need its own."""
        layout = buffer.layout
        if layout.pack == pack:
            return buffer
        copy = self.scratch(layout.shape, layout.dtype, pack)
        self.launch("repack", {"x": buffer, "y": copy}, integer=layout.dtype not in FORMATS)
        return copy

    def launch(
        self,
        kernel: str,
        buffers: Mapping[str, Buffer],
        *,
        work: Shape | None = None,
        pack: int | None = None,
        integer: bool = False,
        operation: str | None = None,
        local: Shape | None = None,
        constants: Mapping[str, int] | None = None,
        **scalars: Any,
    ) -> None:
        """By default one work-item makes one pack of the last buffer, which is the output.

        Scalars are ints, floats or tuples of either. A name keeps its type in every launch.
        """
        output = list(buffers.values())[-1].layout
        half = self.job.placement.arithmetic == "float16"
        self.launches.append(
            Launch(
                kernel,
                buffers,
                scalar_record(scalars),
                work or (output.size, output.blocks),
                pack or output.pack,
                "int" if integer else "half" if half else "float",
                operation,
                local,
                constants,
            )
        )

    def result(self, ran: Ran, seconds: float, log: str = "") -> Result:
        outputs = self.outputs
        return Result(
            tuple(widened(y.read()) for y in outputs),
            ran,
            seconds,
            log,
            tuple(filter(None, (buffer.damage() for buffer in self.buffers))),
            tuple(y.untouched() & (y.role == "output") for y in outputs),
            self.job.fill.zero_lanes
            and any((y.layout.padding(y.data) != 0).any() for y in outputs),
        )


def dimensions(layout: Layout) -> tuple[int, ...]:
    """c, d, h, w, size, cstep, pack and blocks, as kernels see them.

    c is the outermost axis at any rank, and d, h and w are the others. A strided tensor is one row.
    """
    if layout.strides:
        layout = Layout((1, layout.nbytes // layout.elemsize), layout.dtype)
    *outer, h, w = (1, 1, *layout.shape[1:])
    return (
        layout.channels,
        math.prod(outer),
        h,
        w,
        layout.size,
        layout.cstep,
        layout.pack,
        layout.blocks,
    )


def scalar_record(scalars: Mapping[str, Any]) -> Any:
    scalars = scalars or {"unused": 0}  # C has no empty struct

    def field(name: str, value: Any) -> tuple[str, str, Shape]:
        first, shape = (value[0], (len(value),)) if isinstance(value, tuple) else (value, ())
        return name, "f4" if isinstance(first, float | np.floating) else "i4", shape

    dtype = _dtype(tuple(field(name, value) for name, value in scalars.items()))
    with np.errstate(over="ignore"):
        return np.array([tuple(scalars.values())], dtype)[0]


@cache
def _dtype(fields: tuple[tuple[str, str, Shape], ...]) -> np.dtype[Any]:
    return np.dtype(list(fields))
