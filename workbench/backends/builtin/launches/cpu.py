"""Launches of the kernels that are tuned for CPUs. Each function says whether it took the work.

They take only large work: a tuned kernel costs a build, and small cases test the plain ones.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.backends.builtin.run import Run
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FORMATS
from workbench.programs.convolution import Window
from workbench.tensors.buffer import Buffer

LARGE_SUMS = 1_000_000  # multiply-adds
LARGE_DEPTHWISE = 400_000  # MobileNet's last has 450,000
LARGE_TENSOR = 1 << 18  # elements

# As in the kernels, which cannot be imported without numba.
_TILE_BLOCKS, _DEPTHWISE_POSITIONS = 2, 7
_STREAM_WIDTH, _SHUFFLED_POSITIONS = 16, 16

_STRIP_BYTES = 128 << 10  # of the input: a part of any second-level cache
_STREAM_PIECE = 1 << 14  # elements
_SPAN = 128  # positions


def convolved(
    run: Run,
    buffers: Mapping[str, Buffer],
    geometry: Sequence[Window],
    depthwise: bool,
    **scalars: Any,
) -> bool:
    """`buffers` and `scalars` are those of the plain kernel."""
    x, weights, bias, y = buffers.values()
    large = LARGE_DEPTHWISE if depthwise else LARGE_SUMS
    if (
        run.target != "numba"
        or x.layout.dtype not in FORMATS
        or x.layout.shape[1:] != tuple(w.length for w in geometry)
        or math.prod(weights.layout.shape) * y.layout.size < large
        or (y.layout.size < _DEPTHWISE_POSITIONS if depthwise else scalars["group"] > 1)
    ):
        return False
    if depthwise and _slides(*geometry):
        run.launch("sliding_depthwise", buffers, **scalars)
        return True
    # The copy is in float32, so that each input is widened once and pad_value is not rounded.
    lengths = tuple(w.before + w.length + w.after for w in geometry)
    shape, pack = (x.layout.channels, *lengths), x.layout.pack
    origins = _grid(lengths, [np.arange(w.outputs) * w.stride for w in geometry]) * pack
    steps = _grid(lengths, [np.arange(w.kernel) * w.dilation for w in geometry]) * pack
    operands = {"x": x, "weight_data": weights, "bias_data": bias}
    if depthwise:
        operands |= {"padded": run.scratch(shape, pack=pack)} | _tables(run, origins, steps)
        run.launch("tiled_depthwise", operands | {"y": y}, **scalars)
        return True
    if shape != x.layout.shape or x.layout.dtype != "float32":
        operands["x"] = run.scratch(shape, pack=pack)
        run.launch("pad", {"x": x, "y": operands["x"]}, **scalars)
    layout = operands["x"].layout
    block, lane = np.divmod(np.arange(layout.channels), pack)
    steps = (steps[:, None] + block * layout.cstep * pack + lane).ravel()
    operands |= _tables(run, origins, steps) | {"y": y}
    strips = math.ceil(layout.nbytes / _STRIP_BYTES)
    if strips > 1:
        strips += -strips % run.job.options.threads
    pieces = strips * math.ceil(y.layout.blocks / _TILE_BLOCKS)
    run.launch("tiled_convolution", operands, work=(pieces,), strips=strips, **scalars)
    return True


def _slides(h: Window, w: Window) -> bool:
    is_usual = w.kernel == 3 and w.stride <= 2 and h.dilation == w.dilation == 1
    return is_usual and max(w.before, w.after) <= 1 and w.outputs >= _DEPTHWISE_POSITIONS


def _grid(shape: Sequence[int], indices: Sequence[Array]) -> Array:
    """The flat index of each combination of indices, one along each axis."""
    return np.ravel(np.ravel_multi_index(np.ix_(*indices), shape))


def _tables(run: Run, origins: Array, steps: Array) -> dict[str, Buffer]:
    return {
        name: run.constant(f"the windows' {name}", table, dtype="int32")
        for name, table in (("origins", origins), ("steps", steps))
    }


def streamed(
    run: Run,
    operation: str,
    operands: Sequence[Buffer],
    y: Buffer,
    alpha: float = 0.0,
    beta: float = 0.0,
) -> bool:
    """Two operands, or one and the parameters."""
    layout = y.layout
    if len(operands) > 2 or not _large_and_alike(run, [*operands, y]):
        return False
    if any(x.layout.pack != layout.pack for x in operands):
        return False
    has_gaps = any(each.layout.cstep > layout.size for each in (*operands, y))
    rows = layout.blocks if has_gaps else 1
    length = math.prod(layout.shape) // rows
    run.launch(
        "streamed",
        {"a": operands[0], "b": operands[-1], "y": y},
        work=(rows * math.ceil(length / _STREAM_PIECE),),
        pack=_STREAM_WIDTH,
        integer=layout.dtype not in FORMATS,
        operation=operation,
        binary=len(operands) == 2,
        alpha=float(alpha),
        beta=float(beta),
        length=length,
        piece=_STREAM_PIECE,
    )
    return True


def copied(run: Run, x: Buffer, y: Buffer) -> bool:
    """Into any pack and format."""
    layout, (narrow, wide) = y.layout, sorted((x.layout.pack, y.layout.pack))
    if narrow == wide:
        return streamed(run, "identity", [x], y)
    if layout.size < _SHUFFLED_POSITIONS or not _large_and_alike(run, [x, y]):
        return False
    launch = partial(run.launch, buffers={"x": x, "y": y}, integer=layout.dtype not in FORMATS)
    spans, blocks = math.ceil(layout.size / _SPAN), layout.channels // wide
    if run.target == "numba":
        launch("shuffled_repack", work=(blocks,), pack=wide)
    else:
        launch("repack_spans", work=(spans, blocks), pack=narrow, span=_SPAN, lanes=wide)
    return True


def _large_and_alike(run: Run, buffers: Sequence[Buffer]) -> bool:
    """Of one shape, with neither strides nor padding lanes."""
    shape, layouts = buffers[0].layout.shape, (buffer.layout for buffer in buffers)
    return (
        run.target in ("numba", "opencl-cpu")
        and math.prod(shape) >= LARGE_TENSOR
        and all(x.shape == shape and not x.strides and x.channels % x.pack == 0 for x in layouts)
    )
