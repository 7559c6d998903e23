"""Work that cannot fit in memory is refused before any is taken."""

import math
import resource
from collections.abc import Iterable

from workbench.errors import OutOfMemory, memory_limit
from workbench.numerics.arrays import Shape

_PLENTY = 1 << 28  # bytes; for less, nobody asks the system


def free_bytes() -> int:
    import psutil

    used, free = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free.append(max(limit - taken, 0))
    return min(free)


def require_room(needed: float, shapes: Iterable[Shape], free: int | None = None) -> None:
    """`needed` is the least that the work takes, in bytes. It grows with the largest of the shapes."""
    if needed < _PLENTY or needed <= (left := free_bytes() if free is None else free):
        return
    shape, share = max(shapes, key=math.prod), left / needed / 2
    smaller = list(shape)
    for axis, length in enumerate(shape):  # the last axes are most often those that are summed
        smaller[axis] = min(max(int(length * share), 1), length)
        share *= length / smaller[axis]
    raise OutOfMemory(
        f"There is not enough memory: this needs at least {needed / 2**30:.3g} GiB, and"
        f" {left / 2**30:.3g} GiB is free.{memory_limit() * (free is None)} With {tuple(smaller)} in"
        f" place of {shape} it would fit."
    )
