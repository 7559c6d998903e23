"""One operation on up to four operands, which may be broadcast, strided or packed differently.

An operand's flat index moves by p.channel_steps[operand] for each channel of y, and by
p.steps[4 * axis + operand] along each of y's other p.axes axes, which come innermost first.
"""

from collections.abc import Callable
from typing import Any

from numba import int64
from numba.extending import register_jitable

from .operations import Operation
from .simd import Tensor, Vec, at, gather, get, lane_ids, load, splat, store, where
from .simd.maths import switch
from .simd.vector import traced


def fetch(x: Any, y: Any, block: Vec, access: Vec, channel_step: Vec, flat: Vec) -> Vec:
    """A whole pack where x is packed like y; else one element for all lanes, or one for each."""
    channels = lane_ids(y) + block * y.pack
    ways = (
        lambda: load(x, block * x.cstep + flat),
        lambda: splat(y, get(x, at(x, flat))),
        lambda: gather(x, where(channels < y.c, channels * channel_step + flat, -1)),
    )
    return switch(access, splat(y, 0), ways)


@traced
def combine(operation: Callable[..., Vec], y: Any, block: Vec, places: Any, *tensors: Any) -> Vec:
    used = range(operation.__code__.co_argcount)
    return operation(*(fetch(tensors[i], y, block, *places[3 * i : 3 * i + 3]) for i in used))


@register_jitable(forceinline=True)
def locate(position: int, p: Any) -> Any:
    """Each operand's access, channel step and flat index in channel 0. All operations share its build."""
    access, across, steps, lengths = p.access, p.channel_steps, p.steps, p.lengths
    rest, in_a, in_b, in_c, in_d = position, 0, 0, 0, 0
    for axis in range(p.axes):
        index = rest
        if axis + 1 < p.axes:
            rest //= lengths[axis]
            index -= rest * lengths[axis]
        in_a += index * steps[4 * axis]
        in_b += index * steps[4 * axis + 1]
        in_c += index * steps[4 * axis + 2]
        in_d += index * steps[4 * axis + 3]
    return (
        int64(access[0]), int64(across[0]), in_a,
        int64(access[1]), int64(across[1]), in_b,
        int64(access[2]), int64(across[2]), in_c,
        int64(access[3]), int64(across[3]), in_d,
    )  # fmt: skip


def elemwise(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    y: Tensor,
    operation: Operation,
    p: Any,
    first: int,
    last: int,
) -> None:
    for block in range(first, last):
        for position in range(y.size):
            value = combine(operation, y, block, locate(position, p), a, b, c, d)
            store(y, block * y.cstep + position, value)
