"""Why an OpenCL device will not launch a kernel, in words. The driver gives only a code."""

import math
from typing import Any

import numpy as np

from workbench.errors import Crashed
from workbench.numerics.arrays import Shape


def as_sizes(name: str, given: Any) -> Shape:
    sizes = tuple(given) if np.iterable(given) else (given,)
    try:
        is_right = 1 <= len(sizes) <= 3 and all(1 <= n < 2**63 and n == int(n) for n in sizes)
    except (TypeError, ValueError):
        is_right = False
    if not is_right:
        raise Crashed(f"{name}={given!r} must be one to three whole numbers, each 1 or more.")
    return tuple(map(int, sizes))


def misfit(work: Shape, local: Shape | None, device: Any, most: int, required: Shape) -> str | None:
    """`most` is the largest work-group of this kernel, and `required` the one that it declares."""
    if any(required) and (*(local or ()), 1, 1, 1)[:3] != required:
        return f"local_size={local} is not the kernel's reqd_work_group_size, {required}."
    if local is None:
        return None
    if len(local) != len(work):
        return f"local_size={local} needs as many axes as global_size={work}."
    if math.prod(local) > most:
        return (
            f"local_size={local} makes work-groups of {math.prod(local):,}, but this device allows"
            f" this kernel {most:,}."
        )
    longest = tuple(device.max_work_item_sizes)
    if any(n > limit for n, limit in zip(local, longest, strict=False)):
        return f"local_size={local} is over this device's limit for each axis, {longest}."
    rounded = tuple(-(-n // group) * group for n, group in zip(work, local, strict=True))
    if rounded != work:
        return (
            f"local_size={local} does not divide global_size={work}. Change it; or round global_size"
            f" up to {rounded}, and let the extra work-items return at once."
        )
    return None
