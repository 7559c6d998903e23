"""The kernels in kernels/opencl/gpu, and the large shapes that they are chosen for.

Each function launches its kernel and gives True, or leaves the work to the plain one.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.backends.builtin.launches.view import View
from workbench.backends.builtin.run import Run
from workbench.numerics.formats import FORMATS
from workbench.tensors.buffer import Buffer
from workbench.tensors.layout import Layout

LARGE = 1 << 18  # elements of output; fewer leave most of a GPU idle whatever the kernel
_GROUP = 256  # work-items
_TILE, _DEPTH = 128, 16  # as in tiles.cl


def streamed(run: Run, operation: str, operands: Sequence[Buffer | float], y: Buffer) -> bool:
    """An operation whose operands are numbers, or tensors that are laid out like y."""
    layouts = [x.layout for x in (*operands, y) if isinstance(x, Buffer)]
    if not _suits(run, y, layouts):
        return False
    tensors, layout = [each for each in layouts if each.shape != (1,)], y.layout
    width, elements = _width(tensors), layout.blocks * layout.cstep * layout.pack
    placed = {(each.shape, each.pack, each.cstep) for each in tensors}
    if len(placed) != 1 or elements % width or layout.channels % layout.pack:
        return False
    buffers = [
        x if isinstance(x, Buffer) else run.constant("a parameter", np.array([x]), dtype="float32")
        for x in (*operands, *[operands[0]] * 3)[:4]
    ]
    numbers = sum(1 << i for i, x in enumerate(buffers) if x.layout.shape == (1,))
    run.launch(
        "gpu/streamed",
        dict(zip("abcdy", (*buffers, y), strict=True)),
        work=(math.ceil(elements / width / _GROUP) * _GROUP,),
        local=(_GROUP,),
        pack=width,
        operation=operation,
        constants={"NUMBERS": numbers},
        vectors=elements // width,
    )
    return True


def copied(run: Run, x: Buffer, y: Buffer) -> bool:
    """The same channels, in any pack and float format."""
    source, target = layouts = x.layout, y.layout
    if streamed(run, "identity", [x], y):
        return True
    if not _suits(run, y, layouts) or source.channels != target.channels:
        return False
    width, lanes = _width(layouts), max(source.pack, target.pack)
    if target.channels % lanes or any(each.cstep * each.pack % width for each in layouts):
        return False
    span = _GROUP * width // lanes
    if target.size < span:
        return False
    run.launch(
        "gpu/tiled_repack",
        {"x": x, "y": y},
        work=(math.ceil(target.size / span) * _GROUP, target.channels // lanes),
        local=(_GROUP, 1),
        pack=width,
        constants={"X_PACK": source.pack, "Y_PACK": target.pack, "SPAN": span},
    )
    return True


def convolved(run: Run, buffers: Mapping[str, Buffer], scalars: Mapping[str, Any]) -> bool:
    """A convolution of one group, with the plain kernel's arguments."""
    if scalars["group"] != 1 or not _suits_tiles(run, buffers, buffers["x"].layout.channels):
        return False
    _launch_tiles(run, "gpu/tiled_convolution", buffers, {}, scalars)
    return True


def multiplied(run: Run, a: View, b: View, c: View, y: View, scalars: Mapping[str, Any]) -> bool:
    """A product of two matrices. Batches and vectors are left to the plain kernel."""
    rows, columns, terms = y.axes[0], y.axes[-1], a.lengths.get("k", 1)
    if not a.stride(rows):
        a, b = b, a
    buffers = {"a": a.buffer, "b": b.buffer, "c": c.buffer, "y": y.buffer}
    if not (
        _suits_tiles(run, buffers, terms)
        and _long_axes(a) in (rows + "k", "k" + rows)
        and _long_axes(b) in (columns + "k", "k" + columns)
        and _long_axes(y) == rows + columns
    ):
        return False
    constants = {"A_TRANSPOSED": int(a.axes[0] == "k"), "B_TRANSPOSED": int(b.axes[0] == "k")}
    own = {"terms": terms, "c_strides": (c.stride(rows), c.stride(columns))}
    _launch_tiles(run, "gpu/tiled_product", buffers, constants, {**scalars, **own})
    return True


def _long_axes(view: View) -> str:
    """The outermost axis, then the others that are longer than 1."""
    if view.reshaped:
        return ""
    return view.axes[0] + "".join(axis for axis in view.axes[1:] if view.lengths[axis] > 1)


def _suits(run: Run, y: Buffer, layouts: Sequence[Layout]) -> bool:
    return (
        run.target == "opencl-gpu"
        and y.layout.channels * y.layout.size >= LARGE
        and all(each.dtype in FORMATS and not each.strides for each in layouts)
    )


def _width(layouts: Sequence[Layout]) -> int:
    """The elements in 16 bytes, which is a GPU's widest access."""
    return 16 // max(np.dtype(each.dtype).itemsize for each in layouts)


def _suits_tiles(run: Run, buffers: Mapping[str, Buffer], terms: int) -> bool:
    """Thinner work would fill the tiles mostly with zeros."""
    y = buffers["y"]
    is_thick = min(y.layout.channels, y.layout.size) >= _TILE // 4 and terms >= _DEPTH
    return is_thick and _suits(run, y, [each.layout for each in buffers.values()])


def _launch_tiles(
    run: Run,
    kernel: str,
    buffers: Mapping[str, Buffer],
    constants: Mapping[str, int],
    scalars: Mapping[str, Any],
) -> None:
    y = buffers["y"].layout
    work = (math.ceil(y.size / _TILE) * _GROUP, math.ceil(y.channels / _TILE))
    run.launch(
        kernel,
        buffers,
        work=work,
        local=(_GROUP, 1),
        pack=1,
        constants=constants,
        **scalars,
    )
