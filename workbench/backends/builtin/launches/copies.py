"""CopyBuffer: one strided copy for each hop between the host and the device."""

import math
from typing import NamedTuple

from workbench.backends.builtin.launches.moves import Digit, strided_copy, whole
from workbench.backends.builtin.run import Run
from workbench.layers.families.copies import copied_shape
from workbench.tensors.buffer import Buffer
from workbench.tensors.convert import LANES


class _Batch(NamedTuple):
    """A buffer, and the distances between its images, channels and positions when unpacked."""

    buffer: Buffer
    image: int
    channel: int
    position: int


def _copy_buffer(run: Run) -> None:
    p, x, y = run.p, run.x, run.y
    n, c, *rest = copied_shape(p, x.layout.shape)
    area = math.prod(rest)

    def padded(layout: str) -> int:
        return c + -c % LANES.get(layout, 1)

    def seen_as(layout: str, buffer: Buffer) -> _Batch:
        steps = (1, c) if layout == "NHWC" else (area, 1)
        return _Batch(buffer, padded(layout) * area, *steps)

    def allocated(layout: str, dtype: str) -> Buffer:
        # Two dimensions have no channel gaps, so a pack of 4 is NC4HW4 byte for byte.
        shape = (n * area, c) if layout == "NHWC" else (n * padded(layout), area)
        return run.scratch(shape, dtype, LANES.get(layout, 1))

    def digits(source: _Batch, layout: str) -> list[Digit]:
        inner = [Digit(padded(layout), source.channel, c), whole(area, source.position)]
        return [whole(n, source.image), *(inner[::-1] if layout == "NHWC" else inner)]

    def hop(source: _Batch, layout: str) -> _Batch:
        target, (*outer, inner) = allocated(layout, y.layout.dtype), digits(source, layout)
        strided_copy(run, source.buffer, target, outer, [inner])
        return seen_as(layout, target)

    # To a kernel a host array's lanes are one more axis. A staging buffer makes them a pack.
    if lanes := LANES.get(p.source):
        staged, blocks = allocated(p.source, x.layout.dtype), n * padded(p.source) // lanes
        channel = [whole(blocks, area * lanes), whole(lanes, 1)]
        strided_copy(run, x, staged, channel, [whole(area, lanes)])
        x = staged
    held = hop(hop(seen_as(p.source, x), p.first_device), p.second_device)
    if lanes := LANES.get(p.target):
        held, blocks = hop(held, p.target), padded(p.target) // lanes
        position = [whole(blocks, lanes * area), whole(area, 1), whole(lanes, area)]
    else:
        position = digits(held, p.target)[1:]
    strided_copy(run, held.buffer, y, [whole(n, held.image)], position)


LAUNCHES = {"CopyBuffer": _copy_buffer}
