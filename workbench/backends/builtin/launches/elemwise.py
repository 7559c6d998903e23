"""Layers whose inputs broadcast. Nothing is copied: the kernel walks each input where it lies."""

import math
from collections.abc import Sequence

import numpy as np

from workbench.backends.builtin.launches import cpu, gpu
from workbench.backends.builtin.run import Run
from workbench.layers.families.elemwise import binary_operation, ncnn_aligned, numpy_aligned
from workbench.layers.record import Shapes
from workbench.numerics.arrays import Shape
from workbench.numerics.formats import FORMATS
from workbench.tensors.buffer import Buffer
from workbench.tensors.layout import Layout

_OPERANDS = "abcd"
_AXES = 8  # the room in the kernel's parameters; more axes than this need a build of their own
_LOAD, _SPLAT, _GATHER = 1, 2, 3  # how the kernel gets a pack of an operand


def elemwise(
    run: Run, operation: str, operands: Sequence[Buffer], y: Buffer, aligned: Shapes | None = None
) -> None:
    """`aligned` has the operands' shapes at y's rank. By default they line up as in numpy."""
    if cpu.streamed(run, operation, operands, y) or gpu.streamed(run, operation, operands, y):
        return
    aligned = aligned or numpy_aligned([*(x.layout.shape for x in operands), y.layout.shape])[:-1]
    # The operation ignores the operands that it does not have.
    pairs = [*zip(operands, aligned, strict=True), *[(operands[0], aligned[0])] * 3][:4]
    channel_steps, *steps = zip(*(_steps(x.layout, shape) for x, shape in pairs), strict=True)
    axes = _merged(y.layout.shape[1:], steps)
    padded = axes + [(1, (0,) * len(pairs))] * (_AXES - len(axes))
    run.launch(
        "elemwise",
        {**{name: x for name, (x, _) in zip(_OPERANDS, pairs, strict=True)}, "y": y},
        operation=operation,
        integer=y.layout.dtype not in FORMATS,
        access=tuple(_access(x.layout, shape, y.layout) for x, shape in pairs),
        channel_steps=channel_steps,
        axes=len(axes),
        lengths=tuple(length for length, _ in padded),
        steps=tuple(step for _, each in padded for step in each),
    )


def _steps(layout: Layout, aligned: Shape) -> list[int]:
    """How far the operand's flat index moves along each axis of the output."""
    shape = layout.shape
    strides = layout.strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    moving = (stride for stride, length in zip(strides, shape, strict=True) if length > 1)
    return [next(moving) if length > 1 else 0 for length in aligned]


def _merged(lengths: Shape, steps: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """Lengths and steps, innermost first. Axes that every operand walks as one become one."""
    axes: list[tuple[int, Shape]] = []
    for length, outer in zip(lengths[::-1], steps[::-1], strict=True):
        if axes and outer == tuple(step * axes[-1][0] for step in axes[-1][1]):
            axes[-1] = (axes[-1][0] * length, axes[-1][1])
        elif length > 1:
            axes.append((length, outer))
    return axes


def _access(x: Layout, aligned: Shape, y: Layout) -> int:
    if not x.strides and x.pack == y.pack and x.channels == aligned[0] == y.channels:
        return _LOAD
    return _SPLAT if aligned[0] == 1 else _GATHER


def _number(run: Run, value: float, dtype: str = "float32") -> Buffer:
    return run.constant("a parameter", np.array([value]), dtype=dtype)


def _elemwise(run: Run) -> None:
    operands = list(run.inputs)
    if run.p.mode == "RMULH":  # kernels compute in int32, so they are told the type's digits
        operands.append(_number(run, np.iinfo(run.case.dtype).bits - 1, "int32"))
    elemwise(run, run.p.mode.lower(), operands, run.y)


def _binary(run: Run) -> None:
    operation, order = binary_operation(run.p)
    operands = [run.x, _number(run, run.p.b) if run.p.with_scalar else run.inputs[1]][::order]
    elemwise(run, operation, operands, run.y, ncnn_aligned([x.layout.shape for x in operands]))


def _eltwise(run: Run) -> None:
    """Each launch takes one more input into the running result."""
    layout, coeffs = run.y.layout, [_number(run, value) for value in run.p.coeffs]
    result, count = run.x, len(run.inputs)
    for i, x in enumerate(run.inputs[1:], 1):
        y = run.y if i == count - 1 else run.scratch(layout.shape, pack=layout.pack)
        if not coeffs:
            elemwise(run, ("mul", "add", "max")[run.p.op_type], [result, x], y)
        elif i == 1:
            elemwise(run, "fuse_mul_add4", [result, coeffs[0], x, coeffs[1]], y)
        else:
            elemwise(run, "fuse_mul_add3", [x, coeffs[i], result], y)
        result = y


LAUNCHES = {"Elemwise": _elemwise, "BinaryOp": _binary, "Eltwise": _eltwise}
